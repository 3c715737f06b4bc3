"""`parmap run`: an unedited program under `parmap.install()`."""

import argparse
import logging
import os
import runpy
import sys
from importlib.util import find_spec

from parmap import config
from parmap.execution import RunOptions
from parmap.integrations.installing import install


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "parmap run [options] (script.py | -m module) [arguments ...]"
    parser.add_argument("--num-proc", metavar="N", help='workers for calls that give no num_proc: a number or "auto"')
    parser.add_argument("--backend", metavar="B", help="the backend for calls that name none")
    parser.add_argument("--report", action="store_true", help="print how each map and filter ran")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")


def run(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    """Run the program. Its `SystemExit`, or any other exception, passes through and so sets the exit code."""
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        parser.error("name a script, or a module after -m")
    for variable, value in (("PARMAP_NUM_PROC", arguments.num_proc), ("PARMAP_BACKEND", arguments.backend)):
        if value is not None:
            os.environ[variable] = value
    try:
        config.default_num_proc()
        RunOptions().setting("backend")
    except ValueError as error:
        parser.error(str(error))
    if arguments.report:
        reports = logging.getLogger("parmap.reports")
        reports.setLevel(logging.INFO)
        reports.addHandler(logging.StreamHandler())
        reports.propagate = False

    target = program[0]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(target))
    if not (find_spec(target.partition(".")[0]) if arguments.is_module else os.path.exists(target)):
        parser.error(f"there is no {'module' if arguments.is_module else 'file'} {target!r}")
    sys.argv = program
    install()
    if arguments.is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")
    return 0

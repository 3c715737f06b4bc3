"""`parmap run`: an unedited program under `parmap.install()`."""

import argparse
import builtins
import logging
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from types import ModuleType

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
    """Run the program as `python` would. Its `SystemExit` passes through, and so sets the exit code."""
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

    target, is_module = program[0], arguments.is_module
    if not (is_module or os.path.exists(target)):
        parser.error(f"there is no file {target!r}")
    # A folder or a zip file is run by the `__main__.py` in it.
    is_script = not is_module and pkgutil.get_importer(os.path.abspath(target)) is None
    if not (is_module or is_script):
        sys.path[: not sys.flags.safe_path] = [os.path.abspath(target)]
    elif not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    if is_module and not find_spec(target.partition(".")[0]):
        parser.error(f"there is no module {target!r}")
    sys.argv = program
    install()
    # `runpy`'s public functions take `__main__` away at the last line, though threads and exit handlers still need it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    try:
        if is_script:
            path = main.__file__ = os.path.abspath(target)
            main.__loader__ = loader = SourceFileLoader("__main__", path)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
        else:
            runpy._run_module_as_main(target if is_module else "__main__", is_module)  # type: ignore[attr-defined]
    except Exception as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0

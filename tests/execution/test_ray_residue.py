"""What keeps a process from serving another map. Each case runs in a fork of one script, which needs no cluster."""

from ast import literal_eval

HARMLESS = [
    "import colorsys, fractions; fractions.Fraction(1, 3)",
    "import re; re.compile('a new pattern')",
    "import asyncio; asyncio.run(asyncio.sleep(0))",
    "import numpy; numpy.random.rand(); numpy.linalg.norm([1.0])",
    "import io, PIL.Image; f = io.BytesIO(); PIL.Image.new('L', (1, 1)).save(f, 'JPEG'); PIL.Image.open(f).load()",
    "import logging, tempfile; logging.getLogger('mine').info('hello'); tempfile.TemporaryFile().close()",
    "import os, sys; os.chdir('/'); sys.path.append('/nowhere')",
    "import warnings; warnings.simplefilter('error')",
    "import typing; typing.Optional[type('Mine', (), {})]",
    "import subprocess; subprocess.run(['true'])",
    "import platformdirs; platformdirs.note = 1",
]
RESIDUE = {
    "import os; os.environ['LEFT'] = '1'": "the environment",
    "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()": "a thread",
    "import os; os.fork() or os._exit(0)": "a child process",
    "import os; os.open(os.__file__, os.O_RDONLY)": "an open file",
    "import signal; signal.signal(signal.SIGALRM, signal.SIG_IGN)": "a signal handler",
    "import signal; signal.alarm(500)": "a timer",
    "import os; os.umask(0o123)": "the user or the umask",
    "import sys; sys.setrecursionlimit(4321)": "the interpreter",
    "import csv; csv.field_size_limit(5)": "csv",
    "import json; json.counter = 1": "json: counter",
    "import builtins; builtins.counter = 1": "builtins: counter",
    "import json; json.JSONEncoder.item_separator = ';'": "json.encoder: item_separator",
    "import calendar; calendar.mdays[2] = 29": "calendar.mdays",
    "import PIL.ImageFile; PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True": "PIL.ImageFile: LOAD_TRUNCATED_IMAGES",
    "import codecs; codecs.register(lambda name: None)": "code from mine",
    "import sys; sys.modules['csv'] = sys": "the module csv",
    "import msgpack": "the native module msgpack._cmsgpack",
}


def test_ordinary_work_leaves_no_residue_and_each_lasting_change_is_found(run_script):
    done = run_script(
        f"""
        import os, sys, types
        from parmap.execution.backends.ray.residue import Baseline

        def residue(case):
            baseline = Baseline()
            sys.modules["mine"] = types.ModuleType("mine")
            exec(case, vars(sys.modules["mine"]))
            return baseline.restore()

        for case in {[*HARMLESS, *RESIDUE]!r}:
            if os.fork() == 0:
                print(repr((case, residue(case))), flush=True)
                os._exit(0)
            os.wait()
        """
    )
    assert dict(map(literal_eval, done.stdout.splitlines())) == {**dict.fromkeys(HARMLESS), **RESIDUE}, done.stderr

"""A catalogue of functions on every backend and start method: each gives the serial result, or names its culprit."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.introspect.notebook import notebook

WAYS = [
    "serial",
    "multiprocessing fork",
    "multiprocessing forkserver",
    "multiprocessing spawn",
    "multiprocess fork",
    "multiprocess forkserver",
    "multiprocess spawn",
    "pathos fork",
    "pathos forkserver",
    "pathos spawn",
    "loky",
    "ray",
]

MODULES = {
    "helpers.py": """
        import functools, threading
        STEP, LOCK, MISSING = 1, threading.Lock(), object()
        def add(x):
            with LOCK:
                return x + STEP
        def is_missing(value): return value is MISSING
        @functools.cache
        def square(x): return x * x
    """,
    "settings.py": """
        LIMIT, WORDS = 0, {"a"}
        def over(x): return x > LIMIT, sorted(WORDS)
    """,
    "importer.py": """
        from settings import WORDS
        def words(x): return sorted(WORDS)
    """,
    "lazily.py": """
        import settings
        def limit(): return settings.LIMIT
    """,
    "patched.py": """
        def step(): return 1
        def add(x): return x + step()
    """,
    "classy.py": """
        class Limits:
            top = 1
        def top(x): return Limits.top
    """,
    "edited.py": "def version(x): return 'as imported'",
    "stuck.py": """
        SOURCE = None
        def kind(x): return type(SOURCE).__name__
    """,
    "hidden/away/__init__.py": "from . import inner",
    "hidden/away/inner.py": """
        STEP = 3
        class Box:
            def __init__(self, value): self.value = value
            def __eq__(self, other): return type(other) is Box and other.value == self.value
        def box(x):
            from .inner import STEP
            return Box(x + STEP)
    """,
    # dill would import this, since a function has its name.
    "locked.py": "open('imported', 'w').close()",
}

SCRIPT = """
    import abc, collections, contextlib, csv, dataclasses, enum, functools, json, logging, operator, os, pathlib, re
    import socket, sqlite3, sys, threading, typing, xml.dom.minidom
    import parmap, tokenizers
    import classy, edited, helpers, importer, patched, settings, stuck
    from helpers import MISSING

    sys.path.append("hidden")
    import away
    sys.path.remove("hidden")
    settings.LIMIT = 1
    settings.WORDS.add("b")
    patched.step = lambda: 5
    classy.Limits.top = 9
    pathlib.Path("edited.py").write_text("def version(x): return 'as edited since'")
    stuck.SOURCE = (x for x in "abc")

    class Tone(enum.Enum):
        LOW, HIGH = 0, 1

    @dataclasses.dataclass(frozen=True, slots=True)
    class Point:
        x: int
        tags: tuple = dataclasses.field(default_factory=tuple)

    class Pair(typing.NamedTuple):
        left: int
        right: Tone

    class Base(abc.ABC):
        subclasses = []
        def __init_subclass__(cls): Base.subclasses.append(cls.__name__)
        @abc.abstractmethod
        def step(self): ...
        def __call__(self, x): return x + self.step()

    class Adder(Base):
        def step(self): return self.size
        @functools.cached_property
        def size(self): return 4
        def method(self, x): return super().__call__(x)
        @classmethod
        def of_class(cls, x): return cls.__name__, x

    class Holder:
        def __init__(self, conn): self.conn = conn

    class Unloadable:
        def __init__(self): self.x = 1
        def __setstate__(self, state): raise RuntimeError("not here")

    def doubled(inner):
        @functools.wraps(inner)
        def outer(x): return 2 * inner(x)
        return outer

    @doubled
    def decorated(x): return x + 1

    @functools.lru_cache(maxsize=None)
    def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    @functools.singledispatch
    def dispatched(x): return "other"
    dispatched.register(int, lambda x: "int")

    @contextlib.contextmanager
    def managed(): yield 7

    LOCK, LOG, WORD = threading.RLock(), logging.getLogger("job"), re.compile("[0-1]")
    def locked(x):
        with LOCK, managed() as value:
            return Tone(x % 2), Point(value), xml.dom.minidom.parseString("<a/>").firstChild.tagName

    def logged(x, out=sys.stderr):
        LOG.debug("row")
        out.flush()
        return bool(WORD.match(str(x)))

    TOKENIZER = tokenizers.Tokenizer.from_file(os.path.join(sys.argv[2], "tokenizer.json"))
    TOKENIZER.enable_truncation(2)

    LOADED = None
    def load():
        global LOADED
        LOADED = 10
    def lazy(x):
        load()
        return x + LOADED

    def imports_inside(x):
        import lazily
        return lazily.limit()

    def closure(k): return lambda x: x + k

    def local_class():
        @dataclasses.dataclass
        class Local:
            x: int
        return lambda x: Local(x)

    def with_connection():
        db = Holder(sqlite3.connect(":memory:"))
        def clean(x): return db.conn.execute("select 1").fetchone()
        return clean

    FILE = open("kept.txt", "w+")
    FILE.write("precious")
    FILE.flush()
    WRITER, SOCKET, NUMBERS, BROKEN = csv.writer(FILE), socket.socket(), {"all": (x for x in "abc")}, [Unloadable()]

    FUNCTIONS = {
        "lambda": lambda x: x + 1,
        "closure": closure(2),
        "partial": functools.partial(lambda k, x: k * x, 3),
        "library partial": functools.partial(operator.add, 3),
        "built-in": str,
        "bound method": Adder().method,
        "class method": Adder.of_class,
        "callable object": Adder(),
        "class": Point,
        "enum and named tuple": lambda x: Pair(x, Tone(x % 2)),
        "local class": local_class(),
        "decorated": decorated,
        "cached": fibonacci,
        "cached helper": helpers.square,
        "single dispatch": dispatched,
        "lock with enum and submodule": locked,
        "logger and standard stream": logged,
        "tokenizer": lambda x: TOKENIZER.encode("one two " * x).ids,
        "shared global": lazy,
        "helper with a lock": helpers.add,
        "sentinel": lambda x: helpers.is_missing(MISSING),
        "changed setting": settings.over,
        "changed setting under two names": lambda x: (settings.over(x), importer.words(x)),
        "changed setting behind an inner import": imports_inside,
        "patched function": patched.add,
        "changed class attribute": classy.top,
        "module edited since import": edited.version,
        "module off the path": away.inner.box,
        "file": lambda x: FILE.name,
        "csv writer": lambda x: WRITER.dialect.delimiter,
        "socket": lambda x: SOCKET.family,
        "connection": with_connection(),
        "generator": lambda x: len(NUMBERS),
        "unloadable": lambda x: len(BROKEN),
        "changed setting that cannot travel": stuck.kind,
    }

    backend, *method = sys.argv[1].split()
    outcomes, methods = {}, dict(vars(Adder))
    with contextlib.nullcontext(backend) if method == ["fork"] else parmap.get_executor(backend) as executor:
        options = dict(num_proc=1, backend=executor, start_method=(method or [None])[0])
        for name, fn in FUNCTIONS.items():
            rows = []
            try:
                rows.extend(parmap.imap(fn, range(3), **options))
            except Exception as error:
                outcomes[name] = f"{type(error).__name__} after {len(rows)} rows: {error}"
            else:
                outcomes[name] = "same" if rows == [fn(x) for x in range(3)] else f"different: {rows}"
        items = [Point(1), Pair(1, Tone.LOW), Adder()]
        back = parmap.imap(lambda x: x, items, **options)
        outcomes["items"] = "same" if list(map(type, back)) == list(map(type, items)) else "different"
    outcomes["classes untouched"] = Base.subclasses == ["Adder"] and methods.items() <= vars(Adder).items()
    print(json.dumps(outcomes))
"""

RESOURCES = {
    "file": "<lambda> → global 'FILE' is an open file ('kept.txt')",
    "csv writer": "<lambda> → global 'WRITER' → .__self__ is an open file ('kept.txt')",
    "socket": "<lambda> → global 'SOCKET' is an open socket",
    "connection": "clean → closure 'db' → .conn is an open connection",
}
ONLY_INHERITED = {
    "generator": "<lambda> → global 'NUMBERS' → ['all']",
    "unloadable": "<lambda> → global 'BROKEN' → [0] (RuntimeError: not here)",
    "changed setting that cannot travel": "global stuck.SOURCE",
}


@pytest.mark.parametrize("way", WAYS)
def test_each_function_gives_the_serial_result_or_names_its_culprit(way, run_script, tmp_path, tokenizer_dir):
    for name, source in MODULES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))
    outcomes = json.loads(run_script(SCRIPT, way, tokenizer_dir).stdout.splitlines()[-1])

    refused = {} if way == "serial" else RESOURCES if way.endswith(" fork") else RESOURCES | ONLY_INHERITED
    for name, path in refused.items():
        message = outcomes.pop(name)
        assert message.startswith("SerializationError after 0 rows"), message
        assert path in message
        assert "setup=" in message
    assert outcomes.pop("classes untouched")
    assert {name: outcome for name, outcome in outcomes.items() if outcome != "same"} == {}
    assert (tmp_path / "kept.txt").read_text() == "precious"
    assert not (tmp_path / "imported").exists()


TYPED = """
import dataclasses, enum, parmap
class Tone(enum.Enum):
    LOW = 1
@dataclasses.dataclass
class Row:
    x: int
    tone: Tone
STEP = 1
def make(x): return Row(x + STEP, Tone.LOW)
def agrees(way):
    backend, method, *_ = *way.split(), None
    return list(parmap.imap(make, range(3), num_proc=1, backend=backend, start_method=method)) == [*map(make, range(3))]
"""


def test_code_from_python_dash_c_runs_everywhere(tmp_path):
    code = f"{TYPED}\nprint([way for way in {WAYS} if not agrees(way)])"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["[]"], done.stderr


def test_code_from_a_notebook_runs_everywhere_and_warm_workers_follow_its_edits():
    with notebook() as run:
        run(TYPED)
        assert run(f"print([way for way in {WAYS} if not agrees(way)])").splitlines()[-1] == "[]"
        run("executor = parmap.get_executor('loky')")
        show = "print(*parmap.imap(lambda x: make(x).x + getattr(Row, 'more', 0), [0], num_proc=1, backend=executor))"
        assert run(show) == "1\n"
        run("STEP = 2")
        assert run(show) == "2\n"
        run("Row.more = 10")
        assert run(show) == "12\n"
        run("def make(x): return Row(100, None)")
        assert run(show) == "110\n"
        run("executor.close()")

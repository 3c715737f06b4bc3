import collections
import copy
import csv
import dataclasses
import gzip
import importlib.util
import io
import itertools
import logging
import multiprocessing
import socket
import sqlite3
import sys
import tempfile
import textwrap
import threading
import types
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parmap.introspect import function_name, walk
from tests.execution.support import QUICKEST_START


def digest(value):
    findings = walk({"value": value}, digest=True)
    assert findings.unhashable == []
    return findings.digest


def define(source):
    """Run source as a script would, and return its `fn`."""
    namespace = {"__name__": "__main__"}
    exec(textwrap.dedent(source), namespace)
    return namespace["fn"]


def spelled_out(value):
    """The plain way to compare data: with types, and with the order of dicts but not of sets."""
    if isinstance(value, dict):
        return "dict", [(spelled_out(key), spelled_out(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | frozenset):
        items = [spelled_out(item) for item in value]
        return type(value).__name__, sorted(items, key=repr) if isinstance(value, frozenset) else items
    return repr(value)


ATOMS = st.sampled_from([None, False, True, 0, 1, 0.0, -0.0, 1.0, "", "1", b"1", 2**70])
DATA = st.recursive(
    ATOMS | st.frozensets(ATOMS, max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(ATOMS, inner, max_size=2),
    max_leaves=4,
)


@given(st.lists(DATA, min_size=2, max_size=12), st.sampled_from([0, 20]))
def test_data_has_one_digest_exactly_when_it_is_the_same(values, padding):
    seen = {}
    for value in values:
        padded = eval(repr([value, *range(padding)]))
        assert seen.setdefault(digest(padded), spelled_out(value)) == spelled_out(value)
        assert digest(padded) == digest(eval(repr(padded)))


@pytest.mark.parametrize(
    "template",
    [
        "def fn(x): return [[y + {} for y in x] for _ in x]",
        "def fn(x): return x\nfn.step = {}",
        "def fn(x): return STEP\nif {} == 2: STEP = None",
        "class A:\n    @staticmethod\n    def f(): return {}\nfn = A",
        "class A:\n    @classmethod\n    def f(cls): return {}\nfn = A.f",
        "class M(type):\n    def f(cls): return {}\nclass fn(metaclass=M): pass",
        "class A:\n    __slots__ = ('x',)\nfn = A()\nfn.x = {}",
        "class A(dict): pass\nfn = A()\nfn.x = {}",
        "class A(set): pass\nfn = A([{}])",
        "class A(str): pass\nfn = A({})",
        "class A:\n    def __reduce__(self): return 'fn'\nfn = A()\nfn.x = {}",
        "import functools\nclass fn:\n    @functools.cached_property\n    def f(self): return {}",
        "import functools\nclass fn:\n    f = functools.partialmethod(print, {})",
        "import functools\nfn = functools.singledispatch(lambda x: 0)\nfn.register(int, lambda x: {})",
        "import functools\nclass fn:\n    f = functools.singledispatchmethod(lambda s, x: {})",
        "import contextlib\n@contextlib.contextmanager\ndef fn(): yield {}",
        "import collections\nfn = collections.defaultdict(lambda: {})",
        "import collections\nfn = collections.deque([], maxlen={})",
        "import collections\nfn = collections.OrderedDict(a=0, b=0)\nfn.move_to_end('a', last={} == 1)",
        "import collections\nA = collections.namedtuple('A', 'x')\nfn = [A(0)] * 300 + [A({})]",
        "class A: pass\nfn = [A() for _ in range(300)]\nfn[-1].x = {}",
        "class A:\n    def f(self): return {}\nfn = dict(enumerate(A() for _ in range(300)))",
        "import dataclasses\nfn = dataclasses.make_dataclass('A', [('x', int, {})])",
        "from dataclasses import *\n@dataclass\nclass fn:\n    x: list = field(default_factory=lambda: {})",
        "import enum\nclass A(enum.Enum):\n    X = 0\n    def f(self): return {}\nfn = A.X",
        "import enum\nclass A(enum.Flag):\n    X, Y = 1, 2\nfn = A({})",
        "import random\nfn = random.Random({}).random",
        "import operator\nfn = operator.itemgetter({})",
        "import string\nfn = string.Template('{}').substitute",
        "import types\nm = types.ModuleType('made')\nm.x = {}\nfn = lambda: m.x",
        "import types\nfn = types.MappingProxyType(dict(x={}))",
        "import weakref\nclass A: x = {}\nfn = weakref.ref(A)",
        "fn = iter(range(5))\nfor _ in range({}): next(fn)",
        "fn = bytearray([{}])",
        "import contextvars\nfn = contextvars.ContextVar('step', default={})",
        "class A: pass\nclass B(A): x = {}\nfn = lambda: A.__subclasses__()",
        "X = {}\nfn = lambda: eval('X')",
        "import types\nmade = types.ModuleType('made')\nmade.x = {}\nfn = (lambda m: lambda: m.x)(made)",
    ],
)
def test_the_digest_follows_the_definition(template):
    first = digest(define(template.format(1)))
    assert first == digest(define("\n\n" + template.format(1)))
    assert first != digest(define(template.format(2)))


def test_the_digest_ignores_what_python_fills_in_as_a_class_is_used():
    fn = define("""
        import abc, dataclasses, enum, functools
        class Bits(enum.Flag):
            X, Y = 1, 2
        @dataclasses.dataclass
        class Base(abc.ABC):
            hook: object = print
            marker: object = lambda: 0
        class Child(Base): pass
        show = functools.singledispatch(repr)
        def fn(): return Bits.X | Bits.Y, ~Bits.X, Child(), show(Child()), isinstance(1, Base), Child.__annotations__
    """)
    before = digest(fn)
    copy.deepcopy(fn())
    assert digest(fn) == before


def test_the_state_of_the_random_module_is_not_an_input():
    fn = define("from random import choice\nimport random\nfn = lambda x: (choice(x), random.random())")
    before = digest(fn)
    fn("abc")
    assert digest(fn) == before


def test_a_setting_of_a_library_counts_when_the_function_reads_it(monkeypatch):
    fn = define("import csv\nfn = lambda: csv.QUOTE_ALL")
    before = digest(fn)
    monkeypatch.setattr(csv, "QUOTE_ALL", 99)
    assert digest(fn) != before


def test_cycles_end_and_their_shape_counts():
    def ring(length):
        nodes = [types.SimpleNamespace() for _ in range(length)]
        for node, following in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
            node.next = following
        return nodes[0]

    assert digest(ring(3)) == digest(ring(3)) != digest(ring(4))
    wide = []
    wide.extend([wide] * 30)
    assert digest(wide)


def test_a_graph_whose_nodes_hold_sets_of_each_other_ends():
    class Node:
        pass

    nodes = [Node() for _ in range(20)]
    for number, node in enumerate(nodes):
        node.number, node.neighbours = number, set(nodes)
    before = digest(nodes[0])
    nodes[-1].number = -1
    assert digest(nodes[0]) != before


def test_shared_parts_are_not_expanded():
    def tower(leaf, width):
        for _ in range(40):
            leaf = [leaf] * width
        return leaf

    for width in (2, 7, 50):
        assert digest(tower(1, width)) != digest(tower(2, width))


def test_no_depth_of_data_or_calls_overflows_the_stack():
    def chain(value):
        for _ in range(5 * sys.getrecursionlimit()):
            value = {"next": [value]}
        return value

    assert digest(chain(1)) != digest(chain(2))
    calls = "".join(f"def f{i}(): return f{i + 1}()\n" for i in range(sys.getrecursionlimit()))
    end = f"fn = f0\ndef f{sys.getrecursionlimit()}(): return "
    assert digest(define(calls + end + "1")) != digest(define(calls + end + "2"))


@pytest.mark.parametrize("build", [list, set, dict.fromkeys, collections.Counter, lambda x: [[i, (i,)] for i in x]])
def test_one_item_of_a_large_container_counts(build):
    words = [str(number) for number in range(50_000)]
    assert digest(build(words)) == digest(build(list(words))) != digest(build([*words[:-1], "other"]))


def test_the_parts_name_what_changed():
    source = "LIMIT = {}\nOTHER = 0\ndef helper(): return LIMIT\ndef fn(): return helper() + OTHER"
    before, after = (walk({"function": define(source.format(n))}, digest=True).parts for n in (1, 2))
    assert [name for name in before if before[name] != after[name]] == ["global LIMIT"]


def test_a_walk_without_digest_hashes_nothing():
    findings = walk({"function": define("import xxhash\nfn = lambda: xxhash.xxh64")})
    assert (findings.digest, findings.parts, findings.packages) == (None, {}, {"xxhash"})


def test_an_object_with_a_fingerprint_is_not_entered(tmp_path):
    class Stored:
        def __init__(self, token, file):
            self.token, self.file = token, file

        def _parmap_fingerprint_(self):
            return self.token

    with open(tmp_path / "file", "w") as file:
        assert digest(Stored("a", file)) == digest(Stored("a", None)) != digest(Stored("b", None))


def test_resources_are_found_with_their_paths(tmp_path):
    @dataclasses.dataclass
    class Store:
        conn: object

    ends = multiprocessing.Pipe()
    with (
        open(tmp_path / "log", "w") as file,
        gzip.open(tmp_path / "log.gz", "wt") as packed,
        tempfile.NamedTemporaryFile() as temporary,
        socket.socket() as sock,
        ends[0],
        ends[1],
    ):
        db = Store(sqlite3.connect(":memory:"))
        many = [*range(100), {"deep": sock}]

        def clean(row, write=packed.write):
            return db, many

        keywords = {"out": file, "temporary": temporary, "pipe": ends[0]}
        found = walk({"function": clean, "fn_kwargs": keywords}).resources
        db.conn.close()
    assert sorted(path.partition(" (")[0] for path in found) == [
        "clean → closure 'db' → .conn is an open connection",
        "clean → closure 'many' → [100] → ['deep'] is an open socket",
        "clean → default 'write' → .__self__ is an open file",
        "fn_kwargs → ['out'] is an open file",
        "fn_kwargs → ['pipe'] is an open connection",
        "fn_kwargs → ['temporary'] → .file is an open file",
    ]


def test_streams_loggers_closed_files_and_shared_queues_are_no_resources(tmp_path):
    with open(tmp_path / "log", "w") as closed:
        logger = logging.Logger("job")
        logger.addHandler(logging.StreamHandler(closed))
        harmless = [sys.stdout, sys.__stderr__, sys.stderr.write, logger, io.StringIO("a"), threading.Lock()]
        assert digest(harmless)
    assert digest(closed)
    assert walk({"value": [*harmless, closed, multiprocessing.get_context(QUICKEST_START).Queue()]}).resources == []


def test_a_resource_that_an_object_leaves_out_of_its_state_is_no_resource():
    class Reconnecting:
        def __getstate__(self):
            return {}

    client = Reconnecting()
    with socket.socket() as client.socket:
        assert walk({"value": client}).resources == []


def test_a_file_that_only_eval_could_reach_is_not_refused(tmp_path):
    fn = define("fn = lambda text: eval(text)")
    with open(tmp_path / "log", "w") as fn.__globals__["log"]:
        findings = walk({"function": fn}, digest=True)
    assert (findings.resources, findings.digest) == ([], None)


def test_the_walk_consumes_and_calls_nothing(tmp_path):
    class Touchy:
        def __getattr__(self, name):
            if not name.startswith("__"):
                calls.append(name)
            raise AttributeError(name)

        @property
        def costly(self):
            calls.append("costly")

    calls = []
    (tmp_path / "lines").write_text("a\nb\n")
    with open(tmp_path / "lines") as file:
        iterators = [iter("ab"), (c for c in "ab"), map(str, "ab"), itertools.chain("ab"), map(str.strip, file)]
        defaults = collections.defaultdict(list)
        walk({"value": [iterators, defaults, Touchy()]}, digest=True)
        assert [list(iterator) for iterator in iterators] == [["a", "b"]] * 5
    assert (calls, defaults) == ([], {})


def test_an_object_that_hides_its_state_is_named():
    class Secret:
        def __reduce__(self):
            raise TypeError("no")

    findings = walk({"fn_kwargs": {"key": Secret()}}, digest=True)
    assert findings.digest is None
    [message] = findings.unhashable
    assert message.startswith("fn_kwargs → ['key']: a ") and message.endswith("Secret does not show its state (no)")


def test_function_names_are_short():
    class Cleaner:
        def __call__(self): ...

        def clean(self): ...

    callables = [len, lambda: 0, partial(partial(define)), Cleaner(), Cleaner().clean]
    assert list(map(function_name, callables)) == ["len", "<lambda>", "define", "Cleaner", "Cleaner.clean"]


TOOL = "def tool(x: KIND): return x\n"


@pytest.mark.parametrize(
    "source",
    [
        TOOL + "def fn(row): return str(tool.__annotations__)",
        TOOL + "import inspect\ndef fn(row): return inspect.signature(tool)",
        TOOL + "from typing import get_type_hints as hints\ndef schema(f): return hints(f)\ndef fn(row): schema(tool)",
        TOOL + "import inspect\nTOOLS = {'a': [tool]}\ndef fn(row): return [inspect.signature(t) for t in TOOLS['a']]",
        TOOL + "import inspect, functools\nfn = functools.partial(lambda row, f: inspect.signature(f), f=tool)",
        TOOL + "import hypothesis\ndef fn(row): return hypothesis.strategies.builds(tool)",
        TOOL + "import hypothesis\nfn = hypothesis.given(x=...)(tool)",
        "import inspect\nclass A:\n def __init__(self, x: KIND): pass\ndef fn(row): return inspect.signature(A)",
        "import inspect\nclass A:\n def go(self) -> KIND: pass\na = A()\ndef fn(row): return inspect.signature(a.go)",
        "import typing\nAlias = KIND\ndef tool(x: list['Alias']): pass\ndef fn(row): typing.get_type_hints(tool)",
        "def tool(): pass\ntool.__doc__ = KIND.__name__\ndef fn(row): return tool.__doc__",
    ],
)
def test_annotations_count_where_something_may_look_at_them(source):
    first, again, other = (digest(define(source.replace("KIND", kind))) for kind in ("int", "int", "str"))
    assert first == again != other


@pytest.mark.parametrize(
    "source",
    [
        "import inspect\ndef fn(row ANNOTATION): return inspect.signature(print)",
        "import hypothesis\ndef helper(x ANNOTATION): pass\ndef fn(row): hypothesis.note(helper(row))",
        "import hypothesis\ndef helper(x ANNOTATION): pass\ndef fn(row): hypothesis.note(sorted(row, key=helper))",
        "import numpy\ndef helper(x ANNOTATION): pass\ndef fn(row): numpy.apply_along_axis(helper, 0, row)",
    ],
)
def test_annotations_of_a_function_that_is_only_called_stay_out_of_the_key(source):
    assert digest(define(source.replace("ANNOTATION", ": int"))) == digest(define(source.replace("ANNOTATION", "")))


@pytest.mark.parametrize("name", ["code", "json", "json.tool", "hypothesis"])
@pytest.mark.parametrize("use", ["module.f()", "getattr(module, 'f')()", "module.A.n"])
def test_a_file_that_is_loaded_under_a_librarys_name_counts_by_its_code(tmp_path, name, use):
    def loaded(number):
        (path := tmp_path / f"version_{number}.py").write_text(f"def f(): return {number}\nclass A: n = {number}")
        spec = importlib.util.spec_from_file_location(name, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return digest(eval(f"lambda: {use}", {"__name__": "__main__", "module": module}))

    assert loaded(1) == loaded(1) != loaded(2)

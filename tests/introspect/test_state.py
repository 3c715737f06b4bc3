import pytest

from parmap.introspect import UNCHECKED, StateWatch, state_reason, state_warning
from tests.introspect.test_walker import define


def changed_by(source):
    fn = define(source)
    watch = StateWatch({"function": fn})
    assert watch.changed() is None
    fn(1)
    return watch.changed()


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ("seen = set()\ndef fn(x): seen.add(x)", "fn → global 'seen'"),
        ("seen = set(range(2, 100_000))\ndef fn(x): seen.add(x)", "fn → global 'seen'"),
        ("def fn(x, seen=[]): seen.append(x)", "fn → default 'seen'"),
        ("counts = {'n': 0}\ndef fn(x): counts['n'] += x", "fn → global 'counts'"),
        ("groups = {'a': [[]]}\ndef fn(x): groups['a'][0].append(x)", "fn → global 'groups' → ['a'] → [0]"),
        ("import collections\nc = collections.Counter([1])\ndef fn(x): c[x] += 1", "fn → global 'c'"),
        ("import collections\nq = collections.deque([0], 1)\ndef fn(x): q.append(x)", "fn → global 'q'"),
        ("import itertools\nids = itertools.count()\ndef fn(x): next(ids)", "fn → global 'ids'"),
        ("import numpy\nhist = numpy.zeros(4)\ndef fn(x): hist[x] += 1", "fn → global 'hist'"),
        ("import functools\nfn = functools.partial(lambda x, s: s.add(x), s=set())", "<lambda> → argument 's'"),
        ("add = set().add\ndef fn(x): add(x)", "fn → global 'add' → .__self__"),
        ("n = 0\ndef fn(x):\n    global n\n    n += 1", "fn → global 'n'"),
        (
            "def make(n=0):\n    def fn(x):\n        nonlocal n\n        n += 1\n    return fn\nfn = make()",
            "fn → closure 'n'",
        ),
        ("class A:\n    def __call__(self, x): self.seen.add(x)\nfn = A()\nfn.seen = set()", "A → .seen"),
        ("class A:\n    def __call__(self, x): self.n += 1\nfn = A()\nfn.n = 0", "A → .n"),
        ("class A:\n    seen = []\n    def __call__(self, x): self.seen.append(x)\nfn = A()", "A → .seen"),
        ("import types\ns = types.SimpleNamespace(seen=[])\ndef fn(x): s.seen.append(x)", "fn → global 's' → .seen"),
    ],
)
def test_a_change_is_named(source, path):
    assert changed_by(source) == path


@pytest.mark.parametrize(
    "source",
    [
        "table = {1: [2]}\ndef fn(x): return [*table[x], x]",
        "options = {'size': 1000.0}\ndef fn(x): options['size'] = 999.0 + x",
        "import logging\nlog = logging.getLogger('a.b')\ndef fn(x): log.debug('row')",
        "import functools\n@functools.cache\ndef helper(x): return x\ndef fn(x): helper(x)",
        "import functools\nshow = functools.singledispatch(repr)\ndef fn(x): show(x)",
        "import re\ndef fn(x): re.compile('new' * x)",
        "import enum\nclass A(enum.Flag):\n    X, Y = 1, 2\ndef fn(x): A.X | A.Y",
        "model = None\ndef fn(x):\n    global model\n    model = model or [1]",
        "import io, tqdm\nbar = tqdm.tqdm(file=io.StringIO())\ndef fn(x): bar.update()",
    ],
)
def test_reading_and_caching_are_no_change(source):
    assert changed_by(source) is None


def script(text):
    """One line of a table below: `|` starts a new line."""
    imports = "import collections, functools, hashlib, heapq, io, itertools, random, threading, numpy as np\n"
    return (
        imports + "class Model:\n def __init__(s): s.w = [1]\n def __call__(s, x): return x\n" + text.replace("|", "\n")
    )


def answers(text, rows=(1, 2, 3), **last):
    """Return the watch's answer after some calls, with no check in between."""
    fn = define(script(text))
    watch = StateWatch({"function": fn})
    for row in rows:
        fn(row)
    return watch.changed(**last)


CHANGES = [
    "prev = ''|def fn(x):| global prev| prev = str(x) or prev",
    "prev = None|def fn(x):| global prev| old, prev = prev, x| return old",
    "kept = []|def fn(x):| global kept| kept = kept + [x]",
    "first = None|def fn(x):| global first| if first is None: first = x| return first",
    "first = None|def keep(y):| global first| if first is None: first = y| return first|def fn(x): return keep(x)",
    "first = True|def fn(x):| global first| if first:|  first = False|  return 'head'| return 'body'",
    "first = True|def fn(x):| global first| tag = 0| if first: first = False; tag = 1| return tag",
    "first = True|def fn(x):| global first| out = {}| if first: first = False; out['a'] = 1| return out",
    "first = True|def fn(x):| global first| was = first| if first: first = False| return was",
    "first = True|def fn(x):| global first| if first: first = False| else: return x",
    "on = False|def fn(x):| global on| if x == 2: on = True| return on",
    "on = False|def fn(x):| global on| if x == 2:|  if not on: on = True| return on",
    "on = False|def fn(x):| global on| if not on and x == 2: on = True| return on",
    "on = False|def start():| global on| if not on: on = True|def fn(x):| if x == 2: start()| return on",
    "m = None|def fn(x):| global m| new = m is None| if new: m = 1| return new",
    "left = 2|def fn(x):| global left| if left: left -= 1| return left",
    "got = []|def fn(x):| if len(got) < 2: got.append(0)| return len(got)",
    "def fn(x):| global late| try: return late| except NameError: late = x",
    "def fn(x): fn.prev = x",
    "class A:| def __call__(self, x): self.prev = x|fn = A()",
    "class A:| __slots__ = 'prev',| def __call__(self, x): self.prev = x|fn = A()",
    "class A:| prev = ''| def __call__(self, x): A.prev = x|fn = A()",
    "class A:| def __getstate__(self): pass| def __call__(self, x): self.s.add(x)|fn = A()|fn.s = set()",
    "class A(dict):| def __call__(self, x): self.n = x|fn = A()",
    "here = threading.local()|def fn(x): here.prev = x",
    "big = bytearray(1 << 20)|def fn(x): big[-x] = 1",
    "big = np.zeros(1 << 17)|def fn(x): big[-x] += 1",
    "big = np.zeros((1 << 9, 1 << 8))|def fn(x):| line = big[-1]| line += x",
    "big = np.zeros(1 << 17)|def fn(x): np.add.at(big, [-1], x)",
    "big = np.zeros(1 << 17)|def fn(x): np.atleast_2d(big)[0, -1] = x",
    "big = np.zeros(1 << 17)|def fn(x): np.add(big, x, out=big)",
    "big = np.zeros(1 << 17)|def fn(x): big.reshape(2, -1).T[-1] = x",
    "big = [0] * 9000|def put(where, x): where[-1] = x|def fn(x): put(big, x)",
    "big = [0] * 9000|def get(): return big|def fn(x): get()[-1] = x",
    "big = [0] * 9000|alias = {'a': big}|def fn(x):| alias['a'][-1] = x| return big[0]",
    "big = [0] * 9000|def fn(x):| for each in [big]: each[-1] = x",
    "big = list(range(9000))|def fn(x): heapq.heapreplace(big, 9000 + x)",
    "big = [[] for _ in range(900)]|def fn(x): big[-1].append(x)",
    "big = {k: [] for k in range(900)}|def fn(x): [v.append(x) for k, v in big.items() if k == 800]",
    "big = [Model() for _ in range(900)]|def fn(x): big[-1].w.append(x)",
    "big = dict.fromkeys(range(9000))|fn = functools.partial(lambda x, t: t.update({8000: x}), t=big)",
    "big = collections.OrderedDict.fromkeys(range(900))|def fn(x): big.move_to_end(800)",
    "ids = iter(range(9))|def fn(x): next(ids)",
    "ids = (n for n in range(9))|def fn(x): next(ids)",
    "text = io.StringIO('abcd')|def fn(x): text.read(1)",
    "total = hashlib.md5()|def fn(x): total.update(b'a')",
    "ids = itertools.cycle(n for n in range(9))|def fn(x):| for n in ids: return n",
    "seen = None|def fn(x):| global seen| if seen is None: seen = set()| seen.add(x)",
    "got = {}|def fn(x):| if 'm' not in got: got['m'] = 1| alias = got| alias[x] = 1",
    "ids = (n for n in range(9))|def fn(x):| for n in ids: return n",
    "big = [0] * 9000|def fn(x): getattr(big, '__setitem__')(-1, x)",
    "big = [0] * 9000|class W:| def __init__(s, b): s.b = b| def put(s, x): s.b[-1] = x|def fn(x): W(big).put(x)",
    "big = [0] * 9000|class W:| @property| def b(s): return big|def fn(x): W().b[-1] = x",
    "big = [0] * 9000|get = [lambda: big]|def fn(x): get[0]()[-1] = x",
    "big = [0] * 9000|def fn(x):| def put(b=big): b[-1] = x| put()",
    "big = np.ones(1 << 17)|def fn(x): np.sqrt(big + x, big)",
    "class R:| n = 0| def get(s): s.n += 1|big = [R() for k in range(900)]|def fn(x): big[-1].get()",
    "import contextvars|c = contextvars.ContextVar('c')|def fn(x): c.set(x)",
    "import ctypes|n = ctypes.c_int()|def fn(x): n.value += 1",
    "def g(*, p=0): return p|def fn(x): g.__kwdefaults__['p'] = x",
    "class A: pass|class B: pass|a = A()|def fn(x): a.__class__ = B",
    "big = np.arange(99_000.0)[::-1].copy()|def fn(x): np.median(big, overwrite_input=True)",
    "t = dict.fromkeys(range(99))|t['ids'] = collections.defaultdict(int)|def fn(x): return t['ids'][x]",
    "t = [0] * 99 + [iter(range(9))]|def fn(x):| for n in t[-1]: return n",
]
DRAWS = [
    "big = [random.Random(k) for k in range(99)]|def fn(x): big[-1].choice('ab')",
    "t = dict.fromkeys(range(99))|t['rng'] = random.Random(0)|def fn(x): t['rng'].choice('ab')",
    "rng = random.Random(0)|def fn(x): rng.random()",
    "draw = random.Random(0).random|def fn(x): draw()",
    "rng = np.random.default_rng(0)|def fn(x): rng.random()",
    "rng = np.random.RandomState(0)|n = []|def fn(x): n.append(rng.rand())",
    "class Noisy:| def __call__(self, x): self.rng.random()|fn = Noisy()|fn.rng = random.Random(0)",
]
DOUBTS = [
    "@functools.cache|def ids(): return collections.defaultdict(lambda: len(ids()))|def fn(x): return ids()[x]",
    "import asyncio|q = asyncio.Queue()|def fn(x): q.put_nowait(x)",
    "import jinja2|pages = jinja2.Environment()|def fn(x): pages.globals['prev'] = x",
    "import html.parser|parser = html.parser.HTMLParser()|def fn(x): parser.feed('<a>\\n')",
    "import html.parser|class P(html.parser.HTMLParser): pass|parser = P()|def fn(x): parser.feed('<a>\\n')",
    "import queue|q = queue.Queue()|def fn(x): q.put(x)",
    "rng = None|def fn(x):| global rng| if rng is None: rng = random.Random(0)| rng.random()",
    "m = None|def fn(x):| global m| if m is None: m = Model()| m.w = x",
    "@functools.cache|def seen(): return set()|def fn(x): seen().add(x)",
    "@functools.lru_cache(1)|def rng(): return random.Random(0)|def fn(x): rng().random()",
    "class A:| @functools.cached_property| def s(self): return []| def __call__(self, x): self.s.append(x)|fn = A()",
    "prev = 0|def fn(x): globals()['prev'] = x",
    "m = None|def fn(x):| global m| if m is None: m = io.StringIO('abc')| m.read(x)",
    "import types|module = types.ModuleType('mine')|def fn(x): module.prev = x",
    "done = threading.Event()|def fn(x): done.set()",
]
LAZY = [
    "@functools.cache|def t(): return collections.defaultdict(list)|def fn(x): return t()[x]",
    "m = None|def fn(x):| global m| if m is None: m = Model()| return m(x)",
    "m = None|def fn(x):| global m| if x > 1:|  if not m: m = Model()|  return m(x)",
    "m = None|def get():| global m| if m is None: m = Model()| return m|def fn(x): return get()(x)",
    "m = None|def get(n):| global m| if m is not None: return m| m = [n]| return m|def fn(x): return get('a')[0] * x",
    "m = t = None|def fn(x):| global m, t| if m is None or t is None: m, t = Model(), {1: 2}| return m(t.get(x))",
    "m, ok = None, False|def load():| global m, ok| if not ok: m = Model(); ok = True|def fn(x): load(); return m(x)",
    "def fn(x):| global m| if 'm' not in globals(): m = Model()| return m(x)",
    "m, lock = None, threading.Lock()|def fn(x):| global m| if m is None:"
    "|  with lock:|   if m is None: m = Model()| m(x)",
    "Model.eval = lambda s: s|m = None|def fn(x):| global m| if m is None: m = Model().eval()| return m(x)",
    "import asyncio|m = None|async def load(): return Model()|async def go(x):| global m"
    "| if m is None: m = await load()| return m(x)|def fn(x): asyncio.run(go(x))",
    "got = {}|def fn(x):| if 'm' not in got: got['m'] = Model()| return got['m'](x)",
    "got = {'m': None}|def fn(x):| if got['m'] is None: got['m'] = Model()| return got['m'](x)",
    "got = []|def fn(x):| if not got: got.append(Model())| return got[0](x)",
    "t = {}|def fn(x):| if not t:|  for k in range(99): t[k] = k| return [t[j] for j in (x, 0)]",
    "def fn(x):| if not hasattr(fn, 'm'): fn.m = Model()| return fn.m(x)",
    "h = threading.local()|def fn(x):| m = getattr(h, 'm', None)| if m is None: m = h.m = Model()| return m(x)",
    "class A:| m = None| def load(self): self.m = Model()| def __call__(self, x):"
    "|  if self.m is None: self.load()|  return self.m(x)|fn = A()",
    "class A:| def __init__(self): self._m = None| @property| def m(self):"
    "|  if self._m is None: self._m = Model()|  return self._m| def __call__(self, x): return self.m(x)|fn = A()",
    "class A:| @functools.cached_property| def m(self): return Model()| def __call__(self, x): self.m(x)|fn = A()",
    "@functools.lru_cache(1)|def get(): return Model()|def fn(x): return get()(x)",
    "@functools.cache|def parts(x): return [x]|def fn(x): return parts(x) + parts(x + 1)",
]
READS = [
    "t = dict.fromkeys(range(9000), 1)|def fn(x):| n = t[x]| n += t.get(x, 0)| return divmod(n, len(t)), x in t",
    "t = {k: [k] for k in range(9000)}|def pick(table, k): return table[k]|def fn(x): return {'v': pick(t, x)}",
    "e = np.ones((1 << 9, 1 << 8))|def fn(x):| v = e[[x, 0]].mean(0)| v /= 2| return np.dot(e, v) + np.tanh(e) @ v",
    "import array|t = array.array('d', range(99_000))|def fn(x): return t[x]",
    "class A:| def __call__(self, x): return self.t[x]|fn = A()|fn.t = [0] * 9000",
    "t = list(range(9000))|def fn(x):| out = []| out.append(t[x])| return out, random.choice(t)",
    "import re, pathlib, decimal|a = re.compile('a'), pathlib.Path('a'), decimal.Decimal(1), np.dtype('i1'), np.add"
    "|def fn(x): return a[0].sub('', str(a[1] / 'b'))",
]


@pytest.mark.parametrize("text", CHANGES)
def test_state_is_noticed_wherever_it_is_kept(text):
    assert "the result is wrong" in state_warning(answers(text))


@pytest.mark.parametrize("text", DRAWS)
def test_a_captured_generator_is_named_as_one(text):
    assert "the workers draw the same numbers" in state_warning(answers(text))


@pytest.mark.parametrize("text", DOUBTS)
def test_a_doubt_has_a_reason_and_no_warning(text):
    state = answers(text)
    assert state_reason(state).startswith("the function may change ")
    assert state_warning(state) is None


@pytest.mark.parametrize("text", LAZY + READS)
def test_loading_once_and_reading_are_known_to_be_no_change_even_after_a_failure(text):
    assert answers(text, failed=True) is None


@pytest.mark.parametrize("text", READS)
def test_what_is_large_and_only_read_is_not_copied_or_hashed(text, monkeypatch):
    monkeypatch.delattr("parmap.introspect.snapshots.walk")
    watch = StateWatch({"function": define(script(text))})
    assert watch.changed() is None
    assert sum(len(watched.before) for watched in watch._watched) < 500


@pytest.mark.parametrize(
    "text",
    [
        "on = False|def fn(x):| global on| on = not on",
        "class A:| def __call__(self, x): self.on = not self.on|fn = A()|fn.on = False",
        "s = []|def flip(stack): stack.pop() if stack else stack.append(1)|def fn(x): flip(s)",
        "a = np.zeros(2, bool)|def fn(x): np.logical_not(a, a)",
    ],
)
def test_a_failed_call_may_have_put_the_state_back(text):
    assert answers(text, (1, 2)) is None
    assert answers(text, (1, 2), failed=True) == UNCHECKED


def test_what_was_loaded_is_watched_from_then_on():
    fn = define(script("m = None|def fn(x):| global m| if m is None: m = [0]| list.__imul__(m, x)"))
    watch = StateWatch({"function": fn})
    fn(1)
    assert watch.changed() is None
    fn(2)
    assert watch.changed() == "fn → global 'm'"


@pytest.mark.parametrize(("value", "state"), [("str(x)", "os.environ → PREV"), ("'false'", None)])
def test_the_environment_is_state_if_it_gets_something_of_a_row(monkeypatch, value, state):
    monkeypatch.setenv("PREV", "")
    assert answers(f"import os|def fn(x): os.environ['PREV'] = {value}") == state


@pytest.mark.parametrize(
    "text",
    [
        "from os import environ as E|def fn(x): E['PREV'] = str(x)",
        "import os|def fn(x): os.environ['PREV'] += 'a'; return os.getenv('PREV')",
        "import os|def fn(x):| if x == 2: os.environ['PREV'] = 'on'| return os.environ.get('PREV')",
        "import string|def fn(x): string.prev = x",
    ],
)
def test_state_is_noticed_in_the_environment_and_on_a_library(monkeypatch, text):
    monkeypatch.setenv("PREV", "")
    monkeypatch.setattr("string.prev", None, raising=False)
    assert "prev" in answers(text).lower()


def test_to_extend_the_import_path_is_no_state(monkeypatch):
    monkeypatch.syspath_prepend("nowhere")
    assert answers("import sys|def fn(x):| if 'lib' not in sys.path: sys.path.append('lib')", failed=True) is None


def test_what_takes_too_long_to_compare_is_a_doubt(monkeypatch):
    monkeypatch.setattr("parmap.introspect.state._FREE_SECONDS", -1e9)
    assert "takes too long to compare" in answers("t = [0] * 9000|def fn(x): itertools.chain(t)")


@pytest.mark.parametrize(("body", "has_state"), [("global prev; prev = x + prev", True), ("return prev", False)])
def test_a_module_that_a_call_imports_is_watched(tmp_path, monkeypatch, body, has_state):
    name = f"late_{has_state}"
    (tmp_path / f"{name}.py").write_text(f"prev = 0\ndef step(x):\n {body}")
    monkeypatch.syspath_prepend(tmp_path)
    assert bool(answers(f"def fn(x): __import__('late_' + '{has_state}').step(x)")) == has_state

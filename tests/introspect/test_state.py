import pytest

from parmap.introspect import StateWatch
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
        "model = None\ndef fn(x):\n    global model\n    model = model or [x]",
        "import io, tqdm\nbar = tqdm.tqdm(file=io.StringIO())\ndef fn(x): bar.update()",
        "import html.parser\nparser = html.parser.HTMLParser()\ndef fn(x): parser.feed('<a>\\n')",
        "import html.parser\nclass P(html.parser.HTMLParser): pass\nparser = P()\ndef fn(x): parser.feed('<a>\\n')",
    ],
)
def test_reading_caching_and_a_librarys_own_state_are_no_change(source):
    assert changed_by(source) is None

"""Which changes to a step's function a saved state refuses, warns of and accepts."""

import json
import sys
import warnings
from itertools import islice
from pathlib import Path

import pytest

from parmap import Dataset, IterableDataset, IterableDatasetDict
from tests.introspect.test_walker import define

OBJECT = "class A:\n def __call__(self, row): return {'m': row['n'] + EDIT}\nfn = A()"
HELPER = "def helper(n): return n + EDIT\ndef fn(row): return {'m': helper(row['n'])}"
SPLIT = "def fn(row, split): return {'m': row['n'] + EDIT}"


def build(source, edit):
    fn = define(source.replace("EDIT", str(edit)))
    if "yield" in source:
        return IterableDataset.from_generator(fn)
    splits = IterableDatasetDict(train=Dataset.from_dict({"n": range(4)}).to_iterable_dataset())
    return splits.map(fn, with_split="split" in source)["train"]


def state_of(stream):
    list(islice(stream, 2))
    return json.loads(json.dumps(stream.state_dict()))


def rest(stream, state):
    with warnings.catch_warnings(action="error"):
        stream.load_state_dict(state)
    return [row["n"] for row in stream]


@pytest.mark.parametrize(
    "source",
    [
        *(OBJECT, HELPER, SPLIT),
        "def fEDIT(row, split): return row\nfn = fEDIT",
        "class A:\n def go(self, row): return self.add()\n def add(self): return {'m': EDIT}\nfn = A().go",
        "import functools\nfn = functools.partial(lambda row, f: f(row), f=lambda row: {'m': EDIT})",
        "def make(n): return {'n': n, 'm': EDIT}\ndef fn(): yield from map(make, range(4))",
    ],
)
def test_changed_code_is_refused_wherever_the_function_reaches_it(source):
    state = state_of(build(source, 1))
    assert rest(build(source, 1), state) == [2, 3]
    with pytest.raises(ValueError, match=r"the code of the function in step \d.* has changed, in "):
        build(source, 2).load_state_dict(state)


def test_the_advice_for_a_harmless_edit_works():
    state = state_of(build(HELPER, 1))
    with pytest.raises(ValueError, match="in helper") as caught:
        build(HELPER, 2).load_state_dict(state)
    exec(str(caught.value).split("`")[1])
    assert rest(build(HELPER, 2), state) == [2, 3]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("class A:\n def __call__(self, row): return {'m': self.factor}\nfn = A()\nfn.factor = EDIT", "factor"),
        ("LOG = 'runs/EDIT'\ndef helper(): return LOG\ndef fn(row): return {'m': helper()}", "LOG"),
        ("class A:\n def __call__(self, row): return row\n def unused(self): return EDIT\nfn = A()", "A.unused"),
        ("def a(): pass\ndef b(): pass\nALL = [a, b][:EDIT]\ndef fn(row): return {'m': len(ALL)}", "b"),
    ],
)
def test_a_changed_setting_is_named_in_a_warning_and_the_position_is_kept(source, name):
    stream = build(source, 2)
    with pytest.warns(RuntimeWarning, match=rf"saved \({name}\)"):
        stream.load_state_dict(state_of(build(source, 1)))
    assert [row["n"] for row in stream] == [2, 3]


@pytest.mark.parametrize(
    "source",
    [
        "class A:\n calls = EDIT\n def __call__(self, row):\n  self.calls += 1\n  return row\nfn = A()",
        "calls = EDIT\ndef count():\n global calls\n calls += 1\ndef fn(row): return count() or row",
        "def helper(nameEDIT): return nameEDIT  # EDIT\ndef fn(row): return helper(row)",
    ],
)
def test_a_counter_a_comment_and_a_renamed_variable_are_accepted_in_silence(source):
    assert rest(build(source, 2), state_of(build(source, 1))) == [2, 3]


def test_a_newer_library_is_accepted(monkeypatch):
    source = "import numpy\ndef fn(row): return {'m': int(numpy.sum(row['n']))}"
    state = state_of(build(source, 1))
    monkeypatch.setattr("numpy.__version__", "99")
    assert rest(build(source, 1), state) == [2, 3]


def test_a_stored_state_of_version_2_opens():
    state = json.loads(Path(__file__).with_name("state-v2.json").read_text())
    assert rest(build(OBJECT, 1), state) == [2, 3]
    if state["python"] == sys.implementation.cache_tag:
        assert state == state_of(build(OBJECT, 1))

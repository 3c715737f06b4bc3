"""Whatever a function remembers, a rerun after a failure and a cached result give the rows of a plain loop."""

import itertools
import warnings

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import parmap
from parmap import Dataset
from parmap.execution.guards import preserved_generators
from tests.introspect.test_walker import define

ROWS = 40
# Where the state is kept: what makes it, and the expression that holds it.
PLACES = {
    "global": ("s = {first}", "global s", "s"),
    "cell": (
        "def make():\n s = {first}\n def read(): return s\n return read.__closure__[0]\nc = make()",
        "",
        "c.cell_contents",
    ),
    "attribute": ("class A: pass\na = A()\na.s = {first}", "", "a.s"),
    "class": ("class A: s = {first}", "", "A.s"),
    "function": ("def g(): pass\ng.s = {first}", "", "g.s"),
    "default": ("def g(d={{'s': {first}}}): return d", "", "g()['s']"),
    "long list": ("big = [{first}] * 5000", "", "big[4321]"),
    "nested": ("big = {{k: [{first}] for k in range(300)}}", "", "big[299][0]"),
    "cached": ("@functools.cache\ndef g(): return [{first}]", "", "g()[0]"),
}
# Its first value, and its next one from `S` and the row's number.
UPDATES = {
    "heading": ("''", "S = str(n) if n % 10 == 3 else S"),
    "toggle": ("False", "S = not S"),
    "cycle": ("0", "S = (S + 1) % 3"),
    "first row": ("None", "if S is None: S = n"),
    "previous": ("None", "S = n if n % 4 else None"),
    "flag": ("False", "if n == 7: S = True"),
    "history": ("()", "S = (*S[-1:], n)"),
}
OTHERS = [
    ("rng = random.Random(0)", "out = rng.random()"),
    ("rng = numpy.random.default_rng(0)", "out = rng.random()"),
    ("ids = iter(range(999))", "out = next(ids)"),
    ("big = bytearray(1 << 18)", "big[-1] ^= 1; out = big[-1]"),
    ("big = numpy.zeros(1 << 15)", "big[-1] += n; out = big[-1]"),
    ("text = io.StringIO('abc' * 99)", "out = text.read(1)"),
]
STATEFUL = [
    (make.format(first=first), f"{declare}\n old = {name}\n {update.replace('S', name)}\n out = old, {name}")
    for (make, declare, name), (first, update) in itertools.product(PLACES.values(), UPDATES.values())
]
LAZY = ("model = None", "global model\n if model is None: model = str.upper\n out = model(str(n))")
STATELESS = [
    LAZY,
    ("@functools.lru_cache\ndef g(n): return [n]", "out = g(n % 5)"),
    ("big = dict.fromkeys(range(9000), 'a')", "out = big[n]"),
]


@pytest.fixture
def run(tmp_path):
    """Run a script's map anew, as a new process would. The failure comes before or after the state is changed."""
    dataset, marker = Dataset.from_dict({"n": range(ROWS)}), tmp_path / "fails"

    def run(case, *, salt=0, fails_at=None, is_late=True, **keywords):
        fail = f"if os.access(f'{marker}{{n}}', os.F_OK): raise OSError({salt})"
        body = [case[1], fail] if is_late else [fail, case[1]]
        source = f"import functools, io, os, random, numpy\n{case[0]}\ndef fn(row):\n n = row['n']\n "
        source += "\n ".join([*body, "return {'out': repr(out)}"])
        plain = [row["out"] for row in map(define(source), dataset)]
        if fails_at is not None:
            (flag := tmp_path / f"fails{fails_at}").touch()
            with pytest.raises(OSError, match=f"^{salt}"):
                dataset.map(define(source), load_from_cache_file=True)
            flag.unlink()
        return dataset.map(define(source), load_from_cache_file=True, **keywords), plain

    return run


SALTS = itertools.count()
CASES = st.sampled_from(STATEFUL) | st.sampled_from(OTHERS + STATELESS)


@settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(CASES, st.integers(0, ROWS - 1), st.booleans())
def test_a_rerun_after_a_failure_gives_the_rows_of_a_plain_loop(run, case, fails_at, is_late):
    out, plain = run(case, salt=next(SALTS), fails_at=fails_at, is_late=is_late)
    assert list(out["out"]) == plain
    if case in STATELESS and fails_at:
        assert f"resumed: {fails_at} row" in " ".join(out.report.reasons)


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(CASES)
def test_a_result_of_two_workers_is_served_to_one_only_if_it_is_that_of_a_plain_loop(run, case):
    salt = next(SALTS)
    with warnings.catch_warnings(action="ignore"):
        run(case, salt=salt, num_proc=2)
    out, plain = run(case, salt=salt)
    assert list(out["out"]) == plain
    assert out.report.cached or case not in STATELESS


def test_the_report_says_why_a_rerun_starts_from_the_first_row(run):
    out, _ = run(STATEFUL[0], fails_at=25)
    assert "the function changes fn → global 's'" in " ".join(out.report.reasons)


def test_a_failed_call_that_puts_the_state_back_is_not_resumed_from(run):
    out, plain = run(("on = False", "global on\n on = not on\n out = on"), fails_at=1)
    assert list(out["out"]) == plain
    assert "may change something that the failed call put back" in " ".join(out.report.reasons)


@pytest.mark.parametrize(
    "case",
    [
        ("random.seed(0)", "out = random.random()"),
        ("from random import choice\nrandom.seed(0)", "out = choice(range(999))"),
        ("numpy.random.seed(0)", "out = numpy.random.rand()"),
    ],
)
def test_a_run_without_workers_draws_from_the_seeded_global_generator_like_a_plain_loop(run, case):
    with preserved_generators():
        out, plain = run(case, fails_at=25)
    assert list(out["out"]) == plain
    assert "which seed= would set for each row" in out.report.reasons[-1]


@pytest.mark.parametrize("way", ["map", "imap", "stream"])
def test_workers_that_draw_the_same_numbers_get_a_warning(way):
    fn = define("import random\nrng = random.Random(0)\ndef fn(row): return {'x': rng.random()}")
    dataset = Dataset.from_dict({"n": range(ROWS)})
    with pytest.warns(Warning, match="global 'rng'.*the workers draw the same numbers"):
        if way == "map":
            dataset.map(fn, num_proc=2)
        else:
            list(
                parmap.imap(fn, dataset, num_proc=2)
                if way == "imap"
                else dataset.to_iterable_dataset().map(fn, num_proc=2)
            )

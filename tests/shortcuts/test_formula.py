"""A formula gives what calling the function gives: the same values, types and errors."""

import argparse
import collections
import functools
import itertools
import math
import os
import re
import sqlite3
import sys
import tracemalloc
import types
import warnings
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import ClassLabel, Dataset, Features, Json, List, SerializationError, Value
from parmap.shortcuts.formula import numbers
from parmap.shortcuts.formula.values import NeedsCallsError

ROWS = [
    {"n": 3, "x": 0.5, "ok": True, "text": " Café AU lait ", "maybe": None, "ids": [1, 2], "meta": {"lang": "fr"}},
    {"n": -7, "x": -2.25, "ok": False, "text": "ÉTÉ", "maybe": "a b", "ids": [3], "meta": {"lang": "en"}},
    {"n": 12, "x": 8.0, "ok": True, "text": "the end.", "maybe": "", "ids": [4, 5, 6], "meta": {"lang": None}},
    {"n": 1, "x": 1e-3, "ok": False, "text": "x", "maybe": "ΟΔΟΣ", "ids": [7], "meta": {"lang": "en"}},
]
LEAST = 2
LANGUAGES = {"en", "de"}
NUMBER_OF = {"en": 0, "fr": 1, None: -1}
ARGS = argparse.Namespace(least=4, names=["x", "ÉTÉ"])
SETTINGS = {"prefix": "Q: "}


def always_called():
    return mock.patch.dict(os.environ, PARMAP_SHORTCUTS="0")


def outcome(dataset, operation, function, **keywords):
    """All that a user can see of a result. `repr` tells 1 from 1.0 and True, and equates NaNs."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = getattr(dataset, operation)(function, **keywords)
        except Exception as error:
            return repr(error), getattr(error, "__notes__", None)
    return repr(result.to_list()), list(result.features.items()), result.report.errors, [str(w.message) for w in caught]


def assert_as_if_called(dataset, operation, function, **keywords):
    with always_called():
        expected = outcome(dataset, operation, function, **keywords)
    assert outcome(dataset, operation, function, **keywords) == expected


def needs_no_worker(result):
    return any(reason.startswith("no worker was started") for reason in result.report.reasons)


def edit_and_return(row):
    row["text"] = row["text"].strip()
    row["n"] += 1
    row["size"] = len(row["text"])
    return row


def fill_a_dict(row):
    out = alias = {}
    if row["n"] > 2:
        alias["kind"] = "large"
    elif row["n"] < 0:
        out["kind"] = "negative"
    else:
        out["kind"] = None
    return out


def return_early(row):
    text = row["maybe"]
    if text is None:
        return False
    return len(text.split()) > 1 and text.split()[0] != text.split()[-1]


class Longer:
    def __init__(self, least):
        self.least = least

    def __call__(self, row):
        return len(row["text"]) > self.least


def closure(least):
    return lambda row: row["n"] >= least


MAPS = [
    lambda row: row,
    lambda row: {"y": row["n"] * 2 + 1, "z": row["n"] / 4 - row["x"], "m": row["n"] % 5, "d": row["n"] // -2},
    lambda row: {"n": -row["n"], "x": abs(row["x"]), "ok": not row["ok"], "sum": row["ok"] + row["ok"]},
    lambda row: {"low": row["text"].lower(), "up": row["text"].upper(), "title": row["text"].strip().title()},
    lambda row: {"text": SETTINGS["prefix"] + row["text"][:4], "last": row["text"][-1], "back": row["text"][::-1]},
    lambda row: {"prompt": f"{row['text']} has {len(row['ids'])} ids, {row['x']} and {row['maybe']}"},
    lambda row: {"label": NUMBER_OF[row["meta"]["lang"]], "or": NUMBER_OF.get(row["text"], "none")},
    lambda row: {"first": row["ids"][0], "last": row["ids"][-1], "lang": row["meta"]["lang"]},
    lambda row: {"maybe": (row["maybe"] or "nothing").lower(), "least": min(row["n"], LEAST), "most": max(row["x"], 1)},
    lambda row: {"a": int(row["x"]), "b": float(row["n"]), "c": str(row["n"]), "d": bool(row["ids"]), "e": 1},
    lambda row: {
        "got": row.get("n"),
        "default": row.get("nothing", 5),
        "has": "n" in row,
        "words": len(row["text"].split()),
    },
    lambda row: {**row, "n": 0 if row["n"] < 0 else row["n"]},
    lambda row: {"mixed": row["n"] if row["ok"] else row["x"]},
    eval("lambda row: {" + ", ".join(f"'n{i}': row['n'] + {i}" for i in range(20)) + "}"),
    edit_and_return,
    fill_a_dict,
]
FILTERS = [
    lambda row: len(row["text"]) > LEAST,
    lambda row: 0 < row["n"] <= 3 or row["x"] == 8,
    lambda row: row["meta"]["lang"] in LANGUAGES and row["ok"] is False,
    lambda row: row["meta"]["lang"] == "en",
    lambda row: row["maybe"] is not None and len(row["maybe"]) > 0,
    lambda row: row["maybe"],
    lambda row: row["text"] not in ARGS.names and len(row["text"]) >= ARGS.least,
    lambda row: "AU" in row["text"] or row["text"].endswith((".", "!")),
    lambda row: (row["n"] > 0) & (row["x"] < 1),
    lambda row, least=5: row["n"] > least,
    functools.partial(lambda least, row, *, most: least < row["n"] < most, 0, most=5),
    return_early,
    Longer(3),
    closure(2),
]


@pytest.fixture
def dataset():
    return Dataset.from_list(ROWS)


@pytest.mark.parametrize("function", MAPS)
def test_a_simple_map_needs_no_worker_and_gives_the_rows_of_a_plain_loop(dataset, function):
    result = dataset.map(function, num_proc=2)
    assert needs_no_worker(result)
    assert result.to_list() == [row | function(dict(row)) for row in ROWS]
    assert_as_if_called(dataset, "map", function)
    assert_as_if_called(dataset, "map", function, remove_columns=["n", "text"])


@pytest.mark.parametrize("function", FILTERS)
def test_a_simple_filter_needs_no_worker_and_keeps_the_rows_of_a_plain_loop(dataset, function):
    result = dataset.filter(function, num_proc=2)
    assert needs_no_worker(result)
    assert 0 < len(result) < len(ROWS)
    assert result.to_list() == list(filter(function, ROWS))


def test_columns_positions_and_keywords_reach_a_formula(dataset):
    def function(n, text, index, *, factor):
        return {"y": (n if text.islower() else index) * factor}

    keywords = {"input_columns": ["n", "text"], "with_indices": True, "fn_kwargs": {"factor": 10}}
    result = dataset.map(function, num_proc=2, **keywords)
    assert needs_no_worker(result)
    assert result["y"] == [0, 10, 120, 10]


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (lambda row, missing: row, {}),
        (lambda row: row, {"fn_kwargs": {"unknown": 1}}),
        (lambda row: row, {"fn_kwargs": {"row": 1}}),
        (lambda row: row, {"with_indices": True}),
        (lambda row, a, /: row, {"fn_kwargs": {"a": 1}}),
        (lambda row: {"y": row["nothing"]}, {}),
        (lambda row: {"y": not_defined}, {}),  # noqa: F821
        (lambda row: {1: 2}, {}),
        (lambda row: row["n"], {}),
        (lambda row: None, {"remove_columns": "n"}),
        (lambda row: {"y": 1 / (row["n"] - 12)}, {}),
        (lambda row: {"y": 1 / (row["n"] - 12)}, {"on_error": "skip"}),
        (lambda row: {"y": len(row["maybe"])}, {}),
        (lambda row: {"y": row["ids"][1]}, {}),
        (lambda row: {"y": row["n"] * 2**62}, {}),
        (lambda row: {"y": row["text"] + "\ud800"}, {}),
        (lambda row: {"a": 1} if row["ok"] else {"b": 2}, {}),
        (lambda row: {"a": 1, "b": 2} if row["ok"] else {"b": 2, "a": 1}, {}),
        (lambda row: {"y": row["text"] if row["ok"] else 1}, {}),
        (lambda row: {"y": row["text"] if row["ok"] else 1}, {"on_mixed_types": None}),
        (lambda row: {"input_ids": row["n"] + 1, "attention_mask": 1}, {}),
    ],
)
def test_faults_and_odd_results_are_those_of_real_calls(dataset, function, keywords):
    assert_as_if_called(dataset, "map", function, **keywords)


FEATURES = [Value(name) for name in ("int8", "uint8", "float32", "float64", "bool", "string", "large_string")]
FEATURES += [ClassLabel(names=["a", "b"]), Json(), List(Value("int64"))]


@pytest.mark.parametrize("feature", FEATURES, ids=str)
@pytest.mark.parametrize("expression", ["n % 2", "n * 100", "x", "x / 3", "ok", "text.lower()", "'a' if ok else 'b'"])
def test_overwritten_and_declared_columns_get_the_features_of_real_calls(dataset, feature, expression):
    function = eval(f"lambda n, x, ok, text: {{'y': {expression}}}")
    features = Features({**dataset.features, "y": feature})
    keywords = {"input_columns": ["n", "x", "ok", "text"]}
    assert_as_if_called(dataset, "map", function, features=features, **keywords)
    assert_as_if_called(Dataset.from_list([row | {"y": None} for row in ROWS], features), "map", function, **keywords)


def test_a_json_column_is_seen_decoded():
    dataset = Dataset.from_dict({"j": ["ab", [1, 2, 3]]}, Features({"j": Json()}))
    assert dataset.map(lambda row: {"size": len(row["j"])})["size"] == [2, 3]


def test_code_of_captured_objects_is_run_for_each_row(dataset):
    class Counter:
        calls = 0

        @property
        def next(self):
            self.calls += 1
            return self.calls

    class Odd(set):
        def __contains__(self, number):
            return number % 2 == 1

    counter, odd, seen = Counter(), Odd(), collections.defaultdict(lambda: len(seen))
    assert dataset.map(lambda row: {"y": counter.next})["y"] == [1, 2, 3, 4]
    assert dataset.map(lambda row: {"y": row["n"] in odd})["y"] == [True, True, False, True]
    assert dataset.map(lambda row: {"y": seen[row["ok"]]})["y"] == [0, 1, 0, 1]


class Proxy:
    """Claims to be the function that it wraps, as the decorators of wrapt do."""

    def __init__(self, inner, around):
        self._inner, self._around = inner, around

    __class__ = property(lambda self: type(self._inner))

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def __call__(self, *arguments):
        return self._around(self._inner, *arguments)


def test_a_proxy_is_called_and_gets_the_whole_row(dataset):
    function = Proxy(lambda row: row["n"] > 0, lambda inner, row: row.get("maybe") is not None and inner(row))
    assert dataset.filter(function)["n"] == [12, 1]


def test_a_captured_nan_is_found_in_a_list_as_python_finds_it(dataset):
    numbers_of, wanted = {True: math.nan, False: 1.0}, [math.nan]
    assert dataset.filter(lambda row: numbers_of[row["ok"]] in wanted)["n"] == [3, 12]


def test_what_workers_would_refuse_is_refused_in_a_short_job_too(dataset):
    settings_ = types.SimpleNamespace(least=1, connection=sqlite3.connect(":memory:"))
    with pytest.raises(SerializationError, match="connection"):
        dataset.filter(lambda row: row["n"] > settings_.least, num_proc=2)
    settings_.connection.close()


DOCUMENTS = ["x" * 100_000]


@pytest.mark.parametrize(
    "function",
    [
        lambda row: len(DOCUMENTS[row["k"]].upper()),
        lambda row: len(DOCUMENTS[0] + row["text"]),
        lambda row: len(DOCUMENTS[0].replace("y", row["text"])),
        lambda row: len(row["text"].replace("a", DOCUMENTS[0][:5000])),
    ],
)
def test_large_captured_text_is_not_copied_for_a_whole_strip(function):
    dataset = Dataset.from_dict({"k": [0] * 1000, "text": ["a" * 20] * 1000})
    tracemalloc.start()
    try:
        assert len(dataset.filter(function)) == 1000
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_a_captured_array_is_not_taken_for_a_column(dataset):
    weights, names = np.arange(4), ["a", "b", "c", "d"]
    assert dataset.map(lambda row: {"y": weights * row["n"]})[0]["y"] == [0, 3, 6, 9]
    assert dataset.map(lambda row: {"y": names})[0]["y"] == names


def test_a_builtin_that_the_user_replaced_is_the_users(dataset):
    function = eval("lambda row: {'y': len(row['text'])}", {"len": lambda _: -1})
    assert dataset.map(function)["y"] == [-1] * 4


def test_each_map_reads_the_globals_anew(dataset):
    space = {"config": types.SimpleNamespace(least=0)}
    function = eval("lambda row: row['n'] > config.least", space)
    assert len(dataset.filter(function)) == 3
    space["config"].least = 5
    assert len(dataset.filter(function)) == 1


def test_a_debugger_sees_each_call(dataset):
    function, calls, before = MAPS[1], [], sys.gettrace()
    sys.settrace(lambda frame, *_: calls.append(1) if frame.f_code is function.__code__ else None)
    try:
        dataset.map(function)
    finally:
        sys.settrace(before)
    assert len(calls) == len(ROWS)


def test_the_report_names_workers_only_if_they_started(dataset):
    with always_called():
        started = dataset.map(MAPS[1], num_proc=2)
    unstarted = dataset.map(MAPS[1], num_proc=2)
    assert (needs_no_worker(started), started.report.num_proc) == (False, 2)
    assert (needs_no_worker(unstarted), unstarted.report.num_proc) == (True, 0)


@pytest.mark.parametrize(
    "keywords", [{"backend": "multiprocessing"}, {"backend": "loky"}, {"start_method": "fork"}, {"timeout": 60}]
)
def test_workers_that_were_chosen_are_started(dataset, keywords):
    result = dataset.map(MAPS[3], num_proc=2, **keywords)
    assert not needs_no_worker(result)
    assert result["low"] == [row["text"].lower() for row in ROWS]


@pytest.mark.filterwarnings("ignore:Skipped 1 row")
def test_workers_take_over_where_a_row_needs_a_real_call():
    dataset = Dataset.from_dict({"n": list(range(100_000))})
    with pytest.raises(ZeroDivisionError) as raised:
        dataset.map(lambda row: {"y": 1 // (row["n"] - 70_000)}, num_proc=2)
    assert "row 70,000" in raised.value.__notes__[0]
    assert raised.value.__cause__ is not None
    result = dataset.map(lambda row: {"y": 10**6 // (row["n"] - 70_000)}, num_proc=2, on_error="skip")
    assert [error.index for error in result.report.errors] == [70_000]
    assert result["y"] == [10**6 // (n - 70_000) for n in range(100_000) if n != 70_000]


def test_a_result_without_the_inputs_columns_does_not_depend_on_its_file(tmp_path):
    path, table = tmp_path / "input.arrow", pa.table({"text": ["first", "second"]})
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)
    with mock.patch("parmap.config.is_caching_enabled", return_value=False):
        result = Dataset.from_file(str(path)).map(lambda row: {"copy": row["text"]}, remove_columns="text")
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert result["copy"] == ["first", "second"]


def test_a_formulas_result_is_cached(dataset, cache_dir):
    first, second = (dataset.map(MAPS[3], num_proc=2, load_from_cache_file=True) for _ in range(2))
    assert needs_no_worker(first)
    assert second.report.cached
    assert second.to_list() == first.to_list()


@pytest.mark.parametrize("method", ["lower", "upper"])
def test_the_case_of_every_character_is_pythons(method):
    characters = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
    cased = [c for c in characters if getattr(c, method)() != c or c.isascii()]
    function = eval(f"lambda row: {{'y': row['text'].{method}()}}")
    # One odd character sends all the texts beside it to Python's method, so the chunks here are short.
    for start in range(0, len(cased), 4):
        texts = [f"aB{character} {character}é".ljust(60) for character in cased[start : start + 4]]
        assert Dataset.from_dict({"text": texts}).map(function)["y"] == [getattr(text, method)() for text in texts]


@given(
    st.lists(st.text("a\0é日😀", max_size=90) | st.text("ab", max_size=9), min_size=1, max_size=40), st.integers(0, 3)
)
def test_lengths_count_characters(texts, skipped):
    dataset = Dataset.from_dict({"text": ["é"] * skipped + texts}).skip(skipped)
    assert dataset.map(lambda row: {"y": len(row["text"])})["y"] == list(map(len, texts))


EDGES = [0, 1, -1, 2, 7, 2**31, 2**53, 2**53 + 1, -(2**53) - 1, 2**62, 2**63 - 1, -(2**63)]


@pytest.mark.parametrize("symbol", [*numbers.ARITHMETIC, *numbers.COMPARISONS])
def test_an_operator_gives_pythons_answer_or_none_at_the_edges_of_numbers(symbol):
    operation = numbers.arithmetic if symbol in numbers.ARITHMETIC else numbers.compare
    values = [*EDGES, -7, True, False, 0.0, -0.0, 0.1, 2.0**53, 2.0**63, -1e308, math.inf, math.nan]
    answered = 0
    for a, b in itertools.product(values, repeat=2):
        for operands in ((np.array([a]), np.array([b])), (a, np.array([b])), (np.array([a]), b)):
            try:
                with np.errstate(all="ignore"):
                    [answer] = operation(symbol, *operands).tolist()
            except (NeedsCallsError, TypeError):
                continue
            assert repr(answer) == repr(eval(f"a {symbol} b", {"a": a, "b": b})), (a, b)
            answered += 1
    assert answered > len(values) ** 2 / 2


integers = st.integers(-9, 9) | st.sampled_from(EDGES)
floats = st.sampled_from([0.0, -0.0, 0.1, 2.5, -3.0, 2.0**53, 2.0**63, 1e308, math.inf, math.nan])
texts = st.text("aAbZ 1.\0éÉßİΣ\u00a0\u2003日😀", max_size=5)
COLUMNS = {
    "i": (pa.int64(), integers),
    "j": (pa.int8(), st.integers(-128, 127)),
    "u": (pa.uint64(), st.sampled_from([0, 3, 2**63 - 1, 2**63])),
    "f": (pa.float64(), floats),
    "g": (pa.float32(), st.floats(width=32)),
    "b": (pa.bool_(), st.booleans()),
    "s": (pa.string(), texts),
    "t": (pa.large_string(), texts),
    "m": (pa.string(), st.none() | texts),
    "k": (pa.int32(), st.none() | st.integers(-2, 2)),
    "l": (pa.list_(pa.string()), st.none() | st.lists(st.none() | texts, max_size=3)),
    "d": (pa.struct({"v": pa.int64()}), st.none() | st.fixed_dictionaries({"v": st.none() | integers})),
}
NUMBERS = [*(f"row['{name}']" for name in "ijufgbijfk"), "row['d']['v']", "len(row['l'])", "index"]
NUMBERS += ["0", "1", "-3", "2.5", "True", "9007199254740993", "9007199254740992.0", "4611686018427387904"]
TEXTS = [*(f"row['{name}']" for name in "ststm"), "row['l'][0]", "row['l'][-1]", "''", "'a'", "'É'", "'a b'"]
FORMS = {
    "N": [f"(N {symbol} N)" for symbol in ("+", "-", "*", "/", "//", "%", "&", "|", "^", "or", "and")]
    + ["(-N)", "abs(N)", "int(N)", "float(N)", "min(N, N)", "max(N, N)", "len(T)", "len(T.split())", "T.count(T)"]
    + ["B", "(N if B else N)", "{0: 5, 'a': 1.5}.get(A, N)", "TABLE.get(A, N)", "int(T)"],
    "T": [f"T.{method}()" for method in ("lower", "upper", "strip", "title", "casefold")]
    + ["(T + T)", "T[1:]", "T[:-2]", "T[0]", "T.replace(T, T)", "T.split('a')[0]", "str(A)", 'f"{A}-{A}"']
    + ["(T or T)", "(T if B else T)", "max(T, T)"],
    "B": [f"({kind} {symbol} {kind})" for kind in "NT" for symbol in ("<", "<=", "==", "!=", ">", ">=")]
    + ["(A == A)", "(A is None)", "(A is not True)", "(not A)", "bool(A)", "(B and B)", "(B or B)", "(N < N <= N)"]
    + ["(T in T)", "(A not in TABLE)", "(A in (1, 'a', None))", "T.startswith(T)", "T.isalpha()", "bool(row['l'])"],
    "A": ["N", "T", "B", "N", "T", "None", "(A if A else A)"],
}
LEAVES = {"N": NUMBERS, "T": TEXTS, "B": ["row['b']"], "A": NUMBERS + TEXTS}


@st.composite
def expressions(draw, kind="A", depth=3):
    if depth == 0 or draw(st.integers(0, 4)) == 4:
        return f"({draw(st.sampled_from(LEAVES[kind]))})"
    form = draw(st.sampled_from(FORMS[kind]))
    # An f-string cannot hold another before Python 3.12.
    inner = 0 if form.startswith("f") and '"' in form else depth - 1
    parts = re.split(r"\b([NTBA])\b", form)
    return "".join(draw(expressions(part, inner)) if part in FORMS else part for part in parts)


@st.composite
def datasets(draw):
    count = draw(st.integers(2, 7))
    columns = {
        name: pa.array(draw(st.lists(values, min_size=count, max_size=count)), type_)
        for name, (type_, values) in COLUMNS.items()
    }
    table, cut = pa.table(columns), draw(st.integers(0, count))
    return Dataset(pa.concat_tables([table.slice(cut), table.slice(0, cut)]))


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@settings(max_examples=120)
@given(datasets(), st.lists(expressions(), min_size=4, max_size=4))
def test_any_expression_gives_what_calling_it_gives(dataset, sources):
    for source in sources:
        value = eval(f"lambda row, index: {source}", space := {"TABLE": {1: 2, "a": 3, None: 4.5}})
        good = []
        for row in dataset:
            try:
                value(row, len(good))
            except Exception:
                continue
            good.append(row)
        function = eval(f"lambda row, index: {{'y': {source}, 's': {source}}}", space)
        assert_as_if_called(dataset, "map", function, with_indices=True)
        if good:
            fit = Dataset.from_list(good, dataset.features)
            assert_as_if_called(fit, "map", function, with_indices=True)
            assert fit.filter(value, with_indices=True)["i"] == [r["i"] for i, r in enumerate(good) if value(r, i)]

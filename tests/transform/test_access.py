import functools

import pytest

from parmap.transform.access import Access, row_access


def writes(row):
    row["b"] = row["a"]
    row["c"] += 1
    return row


def rebinds(row):
    row = dict(row)
    return row["a"]


def deletes(row):
    del row["a"]


def hands_out(row):
    def inner():
        return row

    return list(inner())


def aliases(row):
    other = row
    return other["a"]


class Callable:
    def __call__(self, row):
        return row["a"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda row: row, Access(returns=True)),
        (lambda row: {"x": row["a"].lower() + row["b"][0]}, Access({"a", "b"})),
        (lambda row, index: index + row["a"], Access({"a"})),
        (lambda row: row.get("a") or row.get("b", 0), Access({"a", "b"})),
        (lambda row: any(word in row["a"] for word in "xy"), Access({"a"})),
        (lambda row: [row["a"] * n for n in range(2)], Access({"a"})),
        (writes, Access({"a", "c"}, writes=True, returns=True)),
        (Callable(), Access({"a"})),
        (Callable().__call__, Access({"a"})),
        (functools.partial(lambda first, row: first["x"] + row["a"], {}), Access({"a"})),
    ],
)
def test_literal_uses_of_the_row_are_found(function, expected):
    assert row_access(function) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda row: len(row),
        lambda row: {**row},
        lambda row: "a" in row,
        lambda row, key="a": row[key],
        lambda row, end="b": row["a" + end],
        lambda row, end="b": row.get("a" + end),
        lambda row: row["a" if row["b"] else "c"],
        lambda row: len(row if row["b"] else {}),
        lambda row: [key for key in row],  # noqa: C416
        lambda row: list(row for _ in "x"),  # noqa: C400
        lambda row: eval("row['a']"),
        lambda row: "{row[a]}".format(**locals()),
        lambda *arguments: arguments[0]["a"],
        rebinds,
        deletes,
        hands_out,
        aliases,
        len,
        dict,
    ],
)
def test_any_other_use_gets_the_whole_row(function):
    assert row_access(function) is None


SHARED = {}


@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda row: row, False),
        (lambda row: None, False),
        (writes, False),
        (lambda row: {"x": row["a"]}, True),
        (lambda row: SHARED, True),
        (lambda row: SHARED if row["a"] else None, True),
        (lambda row: SHARED or row, True),
    ],
)
def test_only_a_constant_or_the_row_is_known_to_need_no_copy(function, other):
    assert row_access(function).returns_other == other

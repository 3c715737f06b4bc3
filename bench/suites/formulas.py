"""everyday simple functions: as formulas, with a call for each row, and as the peers' own expressions"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bench.data import data_file, read_table
from bench.digest import digest
from bench.settings import Settings, Trial
from bench.systems.libraries import library, open_dataset, to_arrow, without_formulas
from bench.trial import Bench

_TITLES = {"The.": 0, "Of.": 1, "And the.": 2}


def _clean(row: dict[str, Any]) -> dict[str, Any]:
    row["question"] = row["question"].strip(".").replace(" of ", " in ")
    return row


_FILTERS: dict[str, Callable[[Any], Any]] = {
    "a range of lengths": lambda row: 500 < len(row["context"]) <= 1000,
    "a text equals": lambda row: row["title"] == "The.",
    "a text is in a dict": lambda row: row["title"] not in _TITLES,
    "a text holds a word": lambda row: "river" in row["context"],
    "a count of words": lambda row: len(row["context"].split()) > 100,
    "two conditions, one nested": lambda row: row["answers"]["answer_start"][0] < 200 and row["question"] != "",
}
_MAPS: dict[str, Callable[[Any], Any]] = {
    "arithmetic": lambda row: {"end": row["answers"]["answer_start"][0] + len(row["answers"]["text"][0])},
    "a label from a dict": lambda row: {"label": _TITLES.get(row["title"], -1)},
    "a prompt": lambda row: {"prompt": f"Title: {row['title']}\nQuestion: {row['question']}"},
    "a choice of texts": lambda row: {"size": "long" if len(row["question"]) > 60 else "short"},
    "cleaning in place": _clean,
    "upper case": lambda row: {"question": row["question"].upper()},
    "lower case, long texts": lambda row: {"lowered": row["context"].lower()},
}


def trials(settings: Settings) -> Iterator[Trial]:
    arguments = {"path": data_file(settings.folder, "squad", settings.rows(175_000))}
    for system, function in (("parmap", run), ("daft-expressions", run_daft), ("hf-arrow", run_hf)):
        yield Trial("formulas", system, function, arguments)


def _check(dataset: Any) -> str:
    return digest(to_arrow(dataset))


def run(bench: Bench, path: str) -> None:
    dataset = open_dataset(library("parmap"), path, bench)
    for operation, functions in (("filter", _FILTERS), ("map", _MAPS)):
        for name, function in functions.items():
            work = partial(getattr(dataset, operation), function, num_proc=bench.workers)
            bench.measure(work, _check, case=f"{operation}: {name}")
            with without_formulas():
                bench.measure(work, _check, case=f"{operation}: {name}", system="parmap-calls")


def run_daft(bench: Bench, path: str) -> None:
    import daft
    from daft import col, functions

    from bench.systems.daft_udfs import start

    start(bench.workers)
    frame = daft.from_arrow(read_table(path)).collect()
    context, title, question, answers = map(col, ("context", "title", "question", "answers"))
    first_start, label = answers["answer_start"][0], daft.lit(-1)
    for text, number in _TITLES.items():
        label = functions.when(title == text, number).otherwise(label)
    filters = {
        "a range of lengths": context.length().between(501, 1000),
        "a text equals": title == "The.",
        "a text is in a dict": ~title.is_in(list(_TITLES)),
        "a text holds a word": context.contains("river"),
        "a count of words": context.regexp_count(r"\S+") > 100,
        "two conditions, one nested": (first_start < 200) & (question != ""),
    }
    maps = {
        "arithmetic": {"end": first_start + answers["text"][0].length().cast(daft.DataType.int64())},
        "a label from a dict": {"label": label},
        "a prompt": {"prompt": functions.format("Title: {}\nQuestion: {}", title, question)},
        "a choice of texts": {"size": functions.when(question.length() > 60, "long").otherwise("short")},
        "cleaning in place": {"question": question.regexp_replace(r"^\.+|\.+$", "").replace(" of ", " in ")},
        "upper case": {"question": question.upper()},
        "lower case, long texts": {"lowered": context.lower()},
    }

    def collect(step: Any, expression: Any) -> Any:
        return step(expression).collect()

    for operation, step, expressions in (("filter", frame.where, filters), ("map", frame.with_columns, maps)):
        for name, expression in expressions.items():
            work = partial(collect, step, expression)
            bench.measure(work, lambda result: digest(result.to_arrow()), case=f"{operation}: {name}")


def run_hf(bench: Bench, path: str) -> None:
    """HF's advice for speed: batches as Arrow tables, and Arrow's own functions."""
    dataset = open_dataset(library("hf"), path, bench).with_format("arrow")
    titles, labels, length = pa.array(_TITLES), pa.array(_TITLES.values()), pc.utf8_length

    def first(batch: Any, field: str) -> Any:
        return pc.list_element(pc.struct_field(batch["answers"], field), 0)

    def between(values: Any, least: int, most: int) -> Any:
        return pc.and_(pc.greater_equal(values, least), pc.less_equal(values, most))

    filters: dict[str, Callable[[Any], Any]] = {
        "a range of lengths": lambda b: between(length(b["context"]), 501, 1000),
        "a text equals": lambda b: pc.equal(b["title"], "The."),
        "a text is in a dict": lambda b: pc.invert(pc.is_in(b["title"], titles)),
        "a text holds a word": lambda b: pc.match_substring(b["context"], "river"),
        "a count of words": lambda b: pc.greater(pc.list_value_length(pc.utf8_split_whitespace(b["context"])), 100),
        "two conditions, one nested": lambda b: pc.and_(
            pc.less(first(b, "answer_start"), 200), pc.not_equal(b["question"], "")
        ),
    }
    maps: dict[str, Callable[[Any], Any]] = {
        "arithmetic": lambda b: {"end": pc.add(first(b, "answer_start"), length(first(b, "text")))},
        "a label from a dict": lambda b: {"label": pc.fill_null(labels.take(pc.index_in(b["title"], titles)), -1)},
        "a prompt": lambda b: {
            "prompt": pc.binary_join_element_wise("Title: ", b["title"], "\nQuestion: ", b["question"], "")
        },
        "a choice of texts": lambda b: {"size": pc.if_else(pc.greater(length(b["question"]), 60), "long", "short")},
        "cleaning in place": lambda b: {
            "question": pc.replace_substring(pc.utf8_trim(b["question"], "."), " of ", " in ")
        },
        "upper case": lambda b: {"question": pc.utf8_upper(b["question"])},
        "lower case, long texts": lambda b: {"lowered": pc.utf8_lower(b["context"])},
    }

    def with_columns(function: Callable[[Any], Any], batch: Any) -> Any:
        return pa.table(dict(zip(batch.column_names, batch.columns, strict=True)) | function(batch))

    for system, num_proc in (("hf-arrow", None), ("hf-arrow, workers", bench.workers)):
        for name, function in filters.items():
            work = partial(dataset.filter, function, batched=True, num_proc=num_proc)
            bench.measure(work, _check, case=f"filter: {name}", system=system)
        for name, function in maps.items():
            work = partial(dataset.map, partial(with_columns, function), batched=True, num_proc=num_proc)
            bench.measure(work, _check, case=f"map: {name}", system=system)

"""everyday simple functions, computed as formulas and with a call for each row"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from bench.data import data_file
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
}


def trials(settings: Settings) -> Iterator[Trial]:
    yield Trial("formulas", "parmap", run, {"path": data_file(settings.folder, "squad", settings.rows(175_000))})


def _check(dataset: Any) -> str:
    from bench.digest import digest

    return digest(to_arrow(dataset))


def run(bench: Bench, path: str) -> None:
    dataset = open_dataset(library("parmap"), path, bench)
    for operation, functions in (("filter", _FILTERS), ("map", _MAPS)):
        for name, function in functions.items():
            work = partial(getattr(dataset, operation), function, num_proc=bench.workers)
            bench.measure(work, _check, case=f"{operation}: {name}")
            with without_formulas():
                bench.measure(work, _check, case=f"{operation}: {name}", system="parmap-calls")

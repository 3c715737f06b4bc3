"""first and later maps where workers are not forked from the caller, and a whole job, beside fork"""

import statistics
import time
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from bench.digest import digest
from bench.pipelines.inputs import input_file, model_folder
from bench.pipelines.jobs import PIPELINES
from bench.results import duration
from bench.settings import Settings, Trial
from bench.suites import pipelines
from bench.trial import Bench

_STARTS: dict[str, Any] = {
    "fork": {"start_method": "fork"},
    "spawn": {"start_method": "spawn"},
    "loky": {"backend": "loky"},
}
_ROWS = 200


def trials(settings: Settings) -> Iterator[Trial]:
    job = PIPELINES["pretraining"]
    assert job.model is not None
    model = model_folder(job.model)
    yield Trial("maps", "parmap", maps, {"model": model})
    path, sample = (input_file(settings.folder, job.input, rows) for rows in (settings.rows(job.rows), 2))
    for method in ("fork", "spawn"):
        arguments = {"path": path, "sample": sample, "model": model, "method": method}
        yield Trial("pretraining", "parmap", whole_job, arguments, {"PARMAP_START_METHOD": method})


def _one_import(*libraries: str) -> dict[str, str]:
    """Make the imports that a script pays for before its first map, and a worker that starts afresh pays for again."""
    began = time.perf_counter()
    for name in (*libraries, "parmap.loading", "transformers.models.auto.tokenization_auto"):
        import_module(name)
    return {"one import": duration(time.perf_counter() - began)}


def maps(bench: Bench, model: str) -> None:
    """The rows are so few that nearly all of a map is its start."""
    notes = _one_import("torch")
    import torch
    from transformers import AutoTokenizer, BatchEncoding

    import parmap

    tokenizer = AutoTokenizer.from_pretrained(model)
    dataset = parmap.Dataset.from_dict({"text": [f"row number {number}" for number in range(_ROWS)]})
    functions = {
        "a function that uses torch and transformers": lambda row: dict(
            BatchEncoding({"size": torch.tensor(len(row["text"])).item()})
        ),
        "a function that also captures a tokenizer": lambda row: tokenizer(row["text"]),
    }
    for index, (case, function) in enumerate(functions.items()):
        later = {}
        for name, options in _STARTS.items():
            runs = [
                bench.time(lambda: dataset.map(function, num_proc=bench.workers, **options))  # noqa: B023
                for _ in range(1 + bench.repeats)
            ]
            (first, *seconds), rows = [taken for taken, _ in runs], digest(runs[-1][1].with_format("arrow")[:])
            later[name] = statistics.median(seconds)
            if not index:
                bench.report([first], case="the first map", system=name, digest=rows, notes=notes)
            more = {} if name == "fork" else {"more than fork": f"{later[name] - later['fork']:+.3f} s"}
            bench.report(seconds, case=f"later maps of {case}", system=name, digest=rows, notes=more)


class _Renamed(Bench):
    """Gives the rows of another suite's trial the name of the start method."""

    label: str
    notes: dict[str, str]

    def report(self, seconds: list[float], **fields: Any) -> None:
        super().report(seconds, system=self.label, **fields, **({} if "case" in fields else {"notes": self.notes}))


def whole_job(bench: Bench, path: str, sample: str, model: str, method: str) -> None:
    renamed = _Renamed(**vars(bench))
    renamed.label, renamed.notes = method, _one_import()
    pipelines.run(renamed, path, sample, model)

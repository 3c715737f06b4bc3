"""a job with a costly step for each row, run again after 1% of the rows are appended, and after 1% are edited"""

import hashlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bench.digest import digest
from bench.pipelines.inputs import input_file
from bench.settings import Settings, Trial
from bench.systems.libraries import to_arrow
from bench.trial import Bench

Row = dict[str, Any]

_FILES = 20
_FACTORS, _TERMS = np.random.default_rng(0).integers(1, 1 << 31, (2, 128, 1), dtype=np.uint64)


def trials(settings: Settings) -> Iterator[Trial]:
    """`parmap` passes `incremental=True`. `parmap-plain` does not, and makes only the first run."""
    rows = settings.rows(4000)
    path = input_file(settings.folder, "documents.jsonl", rows + _hundredth(rows))
    for system in ("parmap", "parmap-plain", "hf"):
        if system in (settings.systems or [system]):
            yield Trial("first run", system, run, {"path": path, "rows": rows})


def _hundredth(rows: int) -> int:
    return max(1, rows // 100)


def run(bench: Bench, path: str, rows: int) -> None:
    """Each run is a process of its own, as when a user starts the script again. They share one cache."""
    folder = bench.scratch / "data"
    folder.mkdir()
    with open(path, "rb") as source:
        for number in range(_FILES):
            (folder / f"{number:02}.jsonl").write_bytes(b"".join(islice(source, rows // _FILES)))
        rest = source.read()

    def measure(case: str) -> None:
        command = [sys.executable, "-m", __name__, bench.system, str(folder), str(bench.workers)]
        seconds, found = json.loads(bench.time(lambda: subprocess.check_output(command))[1])
        bench.report([seconds], case=case, digest=found)

    measure("first run")
    if bench.system == "parmap-plain":
        return
    (folder / f"{_FILES}.jsonl").write_bytes(rest)
    measure("1% appended")
    chosen = set(np.random.default_rng(0).choice(rows, _hundredth(rows), replace=False).tolist())
    for file in folder.iterdir():
        documents = list(map(json.loads, file.read_bytes().splitlines()))
        if edited := [document for document in documents if document["id"] in chosen]:
            for document in edited:
                document["text"] += " It was corrected."
            file.write_bytes("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in documents).encode())
    measure("1% edited")
    measure("unchanged")


def _clean(row: Row) -> Row:
    return {"text": " ".join(row["text"].split())}


def _is_long(row: Row) -> bool:
    return len(row["text"].split()) >= 10


def _signature(row: Row) -> Row:
    """MinHash with 128 permutations, over every five characters."""
    text = row["text"].lower()
    digests = b"".join(hashlib.sha1(text[at : at + 5].encode()).digest()[:4] for at in range(len(text) - 4))
    return {"signature": ((np.frombuffer(digests, np.uint32) * _FACTORS + _TERMS) % (2**31 - 1)).min(axis=1).tolist()}


def _job(system: str, folder: Path, workers: int) -> tuple[float, str]:
    load_dataset = import_module("datasets" if system == "hf" else "parmap").load_dataset
    keywords = {"num_proc": workers} | ({"incremental": True} if system == "parmap" else {})
    began = time.perf_counter()
    ds = load_dataset("json", data_files=str(folder / "*.jsonl"), split="train")
    ds = ds.map(_clean, **keywords).filter(_is_long, **keywords).map(_signature, **keywords)
    return time.perf_counter() - began, digest(to_arrow(ds))


if __name__ == "__main__":
    print(json.dumps(_job(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))))

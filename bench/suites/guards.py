"""what the guards add to a map, in the parent and in one forked worker"""

import os
import statistics
import struct
import sys
import time
from collections.abc import Iterator
from importlib import import_module

from bench.data import tokenizer_file
from bench.results import duration
from bench.settings import Settings, Trial
from bench.trial import Bench


def trials(settings: Settings) -> Iterator[Trial]:
    yield Trial("guards", "plain", run, {"tokenizer": None})
    yield Trial("guards", "with torch and transformers", run, {"tokenizer": tokenizer_file()})


def _once(workers: int) -> tuple[float, float]:
    from parmap.execution.guards import choose_start_method, find_hazards, plan_repair

    began = time.perf_counter()
    choose_start_method(find_hazards(), sys.platform)
    repair = plan_repair(workers)
    in_parent = time.perf_counter() - began
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            began = time.perf_counter()
            repair.apply(forked=True)
            repair.apply_after_load()
            os.write(writer, struct.pack("d", time.perf_counter() - began))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        (in_worker,) = struct.unpack("d", pipe.read())
    os.waitpid(pid, 0)
    return in_parent, in_worker


def run(bench: Bench, tokenizer: str | None) -> None:
    import_module("parmap.dataset.dataset")
    if tokenizer:
        import torch
        import transformers

        torch.ones(500, 500) @ torch.ones(500, 500)
        transformers.PreTrainedTokenizerFast(tokenizer_file=tokenizer)(["one two"] * 100)
    first, *later = (_once(bench.workers) for _ in range(1 + 6 * bench.repeats))
    in_parent, in_worker = (duration(statistics.median(times)) for times in zip(*later, strict=True))
    notes = {"parent": in_parent, "worker": in_worker, "first map of a process": duration(sum(first))}
    bench.report([sum(pair) for pair in later], notes=notes)

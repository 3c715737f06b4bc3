"""Workers for a map that asked for none, under `PARMAP_NUM_PROC`. They must not change its rows or lose an effect.

    what the function reaches ──► a trial in the caller ──► workers ──► the caller, if a worker saw a change or failed

A worker's task that changed any state is thrown away and done again in the caller, so the caller misses no change.
"""

import math
import multiprocessing
import os
import pickle
import random
import sys
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

from parmap import config
from parmap.cache.records import Commit, Result
from parmap.dataset.compute.computing import Computation
from parmap.dataset.compute.draft import Draft
from parmap.dataset.compute.map_work import MapProcessor, MapWork
from parmap.execution import Report, RunOptions, Task, Worker
from parmap.execution.guards import cuda
from parmap.execution.guards.libraries import loaded_libraries
from parmap.execution.interface.job import Partial, Stopped
from parmap.execution.scheduler.planning import make_plan
from parmap.execution.worker.calls import is_async
from parmap.execution.worker.runner import Runner
from parmap.introspect import Findings, state_reason
from parmap.transform.spec import Spec

# What workers must save to be worth starting. Those that cannot fork first import the function's packages.
_FORK_SECONDS, _FRESH_SECONDS = 0.3, 8.0
_TRIAL_SECONDS = 0.1
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")

# On a CPU too, a model's sums depend on the number of its threads.
_MODELS = frozenset({"torch", "jax", "jaxlib", "tensorflow", "cupy", "mlx", "onnxruntime", "ctranslate2", "vllm"})
_CLIENTS = frozenset({"requests", "urllib3", "httpx", "httpx2", "aiohttp", "boto3", "botocore", "openai", "anthropic"})
# Workers would do these in another order, or twice.
_EFFECTS = frozenset(
    {
        *("print", "input", "breakpoint", "write", "writelines", "writerow", "writerows", "write_text", "write_bytes"),
        *("dump", "save", "unlink", "connect", "urlopen", "subprocess", "getpid", "cuda"),
        *("mkdir", "makedirs", "rmdir", "rmtree", "touch", "imwrite", "move", "copyfile", "copy2", "symlink"),
        *("system", "popen", "Popen", "execute", "executemany", "sendall", "to_csv", "to_parquet", "savefig"),
    }
)


def unasked_workers(options: RunOptions) -> int | None:
    """Return the workers that `PARMAP_NUM_PROC` offers to a call with these keywords, or None if it has no say."""
    is_asked = options.num_proc is not None or options.backend is not None or options.timeout is not None
    if (count := config.default_num_proc()) is None or is_asked:
        return None
    workers = replace(options, num_proc=count).workers()
    if count == "auto" and not options.may_be_remote:
        ranks = next((os.environ[name] for name in _LOCAL_RANKS if os.environ.get(name, "").isdecimal()), "1")
        return workers // max(1, int(ranks))
    return workers


def why_no_workers(spec: Spec, findings: Findings, workers: int) -> str | None:
    """Return what rules them out before the function is called, if anything."""
    if workers < 2:
        return "it leaves this process no more than one CPU"
    if multiprocessing.parent_process() is not None:
        return "this process is a worker itself"
    if spec.with_rank:
        return "the function takes a rank"
    if spec.setup is not None:
        return "each worker would run setup again"
    if is_async(spec.function):
        return "the function is async, so its calls overlap already"
    if findings.resources:
        return f"the function reaches {findings.resources[0]}"
    # The watch lets pass what cannot change a row, such as a flag that only the script reads afterwards.
    if findings.rebound:
        return f"the function assigns to {min(findings.rebound)!r}, a variable outside it"
    if found := findings.packages & _MODELS:
        return f"the function uses {min(found)}, and so perhaps a GPU"
    if found := findings.packages & _CLIENTS or findings.names & _EFFECTS:
        return f"the function uses {min(found)}, which acts outside it"
    return None


def staying(reason: str) -> str:
    return f"PARMAP_NUM_PROC was not followed: {reason}"


class WatchedWork(MapWork):
    """A map whose commits tell of each change of state, in the caller too, and of draws from the global generators."""

    is_always_watched = True

    def open(self, worker: Worker) -> Runner:
        return (_DrawWatch if self.config.spec.seed is None else Runner)(self, worker, MapProcessor)


class _DrawWatch(Runner):
    def __call__(self, task: Task) -> tuple[int, Any]:
        before = generator_states()
        reached, result = super().__call__(task)
        commit, now = result.result if isinstance(result, Stopped | Partial) else result, generator_states()
        if drawn := [name for name in before if now[name] != before[name]]:
            commit.state = commit.state or f"the random generator of {drawn[0]}"
        return reached, result


def generator_states() -> dict[str, object]:
    import numpy.random

    states: dict[str, object] = {"random": random.getstate(), "NumPy": pickle.dumps(numpy.random.get_state(False))}
    if (generator := getattr(sys.modules.get("torch"), "default_generator", None)) is not None:
        states["torch"] = generator.get_state().numpy().tobytes()
    return states


class _MoveError(Exception):
    """Ends one stage of the job, to go on elsewhere."""


@dataclass
class UnaskedComputation(Computation):
    """Its `options` are those of the stage that it is in."""

    workers: int = 2
    _stays: str | None = field(default=None, init=False)
    """Why the job will not go to workers, or has come back."""
    _worth: float = field(default_factory=lambda: _FORK_SECONDS, init=False)
    _saving: float = field(default=0.0, init=False)
    _times: list[float] = field(default_factory=list, init=False)

    def _run(self, draft: Draft, **keywords: Any) -> tuple[Result, Report]:
        had_cuda, desc = cuda.is_started(loaded_libraries()), self.desc
        while True:
            self._times = []
            try:
                result, report = super()._run(draft, **keywords)
                break
            except _MoveError:
                pass
            except Exception as error:
                # The caller meets the same error at the same row, unless the workers were its cause.
                if not self.options.workers():
                    raise
                self._stays = f"the workers failed with {type(error).__name__}: {error}"
            if not had_cuda and cuda.is_started(loaded_libraries()):
                self._stays = "the function uses a GPU"
            draft.head, self.options, self.desc = None, replace(self.options, num_proc=None), desc
            if self._stays is None:
                shared = replace(self.options, num_proc=self.workers)
                self._worth = _FORK_SECONDS if make_plan(shared).inherited else _FRESH_SECONDS
                if self._saving > self._worth:
                    self.options, self.desc = shared, f"{desc} (num_proc={self.workers})"
        reason = f"the {self.workers} workers are from PARMAP_NUM_PROC"
        if not self.options.workers():
            reason = staying(self._stays or "the job is too short to gain from workers")
        return result, replace(report, reasons=[*report.reasons, reason])

    def _add(self, draft: Draft, commit: Commit) -> int:
        if commit.state is not None:
            self._stays = self._stays or state_reason(commit.state)
            if self.options.workers():
                raise _MoveError
        amount = super()._add(draft, commit)
        if self._stays is None and not self.options.workers():
            self._times.append(monotonic())
            # The first task pays for imports and warming up, so the latest one gives the rate.
            if self._times[-1] - self._times[0] > _TRIAL_SECONDS:
                left = sum(map(len, draft.gaps())) / (commit.stop - commit.start)
                self._saving = (self._times[-1] - self._times[-2]) * (left - math.ceil(left / self.workers))
                if self._saving > self._worth:
                    raise _MoveError
        return amount

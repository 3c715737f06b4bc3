"""The fault campaign: `python -m bench faults --faults 10000 --jobs 2`.

Seeded trials inject kills, crashes, exits, stalls and exceptions, at chosen rows and at random moments. Each trial
must end in the plain loop's rows or in the right error, in time, and leave no worker behind. Threads get only
exceptions. A user's pool that loses a process may raise `WorkerDiedError`, and a new pool must then finish the map.
"""

import argparse
import contextlib
import ctypes
import functools
import itertools
import json
import multiprocessing
import os
import random
import re
import resource
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from bench.user_pools import POOLS
from parmap import config, errors, execution
from parmap.dataset.dataset import Dataset

# Each one's share of the faults. Replacing a worker costs milliseconds under fork, and about a second on Ray.
SHARES = {
    "multiprocessing:fork": 693,
    "multiprocess:fork": 170,
    "pathos:fork": 100,
    "multiprocessing:forkserver": 4,
    "multiprocessing:spawn": 4,
    "multiprocess:forkserver": 3,
    "multiprocess:spawn": 3,
    "pathos:forkserver": 3,
    "pathos:spawn": 3,
    "loky": 5,
    "serial": 2,
    "threads": 20,
    # MPI ends the whole job when a rank dies, so it cannot be in a campaign.
    **{name: 3 if name in ("dask", "loky.get_reusable_executor") else 10 for name in POOLS if name != "mpi"},
    # Last, since Ray leaves threads that make a fork unsafe.
    "ray": 10,
}
IN_THIS_PROCESS = ("serial", "threads", "ThreadPoolExecutor")
DEATHS = ("kill", "segfault", "abort", "exit")
ERRORS: dict[str, type[BaseException]] = {
    **dict.fromkeys(DEATHS, errors.WorkerDiedError),
    "sys.exit": errors.WorkerDiedError,
    "stall": errors.TaskTimeoutError,
    "raise": LookupError,
}
HANG_SECONDS = 120
BATCH = 5


@dataclass(frozen=True)
class Saboteur:
    """The function under test. It logs each fault just before it strikes."""

    folder: str
    once: dict[int, str]
    always: dict[int, str]

    def setup(self) -> None:
        _announce(self.folder, os.getpid())

    def __call__(self, index: int) -> int:
        self.setup()  # For trials without setup=.
        if index in self.always:
            self._strike(self.always[index])
        elif index in self.once:
            with contextlib.suppress(FileExistsError):
                os.close(os.open(f"{self.folder}/{index}", os.O_CREAT | os.O_EXCL))
                self._strike(self.once[index])
        return answer(index)

    def row(self, row: dict[str, int]) -> dict[str, int]:
        return {"answer": self(row["index"])}

    def batch(self, batch: dict[str, list[int]]) -> dict[str, list[int]]:
        return {"answer": [self(index) for index in batch["index"]]}

    def log(self, name: str, line: str) -> None:
        with open(f"{self.folder}/{name}", "a") as file:
            file.write(line + "\n")

    def logged(self, name: str) -> list[str]:
        path = Path(self.folder, name)
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def _strike(self, kind: str) -> None:
        self.log("faults", kind)
        if kind in DEATHS:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind == "segfault":
            ctypes.string_at(0)
        elif kind == "abort":
            os.abort()
        elif kind == "exit":
            os._exit(7)
        elif kind == "sys.exit":
            sys.exit(7)
        elif kind == "stall":
            ctypes.PyDLL(None).sleep(10 * HANG_SECONDS)  # It holds the GIL.
        raise LookupError("an injected exception")


@functools.cache
def _announce(folder: str, pid: int) -> None:
    Saboteur(folder, {}, {}).log("workers", str(pid))


def answer(index: int) -> int:
    return sum(step * index for step in range(500))


expected_answer = functools.cache(answer)


@dataclass
class Trial:
    """One map. With `on_error="raise"` at most one row fails always, so that the right error is known."""

    api: str
    rows: int
    keywords: dict[str, Any]
    once: dict[int, str] = field(default_factory=dict)
    always: dict[int, str] = field(default_factory=dict)
    kills: int = 0
    """Workers to kill from outside, at random moments."""
    may_break_pool: bool = False

    @property
    def size(self) -> int:
        return BATCH if self.api == "batched" else 1


def draw_trial(rng: random.Random, most: int, *, in_process: bool, stall_seconds: float) -> Trial:
    trial = Trial(rng.choice(("imap", "map", "batched")), rng.randint(100, 600), {"num_proc": rng.randint(1, 3)})
    # Each fault has a batch to itself, so that none hides another.
    rows = [
        batch * BATCH + rng.randrange(BATCH) for batch in rng.sample(range(trial.rows // BATCH), rng.randint(1, most))
    ]
    mode = rng.choice(("skip", "raise") if in_process else ("survive", "survive", "skip", "raise"))
    if mode == "survive":
        trial.kills = rng.randint(0, len(rows))
        trial.once = {row: rng.choice(DEATHS) for row in rows[trial.kills :]}
        trial.keywords["retries"] = len(rows)
        return trial
    retries = trial.keywords["retries"] = rng.randint(0, 2)
    split = 1 if mode == "raise" else rng.randint(1, -(-len(rows) // 2))
    kinds = ("raise",) if in_process else (*DEATHS, "raise", "raise", "sys.exit")
    trial.always = {row: rng.choice(kinds) for row in rows[:split]}
    trial.keywords["on_error"] = mode
    if not in_process:
        trial.once = {row: rng.choice(DEATHS) for row in rows[split:] if retries}
        if rng.random() < 0.08:
            trial.always[rows[0]] = "stall"
            trial.keywords["timeout"] = stall_seconds
    return trial


def draw_pool_trial(rng: random.Random, most: int) -> Trial:
    """No pool tells which row killed a process, so no row does that always."""
    trial = draw_trial(rng, min(most, 6), in_process=True, stall_seconds=0)
    if rng.random() < 0.6:
        trial.once, trial.always = {row: rng.choice(DEATHS) for row in list(trial.always)[:2]}, {}
        trial.kills, trial.may_break_pool = rng.randint(0, 1), True
        trial.keywords |= {"on_error": "skip"} | ({} if trial.api == "imap" else {"load_from_cache_file": True})
    return trial


class UsersPool:
    """A pool that is made anew after it may have broken."""

    def __init__(self, name: str) -> None:
        self._name, self._exits = name, contextlib.ExitStack()
        self._pool: Any = None
        multiprocessing.set_start_method("fork", force=True)  # Else each pool would be spawned, as a campaign is.

    def compute(self, trial: Trial, saboteur: Saboteur, rng: random.Random) -> tuple[list[int], list[int]]:
        for attempt in itertools.count():
            self._pool = self._pool or self._exits.enter_context(POOLS[self._name](2))
            try:
                with random_kills(saboteur, 0 if attempt else trial.kills, rng):
                    return compute(trial, saboteur, backend=self._pool, setup=saboteur.setup)
            except errors.WorkerDiedError:
                if not trial.may_break_pool or attempt >= len(saboteur.logged("faults")):
                    raise
                self.close()
            finally:
                if trial.may_break_pool and self._name != "dask":  # Dask mostly mends itself.
                    self.close()
        raise AssertionError

    def close(self) -> None:
        """`Pool.terminate` waits for ever for a lock that a killed process held, so it gets a thread and a limit."""
        pool = self._pool._serve() if hasattr(self._pool, "_serve") else self._pool
        closing, self._pool = threading.Thread(target=self._exits.pop_all().close, daemon=True), None
        closing.start()
        closing.join(2 if hasattr(pool, "apply_async") else None)
        for process in pool._pool if closing.is_alive() else ():
            process.kill()


class Hang(BaseException):
    pass


@contextlib.contextmanager
def deadline() -> Iterator[None]:
    def expire(*_: object) -> None:
        raise Hang

    earlier = signal.signal(signal.SIGALRM, expire)
    signal.alarm(HANG_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, earlier)


@contextlib.contextmanager
def random_kills(saboteur: Saboteur, count: int, rng: random.Random) -> Iterator[None]:
    done = threading.Event()

    def kill() -> None:
        killed: set[str] = set()
        while len(killed) < count and not done.wait(rng.uniform(0, 0.01)):
            if pids := [pid for pid in saboteur.logged("workers") if pid not in killed]:
                with contextlib.suppress(psutil.Error):
                    pid = rng.choice(pids)
                    if (worker := own_process(int(pid))) is not None:
                        worker.kill()
                        killed.add(pid)
                        saboteur.log("faults", "kill at a random moment")

    # The guards know by this name that the thread holds no lock which a forked worker needs.
    thread = threading.Thread(target=kill, name="parmap-faults")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def own_process(pid: int) -> psutil.Process | None:
    """Return the process with this id, if it is alive and descends from this one."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE and os.getpid() in (parent.pid for parent in process.parents()):
            return process
    return None


def compute(trial: Trial, saboteur: Saboteur, **keywords: Any) -> tuple[list[int], list[int]]:
    """Return the answers, and the rows that were reported as skipped."""
    keywords |= trial.keywords
    if trial.api == "imap":
        results = execution.imap(saboteur, range(trial.rows), **keywords)
        return list(results), [error.index for error in results.report.errors]
    dataset = Dataset.from_dict({"index": list(range(trial.rows))})
    if trial.api == "map":
        mapped = dataset.map(saboteur.row, **keywords)
    else:
        mapped = dataset.map(saboteur.batch, batched=True, batch_size=BATCH, **keywords)
    assert mapped.report is not None
    columns = mapped.to_dict()
    aligned = [
        value if value == expected_answer(index) else -1
        for index, value in zip(columns["index"], columns["answer"], strict=True)
    ]
    return aligned, [error.index for error in mapped.report.errors]


def judge(trial: Trial, outcome: tuple[list[int], list[int]] | Exception) -> tuple[str, str] | None:
    """Return the kind of problem with a description, or None if the outcome is right."""
    firsts = sorted(row - row % trial.size for row in trial.always)
    if trial.keywords.get("on_error") == "raise":
        text = "\n".join([str(outcome), *getattr(outcome, "__notes__", ())])
        (kind,) = trial.always.values()
        if isinstance(outcome, ERRORS[kind]) and re.search(rf"(item|rows?) {firsts[0]:,}\b", text):
            return None
        return "wrong errors", f"expected {ERRORS[kind].__name__} at {firsts[0]}, got {type(outcome).__name__}: {text}"
    if isinstance(outcome, Exception):
        return "wrong errors", repr(outcome)
    expected = [expected_answer(row) for row in range(trial.rows) if row - row % trial.size not in firsts]
    if outcome != (expected, firsts):
        return "wrong rows", f"{len(outcome[0])} rows for {len(expected)}; skipped {outcome[1]} for {firsts}"
    return None


@dataclass
class Tally:
    trials: int = 0
    seconds: float = 0.0
    faults: Counter[str] = field(default_factory=Counter)
    problems: Counter[str] = field(default_factory=Counter)

    def note(self, kind: str, text: str, count: int = 1) -> None:
        self.problems[kind] += count
        print(f"{kind}: {text[:2000]}", file=sys.stderr)


def run_trial(name: str, trial: Trial, rng: random.Random, tally: Tally, backend: Any) -> list[psutil.Process]:
    """Run and judge one trial, and return its workers that are still alive."""
    with tempfile.TemporaryDirectory(prefix="faults-") as folder:
        saboteur = Saboteur(folder, trial.once, trial.always)
        try:
            with deadline(), mock.patch.dict(os.environ, PARMAP_CACHE_DIR=f"{folder}/cache"):
                if isinstance(backend, UsersPool):
                    outcome = backend.compute(trial, saboteur, rng)
                else:
                    with random_kills(saboteur, trial.kills, rng):
                        method = name.partition(":")[2] or None
                        outcome = compute(trial, saboteur, backend=backend, start_method=method, setup=saboteur.setup)
            problem = judge(trial, outcome)
        except Hang:
            problem = "hangs", f"no end after {HANG_SECONDS} s"
        except Exception as error:
            problem = judge(trial, error)
        if problem is not None:
            tally.note(problem[0], f"{name}, trial {tally.trials}: {problem[1]}\n  {trial}")
        tally.trials += 1
        tally.faults.update(saboteur.logged("faults"))
        alive = []
        for pid in {int(pid) for pid in saboteur.logged("workers")} - {os.getpid()}:
            with contextlib.suppress(psutil.Error):
                alive.append(psutil.Process(pid))
        return alive


def run_backend(name: str, quota: int, seed: int, stall_seconds: float) -> Tally:
    tally, began = Tally(), time.monotonic()
    backend = name.partition(":")[0]
    warm_workers: set[psutil.Process] = set()
    with contextlib.closing(UsersPool(name) if name in POOLS else execution.get_executor(backend)) as executor:
        while (missing := quota - tally.faults.total()) > 0 and tally.problems.total() < 10:
            rng = random.Random(f"{seed} {name} {tally.trials}")
            if name in POOLS and name not in IN_THIS_PROCESS:
                trial = draw_pool_trial(rng, missing)
            else:
                trial = draw_trial(
                    rng, min(missing, 16), in_process=name in IN_THIS_PROCESS, stall_seconds=stall_seconds
                )
            # Each Ray would take seconds to start, so there all trials share one.
            warm = backend in ("ray", *POOLS) or rng.random() < 0.2
            alive = run_trial(name, trial, rng, tally, executor if warm else backend)
            if warm:
                warm_workers.update(alive)
            elif alive:
                tally.note("processes left", f"{name}, trial {tally.trials - 1}: {alive}", len(alive))
    if left := psutil.wait_procs(warm_workers, timeout=10)[1]:
        tally.note("processes left", f"{name}, after its executor closed: {left}", len(left))
    tally.seconds = time.monotonic() - began
    return tally


def run_campaign(quotas: dict[str, int], stall_seconds: float, seed: int) -> dict[str, Tally]:
    config.disable_progress_bars()
    warnings.filterwarnings("ignore", message="(?s).*(skipped|dropped)")
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints each death, and the report must stay readable as JSON.
        return {name: run_backend(name, quota, seed, stall_seconds) for name, quota in quotas.items()}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench faults", description=__doc__)
    parser.add_argument("--faults", type=int, default=2000, help="inject at least this many (default: 2000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--backends", nargs="+", choices=SHARES, default=list(SHARES), metavar="NAME", help=", ".join(SHARES)
    )
    parser.add_argument("--stall-seconds", type=float, default=0.5, help="the timeout for stalls; raise it under load")
    parser.add_argument("--jobs", type=int, default=1, help="campaigns that share the faults and run side by side")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)

    shares = {name: share for name, share in SHARES.items() if name in args.backends}
    quotas = {name: -(-args.faults * share // (sum(shares.values()) * args.jobs)) for name, share in shares.items()}
    # A map with faults keeps about one CPU busy, so each job runs a whole campaign of its own.
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        seeds = [args.seed * args.jobs + job for job in range(args.jobs)]
        campaigns = list(pool.map(functools.partial(run_campaign, quotas, args.stall_seconds), seeds))
    columns = ("hangs", "wrong rows", "wrong errors", "processes left")
    rows: list[dict[str, Any]] = []
    kinds: Counter[str] = Counter()
    for name in quotas:
        tallies = [campaign[name] for campaign in campaigns]
        kinds = sum((tally.faults for tally in tallies), kinds)
        counts = {
            "trials": sum(tally.trials for tally in tallies),
            "faults": sum(tally.faults.total() for tally in tallies),
            **{key: sum(tally.problems[key] for tally in tallies) for key in columns},
        }
        rows.append({"backend": name, **counts, "seconds": round(max(tally.seconds for tally in tallies))})
    total = {key: "all" if key == "backend" else sum(row[key] for row in rows) for key in rows[0]}
    if args.json:
        print(json.dumps({"seed": args.seed, "backends": rows, "total": total, "kinds": kinds}, indent=2))
    else:
        for cells in (list(total), *(list(row.values()) for row in (*rows, total))):
            print(f"{cells[0]:<28}" + "".join(f"{cell:>16}" for cell in cells[1:]))
        print("\n" + ", ".join(f"{kind}: {count:,}" for kind, count in kinds.most_common()))
    return int(any(total[key] for key in columns))


if __name__ == "__main__":
    sys.exit(main())

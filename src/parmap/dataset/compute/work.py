"""Jobs whose result is a table: what all have in common, in the worker and in the parent."""

from abc import ABC, abstractmethod

from parmap.cache.entry import Entry
from parmap.cache.records import Commit, runs_of
from parmap.cache.segments import ChunkWriter, Destination
from parmap.cache.unifying import TypeOptions
from parmap.execution import Job, Task, Worker
from parmap.execution.interface.shortcut import CallShortcut
from parmap.execution.worker.runner import Processor
from parmap.table.output import Output
from parmap.table.table import Table


class Work(Job, ABC):
    """A job with a result to store."""

    name: str
    """The function's or the source's."""
    operation: str
    unit = "rows"
    resumes = True
    rows_per_unit = 1
    destination: Destination
    """Set before the job runs."""

    @abstractmethod
    def units(self) -> int: ...

    def amount(self, start: int, stop: int) -> int:
        """Return what a run of units counts for on the progress bar."""
        return stop - start

    def least_units(self, commit: Commit) -> int:
        """Return the floor on the size of later tasks, in the light of one that has ended."""
        return self.min_units

    def try_in_process(self, start: int, stop: int) -> Commit | None:
        """Do the first of these units here, in memory, if that is safe and sooner done than starting workers."""
        return None

    def find_call_shortcut(self, share: float) -> CallShortcut | None:
        """Return what can speed up the calls, where each worker has this share of the units left to do."""
        return None

    @abstractmethod
    def type_options(self) -> TypeOptions: ...

    @abstractmethod
    def base(self, *, returned: bool) -> Table:
        """Return the input columns that the result shares. `returned`: did any call give something to store?"""

    def finished(self, entry: Entry, commits: list[Commit]) -> None:
        """Add what else belongs in an entry that is about to become whole."""

    def paths(self) -> list[str]:
        return [] if self.destination.folder is None else [str(self.destination.folder)]


class TableProcessor(Processor, ABC):
    """Writes a worker's outputs to its segment. The result of a task is the commit that names those bytes."""

    def __init__(self, work: Work, worker: Worker) -> None:
        # Threads hand their bytes to the caller as well, or hundreds of them would each hold a file open.
        self._hands_back = not worker.shares_disk or worker.is_thread
        self._writer = ChunkWriter(Destination(None) if self._hands_back else work.destination)
        self._is_unfinished = False

    def begin(self, task: Task) -> Commit:
        # After a task that failed, one that was already queued must not adopt its half-written output.
        if self._is_unfinished:
            self._writer = self._writer.restarted()
        self._task, self._is_unfinished, self.is_full = task, True, False
        return Commit(task.start, task.start, carries_bytes=self._hands_back)

    def store(self, output: Output) -> None:
        self.is_full = not self._writer.add(output)

    def finish(self, result: Commit) -> None:
        result.outputs += self._writer.commit()
        self._is_unfinished = False
        if (units := result.finished) is not None:
            first, items = self._task.start, self._task.items
            result.runs = runs_of(units if items is None else (items[unit - first] for unit in units))

    def close(self) -> None:
        self._writer.close()

"""Jobs whose result is a table: what all have in common, in the worker and in the parent."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from parmap.cache.records import Commit
from parmap.cache.segments import Destination, SpanWriter
from parmap.cache.unifying import Typing
from parmap.execution import Job, Task, Worker
from parmap.execution.interface.job import Stopped
from parmap.table.output import Output
from parmap.table.table import Table


class Producer(Protocol):
    """Does the tasks of one worker."""

    def run(self, task: Task, emit: Callable[[Output], bool]) -> Commit | Stopped:
        """Emit the task's outputs, and return its commit without the spans, or one for the units before an error."""

    def close(self) -> None: ...


class Work(Job, ABC):
    """A job with a result to store."""

    name: str
    """The function's or the source's."""
    operation: str
    unit = "rows"
    resumes = True
    destination: Destination
    """Set before the job runs."""

    @abstractmethod
    def producer(self, worker: Worker) -> Producer: ...

    @abstractmethod
    def units(self) -> int: ...

    def amount(self, start: int, stop: int) -> int:
        """Return what a run of units counts for on the progress bar."""
        return stop - start

    def least_units(self, commit: Commit) -> int:
        """Return the floor on the size of later tasks, in the light of one that has ended."""
        return self.min_units

    def head_start(self, start: int, stop: int) -> Commit | None:
        """Do the first of these units here, in memory, if that is safe and sooner done than starting workers."""
        return None

    @abstractmethod
    def typing(self) -> Typing: ...

    @abstractmethod
    def base(self, *, returned: bool) -> Table:
        """Return the input columns that the result shares. `returned`: did any call give something to store?"""

    def open(self, worker: Worker) -> Callable[[Task], tuple[int, Any]]:
        destination = self.destination if worker.shares_disk else Destination(None)
        return _Station(self.producer(worker), SpanWriter(destination), is_afar=not worker.shares_disk)

    def paths(self) -> list[str]:
        return [] if self.destination.folder is None else [str(self.destination.folder)]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "findings"}


@dataclass
class _Station:
    producer: Producer
    writer: SpanWriter
    is_afar: bool

    def __call__(self, task: Task) -> tuple[int, Commit | Stopped]:
        try:
            result = self.producer.run(task, self.writer.add)
            commit = result.result if isinstance(result, Stopped) else result
            commit.spans, commit.from_afar = self.writer.commit(), self.is_afar
        except BaseException:
            # A task that was already queued may still run here, and must not adopt this one's half-written output.
            self.writer = self.writer.restarted()
            raise
        return commit.stop, result

    def close(self) -> None:
        self.producer.close()
        self.writer.close()

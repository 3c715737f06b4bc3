"""What a stream's workers do: read part of a block, or run a stage on rows that are sent to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from parmap.execution import Job, Task, Worker
from parmap.execution.interface.job import TaskResult
from parmap.execution.protocol.failures import Failure
from parmap.execution.worker.runner import Processor, Runner
from parmap.files.fetch import fetch_many
from parmap.stream.core.cursor import TASK_SECONDS
from parmap.stream.core.media import borrow_files
from parmap.stream.core.operation import Kernel, Operation, OperationResult, run_in_turn
from parmap.stream.core.reader import BlockReader, LocalBlock
from parmap.stream.core.rows import Rows
from parmap.stream.steps.function import FunctionKernel, FunctionOperation

_READ_BYTES = 2 << 20


class ProcessRequest(NamedTuple):
    operations: tuple[int, ...]
    rows: Rows
    positions: range


class ProcessResult(NamedTuple):
    outcome: OperationResult
    seconds: float
    failure: Failure | None


class ReadRequest(NamedTuple):
    handle: int
    """Names the open block in the worker. A replacement lacks it, and opens the block again at `start`."""
    reader: int
    block: int
    start: int
    epoch: int
    want: int
    needs_disk: bool
    abandoned: tuple[int, ...]


@dataclass
class ReadResult:
    chunks: list[Any] = field(default_factory=list)
    is_last: bool = False
    failure: Failure | None = None


def named_roots(parts: Sequence[Operation | BlockReader]) -> dict[str, object]:
    roots: dict[str, object] = {}
    for part in parts:
        for name, root in part.roots().items():
            roots[f"{name} {len(roots) + 1}" if name in roots else name] = root
    return roots


class StreamJob(Job):
    def __init__(
        self,
        operations: Sequence[Operation],
        readers: Sequence[BlockReader],
        paths: Sequence[str],
        epoch: int,
        timeout: float | None,
    ) -> None:
        self.operations, self.readers, self.epoch, self.timeout = operations, readers, epoch, timeout
        self._paths = paths

    def roots(self) -> Mapping[str, object]:
        return named_roots([*self.operations, *self.readers])

    def paths(self) -> Sequence[str]:
        return self._paths

    def open(self, worker: Worker) -> Runner:
        return Runner(self, worker, _StreamProcessor)

    def locate(self, task: Task, mark: int) -> str:
        assert task.items is not None
        request: ProcessRequest = task.items[0]
        position, index = divmod(mark, len(request.operations))
        operation = self.operations[request.operations[index]]
        assert isinstance(operation, FunctionOperation)
        return operation.locate(position, min(operation.unit, request.positions[-1] + 1 - position))

    def span(self, task: Task) -> str:
        assert task.items is not None
        if isinstance(request := task.items[0], ReadRequest):
            return f"block {request.block:,} of {self.readers[request.reader].describe()} from row {request.start:,}"
        return f"rows {request.positions[0]:,} to {request.positions[-1]:,}"

    def answer(self, question: Any) -> Any:
        try:
            return fetch_many(question)
        except OSError as error:
            return error


class _StreamProcessor(Processor):
    def __init__(self, job: StreamJob, worker: Worker) -> None:
        self._job, self._worker = job, worker
        self._kernels: dict[int, Kernel] = {}
        self._open_blocks: dict[int, tuple[int, LocalBlock]] = {}

    def step(self, task: Task, result: TaskResult, deadline: float) -> tuple[()]:
        """Do the task's one request. The kernels make their own calls, as they do in a stream without workers."""
        assert task.items is not None
        request, result.stop = task.items[0], task.stop
        token = borrow_files.set(None if self._worker.shares_disk else self._borrow)
        try:
            result.outputs = self._read(request) if isinstance(request, ReadRequest) else self._process(request, task)
        finally:
            borrow_files.reset(token)
        return ()

    def _borrow(self, paths: list[str]) -> list[bytes]:
        answer: list[bytes] | OSError = self._worker.ask(paths) if paths else []
        if isinstance(answer, OSError):
            raise answer
        return answer

    def _process(self, request: ProcessRequest, task: Task) -> ProcessResult:
        job = self._job
        for index in request.operations:
            if index not in self._kernels:
                self._kernels[index] = job.operations[index].bind(self._worker, job.epoch, job.timeout)
                self.callers = [
                    kernel.caller for kernel in self._kernels.values() if isinstance(kernel, FunctionKernel)
                ]
        operations = [job.operations[index] for index in request.operations]
        kernels = [self._kernels[index] for index in request.operations]
        began = perf_counter()
        outcome = run_in_turn(operations, kernels, request.rows, request.positions, task.skip, began + 4 * TASK_SECONDS)
        seconds, error, outcome.error = perf_counter() - began, outcome.error, None
        return ProcessResult(outcome, seconds, None if error is None else Failure.of(error))

    def _read(self, request: ReadRequest) -> ReadResult | None:
        """Return None if the caller must read this block itself."""
        for handle in self._open_blocks.keys() & set(request.abandoned):
            self._open_blocks.pop(handle)[1].close()
        if request.needs_disk and not self._worker.shares_disk:
            return None
        row, chunks = self._open_blocks.pop(request.handle, (None, None))
        if chunks is None or row != request.start:
            chunks = LocalBlock(self._job.readers[request.reader], request.block, request.start, request.epoch)
        result, row, size, deadline = ReadResult(), request.start, 0, perf_counter() + TASK_SECONDS
        try:
            while (chunk := chunks.next(request.want)) is not None:
                result.chunks.append(chunk)
                row += len(chunk)
                size += _READ_BYTES if isinstance(chunk, list) else chunk.table.nbytes
                if size >= _READ_BYTES or perf_counter() > deadline:
                    self._open_blocks[request.handle] = row, chunks
                    return result
        except Exception as error:
            result.failure = Failure.of(error)
        result.is_last = True
        return result

    def close(self) -> None:
        for _, chunks in self._open_blocks.values():
            chunks.close()

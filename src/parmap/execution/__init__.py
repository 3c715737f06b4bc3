"""Running a job on many processes. This layer knows workers, and nothing of Arrow."""

from parmap.execution.executor import Executor
from parmap.execution.items import explain, imap
from parmap.execution.job import Job, Task, Worker
from parmap.execution.options import RunOptions
from parmap.execution.registry import backend_names, get_executor, register_backend
from parmap.execution.report import Report, RowError
from parmap.execution.running import Run
from parmap.execution.sources import ItemSource, RangeSource

__all__ = [
    "Executor",
    "ItemSource",
    "Job",
    "RangeSource",
    "Report",
    "RowError",
    "Run",
    "RunOptions",
    "Task",
    "Worker",
    "backend_names",
    "explain",
    "get_executor",
    "imap",
    "register_backend",
]

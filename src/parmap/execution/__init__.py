"""Running a job on many processes. This layer knows workers, and nothing of Arrow."""

from parmap.execution.backends.registry import backend_names, get_executor, register_backend
from parmap.execution.interface.executor import Executor
from parmap.execution.interface.job import Job, Task, Worker
from parmap.execution.interface.report import Report, RowError
from parmap.execution.items import explain, imap
from parmap.execution.options import RunOptions
from parmap.execution.scheduler.running import Run
from parmap.execution.scheduler.sources import ItemSource, RangeSource
from parmap.released_names import provide_old_modules

provide_old_modules(__name__)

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

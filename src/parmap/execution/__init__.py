"""Running a job on many processes. This layer knows workers, and nothing of Arrow."""

from parmap.execution.backends.registry import backend_names, get_executor, register_backend
from parmap.execution.interface.executor import Executor
from parmap.execution.interface.job import Job, Task, Worker
from parmap.execution.interface.report import Report, RowError
from parmap.execution.items import explain, imap
from parmap.execution.options import RunOptions
from parmap.execution.scheduler.results import completed
from parmap.execution.scheduler.scheduler import Scheduler
from parmap.execution.scheduler.task_queue import Future
from parmap.execution.scheduler.task_sizer import TaskSizer
from parmap.released_names import provide_old_modules

provide_old_modules(__name__)

__all__ = [
    "Executor",
    "Future",
    "Job",
    "Report",
    "RowError",
    "RunOptions",
    "Scheduler",
    "Task",
    "TaskSizer",
    "Worker",
    "backend_names",
    "completed",
    "explain",
    "get_executor",
    "imap",
    "register_backend",
]

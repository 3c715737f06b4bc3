"""Running a job on many processes. This layer knows workers, and nothing of Arrow. Start at scheduler/scheduler.py.

job     all the work of one map, load or stream. It reaches each worker once
unit    the least part of a job that can be handed out: a row, a batch, an item or a block
task    a run of units, which one worker does
mark    the number of the call that a worker is in. It tells which row crashed or timed out
rank    a worker's number, which its replacement keeps
slot    the object by which a backend knows a worker
warm    of a worker: it outlives its job, because the user holds the executor
"""

from parmap.execution.backends.registry import backend_names, get_executor, register_backend
from parmap.execution.interface.executor import Executor
from parmap.execution.interface.job import Job, Task, Worker
from parmap.execution.interface.report import Report, RowError
from parmap.execution.items import explain, imap
from parmap.execution.options import Backend, RunOptions
from parmap.execution.scheduler.results import completed
from parmap.execution.scheduler.scheduler import Scheduler
from parmap.execution.scheduler.task_queue import Future
from parmap.execution.scheduler.task_sizer import TaskSizer
from parmap.released_names import provide_old_modules

provide_old_modules(__name__)

__all__ = [
    "Backend",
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

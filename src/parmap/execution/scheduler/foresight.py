"""The report of a job that was done before its workers had to start."""

from parmap.execution.interface.job import Job
from parmap.execution.interface.report import Report
from parmap.execution.options import RunOptions
from parmap.execution.scheduler.planning import make_plan
from parmap.execution.scheduler.worker_pool import probe_job


def foresee(job: Job, options: RunOptions, units: int) -> Report:
    """Name the backend, start method, serializer and workers that a run of the job would use.

    What cannot travel is refused here too, or a trial on a few rows would pass where the whole job fails.
    """
    plan = make_plan(options, units)
    serializer = probe_job(job, options, plan).serializer if plan.workers else None
    return Report(plan.backend, plan.start_method, serializer, plan.workers, list(plan.reasons))

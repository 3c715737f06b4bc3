"""The report of a job that was done before its workers had to start."""

from parmap.execution.interface.job import Job
from parmap.execution.interface.options import RunOptions
from parmap.execution.interface.report import Report
from parmap.execution.scheduler.planning import make_plan
from parmap.execution.serialization import serializers


def foresee(job: Job, options: RunOptions, units: int) -> Report:
    """Name the backend, start method, serializer and workers that a run of the job would use.

    What cannot travel is refused here too, or a trial on a few rows would pass where the whole job fails.
    """
    plan = make_plan(options, units)
    serializer = None
    if plan.workers:
        serializer = serializers.probe(
            job.roots(),
            requested=options.setting("serializer").value,
            prefer_dill=plan.executor._parmap_prefers_dill,
            inherited=plan.inherited,
            findings=job.findings,
        ).serializer
    return Report(plan.backend, plan.start_method, serializer, plan.workers, list(plan.reasons))

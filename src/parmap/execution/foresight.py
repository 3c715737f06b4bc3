"""What a run would report, without starting it."""

from parmap.execution.crew import Crew
from parmap.execution.job import Job
from parmap.execution.options import RunOptions
from parmap.execution.planning import make_plan
from parmap.execution.report import Report


def foresee(job: Job, options: RunOptions, units: int | None = None) -> Report:
    """Choose the backend, start method and serializer for a job. One that cannot travel raises, as in a run."""
    plan = make_plan(options, units)
    crew = Crew(job, options, plan)
    return Report(plan.backend, plan.start_method, crew.serializer, plan.workers, [*plan.reasons, *crew.reasons])

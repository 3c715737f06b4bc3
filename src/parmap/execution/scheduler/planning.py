"""The choice of backend and start method, from the keywords, the environment and the guards."""

from dataclasses import dataclass, replace

from parmap.execution.backends.registry import IN_PROCESS, PREFERRED, WITHOUT_FORK, backend_class, backend_name
from parmap.execution.guards import choose_start_method, find_hazards
from parmap.execution.interface.executor import Executor, trait
from parmap.execution.options import RunOptions
from parmap.execution.worker.handler import is_importing_in_worker
from parmap.system.processes import START_METHODS


@dataclass(frozen=True)
class RunPlan:
    executor: Executor
    backend: str
    start_method: str | None
    workers: int
    warm: bool
    """The executor is the user's, so its workers outlive the run."""
    reasons: tuple[str, ...]
    warning: str | None = None
    method_is_free: bool = False
    """Nobody asked for the start method."""

    @property
    def inherited(self) -> bool:
        """Workers get the job by fork. Warm ones cannot, as they may be older than the job."""
        return self.start_method == "fork" and not self.warm


def make_plan(options: RunOptions, units: int | None = None) -> RunPlan:
    """Decide how to run a job of this many units. Nothing is started."""
    asked = options.workers()
    if not asked:
        return _without_workers(options)
    if is_importing_in_worker():
        return _in_process(None, IN_PROCESS, "a worker is importing the module with this map")
    workers = asked if units is None else max(1, min(asked, units))
    reasons = []
    if workers < asked:
        reasons.append(f"there is work for only {workers} of the {asked} workers")
    if options.timeout is not None and not options.num_proc and options.backend is None:
        reasons.append("timeout needs a worker, since a call in this process cannot be stopped")

    executor, name = _named_executor(options, reasons)
    automatic = executor is None
    if executor is None:
        executor, name = _by_name(PREFERRED), PREFERRED
    method = _named_start_method(options, executor, name, reasons)
    warning, is_free = None, method is None
    if "fork" in executor.start_methods and method in (None, "fork"):
        choice = choose_start_method(find_hazards())
        reasons += choice.reasons
        if choice.fork:
            method = "fork"
        elif method == "fork" or executor.start_methods == ("fork",):
            method = "fork"
            reasons.append("fork is used all the same, as it was asked for")
            found = "; ".join(reason.removeprefix("no fork: ") for reason in choice.reasons)
            warning = f'forking as asked, but workers may hang or crash: {found}. start_method="auto" avoids this.'
        elif automatic:
            executor, name = _by_name(WITHOUT_FORK), WITHOUT_FORK
    if method is None:
        method = _fresh_method(executor)
    warm = isinstance(options.backend, Executor) and trait(executor, "is_addressable")
    return RunPlan(executor, name, method, workers, warm, (*reasons, *trait(executor, "notes")), warning, is_free)


def revise_plan(plan: RunPlan) -> RunPlan:
    """Return the plan for the workers that are yet to start, which differs if it is no longer safe to fork."""
    if plan.start_method != "fork" or not plan.method_is_free or (method := _fresh_method(plan.executor)) is None:
        return plan
    choice = choose_start_method(find_hazards())
    if choice.fork:
        return plan
    return replace(plan, start_method=method, reasons=(*plan.reasons, *(f"later, {why}" for why in choice.reasons)))


def _fresh_method(executor: Executor) -> str | None:
    return next((method for method in ("spawn", "forkserver") if method in executor.start_methods), None)


def _by_name(name: str) -> Executor:
    return backend_class(name, "parmap")()


def _without_workers(options: RunOptions) -> RunPlan:
    if isinstance(options.backend, Executor):
        if options.trait("in_process"):
            name = backend_name(options.backend)
            return _in_process(options.backend, name, f"the backend {name!r} runs in this process")
    elif options.trait("in_process"):
        name, origin, _ = options.setting("backend")
        return _in_process(None, name, f"the backend {name!r}, from {origin}, runs in this process")
    return _in_process(None, IN_PROCESS, f"num_proc is {options.num_proc}, so the function runs in this process")


def _in_process(passed: Executor | None, name: str, reason: str) -> RunPlan:
    executor = _by_name(name) if passed is None else passed
    return RunPlan(executor, name, None, 0, passed is not None, (reason, *trait(executor, "notes")))


def _named_executor(options: RunOptions, reasons: list[str]) -> tuple[Executor | None, str]:
    if isinstance(options.backend, Executor):
        if options.trait("is_addressable"):
            reasons.append("the executor that was passed keeps its workers warm")
        return options.backend, backend_name(options.backend)
    name, origin, _ = options.setting("backend")
    if name == "auto":
        return None, name
    if options.timeout is not None and not options.trait("can_kill"):
        reasons.append(f"the keyword timeout= overrides the backend {name!r}, from {origin}")
        return None, name
    reasons.append(f"the backend {name!r} is from {origin}")
    return backend_class(name, origin)(), name


def _named_start_method(options: RunOptions, executor: Executor, name: str, reasons: list[str]) -> str | None:
    method, origin, from_keyword = options.setting("start_method")
    if method == "auto":
        return None
    if method in executor.start_methods:
        reasons.append(f"the start method {method!r} is from {origin}")
        return method
    if from_keyword:
        has = f"has only {', '.join(executor.start_methods)}" if executor.start_methods else "has no start methods"
        chosen = "" if options.backend is not None else f", from {options.setting('backend').origin},"
        if method not in START_METHODS:
            raise ValueError(f"start_method={method!r} cannot be honoured: this system has only spawn. Drop it.")
        raise ValueError(
            f"start_method={method!r} cannot be honoured: the backend {name!r}{chosen} {has}. "
            f'Drop start_method, or pass backend="{PREFERRED}".'
        )
    reasons.append(f"the start method {method!r}, from {origin}, is ignored: the backend {name!r} lacks it")
    return None

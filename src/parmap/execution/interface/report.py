"""What a run tells of itself."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RowError:
    """A row (or the first row of a batch) that `on_error="skip"` dropped, and why."""

    index: int
    message: str


@dataclass(frozen=True)
class Report:
    """How a map ran, or would run, and why."""

    backend: str = "serial"
    start_method: str | None = None
    serializer: str | None = None
    """None in the caller's own process. Forked workers inherit the function, and use it only for values."""
    num_proc: int = 0
    """The workers that really started, or for `explain` that would; 0 if only the caller's own process worked."""
    reasons: list[str] = field(default_factory=list)
    cached: bool = False
    retries: int = 0
    """How often work was done again because its worker died."""
    errors: list[RowError] = field(default_factory=list)
    call_retries: int = 0
    """How often a call was made again because it raised one of `retry_on`."""
    reused: int = 0
    """How many rows got their result from an earlier run, under `incremental`."""

    def __str__(self) -> str:
        names = ("backend", "start_method", "serializer", "num_proc", "cached", "retries")
        head = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        head += f", call_retries={self.call_retries}" if self.call_retries else ""
        head += f", reused={self.reused}" if self.reused else ""
        return "\n".join([f"{head}, errors={len(self.errors)}", *(f"- {reason}" for reason in self.reasons)])

"""One progress bar for a whole job, in the form that suits a terminal, a notebook or a log file."""

import sys
import threading
from collections.abc import Iterator
from functools import cache
from time import monotonic
from typing import Any, Self

from parmap import config
from parmap.contexts import contextmanager

# A job that ends sooner shows nothing, and does not pay for importing tqdm.
_QUIET_SECONDS = 0.25
_LOG_SECONDS = 10.0
_CLOCK_SECONDS = 1.0


@cache
def _bar_class(widget: bool) -> Any:
    if widget:
        from tqdm.notebook import tqdm
    else:
        from tqdm.std import tqdm
    # tqdm's own lock fixes the global start method and is shared across fork, and its monitor is a thread.
    return type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _has_widgets() -> bool:
    from importlib.util import find_spec

    return find_spec("ipywidgets") is not None


class Progress:
    """Counts finished work. A log file gets a whole line now and then, in place of a bar that redraws itself."""

    def __init__(self, total: int | None, desc: str, initial: int = 0, unit: str = "rows") -> None:
        self._total, self._desc, self._initial, self._unit = total, desc, initial, f" {unit}"
        self._done = initial
        self._start = monotonic()
        self._next = self._start + _QUIET_SECONDS
        self._enabled = not config.are_progress_bars_disabled() and sys.stderr is not None
        self._bar: Any = None
        self._logged: int | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        if self._enabled and self._initial:
            self._show()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._logged not in (None, self._done):
            self._log()

    def update(self, count: int) -> None:
        """Count more work. With a count of 0 the bar opens, or its clock moves on, if that is due."""
        with self._lock:
            self._done += count
            if self._bar is None:
                if self._enabled and monotonic() >= self._next:
                    self._show()
            elif count:
                self._bar.update(count)
            elif monotonic() >= self._next:
                self._bar.refresh()
                self._next = monotonic() + _CLOCK_SECONDS

    @contextmanager
    def alarm(self) -> Iterator[None]:
        """Open the bar from a thread when the quiet period ends, for a caller that may be busy for longer."""
        if not self._enabled:
            yield
            return
        timer = threading.Timer(_QUIET_SECONDS, self.update, [0])
        timer.name, timer.daemon = "parmap-progress", True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _show(self) -> None:
        notebook = _in_notebook()
        if not (notebook or sys.stderr.isatty()):
            self._log()
            return
        self._bar = _bar_class(notebook and _has_widgets())(
            total=self._total, desc=self._desc, initial=self._initial, unit=self._unit, miniters=1, dynamic_ncols=True
        )
        # The bar opens late, but its clock and rate cover the whole job.
        self._bar.start_t = self._bar.last_print_t = self._bar.start_t - (monotonic() - self._start)
        self._bar.update(self._done - self._initial)

    def _log(self) -> None:
        now = monotonic()
        line = _bar_class(False).format_meter(
            self._done, self._total, now - self._start, 0, self._desc, unit=self._unit, initial=self._initial
        )
        print(line, file=sys.stderr, flush=True)
        # Lines thin out, so that a job of many hours does not flood its log.
        self._logged, self._next = self._done, now + max(_LOG_SECONDS, (now - self._start) / 20)

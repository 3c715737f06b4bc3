"""The actor: a worker's side on Ray."""

import contextlib
import contextvars
import importlib
import logging
import sys
from dataclasses import replace

from parmap.execution.backends.ray_residue import Baseline
from parmap.execution.backends.ray_session import set_variables
from parmap.execution.worker import FAILED, Bootstrap

_logger = logging.getLogger(__name__)


class ParmapWorker:
    """Ray shows this name in its logs."""

    def __init__(self, bootstrap: Bootstrap, variables: dict[str, str | None], *, reusable: bool) -> None:
        set_variables(variables)
        self._baseline: Baseline | None = None
        if reusable and sys.platform == "linux":
            with contextlib.suppress(OSError):  # A sandbox may hide /proc.
                self._baseline = Baseline()
        self.begin(bootstrap)

    def begin(self, bootstrap: Bootstrap) -> None:
        """Become a new worker."""
        if self._baseline is not None:
            # Any other worker freezes its job, which the collector could then neither free nor show.
            bootstrap = replace(bootstrap, warm=True)
            importlib.invalidate_caches()
        self._beacon = bootstrap.beacon
        self._handler = bootstrap()
        # decimal's precision and NumPy's error handling live in the context, and so end with the map.
        self._context = contextvars.copy_context()
        self._failed = False

    def node(self) -> str:
        import ray

        return str(ray.get_runtime_context().get_node_id())

    def handle(self, message: bytes) -> bytes:
        reply = self._context.run(self._handler, message)
        self._failed |= reply[:1] == FAILED
        return reply

    def leave(self) -> bool:
        """Drop the job, and tell whether this process can serve another map."""
        self._beacon.remove()
        baseline = self._baseline if self._baseline and not self._failed and self._handler.end() else None
        del self._handler, self._context
        if baseline is None:
            return False
        if residue := baseline.restore():
            _logger.debug("this Ray worker is not used again, because of %s", residue)
        return residue is None

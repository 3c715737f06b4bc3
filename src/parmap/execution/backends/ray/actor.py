"""The actor: a worker's side on Ray."""

import contextlib
import contextvars
import importlib
import logging
import sys
from dataclasses import replace

from parmap.execution.backends.ray.residue import Baseline
from parmap.execution.backends.ray.session import set_variables
from parmap.execution.protocol.messages import FAILED
from parmap.execution.worker.handler import Bootstrap

_logger = logging.getLogger(__name__)


class ParmapWorker:
    """Ray shows this name in its logs."""

    def __init__(self, bootstrap: Bootstrap, variables: dict[str, str | None], *, reusable: bool) -> None:
        set_variables(variables)
        self._baseline: Baseline | None = None
        if reusable and sys.platform == "linux":
            with contextlib.suppress(OSError):  # A sandbox may hide /proc.
                self._baseline = Baseline()
        self._is_clean = True
        self.begin(bootstrap)

    def begin(self, bootstrap: Bootstrap) -> None:
        """Become a new worker."""
        if not self._is_clean:  # The call was queued behind a `restore` that is ending this process.
            raise RuntimeError("this actor holds the residue of an earlier map")
        self._is_clean = False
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
        """Drop the job, and tell whether this process is worth a `restore`."""
        self._beacon.remove()
        went_well = self._baseline is not None and not self._failed and self._handler.end()
        del self._handler, self._context
        return went_well

    def restore(self) -> None:
        """Become as good as new, or end. No map waits for this: the next one finds an actor or finds it dead."""
        import ray

        assert self._baseline is not None
        try:
            residue = self._baseline.restore()
        except Exception as error:
            residue = repr(error)
        self._is_clean = residue is None
        if not self._is_clean:
            _logger.debug("this Ray worker is not used again, because of %s", residue)
            ray.actor.exit_actor()

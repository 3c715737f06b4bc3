"""The actor: a worker's side on Ray."""

import contextvars
import importlib
import logging
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from parmap.execution.backends.ray_session import set_variables
from parmap.execution.worker import FAILED, Bootstrap

if TYPE_CHECKING:
    from parmap.execution.backends.ray_residue import Baseline

_logger = logging.getLogger(__name__)


class ParmapWorker:
    """Ray shows this name in its logs."""

    def __init__(self, bootstrap: Bootstrap, variables: dict[str, str | None], *, reusable: bool) -> None:
        set_variables(variables)
        self._baseline: Baseline | None = None
        if reusable and sys.platform == "linux":
            from parmap.execution.backends import ray_residue

            self._baseline = ray_residue.Baseline()
        self.begin(bootstrap)

    def begin(self, bootstrap: Bootstrap) -> None:
        """Become a new worker."""
        if self._baseline is not None:
            # Only a warm worker leaves its job within reach of the garbage collector.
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
        went_well = self._baseline is not None and not self._failed and self._handler.end()
        del self._handler, self._context
        if self._baseline is None or not went_well:
            return False
        if residue := self._baseline.restore():
            _logger.debug("this Ray worker is not used again, because of %s", residue)
        return residue is None

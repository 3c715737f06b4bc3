"""A map or filter as its workers get it."""

from dataclasses import dataclass

from parmap.table.formatting import Format
from parmap.transform.spec import Batches, Spec


@dataclass(frozen=True)
class Plan:
    """All that a worker needs to know of a map or filter, but for the rows."""

    spec: Spec
    batches: Batches
    format: Format
    on_error: str
    timeout: float | None
    needs_exact_dicts: bool = False
    """The function may be able to tell a lazy dict subclass from a dict."""
    shortcuts: bool = True

    def roots(self) -> dict[str, object]:
        """The user's own objects."""
        spec, format = self.spec, self.format
        roots: dict[str, object] = {"function": spec.function, "fn_kwargs": spec.fn_kwargs or None, "setup": spec.setup}
        roots |= {"transform": format.transform, "format_kwargs": format.kwargs or None}
        return {name: root for name, root in roots.items() if root is not None}

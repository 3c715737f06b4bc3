"""loky's processes: a fresh interpreter each, with nothing inherited.

Its executor is not used. That makes the interpreter wait at exit for a worker that is still there, and refuses new
workers to a thread that outlives the main one.
"""

from typing import Any

from parmap.execution.backends.local import LocalExecutor


class LokyExecutor(LocalExecutor):
    start_methods = ("spawn",)

    def _method(self, start_method: str | None) -> str:
        return "loky"

    def _process_class(self) -> Any:
        from loky.backend import get_context

        return get_context("loky").Process

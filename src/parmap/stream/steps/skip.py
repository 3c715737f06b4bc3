"""`skip`: all but the first rows. Its state is its input's, since any state but the start lies past them."""

from dataclasses import dataclass

from parmap.stream.core.cursor import Cursor, OneInputCursor, RowRun, State
from parmap.stream.core.plan import Context, Step


@dataclass(frozen=True, eq=False)
class Skip(Step):
    count: int

    def describe(self) -> str:
        return f"skip({self.count})"

    def open(self, context: Context, state: State) -> Cursor:
        unwanted = self.count if state is None and not context.is_peek else 0
        return _SkipCursor(self.inputs[0].open(context.pinned(), state), unwanted, state)


class _SkipCursor(OneInputCursor):
    def __init__(self, source: Cursor, unwanted: int, state: State) -> None:
        super().__init__(source, state)
        self._unwanted = unwanted

    def expect_at_most(self, count: int) -> None:
        self._input.expect_at_most(self._unwanted + count)

    async def _produce(self, want: int) -> RowRun | None:
        while self._unwanted:
            if not (passed := await self._input.discard(self._unwanted)):
                return None
            self._unwanted -= passed
        return await self._input.pull(want)

"""`interleave_datasets`: rows from several streams, in turns or by weighted draws."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from parmap.stream.core.cursor import MOST_ROWS, Bookmark, Cursor, RowRun, State, fixed
from parmap.stream.core.plan import Combination, Context
from parmap.stream.core.randomness import Seed, choices
from parmap.stream.core.rows import Row, as_dicts

FIRST, ALL, EACH_ONCE = STRATEGIES = ("first_exhausted", "all_exhausted", "all_exhausted_without_replacement")


@dataclass(frozen=True, eq=False)
class Interleave(Combination):
    probabilities: tuple[float, ...] | None
    seed: Seed
    strategy: str

    def describe(self) -> str:
        draws = "" if self.probabilities is None else f", probabilities={list(self.probabilities)}, seed={self.seed}"
        return f"interleave({len(self.inputs)} streams{draws}, {self.strategy})"

    @property
    def is_separable(self) -> bool:
        return self.strategy == EACH_ONCE

    def open(self, context: Context, state: State) -> Cursor:
        return _InterleaveCursor(self, context, state)


class _Input:
    """One of the streams, with the rows that were pulled from it and not yet drawn."""

    def __init__(self, open_at: Callable[[State], Cursor], state: State, has_ended: bool) -> None:
        self._open_at = open_at
        self._cursor = open_at(state)
        self._start = fixed(state)
        self._is_untouched = state is None
        self.has_ended = has_ended
        self.rows: list[Row] = []
        self.drawn = 0
        self._after: Callable[[int], State] | None = None

    @property
    def may_have_just_ended(self) -> bool:
        return self.drawn == len(self.rows) and not self._is_untouched

    async def refill(self, want: int) -> bool:
        """Pull more rows. If there are none, go back to the start, and say so."""
        self._start, run = self._cursor.bookmark, await self._cursor.pull(want)
        self.rows, self._after = (as_dicts(run.rows), run.after) if run else ([], None)
        self.drawn, self._is_untouched = 0, run is None
        if run is None:
            self._cursor.close()
            self._cursor, self._start, self.has_ended = self._open_at(None), fixed(None), True
        return run is not None

    def ahead(self) -> Callable[[int], State]:
        """Return the stream's state as a function of how many more rows are drawn."""
        return partial(_state_of_input, self._start, self._after, self.drawn)

    def close(self) -> None:
        self._cursor.close()


def _state_of_input(start: Bookmark, after: Callable[[int], State] | None, drawn: int, more: int) -> State:
    return after(drawn + more) if after and drawn + more else start()


class _InterleaveCursor(Cursor):
    def __init__(self, step: Interleave, context: Context, state: State) -> None:
        super().__init__(state)
        self._step, self._epoch = step, context.epoch
        count = len(step.inputs)
        states, ended = (state["inputs"], state["ended"]) if state else ([None] * count, [False] * count)
        self._inputs = [
            _Input(partial(source.open, context.branch(index)), states[index], ended[index])
            for index, source in enumerate(step.inputs)
        ]
        weights = step.probabilities or [1.0] * count
        self._drawable = [source for source, weight in zip(self._inputs, weights, strict=True) if weight]
        self._turn: int = state["turn"] if state else 0
        self._draws: list[int] = []
        self._first_draw = self._turn

    def _upcoming(self, most: int) -> list[int]:
        step, offset = self._step, self._turn - self._first_draw
        if offset == len(self._draws):
            self._first_draw, offset = self._turn, 0
            if step.probabilities is None:
                self._draws = [turn % len(step.inputs) for turn in range(self._turn, self._turn + MOST_ROWS)]
            else:
                self._draws = choices(step.probabilities, step.seed.value, self._epoch, self._turn, MOST_ROWS)
        return self._draws[offset : offset + most]

    async def _produce(self, want: int) -> RowRun | None:
        strategy, share = self._step.strategy, -(-want // len(self._inputs))
        while True:
            # As in HF, a stream counts as exhausted once its last row is drawn, not at the draw after that.
            for source in self._inputs:
                if source.may_have_just_ended:
                    await source.refill(share)
            if (any if strategy == FIRST else all)(source.has_ended for source in self._drawable):
                return None
            source = self._inputs[self._upcoming(1)[0]]
            is_out = source.has_ended and strategy == EACH_ONCE
            if not is_out and not source.rows and not await source.refill(share):
                self._turn += 1
            elif run := self._draw(MOST_ROWS if is_out else want):
                return run

    def _draw(self, most: int) -> RowRun | None:
        """Draw rows until one of the streams needs more."""
        inputs, first_turn, draws = self._inputs, self._turn, self._upcoming(most)
        aheads, ended = [source.ahead() for source in inputs], [source.has_ended for source in inputs]
        out = {index for index, flag in enumerate(ended) if flag and self._step.strategy == EACH_ONCE}
        rows: list[Row] = []
        passed = 0
        for index in draws:
            source = inputs[index]
            if index in out:
                passed += 1
                continue
            if not source.rows:
                break
            rows.append(source.rows[source.drawn])
            source.drawn += 1
            if source.drawn == len(source.rows):
                break
        self._turn += len(rows) + passed

        def after(count: int) -> State:
            turns = [turn for turn, index in enumerate(draws) if index not in out][:count]
            drawn = Counter(draws[turn] for turn in turns)
            states = [ahead(drawn[index]) for index, ahead in enumerate(aheads)]
            return {"turn": first_turn + turns[-1] + 1, "ended": list(ended), "inputs": states}

        return RowRun(rows, after) if rows else None

    def close(self) -> None:
        for source in self._inputs:
            source.close()

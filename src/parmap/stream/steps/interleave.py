"""`interleave_datasets`: rows from several streams, in turns or by weighted draws."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from parmap.stream.core.cursor import MOST_ROWS, Bookmark, Cursor, RowRun, State, fixed
from parmap.stream.core.plan import Combination, Context
from parmap.stream.core.randomness import Seed, choices
from parmap.stream.core.rows import Row, as_dicts

FIRST, EACH_ONCE = "first_exhausted", "all_exhausted_without_replacement"
_WORTH_A_PULL = 16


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
        # Among many inputs each one's share is a single row, and a pull costs as much as some dozens of them.
        want = max(want, min(4 * len(self.rows), _WORTH_A_PULL))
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


class _Entry(NamedTuple):
    """Where one input stood when a run began."""

    number: int
    ahead: Callable[[int], State]
    has_ended: bool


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
        self._drawable = {source for source, weight in zip(self._inputs, weights, strict=True) if weight}
        self._turn: int = state["turn"] if state else 0
        self._draws: list[int] = []
        self._first_draw = self._turn
        # Nothing that is done for each run may look at all inputs, since with many of them a run is one row.
        self._unended = sum(not source.has_ended for source in self._drawable)
        self._maybe_ended = deque(range(count))
        self._changed: set[int] = set()
        self._log: list[_Entry] = []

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
            while self._maybe_ended:
                if self._inputs[self._maybe_ended[0]].may_have_just_ended:
                    await self._refill(self._maybe_ended[0], share)
                self._maybe_ended.popleft()
            if self._unended < (len(self._drawable) if strategy == FIRST else 1):
                return None
            [index] = self._upcoming(1)
            source = self._inputs[index]
            is_out = source.has_ended and strategy == EACH_ONCE
            if not is_out and not source.rows and not await self._refill(index, share):
                self._turn += 1
            elif run := self._draw(MOST_ROWS if is_out else want):
                return run

    async def _refill(self, index: int, want: int) -> bool:
        source = self._inputs[index]
        counted = source in self._drawable and not source.has_ended
        self._changed.add(index)
        has_rows = await source.refill(want)
        self._unended -= counted and source.has_ended
        return has_rows

    def _logged(self) -> Callable[[], dict[int, _Entry]]:
        """Return a function that gives each input's entry as it is now. A log only grows, until it is replaced."""
        inputs, changed = self._inputs, self._changed
        if not 0 < len(self._log) < 2 * len(inputs):
            self._log, changed = [], set(range(len(inputs)))
        log = self._log
        log += [_Entry(index, inputs[index].ahead(), inputs[index].has_ended) for index in changed]
        self._changed, length = set(), len(log)
        return lambda: {entry.number: entry for entry in log[:length]}

    def _draw(self, most: int) -> RowRun | None:
        """Draw rows until one of the streams needs more."""
        inputs, first_turn, logged = self._inputs, self._turn, self._logged()
        passes_ended, draws = self._step.strategy == EACH_ONCE, self._upcoming(most)
        rows: list[Row] = []
        turns: list[int] = []
        for turn, index in enumerate(draws):
            source = inputs[index]
            if passes_ended and source.has_ended:
                continue
            if not source.rows:
                self._turn += turn
                break
            rows.append(source.rows[source.drawn])
            turns.append(turn)
            source.drawn += 1
            if source.drawn == len(source.rows):
                self._maybe_ended.append(index)
                self._turn += turn + 1
                break
        else:
            self._turn += len(draws)
        sources = list(map(draws.__getitem__, turns))
        self._changed.update(sources)

        def after(count: int) -> State:
            drawn, entries = Counter(sources[:count]), [entry for _, entry in sorted(logged().items())]
            return {
                "turn": first_turn + turns[count - 1] + 1,
                "ended": [entry.has_ended for entry in entries],
                "inputs": [entry.ahead(drawn[entry.number]) for entry in entries],
            }

        return RowRun(rows, after) if rows else None

    def close(self) -> None:
        for source in self._inputs:
            source.close()

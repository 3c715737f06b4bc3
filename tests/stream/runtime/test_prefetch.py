"""Prefetch must never wait for rows that may not come while it holds rows that are ready."""

from itertools import count, islice

import pytest

from parmap import IterableDataset, concatenate_datasets, interleave_datasets
from parmap.stream.core.cursor import Cursor, Pause
from tests.stream.helpers import generated, numbers, state_after


def endless():
    return IterableDataset.from_generator(lambda: ({"n": n} for n in count()))


def dries_up():
    return endless().filter(lambda row: row["n"] < 40)


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (dries_up, 40),
        (lambda: dries_up().shuffle(0, buffer_size=7), 35),
        (lambda: dries_up().batch(6), 6),
        (lambda: endless().map(lambda b: {"n": [n for n in b["n"] if n < 40]}, batched=True, batch_size=9), 40),
        (lambda: concatenate_datasets([numbers(5), dries_up().skip(50)]), 5),
        (lambda: interleave_datasets([dries_up(), endless()]), 70),
        (lambda: endless().map(lambda row: {"n": min(row["n"], 9)}).batch(by_column="n"), 9),
    ],
)
def test_an_endless_input_that_gives_no_more_rows_does_not_hold_back_the_earlier_ones(build, wanted):
    stream = build().map(lambda row: {"m": row["n"]})
    assert list(islice(stream.with_workers(2), wanted)) == list(islice(stream, wanted))


def test_every_step_goes_on_after_a_prefetch_was_put_off(monkeypatch):
    def build():
        def some(size, name="n"):
            return generated(size, 9, size).filter(lambda row: row["n"] % 7 > 2).rename_column("n", name)

        mixed = interleave_datasets([some(40).skip(11), some(30).repeat(2)], [0.5, 0.5], 1)
        grouped = some(50).map(lambda row: {"g": row["n"] // 9}, remove_columns="n").batch(by_column="g")
        both = concatenate_datasets([mixed.shuffle(0, buffer_size=8), some(60, "m").batch(3), grouped], axis=1)
        return both.shard(2, 1).map(lambda batch: batch, batched=True, batch_size=4).take(30).map(lambda row: row)

    rows, state, stream = list(build()), state_after(build(), 20), build().with_workers(2)
    pull, pauses = Cursor.pull, count()

    async def hesitant(cursor, *arguments, **keywords):
        span = await pull(cursor, *arguments, **keywords)
        next(pauses)
        await Pause.NO_ROWS_YET
        return span

    monkeypatch.setattr(Cursor, "pull", hesitant)
    assert list(stream) == rows
    assert state_after(stream, 20) == state
    assert next(pauses) > 20

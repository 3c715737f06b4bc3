"""What the tests of streams share."""

import json
import os
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from parmap import Dataset, IterableDataset, load_dataset


def numbers(count, shards=1, start=0):
    return Dataset.from_dict({"n": list(range(start, start + count))}).to_iterable_dataset(shards)


def count_up(spans):
    for start, stop in spans:
        for n in range(start, stop):
            yield {"n": n}


def generated(*sizes, start=0):
    """A stream of successive numbers, with a shard of each size."""
    spans = []
    for size in sizes:
        spans.append((start, start + size))
        start += size
    return IterableDataset.from_generator(count_up, gen_kwargs={"spans": spans})


def write_files(folder, sizes, kind="jsonl", width=0):
    """Write successive numbers, in one file of each size, and return the paths."""
    paths, start = [], 0
    for index, size in enumerate(sizes):
        rows = [{"n": n, "text": f"row {n} " + "x" * width} for n in range(start, start + size)]
        paths.append(str(folder / f"part-{index:02}.{kind}"))
        start += size
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), paths[-1], row_group_size=max(1, size // 2), compression="none")
        else:
            with open(paths[-1], "w", newline="") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
    return paths


def from_files(paths, **keywords):
    kind = "parquet" if str(paths[0]).endswith(".parquet") else "json"
    return load_dataset(kind, data_files=list(paths), split="train", streaming=True, **keywords)


def ns(rows):
    return [row["n"] for row in rows]


def bag(rows):
    return Counter(json.dumps(row, sort_keys=True) for row in rows)


def through_json(state):
    return json.loads(json.dumps(state, sort_keys=True))


def state_after(stream, count):
    iterator = iter(stream)
    assert len(list(islice(iterator, count))) == count
    return through_json(stream.state_dict())


def assert_resumes_everywhere(build, resumed=None, *, epoch=0, limit=None, every=1):
    """Checkpoint after each row, resume in a new stream, and compare. Return the uninterrupted rows.

    `resumed` builds the second stream, if that differs. Each resumed run is itself checkpointed and resumed once.
    """
    stream = build()
    stream.set_epoch(epoch)
    rows, states = [], [through_json(stream.state_dict())]
    for row in islice(stream, limit):
        rows.append(row)
        states.append(through_json(stream.state_dict()))
    for position in range(0, len(states), every):
        rest = None if limit is None else len(rows) - position
        second = (resumed or build)()
        second.load_state_dict(states[position])
        assert through_json(second.state_dict()) == states[position]
        iterator = iter(second)
        head = list(islice(iterator, min(2, len(rows) - position)))
        third = build()
        third.load_state_dict(through_json(second.state_dict()))
        assert head + list(islice(iterator, rest and rest - len(head))) == rows[position:], f"resumed at {position}"
        assert head + list(islice(third, rest and rest - len(head))) == rows[position:], f"twice from {position}"
    return rows


class Log:
    """Counts what any process adds to it."""

    def __init__(self, path):
        self.path = str(path)
        self.clear()

    def add(self, item):
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, json.dumps(item).encode() + b"\n")
        os.close(descriptor)

    def items(self):
        with open(self.path) as file:
            return [json.loads(line) for line in file]

    def clear(self):
        open(self.path, "w").close()

"""Streams from the Hub. `PYTHONPATH=RELEASE/src python -m tests.released.hub_states FOLDER` writes their states."""

import io
import json
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import parmap
from parmap.distributed import split_dataset_by_node
from tests.hub_server import as_the_hub, serve_hub
from tests.released.write import state_of


def publish(hub):
    def table(start):
        return pa.table({"n": range(start, start + 6), "picture": [f"{n}.png" for n in range(6)]})

    def parquet(start):
        pq.write_table(table(start), sink := io.BytesIO(), row_group_size=2)
        return sink.getvalue()

    def lines(start):
        return "".join(json.dumps(row) + "\n" for row in table(start).to_pylist())

    for name, write in {"parquet": parquet, "jsonl": lines, "txt": lines}.items():
        files = {f"train-{n}.{name}": write(6 * n) for n in range(3)}
        hub.commit(f"released/{name}", files | {f"test.{name}": write(100)})
    hub.commit("released/csv", {f"train-{n}.csv": table(6 * n).to_pandas().to_csv(index=False) for n in range(3)})


def load(name="parquet", split="train", **keywords):
    return parmap.load_dataset(f"released/{name}", split=split, streaming=True, **keywords)


def double(row):
    return {"twice": 2 * row["n"]}


MEDIA = parmap.Features({"n": parmap.Value("int64"), "picture": parmap.Image()})
STREAMS = {
    "parquet": load,
    "json": lambda: load("jsonl"),
    "text": lambda: load("txt"),
    "csv": lambda: load("csv"),
    "shuffled": lambda: load().shuffle(seed=1, buffer_size=5).map(double),
    "two splits": lambda: load(split="train+test"),
    "filtered": lambda: load(columns=["n"], filters=[("n", ">", 2)]),
    "media": lambda: load(features=MEDIA).select_columns(["n"]),
    "shard of files": lambda: load().shard(2, 0),
    "shard of rows": lambda: load().map(double).shard(4, 1),
    "rank": lambda: split_dataset_by_node(load(), 1, 2),
    "rank by shards": lambda: split_dataset_by_node(load(), 0, 2, strategy="shards"),
    "interleaved": lambda: parmap.interleave_datasets([load(), load("csv").select_columns(["n"])]),
    "by URL": lambda: split_dataset_by_node(
        parmap.load_dataset("parquet", data_files="hf://datasets/released/parquet/train-*", streaming=True)["train"],
        0,
        2,
    ),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, serve_hub(work) as hub, as_the_hub(hub, f"{work}/home"):
        publish(hub)
        entries = ",\n".join(f"{json.dumps(name)}: {json.dumps(state_of(build))}" for name, build in STREAMS.items())
    Path(sys.argv[1], "hub_states.json").write_text(f"{{\n{entries}\n}}\n")

"""Load JSON Lines, filter and map on all CPUs, and see how it ran. Run it twice to see the cache at work."""

import json
import random
import tempfile
from pathlib import Path

import parmap as datasets

path = Path(tempfile.gettempdir(), "parmap-quickstart.jsonl")
if not path.exists():
    draw, words = random.Random(0), ["Rows", "Flow", "Through", "Many", "Workers", "And", "Keep", "Their", "Order"]
    rows = ({"id": n, "text": " ".join(draw.choices(words, k=draw.randint(1, 12)))} for n in range(200_000))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))

ds = datasets.load_dataset("json", data_files=str(path), split="train")
ds = ds.filter(lambda row: len(row["text"]) > 20, num_proc="auto")
ds = ds.map(lambda row: {"words": row["text"].lower().split()}, num_proc="auto")

print(ds)
print(ds[0])
print(ds.report)

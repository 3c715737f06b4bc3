"""The benchmark's inputs, made from a seed and kept between runs."""

import io
import json
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

# Part of each file's name: raise it when a generator changes.
_VERSION = 1
_COMMON = (
    "the of and in to a was is for as by with that on from at his an were are which it also be has had first their "
    "after its new one who two been other during time most city into between world state century music school war "
    "system government university river population language church empire research energy species building national"
)
_SYLLABLES = "an ber con de el for gra his in ly man ne or pre qui re son ter un ver"
_ACCENTED = ("café", "Zürich", "São", "naïve", "1914–18")


@cache
def _texts(count: int, words: int) -> pa.Array:
    """Prose with Zipf's frequencies. About a third of the paragraphs are not ASCII."""
    rng = np.random.default_rng([count, words])
    rare = ["".join(rng.choice(_SYLLABLES.split(), rng.integers(2, 4))) for _ in range(3000)]
    vocabulary = np.array([*_COMMON.split(), *rare[:200], *_ACCENTED, *(word.title() for word in rare[200:])])
    weights = 1 / np.arange(2, len(vocabulary) + 2)
    drawn = vocabulary[rng.choice(len(vocabulary), (count, words * 3 // 2), p=weights / weights.sum())]
    lengths = rng.integers(words // 2, words * 3 // 2, count)
    return pa.array(
        [" ".join(row[:length]).capitalize() + "." for row, length in zip(drawn.tolist(), lengths, strict=True)]
    )


def _pick(rng: np.random.Generator, rows: int, words: int) -> pa.Array:
    return _texts(5000, words).take(rng.integers(0, 5000, rows))


def _lists(values: pa.Array, length: int) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, length, dtype=np.int32), values)


def _bools(rng: np.random.Generator, ids: range, total: int) -> dict[str, pa.Array]:
    return {"flag": pa.array(rng.random(len(ids)) < 0.5)}


def _flat(rng: np.random.Generator, ids: range, total: int) -> dict[str, pa.Array]:
    return {
        "id": pa.array([f"q{number:023x}" for number in ids]),
        "title": _pick(rng, len(ids), 3),
        "context": _pick(rng, len(ids), 130),
        "question": _pick(rng, len(ids), 10),
    }


def _squad(rng: np.random.Generator, ids: range, total: int) -> dict[str, pa.Array]:
    texts, starts = _pick(rng, len(ids), 3), pa.array(rng.integers(0, 400, len(ids)))
    answers = pa.StructArray.from_arrays([_lists(texts, 1), _lists(starts, 1)], ["text", "answer_start"])
    return {**_flat(rng, ids, total), "answers": answers}


def _wide(rng: np.random.Generator, ids: range, total: int) -> dict[str, pa.Array]:
    letters = rng.integers(97, 123, 30_000 + len(ids), dtype=np.uint8).tobytes().decode()
    documents = [letters[start : start + 30_000] for start in range(len(ids))]
    return {"label": pa.array(rng.integers(0, 100, len(ids))), "document": pa.array(documents)}


def _skew(rng: np.random.Generator, ids: range, total: int) -> dict[str, pa.Array]:
    """The last tenth of the rows holds nine tenths of the work."""
    return {"steps": pa.array([243_000 if number >= total * 0.9 else 3000 for number in ids])}


def _even(rng: np.random.Generator, ids: range, total: int) -> dict[str, pa.Array]:
    return {"steps": pa.array(rng.integers(1500, 2500, len(ids)))}


def _numbers(rng: np.random.Generator, ids: range, total: int) -> dict[str, pa.Array]:
    return {"number": pa.array(ids)}


def _chats(rng: np.random.Generator, ids: range, total: int) -> dict[str, pa.Array]:
    roles = pa.array(["user", "assistant"] * 3 * len(ids))
    return {"messages": _lists(pa.StructArray.from_arrays([roles, _pick(rng, len(roles), 25)], ["role", "content"]), 6)}


@cache
def _jpegs() -> pa.Array:
    from PIL import Image

    rng, files = np.random.default_rng(0), []
    for _ in range(50):
        blobs = Image.fromarray(rng.integers(0, 256, (24, 24, 3), dtype=np.uint8))
        blobs.resize((320, 240), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=85)
        files.append(file.getvalue())
    return pa.array(files)


def _images(rng: np.random.Generator, ids: range, total: int) -> dict[str, pa.Array]:
    parts = [_jpegs().take(rng.integers(0, 50, len(ids))), pa.array([f"{number}.jpg" for number in ids])]
    return {"number": pa.array(ids), "image": pa.StructArray.from_arrays(parts, ["bytes", "path"])}


def _columns(rng: np.random.Generator, ids: range, total: int) -> dict[str, pa.Array]:
    return {"number": pa.array(ids), **{f"c{n}": pa.array(rng.integers(0, 9, len(ids))) for n in range(1999)}}


_MAKERS: dict[str, Callable[[np.random.Generator, range, int], dict[str, pa.Array]]] = {
    maker.__name__[1:]: maker
    for maker in (_bools, _flat, _squad, _wide, _skew, _even, _numbers, _chats, _images, _columns)
}


def _batches(kind: str, rows: int) -> Iterator[pa.RecordBatch]:
    """Yield batches of 1,000 rows, the size in which HF writes its files."""
    for start in range(0, rows, 1000):
        batch = pa.record_batch(
            _MAKERS[kind](np.random.default_rng(start), range(start, min(start + 1000, rows)), rows)
        )
        if kind == "images":
            features = {"number": {"_type": "Value", "dtype": "int64"}, "image": {"_type": "Image"}}
            batch = batch.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        yield batch


def data_file(folder: Path, kind: str, rows: int, suffix: str = "arrow") -> str:
    """Return the path of a file of this kind and length, and make it if it is missing."""
    path = folder / f"{kind}-{rows}-v{_VERSION}.{suffix}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.part")
        _write(_batches(kind, rows), str(partial), suffix)
        partial.rename(path)
    return str(path)


def _write(batches: Iterator[pa.RecordBatch], path: str, suffix: str) -> None:
    import pyarrow.csv
    import pyarrow.parquet

    if suffix == "jsonl":
        with open(path, "w", encoding="utf-8") as file:
            for batch in batches:
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in batch.to_pylist())
        return
    writers = {"arrow": pa.ipc.new_stream, "csv": pyarrow.csv.CSVWriter, "parquet": pyarrow.parquet.ParquetWriter}
    first = next(batches)
    with writers[suffix](path, first.schema) as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)


def many_files(folder: Path, count: int, rows_each: int) -> str:
    """Return a pattern for `count` small JSON Lines files that number their rows from 0."""
    path = folder / f"files-{count}x{rows_each}-v{_VERSION}"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}.part")
        partial.mkdir(parents=True)
        for index in range(count):
            numbers = range(index * rows_each, (index + 1) * rows_each)
            (partial / f"{index:05}.jsonl").write_text("".join(f'{{"number": {number}}}\n' for number in numbers))
        partial.rename(path)
    return str(path / "*.jsonl")


def read_table(path: str) -> pa.Table:
    return pa.ipc.open_stream(pa.memory_map(path)).read_all().replace_schema_metadata(None)


def tokenizer_file() -> str:
    """Return the path of distilgpt2's tokenizer, the one input that is downloaded."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name = "distilbert/distilgpt2", "tokenizer.json"
    return str(try_to_load_from_cache(*name) or hf_hub_download(*name))

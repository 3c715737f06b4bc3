"""The files that the whole jobs start from, made from a seed and from BERT's vocabulary of English."""

import csv
import io
import json
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# Part of each file's name: raise it when a generator changes.
_VERSION = 1
_MODEL_FILES = {
    "distilbert/distilgpt2": ("config.json", "tokenizer_config.json", "tokenizer.json"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("config.json", "tokenizer_config.json", "tokenizer.json"),
    "google-bert/bert-base-cased": ("config.json", "tokenizer_config.json", "tokenizer.json", "vocab.txt"),
}
_ENDINGS = ("s", "ed", "ing", "er", "ly", "ness", "ism", "ian", "able", "ation")
_ODD = (
    "café",
    "Zürich",
    "naïve",
    "ﬁnal",
    "1914–18",
    "３",
    "東京",
    "<br>",
    "https://example.org/a?b=1",
    "don't",
    "it's",
)
Row = dict[str, Any]


@cache
def model_folder(name: str) -> str:
    """Return the folder of a tokenizer's files, which are downloaded at first use."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    paths = [try_to_load_from_cache(name, file) or hf_hub_download(name, file) for file in _MODEL_FILES[name]]
    return str(os.path.dirname(paths[0]))


@cache
def _vocabulary() -> tuple[Any, Any]:
    """Return about 100,000 words and the running sum of their frequencies, which follow Zipf's law.

    BERT's vocabulary lists whole words by frequency. The rare words are those with an ending, which tokenizers split.
    """
    tokens = Path(model_folder("google-bert/bert-base-cased"), "vocab.txt").read_text(encoding="utf-8").split()
    common = ["the", "a", "I", *(token for token in tokens if token.isalnum() and token.isascii() and len(token) > 1)]
    rng = np.random.default_rng(0)
    rare = [word + ending for word in common[200:] for ending in rng.choice(_ENDINGS, 4, replace=False)]
    words = list(dict.fromkeys([*common[:2000], *_ODD, *common[2000:], *rng.permutation(rare).tolist()]))
    weights = 1 / np.arange(2, len(words) + 2)
    return np.array(words, dtype=object), np.cumsum(weights / weights.sum())


def prose(rng: np.random.Generator, words: int) -> str:
    """Return about this many words, in sentences and paragraphs. No two texts are alike."""
    vocabulary, totals = _vocabulary()
    count = max(3, int(words * rng.lognormal(-0.18, 0.6)))
    drawn = vocabulary[np.searchsorted(totals, rng.random(count) * totals[-1])]
    marks = rng.choice(
        np.array([" ", ", ", ". ", ".\n\n", "  "], dtype=object), count, p=[0.87, 0.06, 0.055, 0.01, 0.005]
    )
    return str("".join(drawn + marks)).rstrip(" ,.\n") + "."


def _documents(rng: np.random.Generator, rows: int) -> Iterator[Row]:
    for number in range(rows):
        yield {"id": number, "text": prose(rng, 330 if number % 20 else 10), "source": f"site{number % 50}"}


def _chats(rng: np.random.Generator, rows: int) -> Iterator[Row]:
    for number in range(rows):
        turns = [("user", 15), ("assistant", 40)] * int(rng.integers(1, 3))
        yield {"id": number, "messages": [{"role": role, "content": prose(rng, words)} for role, words in turns]}


def _reviews(rng: np.random.Generator, rows: int) -> Iterator[Row]:
    for number in range(rows):
        yield {"id": number, "text": prose(rng, 60).replace("\n", " "), "label": int(rng.integers(2))}


def _questions(rng: np.random.Generator, rows: int) -> Iterator[Row]:
    for number in range(rows):
        context = prose(rng, 170)
        start = context.find(" ", int(rng.integers(len(context) // 2))) + 1
        answers = {"text": [context[start:].split()[0]], "answer_start": [start]}
        yield {"id": number, "question": prose(rng, 9)[:150], "context": context, "answers": answers}


def _repeats(rng: np.random.Generator, rows: int) -> Iterator[Row]:
    """A tenth of the texts repeat an earlier one, and a tenth do so with another last word."""
    recent: list[str] = []
    for number in range(rows):
        earlier = recent[int(rng.integers(len(recent)))] if recent else ""
        text = {8: earlier, 9: f"{earlier} {number}"}.get(number % 10) or prose(rng, 200)
        recent = [*recent[-200:], text]
        yield {"id": number, "text": text}


def _photos(rng: np.random.Generator, rows: int) -> Iterator[Row]:
    from PIL import Image

    for number in range(rows):
        blobs = Image.fromarray(rng.integers(0, 256, (48, 64, 3), dtype=np.uint8))
        blobs.resize((500, 375), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=85)
        yield {"id": number, "image": {"bytes": file.getvalue(), "path": f"{number}.jpg"}, "label": number % 10}


def _clips(rng: np.random.Generator, rows: int) -> Iterator[Row]:
    import soundfile

    for number in range(rows):
        seconds = np.arange(int(rng.integers(3, 12)) * 16_000) / 16_000
        samples = 0.3 * np.sin(seconds * rng.uniform(600, 3000)) + rng.normal(0, 0.02, len(seconds))
        soundfile.write(file := io.BytesIO(), samples, 16_000, format="FLAC")
        yield {"id": number, "audio": {"bytes": file.getvalue(), "path": f"{number}.flac"}, "sentence": prose(rng, 12)}


_MAKERS: dict[str, Callable[[np.random.Generator, int], Iterator[Row]]] = {
    "documents.jsonl": _documents,
    "chats.jsonl": _chats,
    "reviews.csv": _reviews,
    "questions.jsonl": _questions,
    "repeats.jsonl": _repeats,
    "photos.parquet": _photos,
    "clips.parquet": _clips,
}


def input_file(folder: Path, name: str, rows: int) -> str:
    """Return the path of an input with this many rows, and make it if it is missing."""
    path = folder / f"{rows}-v{_VERSION}-{name}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.part")
        _write(_MAKERS[name](np.random.default_rng(0), rows), partial, path.suffix)
        partial.rename(path)
    return str(path)


def _write(rows: Iterator[Row], path: Path, suffix: str) -> None:
    if suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(list(rows)), path, row_group_size=100)
        return
    with open(path, "w", encoding="utf-8", newline="") as file:
        if suffix == ".jsonl":
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        else:
            first = next(rows)
            writer = csv.DictWriter(file, list(first))
            writer.writeheader()
            writer.writerow(first)
            writer.writerows(rows)

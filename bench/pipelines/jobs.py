"""The whole jobs, written as users write them for Hugging Face `datasets`, with its default settings.

Each takes the module to use as `datasets`, and yields the name of each step when that step is done. What comes before
the first `yield`, such as imports and loading a tokenizer, is not timed.
"""

import hashlib
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

Row = dict[str, Any]
BLOCK = 512


@dataclass(frozen=True)
class Script:
    """What a job's script would have as constants."""

    datasets: Any
    path: str
    output: str
    num_proc: int | None
    model: str | None


def _tokenizer(script: Script) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(script.model)


def pretraining(script: Script) -> Iterator[str]:
    tokenizer, n = _tokenizer(script), script.num_proc
    markup, spaces = re.compile(r"<[^>]+>|https?://\S+"), re.compile(r"[ \t]{2,}")

    def clean(row: Row) -> Row:
        return {"text": spaces.sub(" ", markup.sub("", unicodedata.normalize("NFKC", row["text"]))).strip()}

    def group(batch: Row) -> Row:
        joined = {name: list(chain(*batch[name])) for name in batch}
        length = len(joined["input_ids"]) // BLOCK * BLOCK
        return {name: [ids[at : at + BLOCK] for at in range(0, length, BLOCK)] for name, ids in joined.items()}

    yield "start"
    ds = script.datasets.load_dataset("json", data_files=script.path, split="train")
    yield "load"
    ds = ds.map(clean, num_proc=n).filter(lambda row: len(row["text"].split()) >= 30, num_proc=n)
    yield "clean and filter"
    ds = ds.map(lambda batch: tokenizer(batch["text"]), batched=True, remove_columns=ds.column_names, num_proc=n)
    yield "tokenize"
    ds = ds.map(group, batched=True, num_proc=n)
    yield "group"
    ds = ds.map(lambda batch: {"labels": batch["input_ids"].copy()}, batched=True, num_proc=n)
    yield "labels"
    ds.save_to_disk(script.output)
    yield "save"


def fine_tuning(script: Script) -> Iterator[str]:
    tokenizer, n = _tokenizer(script), script.num_proc

    def encode(row: Row) -> Row:
        """Only the last answer counts for the loss."""
        whole = tokenizer.apply_chat_template(row["messages"], return_dict=True)
        prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, return_dict=True)
        masked = len(prompt["input_ids"])
        return {**whole, "labels": [-100] * masked + whole["input_ids"][masked:]}

    yield "start"
    ds = script.datasets.load_dataset("json", data_files=script.path, split="train")
    yield "load"
    ds = ds.map(encode, remove_columns=["messages"], num_proc=n)
    yield "template and mask"
    ds = ds.filter(lambda row: len(row["input_ids"]) <= 384, num_proc=n)
    yield "filter"
    ds.save_to_disk(script.output)
    yield "save"


def classification(script: Script) -> Iterator[str]:
    tokenizer = _tokenizer(script)

    def encode(batch: Row) -> Any:
        return tokenizer(batch["text"], truncation=True, padding="max_length", max_length=128)

    yield "start"
    ds = script.datasets.load_dataset("csv", data_files=script.path, split="train")
    yield "load"
    ds = ds.map(encode, batched=True, remove_columns=["text"], num_proc=script.num_proc)
    yield "tokenize"
    ds.save_to_disk(script.output)
    yield "save"


def questions(script: Script) -> Iterator[str]:
    tokenizer = _tokenizer(script)

    def encode(batch: Row) -> Any:
        windows = tokenizer(
            batch["question"],
            batch["context"],
            truncation="only_second",
            max_length=256,
            stride=64,
            padding="max_length",
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        rows, spans = windows.pop("overflow_to_sample_mapping"), []
        for window, offsets in enumerate(windows.pop("offset_mapping")):
            answers, parts = batch["answers"][rows[window]], windows.sequence_ids(window)
            start = answers["answer_start"][0]
            stop = start + len(answers["text"][0])
            inside = [at for at, (low, high) in enumerate(offsets) if parts[at] == 1 and start < high and low < stop]
            spans.append((inside[0], inside[-1]) if inside else (0, 0))
        windows["start_positions"], windows["end_positions"] = map(list, zip(*spans, strict=True))
        windows["id"] = [batch["id"][row] for row in rows]
        return windows

    yield "start"
    ds = script.datasets.load_dataset("json", data_files=script.path, split="train")
    yield "load"
    ds = ds.map(encode, batched=True, remove_columns=ds.column_names, num_proc=script.num_proc)
    yield "tokenize"
    ds.save_to_disk(script.output)
    yield "save"


def images(script: Script) -> Iterator[str]:
    from PIL import Image

    mean, deviation = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)

    def to_tensor(row: Row) -> Row:
        picture = row["image"].convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
        return {"pixel_values": ((np.asarray(picture, np.float32) / 255 - mean) / deviation).transpose(2, 0, 1)}

    yield "start"
    ds = script.datasets.load_dataset("parquet", data_files=script.path, split="train")
    ds = ds.cast_column("image", script.datasets.Image())
    yield "load"
    ds = ds.map(to_tensor, remove_columns=["image"], num_proc=script.num_proc)
    yield "to tensors"
    ds.save_to_disk(script.output)
    yield "save"


def audio(script: Script) -> Iterator[str]:
    import soundfile
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor()

    def to_features(row: Row) -> Row:
        # The function decodes, since HF's own decoder needs FFmpeg and gives slightly other samples.
        samples, rate = soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32")
        return {"input_features": extractor(samples, sampling_rate=rate).input_features[0]}

    yield "start"
    ds = script.datasets.load_dataset("parquet", data_files=script.path, split="train")
    yield "load"
    ds = ds.map(to_features, remove_columns=["audio"], num_proc=script.num_proc)
    yield "features"
    ds.save_to_disk(script.output)
    yield "save"


def _deduplicate(script: Script, keys: Callable[[Row], Row]) -> Iterator[str]:
    """Drop each row that shares one of its keys with an earlier row."""
    yield "start"
    ds = script.datasets.load_dataset("json", data_files=script.path, split="train")
    yield "load"
    ds = ds.map(keys, num_proc=script.num_proc)
    yield "hash"
    seen: set[str] = set()
    repeats = set()
    for number, own in zip(ds["id"], ds["keys"], strict=True):
        if not seen.isdisjoint(own):
            repeats.add(number)
        seen.update(own)
    ds = ds.filter(lambda row: row["id"] not in repeats, num_proc=script.num_proc).remove_columns(["keys"])
    yield "drop repeats"
    ds.save_to_disk(script.output)
    yield "save"


def exact_duplicates(script: Script) -> Iterator[str]:
    def digest(row: Row) -> Row:
        return {"keys": [hashlib.md5(" ".join(row["text"].lower().split()).encode()).hexdigest()]}

    return _deduplicate(script, digest)


def near_duplicates(script: Script) -> Iterator[str]:
    prime = np.uint64(2**61 - 1)
    slopes, shifts = np.random.default_rng(0).integers(1, prime, (2, 128), dtype=np.uint64)

    def minhash_bands(row: Row) -> Row:
        words = row["text"].lower().split()
        shingles = {" ".join(words[at : at + 5]) for at in range(max(1, len(words) - 4))}
        hashes = [int.from_bytes(hashlib.sha1(shingle.encode()).digest()[:4]) for shingle in shingles]
        signature = ((np.array(hashes, np.uint64)[:, None] * slopes + shifts) % prime).min(axis=0)
        return {"keys": [hashlib.md5(band.tobytes()).hexdigest() for band in signature.reshape(16, 8)]}

    return _deduplicate(script, minhash_bands)


@dataclass(frozen=True)
class Pipeline:
    job: Callable[[Script], Iterator[str]]
    input: str
    rows: int
    peers: tuple[str, ...]
    """Those beside HF that can give the same rows."""
    model: str | None = None


_BERT, _BOTH = "google-bert/bert-base-cased", ("daft-threads", "ray-data")
# Packed blocks depend on where each batch starts, which only HF's interface fixes. Daft's functions keep the row count.
PIPELINES = {
    "pretraining": Pipeline(pretraining, "documents.jsonl", 12_000, ("hf-engine",), "distilbert/distilgpt2"),
    "fine-tuning": Pipeline(
        fine_tuning, "chats.jsonl", 16_000, ("hf-engine", *_BOTH), "HuggingFaceTB/SmolLM2-135M-Instruct"
    ),
    "classification": Pipeline(classification, "reviews.csv", 40_000, _BOTH, _BERT),
    "questions": Pipeline(questions, "questions.jsonl", 10_000, ("ray-data",), _BERT),
    "images": Pipeline(images, "photos.parquet", 800, _BOTH),
    "audio": Pipeline(audio, "clips.parquet", 400, _BOTH),
    "exact-duplicates": Pipeline(exact_duplicates, "repeats.jsonl", 40_000, _BOTH),
    "near-duplicates": Pipeline(near_duplicates, "repeats.jsonl", 10_000, _BOTH),
}

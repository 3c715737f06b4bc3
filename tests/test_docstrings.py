"""Runs the example in each public docstring, among the things that it takes for granted."""

import doctest
import inspect
import json
import os
import shutil
from pathlib import Path

import datasets
import duckdb
import numpy as np
import pandas
import PIL.Image
import pyarrow as pa
import pytest
import soundfile
from torch.utils.data import DataLoader

import parmap
from parmap.table.codecs.audio import AudioDecoder
from tests.http_server import serve

COLUMNS = {"text": ["Good", "Bad"] * 100, "label": [1, 0] * 100}
# Each is added where an example names it.
MORE_COLUMNS = {
    "answers": {"text": ["a"], "start": [0]},
    "audio": "sound.wav",
    "episode": 1,
    "genre": "crime",
    "image": "picture.png",
    "input_ids": [1, 2],
    "length": 4,
    "sentence": "Fine",
    "title": "A title",
    "url": "a/page",
}


def docstrings():
    for owner in (*(getattr(parmap, name) for name in parmap.__all__), AudioDecoder):
        yield owner.__name__, owner.__doc__
        for name in dir(owner) if inspect.isclass(owner) else ():
            if not name.startswith("_") and (callable(value := getattr(owner, name)) or isinstance(value, property)):
                yield f"{owner.__name__}.{name}", value.__doc__


EXAMPLES = {name: text for name, text in docstrings() if ">>>" in (text or "")}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, ds = tmp_path_factory.mktemp("files"), parmap.Dataset.from_dict(COLUMNS)
    for name in ("a.jsonl", "b.jsonl", "train.jsonl", "train-0.jsonl.gz"):
        ds.to_json(folder / name)
    for name in ("train", "test", "reviews"):
        ds.to_csv(folder / f"{name}.csv", sep=";")
        ds.to_parquet(folder / f"{name}.parquet")
    ds.save_to_disk(folder / "prepared")
    soundfile.write(folder / "sound.wav", np.zeros(80), 8000)
    PIL.Image.new("L", (2, 2)).save(folder / "picture.png")
    with serve(folder) as server:
        yield folder, server.url()


def tokenize(batch, **_):
    return {"length": [len(text) for text in batch["text"]]}


def read(paths):
    yield from ({"text": path} for path in paths)


def surroundings(name, text):
    columns = COLUMNS | {key: [value] * 200 for key, value in MORE_COLUMNS.items() if f'"{key}"' in text}
    if name == "Dataset.rename_columns":
        del columns["text"]
    ds = parmap.Dataset.from_dict(columns)
    ds = ds.cast_column("audio", parmap.Audio()) if name == "AudioDecoder" else ds
    stream = ds.to_iterable_dataset(num_shards=8)
    Path("position.json").write_text(json.dumps(stream.state_dict()))
    streams = name.startswith("Iterable")
    return {
        **{key: getattr(parmap, key) for key in parmap.__all__},
        **{module.__name__: module for module in (datasets, duckdb, json, os, pandas, parmap)},
        **{key: ds.with_format(None) for key in ("ds", "other", "wiki", "books", "train", "test")},
        **dict.fromkeys(("tokenize", "add_noise", "extract_features"), tokenize),
        **dict.fromkeys(("predict", "tokenizer", "train") if streams else ("tokenizer",), lambda rows, **_: list(rows)),
        "read_articles": read,
        "read_logs": read,
        "paths": ["a", "b"],
        "speech": ds.to_list(),
        "job_number": 1,
        "pa": pa,
        "Path": Path,
        "DataLoader": DataLoader,
        "stream": stream,
        "steps": stream,
        "splits": parmap.IterableDatasetDict(train=stream) if streams else parmap.DatasetDict(train=ds, test=ds),
    }


class OnlyStatedOutput(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_and_gives_what_it_shows(name, files, tmp_path, monkeypatch):
    folder, url = files
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "work"))
    # Fresh workers would each import this module, and torch with it.
    monkeypatch.setenv("PARMAP_BACKEND", "serial")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    text = EXAMPLES[name].replace("https://example.org/", url).replace("# doctest: +SKIP", "")
    assert "://" not in text.replace(url, ""), "an example must not reach the network"
    test = doctest.DocTestParser().get_doctest(text, surroundings(name, text), name, None, 0)
    report = []
    results = doctest.DocTestRunner(OnlyStatedOutput(), False, doctest.NORMALIZE_WHITESPACE).run(
        test, out=report.append
    )
    assert results.attempted and not results.failed, "".join(report)

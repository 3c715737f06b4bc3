"""An entry of the first release stays a hit, unless a fix since then may change its rows."""

import importlib
import json
import os
import random
from os import environ as ENV

import PIL.Image
import pytest
import xxhash

import parmap
from parmap import Dataset, Features, Image

WORDS = {"a": ["x"]}
DATA = os.path.join(os.path.dirname(__file__), "fixtures", "export-1.arrow")
RANDOM = random.Random(0)


@pytest.fixture
def age(cache_dir):
    """Rewrite the cache as the first release would have written it."""

    def rewrite():
        for path in cache_dir.rglob("manifest.json"):
            old = json.loads(path.read_text())["content"]
            old["state_is_split"] = old["workers"] > 1
            old = {key: old[key] for key in ("features", "spans", "errors", "fault_policy", "state_is_split")}
            old["state"] = None
            checksum = xxhash.xxh3_64_hexdigest(json.dumps(old).encode())
            path.write_text(json.dumps({"format": 1, "checksum": checksum, "content": old}))

    return rewrite


def pure(row):
    return {"y": WORDS["a"] + [repr(row["n"])]}


def drawing(row):
    return {"y": RANDOM.random() if row["n"] < 0 else 0.0}


class Rebinding:
    last = ""

    def __call__(self, row):
        if row["n"] < 0:
            self.last = "negative"
        return {"y": self.last}


def assigning(row):
    row["n"] = -1
    return row if row["x"] < 1 else {"n": 1}


def helper(name):
    return os.environ.get(name)


def opening(row):
    with open(os.devnull) as file:
        return {"y": file.read()}


def logging(row):
    with open(os.devnull, "a") as file:
        return {"y": file.write("call")}


CASES = {
    "a pure function with other workers": (pure, {"num_proc": 2}, {}, None),
    "a generator with the same workers": (drawing, {"num_proc": 2}, {"num_proc": 3}, None),
    "a generator with other workers": (drawing, {"num_proc": 2}, {}, "state"),
    "an attribute with other workers": (Rebinding(), {}, {"num_proc": 2}, "state"),
    "a variable in the key": (lambda row: {"y": os.environ["MODE"]}, {}, {}, None),
    "a variable by a helper": (lambda row: {"y": helper("MODE")}, {}, {}, "environment variables"),
    "a variable by an alias": (lambda row: {"y": ENV["MODE"]}, {}, {}, "environment variables"),
    "a computed module": (lambda row: {"y": importlib.import_module("OS".lower()).sep}, {}, {}, "modules"),
    "a file that is opened": (opening, {}, {}, "files"),
    "a file that is named": (lambda row: {"y": repr(DATA)}, {}, {}, "files"),
    "a log that is written": (logging, {}, {}, None),
    "a removed column": (pure, {"remove_columns": "n"}, {"remove_columns": "n"}, None),
    "an assigned and removed column": (assigning, {"remove_columns": "n"}, {"remove_columns": "n"}, "remove_columns"),
}


def check(run, age, fault, then=None):
    run()
    age()
    out = (then or run)()
    assert out.report.cached == (fault is None), out.report.reasons
    assert fault is None or any("from parmap 0.1.0, which" in line and fault in line for line in out.report.reasons)
    assert (then or run)().report.cached


@pytest.mark.parametrize("case", CASES)
def test_only_what_may_be_wrong_is_computed_again(case, age, monkeypatch):
    fn, then, now, fault = CASES[case]
    monkeypatch.setenv("MODE", "a")
    ds = Dataset.from_dict({"n": range(4), "x": [0.1, 0.2, 1.3, 1.4]})

    def run(keywords):
        return ds.map(fn, load_from_cache_file=True, **keywords)

    check(lambda: run(then), age, fault, lambda: run(now))


@pytest.mark.parametrize(("values", "fault"), [([0.1, 0.2], "round"), ([1, 2], None)])
def test_a_formatted_map_is_computed_again_if_it_rewrote_wide_floats(age, values, fault):
    ds = Dataset.from_dict({"n": values}).with_format("numpy")
    check(lambda: ds.map(lambda b: {"n": b["n"] * 2}, batched=True, load_from_cache_file=True), age, fault)


@pytest.mark.parametrize(("column", "fault"), [("json", "Json"), ("n", None)])
def test_a_map_with_features_is_computed_again_if_it_rewrote_json(age, column, fault):
    ds = Dataset.from_dict({"json": [[1]], "n": [1]}, Features(json=parmap.Json(), n=parmap.Value("int8")))
    check(lambda: ds.map(lambda row: {column: 2}, features=ds.features, load_from_cache_file=True), age, fault)


def only_editing(row):
    row["n"] = -1


@pytest.mark.parametrize(("fn", "fault"), [(only_editing, "edits"), (pure, None)])
def test_a_map_of_an_object_is_computed_again_if_it_only_edited_the_items(age, fn, fault):
    check(lambda: Dataset.from_indexable([{"n": 1}]).map(fn, load_from_cache_file=True), age, fault)


@pytest.mark.parametrize(
    ("embedded", "fn", "fault"),
    [
        (False, lambda row: {"y": row["image"].width}, "media"),
        (True, lambda row: {"y": row["image"].width}, None),
        (False, pure, None),
    ],
)
def test_a_map_is_computed_again_if_it_decoded_paths(age, tmp_path, embedded, fn, fault):
    PIL.Image.new("L", (2, 1)).save(path := tmp_path / "a.png")
    ds = Dataset.from_dict({"image": [path.read_bytes() if embedded else str(path)]}, Features(image=Image()))
    check(lambda: ds.add_column("n", [0]).map(fn, load_from_cache_file=True), age, fault)


@pytest.mark.parametrize("reads", [False, True])
def test_a_generator_is_run_again_if_it_may_have_read_files(age, cache_dir, reads):
    def generate():
        yield {"y": 1}

    def read():
        yield opening(None)

    Dataset.from_generator(read if reads else generate)
    age()
    before = set(cache_dir.rglob("manifest.json"))
    Dataset.from_generator(read if reads else generate)
    assert (set(cache_dir.rglob("manifest.json")) != before) == reads


def test_a_new_version_keeps_the_keys_and_is_noted_in_new_entries(source, cache_dir, monkeypatch):
    def fn(row):
        return {"y": repr(parmap.Value("int8"))}

    source.map(fn)
    monkeypatch.setattr(parmap, "__version__", "9.9")
    assert source.map(fn).report.cached
    source.map(pure)
    releases = {json.loads(path.read_text())["content"]["release"] for path in cache_dir.rglob("about.json")}
    assert len(releases) == 2 and "9.9" in releases

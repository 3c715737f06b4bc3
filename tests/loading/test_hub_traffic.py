"""What a dataset on the Hub costs in bytes and calls, and who gets the token."""

import io
import json
import zipfile
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import load_dataset
from parmap.distributed import split_dataset_by_node
from parmap.files import remote
from parmap.stream.sources import hub as hub_source
from tests.http_server import serve

FILES, GROUPS, GROUP = 4, 5, 50
ROWS = FILES * GROUPS * GROUP
NAME = "traffic/wide"


def parquet(numbers, group=GROUP, width=500):
    random = np.random.default_rng(numbers[0])
    table = pa.table({"n": numbers, "text": [random.bytes(width).hex() for _ in numbers]})
    pq.write_table(table, sink := io.BytesIO(), row_group_size=group, write_statistics=["n"])
    return sink.getvalue()


@pytest.fixture(scope="module")
def size(hub_server):
    starts = range(0, ROWS, GROUPS * GROUP)
    files = {f"data/train-{start:03}.parquet": parquet(range(start, start + GROUPS * GROUP)) for start in starts}
    hub_server.commit(NAME, files)
    return sum(map(len, files.values()))


def stream(name=NAME, **keywords):
    return load_dataset(name, split="train", streaming=True, **keywords)


def by_url(**keywords):
    return stream("parquet", data_files=f"hf://datasets/{NAME}/data/*", **keywords)


def whole(**keywords):
    return load_dataset(NAME, split="train", **keywords)


@pytest.mark.parametrize("load", [stream, by_url, whole])
def test_a_read_fetches_what_it_needs_once(hub, size, load):
    assert list(load()["n"]) == list(range(ROWS))
    assert 0.98 * size < hub.bytes_served < 1.03 * size
    assert sum(request["kind"] == "storage" for request in hub.requests) <= FILES * (GROUPS + 2)
    hub.reset()
    assert list(load(columns=["n"])) == [{"n": n} for n in range(ROWS)]
    assert hub.bytes_served < 0.03 * size
    hub.reset()
    assert list(load(filters=[("n", ">=", 910)])["n"]) == list(range(910, ROWS))
    assert hub.bytes_served < 0.12 * size


@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
def test_lines_are_fetched_once_though_the_first_are_read_for_the_features(hub, suffix):
    text = "".join(json.dumps({"text": f"{n:500}"}) + "\n" for n in range(9000))
    hub.commit(f"traffic/{suffix}", {f"train-{n}.{suffix}": text + "{}\n" * n for n in range(2)})
    rows = stream(f"traffic/{suffix}")
    assert (rows.num_shards, sum(1 for _ in rows)) == (4, 18_001)
    assert hub.bytes_served < 1.03 * 2 * len(text)


def test_the_api_is_called_about_as_often_as_by_hf(hub):
    hub.commit(
        "traffic/many",
        {f"data/{n:04}.parquet": parquet([n], width=1) for n in range(20)}
        | {f"data/x{n}.parquet": b"" for n in range(230)},
    )
    pattern = "data/00*.parquet"
    urls = [f"hf://datasets/traffic/many/data/{n:04}.parquet" for n in range(20)]
    for name, files in (
        ("traffic/many", pattern),
        ("parquet", f"hf://datasets/traffic/many/{pattern}"),
        ("parquet", urls),
    ):
        calls = []
        for load in (load_dataset, datasets.load_dataset):
            HfFileSystem.clear_instance_cache()
            hub.reset()
            assert [row["n"] for row in load(name, data_files=files, streaming=True)["train"]] == list(range(20))
            calls.append(hub.api_calls)
        assert calls[0] <= calls[1] + 1


@pytest.mark.parametrize(("most_cut", "blocks"), [(FILES, FILES * GROUPS), (FILES - 1, FILES)])
def test_a_resume_fetches_only_the_rest_even_where_files_are_too_many_to_cut(hub, size, monkeypatch, most_cut, blocks):
    monkeypatch.setattr(hub_source, "_MOST_FILES_CUT", most_cut)
    first = stream()
    assert (first.num_shards, len(list(islice(first, 910)))) == (blocks, 910)
    hub.reset()
    second = stream()
    second.load_state_dict(first.state_dict())
    assert list(second["n"]) == list(range(910, ROWS))
    assert hub.bytes_served < 0.12 * size


@pytest.mark.parametrize("columns", [None, ["n"]])
def test_very_many_small_row_groups_share_blocks_and_requests(hub, monkeypatch, columns):
    monkeypatch.setattr(hub_source, "_FEW_BLOCKS", 10)
    hub.commit("traffic/crumbs", {f"train-{n}.parquet": parquet(range(n, n + 600), group=1) for n in (0, 600)})
    ranks = [split_dataset_by_node(stream("traffic/crumbs", columns=columns), rank, 3) for rank in range(3)]
    assert [n for rows in ranks for n in rows["n"]] == list(range(1200))
    assert sum(request["kind"] == "storage" for request in hub.requests) < 20


def doubled(row):
    return {"n": row["n"], "twice": 2 * row["n"]}


def shuffled(load=stream, **keywords):
    return load(**keywords).map(doubled).shuffle(seed=1, buffer_size=70)


@pytest.mark.parametrize(("load", "world", "workers"), [(stream, 2, 0), (by_url, 3, 0), (stream, 2, 2)])
def test_ranks_get_equally_many_rows_and_fetch_each_about_once(hub, size, load, world, workers):
    ranks = [split_dataset_by_node(shuffled(load), rank, world) for rank in range(world)]
    parts = [list((rows.with_workers(workers) if workers else rows)["n"]) for rows in ranks]
    assert [len(part) for part in parts] == [ROWS // world] * world
    assert sorted(n for part in parts for n in part) == list(range(ROWS - ROWS % world))
    assert hub.bytes_served < 1.13 * size


def test_ranks_take_turns_where_their_numbers_of_rows_could_differ_or_if_asked_to(hub, size):
    plans = {"auto": stream(columns=["n"]).filter(lambda row: row["n"] < 9), "examples": stream(columns=["n"])}
    for strategy, rows in plans.items():
        assert list(islice(split_dataset_by_node(rows, 1, 2, strategy=strategy)["n"], 4)) == [1, 3, 5, 7]


@pytest.fixture
def small_stream(hub):
    hub.commit("traffic/ranks", {"train.parquet": parquet(range(120), group=25, width=1)})
    return shuffled(name="traffic/ranks")


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 9)), min_size=2, max_size=4), st.booleans())
def test_a_ranks_state_serves_any_rank_of_any_number(small_stream, runs, own_state):
    states, seen = [], []
    for number, (world, steps) in enumerate(runs, 1):
        ranks = [split_dataset_by_node(small_stream, rank, world) for rank in range(world)]
        for rank, rows in enumerate(ranks):
            if states:
                rows.load_state_dict(json.loads(states[rank % len(states) if own_state else 0]))
            seen += [row["n"] for row in islice(rows, steps if number < len(runs) else None)]
        states = [json.dumps(rows.state_dict()) for rows in ranks]
    assert len(seen) == len(set(seen)) > 120 - world


@pytest.mark.parametrize("kind", ["api", "resolve"])
@pytest.mark.parametrize("load", [stream, by_url])
def test_a_used_up_rate_limit_is_waited_for(hub, size, monkeypatch, kind, load):
    monkeypatch.setattr(remote, "sleep", (waits := []).append)
    if kind == "api":
        hub.set(limited={kind: 1})
    rows = load(columns=["n"])
    if kind == "resolve":
        hub.set(limited={kind: 1})
    assert (len(list(rows)), waits) == (ROWS, [78])


def test_the_token_goes_to_the_hub_and_to_no_other_server(hub, tmp_path):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "private")
    hub.commit("traffic/private", {"data/a.txt": "private", "a.zip": sink.getvalue()})
    hub.set(private={"traffic/private": "hf_given"})
    folder, resolve = "hf://datasets/traffic/private", f"{hub.endpoint}/datasets/traffic/private/resolve/main"
    for keywords in (
        {"path": "traffic/private", "data_dir": "data"},
        {"path": "text", "data_dir": f"{folder}/data"},
        *({"path": "text", "data_files": f"{start}/data/a.txt"} for start in (folder, resolve)),
        *({"path": "text", "data_files": f"zip://a.txt::{start}/a.zip"} for start in (folder, resolve)),
    ):
        rows = load_dataset(**keywords, split="train", streaming=True, token="hf_given")
        assert list(rows) == [{"text": "private"}]
        assert "hf_given" not in json.dumps(rows.state_dict()) + repr(rows.info)
    with pytest.raises(PermissionError, match="token="):
        load_dataset("text", data_files=f"{resolve}/data/a.txt")
    assert hub.requests[-1]["authorization"] == "Bearer hf_login"
    with pytest.raises(FileNotFoundError, match="token="):
        load_dataset("text", data_files=f"{folder}/data/a.txt", token=False)
    assert hub.requests[-1]["authorization"] is None
    ours = [request for request in hub.requests if request["kind"] == "storage" and request["path"].endswith(".txt")]
    assert {request["authorization"] for request in ours} == {None}

    (look_alike := tmp_path / "datasets/a/b/resolve/main").mkdir(parents=True)
    (look_alike / "a.txt").write_text("public")
    with serve(tmp_path) as other:
        mixed = [other.url("datasets/a/b/resolve/main/a.txt"), f"{resolve}/data/a.txt", f"file://{look_alike}/a.txt"]
        assert list(stream("text", data_files=mixed, token="hf_given")["text"]) == ["public", "private", "public"]
        assert not [request for request in other.requests if "authorization" in request["headers"]]

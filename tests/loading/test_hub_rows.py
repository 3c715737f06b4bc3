"""A dataset on the Hub has HF's rows and features, whoever reads its files."""

import gzip
import io
import json
import pickle
import tarfile
from datetime import datetime
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import parmap
from parmap import DataFileError, load_dataset
from parmap.table.features import as_features
from tests.released import hub_states
from tests.released.recipes import shown

RELEASED = json.loads((Path(hub_states.__file__).with_name("d2060b4") / "hub_states.json").read_text())


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := io.BytesIO(), row_group_size=2)
    return sink.getvalue()


def arrow(**columns):
    with pa.ipc.new_stream(sink := io.BytesIO(), pa.table(columns).schema) as writer:
        writer.write(pa.table(columns))
    return sink.getvalue()


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def card(**dtypes):
    features = "".join(f"  - name: {name}\n    dtype: {dtype}\n" for name, dtype in dtypes.items())
    return {"README.md": f"---\nlicense: mit\ndataset_info:\n  features:\n{features}---\n"}


LABEL = "{class_label: {names: {'0': neg, '1': pos}}}"
CONFIGS = "---\nconfigs:\n- {config_name: a, data_dir: a}\n- {config_name: b, data_dir: b, columns: [m]}\n---\n"
TABLE = parquet(n=[1, 2, 3], m=[0, 1, -1], at=[datetime(2020, 1, 2), None, None], tags=[["a"], [], None])
OURS = {
    "parquet": ({"train.parquet": TABLE, "test.parquet": TABLE}, {}),
    "features in the card": ({"d.parquet": parquet(n=[1, 2], y=[1, -1]), **card(y=LABEL, n="int32")}, {}),
    "columns in the card's order": ({"d.parquet": TABLE, **card(m="int8", n="int64")}, {"columns": ["n", "m"]}),
    "columns and filters": ({"d.parquet": TABLE}, {"columns": ["tags", "n"], "filters": [("m", "<", 1)]}),
    "no row passes": ({"train.parquet": TABLE}, {"filters": [("n", "=", 2)], "columns": ["at"]}),
    "a later file differs": ({"1.parquet": parquet(n=[1.5], m=["a"]), "2.parquet": parquet(n=[2])}, {}),
    "partitions": ({"lang=de/1.parquet": TABLE, "lang=fr/a [b]#?.parquet": TABLE}, {}),
    "a config": ({"README.md": CONFIGS, "a/x.parquet": TABLE, "b/x.parquet": TABLE}, {"name": "b"}),
    "data_files": ({"a/x.parquet": TABLE, "b/x.parquet": parquet(z=[1])}, {"data_files": "b/*"}),
    "arrow": ({"d.arrow": arrow(n=[1, 2], s=[{"a": 1}, None])}, {}),
    "text": (
        {"1.txt": "\ufeffa\r\n\nb\rc\u2028d", "2.txt.gz": gzip.compress(b"<html>\n"), "3.txt": ""},
        {},
    ),
    "line breaks": ({"1.txt": "a\r\nb"}, {"keep_linebreaks": True}),
    "json": ({"1.jsonl": lines({"n": 1, "x": 0.1 + 0.2, "l": [{"a": "b"}]}, {"x": 2}), "2.jsonl": lines({"x": 3})}, {}),
    "later json": ({"1.jsonl": lines({"s": "a", "d": {"a": 1}}), "2.jsonl": lines({"s": 5, "d": {"a": 2.0}})}, {}),
    "gzipped json": ({"d.json.gz": gzip.compress(lines({"n": 2**70}, {"n": 1})), **card(n="float64")}, {}),
    "json with labels": ({"d.jsonl": lines({"y": 1}, {"y": 0}), **card(y=LABEL)}, {}),
}
THEIRS = {
    "dates": ({"d.jsonl": lines({"at": "2020-01-02"})}, {}),
    "dates as text": ({"d.jsonl": lines({"at": "2020-01-02"}), **card(at="string")}, {}),
    "varying keys": ({"d.jsonl": lines({"m": {"a": 1}}, {"m": {"b": 0.5}})}, {}),
    "an array": ({"d.json": json.dumps([{"x": 0.1 + 0.2}])}, {}),
    "a field": ({"d.json": json.dumps({"rows": [{"x": 1}]})}, {"field": "rows"}),
    "csv": ({"d.csv": "id,word,n\n007,NA,1\n008,a;b,\n"}, {}),
    "paragraphs": ({"d.txt": "a\nb\n\nc"}, {"sample_by": "paragraph"}),
}


@pytest.mark.parametrize("case", [*OURS, *THEIRS])
def test_rows_features_and_names_are_hfs(hub, case):
    files, keywords = (OURS | THEIRS)[case]
    hub.commit(name := f"rows/case{[*OURS, *THEIRS].index(case)}", files)
    for streaming in (True, False):
        ours = load_dataset(name, streaming=streaming, **keywords)
        theirs = datasets.load_dataset(name, streaming=streaming, **keywords)
        assert list(ours) == list(theirs)
        for split, rows in theirs.items():
            assert repr(list(ours[split])) == repr(list(rows))
            assert rows.features is None or repr(ours[split].features) == repr(as_features(rows.features))
            for field in ("builder_name", "dataset_name", "config_name"):
                assert getattr(ours[split].info, field) == getattr(rows.info, field)
            assert ours[split].split == str(rows.split)
        if streaming:
            assert ours["train"].state_dict()["plan"][0]["step"].startswith("hub" if case in OURS else "hf_stream")


def test_split_and_revision_select_as_in_hf(hub):
    first = hub.commit("rows/versions", {"train.parquet": parquet(n=[1, 2, 3, 4]), "test.parquet": parquet(n=[5])})
    hub.commit("rows/versions", {"train.parquet": parquet(n=[9])})
    parts = load_dataset("rows/versions", revision=first, split=["train[50%:]+test", datasets.Split.TEST])
    assert [list(part["n"]) for part in parts] == [[3, 4, 5], [5]]
    assert parts[0].info.splits["train"].num_examples == 4
    assert list(load_dataset("rows/versions", split="train+test", streaming=True)["n"]) == [9, 5]
    with pytest.raises(ValueError, match='Unknown split "dev"'):
        load_dataset("rows/versions", split="dev", streaming=True)


@pytest.mark.parametrize("name", RELEASED)
def test_a_state_of_release_0_1_goes_on_and_so_do_the_states_after_it(hub, name):
    hub_states.publish(hub)
    stream, again = hub_states.STREAMS[name](), hub_states.STREAMS[name]()
    stream.load_state_dict(RELEASED[name]["state"])
    assert shown(stream) == RELEASED[name]["rest"]
    stream.load_state_dict(RELEASED[name]["state"])
    first = next(iter(stream), None)
    again.load_state_dict(stream.state_dict())
    assert shown([first, *again] if first else again) == RELEASED[name]["rest"]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_stream_stays_at_its_commit_and_a_state_names_it(hub, suffix):
    def content(*numbers):
        return parquet(n=numbers) if suffix == "parquet" else "\n".join(map(str, ["n", *numbers]))

    name, url = f"rows/pinned-{suffix}", f"{hub.endpoint}/datasets/rows/pinned-{suffix}/resolve/main/train.{suffix}"
    first = hub.commit(name, {f"train.{suffix}": content(1, 2, 3)})
    stream = load_dataset(name, split="train", streaming=True)
    by_url = [load_dataset(suffix, data_files=at, streaming=True)["train"] for at in (f"hf://datasets/{name}/*", url)]
    next(iter(stream))
    state = stream.state_dict()

    def resumed(**keywords):
        other = load_dataset(name, split="train", streaming=True, **keywords)
        other.load_state_dict(state)
        return list(other["n"])

    hub.commit(name, {"README.md": "More words."})
    assert resumed() == [2, 3]
    hub.commit(name, {f"train.{suffix}": content(7, 8, 9)})
    assert [list(pickle.loads(pickle.dumps(each))["n"]) for each in by_url] == [[1, 2, 3]] * 2
    assert list(stream["n"]) == [1, 2, 3]
    with pytest.raises(DataFileError, match=f"train.{suffix} changed.*{first}"):
        resumed()
    assert resumed(revision=first) == [2, 3]


@pytest.mark.parametrize(("suffix", "text"), [("jsonl", '{"n": 1}\n{"n": 2}\n'), ("csv", "n\n1\n2\n")])
def test_a_stream_from_a_folder_notices_a_rewritten_file(tmp_path, suffix, text):
    (path := tmp_path / f"train.{suffix}").write_text(text)
    stream = load_dataset(tmp_path, split="train", streaming=True)
    next(iter(stream))
    state = stream.state_dict()
    path.write_text(text.replace("2", "3"))
    with pytest.raises(DataFileError, match="changed while it was in use"):
        list(stream)
    with pytest.raises(DataFileError, match=f"train.{suffix} changed since"):
        load_dataset(tmp_path, split="train", streaming=True).load_state_dict(state)


def test_a_load_is_cached_across_commits_and_found_offline(hub, monkeypatch):
    hub.commit("rows/offline", {"train.parquet": TABLE, **card(n="int32", m="int8")})
    keywords = {"split": "train", "columns": ["n"], "filters": pa.compute.field("n") > 1}
    first = load_dataset("rows/offline", **keywords)
    hub.commit("rows/offline", {"LICENSE": "Free."})
    hub.reset()
    assert (load_dataset("rows/offline", **keywords).to_dict(), hub.bytes_served) == ({"n": [2, 3]}, 0)
    hub.reset()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="as it was last time"):
        again = load_dataset("rows/offline", **keywords)
    assert (again.features, again.to_dict(), hub.requests) == (first.features, {"n": [2, 3]}, [])
    with pytest.raises(ConnectionError):
        load_dataset("rows/offline", split="train")


def test_what_hf_has_cached_is_not_fetched_again(hub):
    hub.commit("rows/prepared", {"train.parquet": TABLE})
    datasets.load_dataset("rows/prepared")
    hub.reset()
    assert (list(load_dataset("rows/prepared")["train"]["n"]), hub.bytes_served) == ([1, 2, 3], 0)


def sounds(layout):
    soundfile.write(sink := io.BytesIO(), np.full(800, 0.5), 8000, format="wav")
    clips = {f"{name}.wav": sink.getvalue() for name in "ab"}
    if layout == "labels":
        return {f"{name[0]}/{name}": data for name, data in clips.items()}
    if layout == "metadata":
        return clips | {"metadata.jsonl": lines(*({"file_name": name, "text": name} for name in clips))}
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        for name, data in clips.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return {"train.tar": sink.getvalue()}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("layout", ["labels", "metadata", "tar"])
def test_sounds_in_folders_and_archives_need_no_torchcodec(hub, tmp_path, layout, streaming):
    hub.commit(f"rows/{layout}", sounds(layout))
    for name, data in sounds(layout).items():
        (tmp_path / "local" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "local" / name).write_bytes(data)
    builder, column = ("webdataset", "wav") if layout == "tar" else ("audiofolder", "audio")
    for name, keywords in ((f"rows/{layout}", {}), (builder, {"data_dir": str(tmp_path / "local")})):
        rows = load_dataset(name, split="train", streaming=streaming, **keywords)
        hub.reset()
        resampled = rows.cast_column(column, parmap.Audio(sampling_rate=16000))
        assert [len(row[column]["array"]) for row in resampled] == [1600, 1600]
        assert [row[column]["array"].tolist() for row in rows] == [[0.5] * 800] * 2
        assert hub.api_calls == 0

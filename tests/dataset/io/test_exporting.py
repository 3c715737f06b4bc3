import csv
import datetime
import gzip
import io
import json

import pyarrow.parquet as pq
import pytest

import parmap
from parmap import Dataset, SchemaError
from tests.dataset.comparing import assert_same, both

FLAT = {
    "n": [1, None, 3],
    "x": [0.5, None, 1e-3],
    "text": ['a,"b"', "é\nz", None],
    "yes": [True, False, None],
    "when": [datetime.datetime(2020, 1, 2, 3, 4, 5)] * 3,
}


def written(ds, method, **keywords):
    buffer = io.BytesIO()
    count = getattr(ds, method)(buffer, **keywords)
    assert count == buffer.tell()
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore:.*epoch")
@pytest.mark.parametrize(
    ("method", "keywords"),
    [
        ("to_csv", {}),
        ("to_csv", {"sep": "\t", "header": False, "batch_size": 2}),
        ("to_csv", {"na_rep": "?", "columns": ["x", "n"], "batch_size": 2}),
        ("to_json", {}),
        ("to_json", {"force_ascii": False, "batch_size": 2}),
        ("to_json", {"lines": False}),
        ("to_json", {"orient": "split"}),
        ("to_json", {"date_format": "iso", "batch_size": 2}),
    ],
)
def test_text_exports_have_hf_s_bytes(method, keywords):
    ours, theirs = (ds.select([2, 0, 1]) for ds in both(FLAT))
    assert written(ours, method, **keywords) == written(theirs, method, **keywords).replace(b"\r\n", b"\n")


def test_python_exports_are_hf_s():
    ours, theirs = (ds.shuffle(seed=2).with_format("numpy", ["id"]) for ds in both())
    assert ours.to_dict() == theirs.to_dict()
    assert list(ours.to_dict(5, batched=True)) == list(theirs.to_dict(5, batched=True))
    assert ours.to_pandas().to_json() == theirs.to_pandas().to_json()
    assert [len(frame) for frame in ours.to_pandas(5, batched=True)] == [5, 5, 2]


def test_json_keeps_every_digit_and_stays_valid():
    ds = Dataset.from_dict({"x": [1 / 3, 1e-30, float("nan")], "l": [[2**62, None], [], None]})
    rows = [{"x": 1 / 3, "l": [2**62, None]}, {"x": 1e-30, "l": []}, {"x": None, "l": None}]
    assert [json.loads(line) for line in written(ds, "to_json").splitlines()] == rows
    assert json.loads(written(ds, "to_json", lines=False, batch_size=1)) == rows


@pytest.mark.parametrize("keywords", [{}, {"quoting": csv.QUOTE_ALL}])
def test_csv_holds_long_lists_whole_and_any_line_break(keywords):
    ds = Dataset.from_dict({"l": [list(range(2000))], "text": ["a\rb"]})
    (row,) = csv.DictReader(io.StringIO(written(ds, "to_csv", **keywords).decode(), newline=""))
    assert (json.loads(row["l"]), row["text"]) == (list(range(2000)), "a\rb")


def test_an_empty_dataset_writes_a_header_or_an_empty_array():
    ds = Dataset.from_dict({"a": [], "b": []})
    assert (written(ds, "to_csv"), written(ds, "to_json"), written(ds, "to_json", lines=False)) == (
        b"a,b\n",
        b"",
        b"[]\n",
    )


def test_parquet_keeps_features_and_order(tmp_path):
    ours, theirs = (ds.class_encode_column("text").shuffle(seed=1) for ds in both())
    assert ours.to_parquet(tmp_path / "new" / "a.parquet", batch_size=5) > 0
    assert pq.read_metadata(tmp_path / "new" / "a.parquet").num_row_groups == 3
    assert_same(Dataset(pq.read_table(tmp_path / "new" / "a.parquet")), theirs)


def test_a_negative_batch_size_is_refused():
    ds = Dataset.from_dict({"n": [1]})
    for export in (ds.to_csv, ds.to_json, ds.to_parquet):
        with pytest.raises(ValueError, match="batch_size"):
            export(io.BytesIO(), batch_size=-1)
    for convert in (ds.to_dict, ds.to_pandas):
        with pytest.raises(ValueError, match="batch_size"):
            convert(batch_size=-1, batched=True)


def test_a_name_s_ending_compresses(tmp_path):
    ds = Dataset.from_dict({"n": [1]})
    ds.to_json(tmp_path / "a.jsonl.gz")
    ds.to_csv(str(tmp_path / "a.csv.gz"))
    assert [gzip.decompress((tmp_path / name).read_bytes()) for name in ("a.jsonl.gz", "a.csv.gz")] == [
        b'{"n":1}\n',
        b"n\n1\n",
    ]


def test_a_failed_export_leaves_the_old_file(tmp_path):
    (tmp_path / "a.jsonl").write_text("old")
    with pytest.raises(SchemaError, match="to_parquet"):
        Dataset.from_dict({"raw": [b"fine"] * 50 + [b"\xff"]}).to_json(tmp_path / "a.jsonl")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.jsonl", "old")]


@pytest.mark.parametrize("kind", ["json", "csv", "parquet"])
def test_load_dataset_reads_an_export_back(kind, tmp_path):
    ds = Dataset.from_dict({"n": [1, 2], "x": [1 / 3, 2.5], "text": ['a,"b"', "é\nz"]})
    getattr(ds, f"to_{kind}")(tmp_path / f"a.{kind}")
    assert parmap.load_dataset(kind, data_files=str(tmp_path / f"a.{kind}"), split="train").to_list() == ds.to_list()


@pytest.mark.parametrize(
    ("method", "keywords"),
    [
        ("to_json", {}),
        ("to_json", {"lines": False, "batch_size": 7}),
        ("to_json", {"date_format": "iso"}),
        ("to_csv", {"encoding": "utf-16"}),
        ("to_csv", {"index": True, "batch_size": 7}),
        ("to_parquet", {"batch_size": 70}),
    ],
)
def test_num_proc_changes_no_byte(method, keywords):
    nested = [{"ids": [1, 2]}, None, {"ids": []}]
    ds = Dataset.from_dict({name: values * 100 for name, values in (FLAT | {"nested": nested}).items()}).shuffle(seed=0)
    alone, shared = io.BytesIO(), io.BytesIO()
    assert getattr(ds, method)(alone, **keywords) == getattr(ds, method)(shared, num_proc=2, **keywords)
    assert alone.getvalue() == shared.getvalue()


@pytest.mark.parametrize("method", ["to_json", "to_csv"])
def test_workers_warn_once_and_fail_without_leaving_a_file(method, tmp_path):
    with pytest.warns(UserWarning, match="NaN") as caught:
        written(Dataset.from_dict({"x": [float("nan")] * 9}), method, num_proc=2, batch_size=2)
    assert len(caught) == 1
    ds = Dataset.from_dict({"x": [[b"a"]] * 8 + [[b"\xff"]]})
    with pytest.raises(SchemaError, match="JSON cannot hold"):
        getattr(ds, method)(tmp_path / "out", num_proc=2, batch_size=2)
    assert not (tmp_path / "out").exists()


def test_parquet_pages_are_cut_by_content_as_hf_cuts_them():
    ours, theirs = both({"n": [number * 2654435761 % 2**40 for number in range(300_000)]})
    files = [io.BytesIO() for _ in range(3)]
    ours.to_parquet(files[0], batch_size=len(ours))
    theirs.to_parquet(files[1], batch_size=len(ours))
    ours.to_parquet(files[2], batch_size=len(ours), use_content_defined_chunking=False)
    found = [pq.read_metadata(file) for file in files]
    sizes = [metadata.row_group(0).column(0).total_compressed_size for metadata in found]
    assert sizes[0] == sizes[1] != sizes[2]
    chunkings = [metadata.metadata.get(b"content_defined_chunking") for metadata in found]
    assert chunkings[0] == chunkings[1] != chunkings[2]

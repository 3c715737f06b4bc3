"""Folders as Spark and Hive write them."""

import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from parmap import ClassLabel, DataFileError, Features, Value, load_dataset
from tests.http_server import serve

pytestmark = pytest.mark.filterwarnings("error")

ROWS = [
    {"n": 0, "lang": None, "year": 2024},
    {"n": 1, "lang": "a/b =%", "year": None},
    {"n": 2, "lang": "de", "year": 2023},
    {"n": 3, "lang": "de", "year": 2024},
]
FOLDERS = [
    "lang=__HIVE_DEFAULT_PARTITION__/year=2024",
    "lang=a%2Fb %3D%25/year=__HIVE_DEFAULT_PARTITION__",
    "lang=de/year=2023",
    "lang=de/year=2024",
]


def put(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


@pytest.fixture
def out(tmp_path):
    out = tmp_path / "run=7" / "out"
    for n, folder in enumerate(FOLDERS):
        put(out / folder / "part-0.parquet", n=[n])
    put(out / "_temporary/0/lang=de/year=2023/part-0.parquet", n=[2])
    (out / "_SUCCESS").touch()
    for name in ("._SUCCESS.crc", "_metadata", "_common_metadata", "lang=de/_committed_12", "lang=de_$folder$"):
        (out / name).write_text("not data")
    return out


def rows(files, **keywords):
    """The rows, which a load and a stream agree on."""
    loaded, stream = (
        load_dataset("parquet", data_files=files, split="train", streaming=streaming, **keywords)
        for streaming in (False, True)
    )
    assert (list(stream), stream.features) == (loaded.to_list(), loaded.features)
    return loaded.to_list()


def test_partitions_that_would_vanish_get_a_warning_whose_advice_works(out):
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"\['lang', 'year'\].*partitioning=\"hive\".*partitioning=None"):
            assert load_dataset("parquet", data_dir=out, split="train").to_dict() == {"n": [0, 1, 2, 3]}
    assert rows(out, partitioning="hive") == rows(f"{out}/**/*.parquet", partitioning="hive") == ROWS
    assert rows(out, partitioning=None) == rows(out, columns=["n"]) == [{"n": n} for n in range(4)]
    assert load_dataset("parquet", data_dir=out, partitioning="hive", num_proc=2)["train"].to_list() == ROWS
    with pytest.raises(ValueError, match="partitioning must be one of 'hive', None"):
        rows(out, partitioning="directory")


def test_columns_and_filters_see_the_partitions(out):
    assert rows(out, partitioning="hive", columns=["lang"]) == [{"lang": row["lang"]} for row in ROWS]
    assert rows(out, partitioning="hive", columns=["n"], filters=[("year", "=", 2024)]) == [{"n": 0}, {"n": 3}]
    assert rows(out, partitioning="hive", filters=[("lang", "=", "de"), ("n", ">", 2)]) == ROWS[3:]
    assert rows(out, partitioning="hive", filters=[("lang", "=", "xx")]) == []


def test_a_partition_is_typed_by_all_its_values_or_by_features(tmp_path):
    for folder in ("day=2024-01-02/code=007/label=no/m=1", "day=2024-01-03/code=12/label=yes/m=2"):
        put(tmp_path / folder / "0.parquet", n=[1])
    assert rows(tmp_path, partitioning="hive")[1] == {"n": 1, "day": "2024-01-03", "code": "12", "label": "yes", "m": 2}
    types = {"n": "int8", "day": "date32", "code": "int8", "m": "string"}
    features = Features({name: Value(dtype) for name, dtype in types.items()}, label=ClassLabel(names=["no", "yes"]))
    assert rows(tmp_path, partitioning="hive", features=features, filters=[("m", "=", "1")]) == [
        {"n": 1, "day": datetime.date(2024, 1, 2), "code": 7, "m": "1", "label": 0}
    ]


def test_a_column_in_the_files_wins_and_needs_no_warning(tmp_path):
    put(tmp_path / "a" / "lang=7" / "0.parquet", lang=["7"])
    assert rows(tmp_path / "a") == rows(tmp_path / "a", partitioning="hive") == [{"lang": "7"}]
    assert rows(put(tmp_path / "lr=0.1" / "data" / "_train.parquet", n=[1]).parent) == [{"n": 1}]


def test_partitions_are_read_from_urls(out):
    with serve(out) as server:
        assert rows([server.url(f"{folder}/part-0.parquet") for folder in FOLDERS], partitioning="hive") == ROWS


def test_a_stream_does_not_resume_in_another_partition(tmp_path):
    german, french = (put(tmp_path / f"lang={lang}" / "0.parquet", n=[1, 2]) for lang in ("de", "fr"))
    first, second = (
        load_dataset("parquet", data_files=path, partitioning="hive", streaming=True)["train"]
        for path in (german, french)
    )
    with pytest.raises(DataFileError, match="other data"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("format", "content", "keywords"),
    [
        ("json", '{"text": "a"}', {}),
        ("csv", "text\na", {}),
        ("text", "a", {}),
        ("text", "a", {"sample_by": "document"}),
    ],
)
def test_markers_give_no_rows_in_any_format(tmp_path, format, content, keywords):
    for name, text in {"part-0": content, "_SUCCESS": "", "_committed_1": '{"added": ["part-0"]}'}.items():
        (tmp_path / name).write_text(text)
    for streaming in (False, True):
        loaded = load_dataset(format, data_files=f"{tmp_path}/*", streaming=streaming, **keywords)
        assert list(loaded["train"]) == [{"text": "a"}]

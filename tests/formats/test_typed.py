import gzip
import io

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from parmap import ClassLabel, DataFileError, Features, Json, Value
from parmap.files.patterns import Finder
from parmap.formats import get_format
from tests.formats.reading import rows_of

TABLE = pa.table({"n": list(range(10)), "word": [f"w{n}" for n in range(10)]})


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def arrow(table, writer=pa.ipc.new_stream):
    sink = io.BytesIO()
    with writer(sink, table.schema) as stream:
        stream.write_table(table, max_chunksize=4)
    return sink.getvalue()


WRITERS = [
    ("parquet", parquet),
    ("parquet", lambda table: gzip.compress(parquet(table))),
    ("arrow", arrow),
    ("arrow", lambda table: arrow(table, pa.ipc.new_file)),
    ("arrow", lambda table: gzip.compress(arrow(table, pa.ipc.new_file))),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("format", "written"), WRITERS)
def test_the_features_in_a_file_are_kept(load, format, written):
    features = Features({"label": ClassLabel(names=["a", "b"]), "input_ids": Value("int64"), "extra": Json()})
    table = pa.table({"label": [1], "input_ids": [5], "extra": ['{"k": 1}']}).cast(features.arrow_schema)
    dataset = load(format, written(table), written(table.slice(0, 0)))
    assert (dataset.features, dataset.to_list()) == (features, [{"label": 1, "input_ids": 5, "extra": {"k": 1}}])
    assert load(format, written(table.slice(0, 0))).features == features


@pytest.mark.parametrize(("format", "written"), WRITERS[::2])
def test_types_join_across_files(load, format, written):
    first = pa.table({"n": pa.array([1], pa.int8()), "word": pa.array(["a"]).dictionary_encode()})
    dataset = load(format, written(first), written(pa.table({"n": [2**40], "new": [0.5]})))
    assert dataset.to_dict() == {"n": [1, 2**40], "word": ["a", None], "new": [None, 0.5]}


@pytest.mark.parametrize(("format", "written"), [WRITERS[0], WRITERS[2], WRITERS[3]])
def test_a_file_that_is_damaged_or_of_another_format_is_named(load, format, written):
    with pytest.raises(DataFileError, match="data is damaged or cut short"):
        load(format, written(TABLE)[:-30])
    with pytest.raises(DataFileError, match=r"data is not an? .* file: it starts with b'a,b"):
        load(format, "a,b\n1,2\n" * 5)
    with pytest.raises(DataFileError, match="it is empty"):
        load(format, "")
    with pytest.raises(DataFileError, match=f'Call load_dataset."{format}"'):
        load("csv", written(TABLE))


def test_an_arrow_stream_loses_no_rows_in_silence_at_its_end(load):
    with pytest.warns(UserWarning, match="no end mark"):
        assert len(load("arrow", arrow(TABLE)[:-8])) == 10
    with pytest.raises(DataFileError, match="goes on after the end"):
        load("arrow", arrow(TABLE) * 2)


def test_a_value_that_does_not_fit_the_features_is_named_by_its_row(load):
    features = Features({"n": Value("bool"), "word": Value("string")})
    with pytest.raises(DataFileError, match="data, row 2: column 'n': 2 does not fit"):
        load("parquet", parquet(TABLE), features=features)


def test_bad_parquet_files_can_be_left_out(load):
    with pytest.warns(UserWarning, match=r"Skipped: .*data is not a Parquet file"):
        assert len(load("parquet", "junk" * 9, parquet(TABLE), on_bad_files="warn")) == 10


def test_a_filter_may_use_a_column_that_is_not_loaded(load):
    assert load("parquet", parquet(TABLE), columns=["word"], filters=[("n", ">", 7)]).to_dict() == {
        "word": ["w8", "w9"]
    }
    assert load("parquet", parquet(TABLE), filters=pc.field("n") < 0).to_dict() == {"n": [], "word": []}
    with pytest.raises(DataFileError, match=r"lacks \['z'\], which columns= names"):
        load("parquet", parquet(TABLE), columns=["z"])


def test_filters_that_differ_deep_in_a_long_list_have_different_fingerprints():
    lists = [list(range(100)), [*range(50), -1, *range(51, 100)]]
    first, second = (get_format("parquet", filters=[("n", "in", values)]).fingerprint for values in lists)
    assert first != second
    assert first == get_format("parquet", filters=[("n", "in", lists[0])]).fingerprint


def test_each_row_group_is_a_block_that_opens_on_its_own(write):
    format = get_format("parquet")
    blocks = format.blocks(Finder().resolve([write(parquet(TABLE, row_group_size=4))]))
    assert [block.num_rows for block in blocks] == [4, 4, 2]
    assert rows_of(format, blocks[1]) == TABLE.slice(4, 4).to_pylist()


def test_chunks_stay_small_when_values_repeat(write):
    table = pa.table({"text": ["x" * 10_000] * 2000})
    format = get_format("parquet")
    (block,) = format.blocks(Finder().resolve([write(parquet(table))]))
    sizes = [pieces["text"].array.nbytes for pieces in format.read(block)]
    assert sum(sizes) > 20_000_000
    assert max(sizes) < 2 << 20
    assert len(sizes) < 25

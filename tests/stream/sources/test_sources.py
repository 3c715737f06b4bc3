import gzip
import json
from itertools import islice

import pyarrow as pa
import pytest

from parmap import DataFileError, Dataset, IterableDataset, SchemaError, Value, load_dataset
from tests.http_server import serve
from tests.stream.helpers import assert_resumes_everywhere, count_up, from_files, ns, state_after, write_files

ROWS = [{"n": n, "text": f"row {n}"} for n in range(9)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    lines = "".join(json.dumps(row) + "\n" for row in ROWS)
    (folder / "a.jsonl").write_text(lines)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (folder / "a.json").write_text(json.dumps(ROWS))
    (folder / "a.csv").write_text("n,text\n" + "".join(f"{row['n']},{row['text']}\n" for row in ROWS))
    (folder / "a.txt").write_text("".join(row["text"] + "\n" for row in ROWS))
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_stream(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=4)
    write_files(folder, [20_000], "jsonl", width=400)
    write_files(folder, [4000] * 5, "parquet", width=400)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as server:
        yield server


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    ("builder", "name"),
    [
        ("json", "a.jsonl"),
        ("json", "a.jsonl.gz"),
        ("json", "a.json"),
        ("csv", "a.csv"),
        ("text", "a.txt"),
        ("arrow", "a.arrow"),
    ],
)
def test_every_format_streams_and_resumes_from_a_path_or_a_url(folder, server, builder, name, is_remote):
    def build():
        path = server.url(name) if is_remote else str(folder / name)
        return load_dataset(builder, data_files=path, streaming=True)["train"]

    expected = [{"text": row["text"]} for row in ROWS] if builder == "text" else ROWS
    assert assert_resumes_everywhere(build, every=4) == list(build().with_workers(2)) == expected


@pytest.mark.parametrize("name", ["part-00.jsonl", "part-00.parquet"])
def test_the_first_row_comes_without_reading_the_whole_file(folder, server, name):
    server.reset()
    assert next(iter(from_files([server.url(name)])))["n"] == 0
    assert server.bytes_served < 0.7 * (folder / name).stat().st_size


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["part-00.jsonl", "part-00.parquet"])
def test_a_dropped_connection_loses_and_repeats_no_row(folder, server, name, workers):
    stream = from_files([server.url(name)]).with_workers(workers)
    server.reset()
    server.drop(times=3, after=100_000)
    assert ns(stream) == ns(from_files([str(folder / name)]))
    assert server.bytes_served < 1.2 * (folder / name).stat().st_size


@pytest.mark.parametrize("names", [["part-00.jsonl"], [f"part-0{index}.parquet" for index in range(5)]])
def test_a_late_resume_downloads_only_the_blocks_that_were_open(folder, server, names):
    def build():
        return from_files([server.url(name) for name in names]).shuffle(0, buffer_size=100, max_buffer_input_shards=2)

    total = sum((folder / name).stat().st_size for name in names)
    expected = ns(build())[18_000:18_001]
    state, resumed = state_after(build(), 18_000), build()
    server.reset()
    resumed.load_state_dict(state)
    assert ns(islice(resumed, 1)) == expected
    assert server.bytes_served < 0.35 * total


def test_later_chunks_of_json_keep_the_columns_and_types_of_the_first_also_after_a_resume(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"z": 0.5, "a": "x"}\n')
    (tmp_path / "b.jsonl").write_text('{"z": 1}\n{"z": 2, "new": true}\n')
    rows = assert_resumes_everywhere(lambda: from_files([str(tmp_path / "a.jsonl"), str(tmp_path / "b.jsonl")]))
    assert repr(rows[1:]) == repr([{"z": 1.0, "a": None, "new": None}, {"z": 2.0, "a": None, "new": True}])
    stream = from_files([str(tmp_path / "a.jsonl"), str(tmp_path / "b.jsonl")])
    stream.load_state_dict(state_after(stream, 2))
    assert repr(list(stream)) == repr(rows[2:])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_broken_file_fails_after_the_rows_of_the_files_before_it(tmp_path, workers):
    paths, rows = write_files(tmp_path, [3, 3]), []
    with open(paths[1], "w") as file:
        file.write('{"n": 3, \n')
    with pytest.raises(DataFileError, match=r"part-01\.jsonl"):
        rows.extend(from_files(paths).map(lambda row: row).with_workers(workers))
    assert ns(rows) == [0, 1, 2]


def test_each_item_of_the_lists_in_gen_kwargs_is_a_shard():
    def generate(names, sizes, suffixes):
        for name, size in zip(names, sizes, strict=True):
            yield from ({"text": name + suffixes[0], "given": len(names)} for _ in range(size))

    keywords = {"names": ["a", "b"], "sizes": [1, 2], "suffixes": ("!", "?", ".")}
    stream = IterableDataset.from_generator(generate, gen_kwargs=keywords)
    assert stream.num_shards == 2
    assert list(stream) == [{"text": "a!", "given": 1}, {"text": "b!", "given": 1}, {"text": "b!", "given": 1}]
    with pytest.raises(ValueError, match="lengths differ"):
        IterableDataset.from_generator(generate, gen_kwargs={"names": ["a"], "sizes": [1, 2]})


def test_a_generators_rows_are_cast_only_if_features_are_given():
    keywords = {"spans": [(0, 2)]}
    stream = IterableDataset.from_generator(count_up, {"n": Value("string"), "absent": Value("int8")}, keywords)
    assert list(stream) == [{"n": "0", "absent": None}, {"n": "1", "absent": None}]
    assert IterableDataset.from_generator(count_up, gen_kwargs=keywords).features is None


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generators_exception_comes_after_its_rows(workers):
    def generate():
        row = {}
        for row["n"] in range(100):
            yield row
        raise KeyError("the end")

    rows = []
    with pytest.raises(KeyError, match="the end"):
        rows.extend(IterableDataset.from_generator(generate).with_workers(workers))
    assert ns(rows) == list(range(100))


def test_leaving_the_loop_closes_the_generator():
    events = []

    def generate():
        try:
            yield from count_up([(0, 10**9)])
        finally:
            events.append("closed")

    stream = IterableDataset.from_generator(generate).shuffle(0, buffer_size=10)
    for _ in stream:
        break
    assert events == ["closed"]


def test_what_is_no_generator_function_or_yields_no_dict_is_named():
    with pytest.raises(TypeError, match="Pass the function itself"):
        IterableDataset.from_generator(count_up([]))
    with pytest.raises(SchemaError, match="shard 0 of the generator gave int"):
        list(IterableDataset.from_generator(lambda: range(3)))


def test_a_dataset_streams_in_its_own_order_and_format():
    dataset = Dataset.from_list(ROWS).shuffle(seed=0)
    assert list(dataset.to_iterable_dataset(4)) == list(dataset)
    assert list(dataset.with_format(None, columns=["n"]).to_iterable_dataset()) == [{"n": n} for n in dataset["n"]]


def test_a_stream_of_hf_keeps_its_rows_and_shards_and_one_of_ours_goes_back():
    import datasets

    theirs = datasets.Dataset.from_list(ROWS).to_iterable_dataset(3)
    assert IterableDataset.from_hf(theirs).num_shards == 3
    for source in (theirs, theirs.map(lambda row, i: {"i": i}, with_indices=True).shuffle(0).take(7)):
        assert assert_resumes_everywhere(lambda source=source: IterableDataset.from_hf(source), every=3) == list(source)
    ours = IterableDataset.from_hf(theirs).filter(lambda row: row["n"] % 2)
    assert isinstance(ours, datasets.IterableDataset)
    assert list(ours.with_workers(2)) == list(ours.to_hf().skip(0)) == ROWS[1::2]
    assert ours.to_hf().features == theirs.features


def test_a_generator_that_refills_a_list_gives_each_row_its_own_values_and_types():
    def rows():
        items = [0]
        for items[0] in range(30):
            yield {"nested": {"pair": (items, "x")}}

    assert list(IterableDataset.from_generator(rows)) == [{"nested": {"pair": ([n], "x")}} for n in range(30)]


def test_a_split_name_that_hf_has_no_class_for_reaches_hf():
    stream = Dataset.from_list(ROWS, split="dev-set").to_iterable_dataset()
    assert stream.to_hf().split == "dev-set"

import json
import re

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import ClassLabel, DataFileError, Features, Json, List, SchemaError, Value, load_dataset
from parmap.files.patterns import Finder
from parmap.formats import Block, chunks, get_format
from parmap.formats.json import fast, reader
from parmap.formats.json.fast import read_lines
from tests.formats.reading import ranges, rows_of, temporary_file, tiny_chunks
from tests.http_server import serve

ROWS = [
    {"id": 9007199254740993, "text": "Zoë\u2028", "day": "2024-01-02", "meta": {"at": ["2024-01-02T03:04:05"]}},
    {"id": 2, "text": "007", "day": "2023-11-30", "meta": {"at": []}},
]


def lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


FORMS = {
    "lines": lines(ROWS),
    "Windows line ends": lines(ROWS, "\r\n"),
    "old Mac line ends": lines(ROWS, "\r"),
    "blank lines": "\n" + lines(ROWS, "\n \n\n"),
    "no last line end": lines(ROWS).rstrip("\n"),
    "no line ends": lines(ROWS, ""),
    "joined files with marks": "".join("\ufeff" + lines([row]) for row in ROWS),
    "UTF-16": lines(ROWS).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array": json.dumps(ROWS),
    "indented array": "\ufeff\n  " + json.dumps(ROWS, indent=2),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_of_saving_gives_the_clean_rows(write, form):
    path = write(FORMS[form])
    assert load_dataset("json", data_files=path, split="train").to_list() == ROWS
    assert list(load_dataset("json", data_files=path, split="train", streaming=True)) == ROWS


@pytest.mark.parametrize("data", [[{"a": 1}, {"a": 2}], {"a": [1, 2]}, {"a": {"0": 1, "1": 2}}])
def test_field_names_the_rows_within_a_document(load, data):
    document = json.dumps({"before": [{"data": 0}], "data": data, "after": {"x": "]"}})
    assert load("json", document, field="data").to_list() == [{"a": 1}, {"a": 2}]


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize(
    "values",
    [
        [2**63, 1],
        [2**70, -1],
        [2**53 + 1, 0.5],
        [True, 1],
        ["1", 1],
        [{"a": 1}, {"b": 2}],
        [{"a": 1, "b": None}, {"a": 1}],
        [{}, {}],
        [[None, 1], [None]],
        [[{"a": None}], [{}]],
        [float("inf"), 1e300],
        ["\ud800", "x"],
    ],
    ids=ascii,
)
def test_values_read_back_as_python_parses_them(load, values):
    rows = [json.dumps({"v": value}) + "\n" for value in values]
    assert repr(list(load("json", "".join(rows))["v"])) == repr(values)
    assert repr(list(load("json", *rows)["v"])) == repr(values)


def test_a_streams_block_is_one_chunk_that_costs_one_request(tmp_path):
    (tmp_path / "data").write_text(lines([{"text": "x" * 1000}] * 3000))
    format = get_format("json")
    with serve(tmp_path) as server:
        blocks = format.blocks(Finder().resolve([server.url("data")]))
        server.reset()
        (table,) = format.read_tables(blocks[1])
        assert (len(blocks), table.num_rows, server.request_count) == (3, 1035, 1)


def test_ordinary_lines_are_left_to_arrow():
    rows = [{"day": "2024-01-02", "meta": {"a": None, "b": [0.5]}}, {"day": None, "meta": {"a": 1, "b": []}}]
    assert read_lines(lines(rows).encode()).to_pylist() == rows


@pytest.mark.parametrize("num_proc", [None, 2])
def test_keys_and_wider_types_may_first_appear_in_a_late_block_or_file(load, num_proc):
    early = {"pad": "x" * 1000, "n": 1, "tags": [], "late": None}
    last = {"pad": "", "n": 2.5, "tags": ["a"], "late": {"k": 1}, "new": True}
    dataset = load("json", lines([early] * 4500 + [last]), '{"newer": "x"}', num_proc=num_proc)
    assert dataset.column_names == ["pad", "n", "tags", "late", "new", "newer"]
    assert dataset.features["n"] == Value("float64")
    assert dataset.to_list()[4499:4501] == [early | {"new": None, "newer": None}, last | {"newer": None}]


def test_mixed_kinds_are_named_by_file_and_line(load):
    contents = lines([{"a": 1, "pad": "x" * 1000}] * 4500) + '\n{"a": "x"}\n'
    with pytest.warns(UserWarning, match=r"int \(.*data, line 1\) and str \(.*data, line 4502\)"):
        assert load("json", contents).features["a"] == Json()
    with pytest.raises(SchemaError, match=r"data, line 4502.*on_mixed_types"):
        load("json", contents, on_mixed_types=None)


@pytest.mark.parametrize(
    ("content", "keywords", "message"),
    [
        ('{"a": 1}\n\n{"a": tru}\n', {}, "line 3: invalid JSON"),
        ('{"a": 1}\r\n{"a": 2\r\n{"a": 3}\r\n', {}, "line 2: invalid JSON: the object is not closed"),
        ('{"a": 1}\n{"a": "cut', {}, "line 2: invalid JSON: unterminated string"),
        ('{"a": 1}\n{"a": [1,\n', {}, "line 2: .*cut short"),
        ('[{"a": 1},\n{"a": 2}', {}, "line 2: .*cut short"),
        ("{'a': 1}\n", {}, "line 1: .*json.dumps"),
        ('{"a": 1}\n{"a": 1, "a": 2}\n', {}, "line 2: an object has the key 'a' twice"),
        ('{"a": 1}\nnull\n', {}, "line 2: a row must be an object, but this is null"),
        ('[{"a": 1},\n 5]', {}, "line 2: a row must be an object, but this is a number"),
        ("[1, 2]\n[3, 4]\n", {}, "line 2: more follows"),
        ('{"data": []}', {"field": "rows"}, r"no field 'rows'. Pass one of \['data'\]"),
        ('{"data": 5}', {"field": "data"}, "neither a list of rows nor columns"),
        ('{"a": 1}\n{"a": 1, "b": 2}\n', {"features": {"a": Value("int8")}}, "line 2: there is a column 'b'"),
        ('{"a": 1}\n\n{"a": 300}\n', {"features": {"a": Value("int8")}}, "line 3: column 'a': 300 does not fit"),
        ("<!DOCTYPE html>\n<html>", {}, "is a web page"),
        ("version https://git-lfs.github.com/spec/v1\n", {}, "Git LFS pointer"),
        ('{"a": 1},\n{"a": 2},\n', {}, "line 1: .*without commas"),
        ('[{"a": 1},\n]', {}, "no comma before a closing bracket"),
        ('{"data": [],}', {"field": "data"}, "no comma before a closing bracket"),
        ('// note\n{"data": []}', {"field": "data"}, "line 1: .*no comments"),
        ('```json\n{"a": 1}\n```', {}, "line 1: .*Markdown code fence"),
        ('{"a": {"x": 1}, "b": 2}', {"field": "*"}, "a row must be an object, but this is a number"),
        ('{"a": {"_key": "b"}}', {"field": "*"}, "the record 'a' has another value in '_key'"),
        ('{"\\ud800": 1}', {}, "line 1: the key .* surrogate"),
        ("", {}, "no rows"),
        ("{}\n", {}, "line 1: the objects have no keys"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_the_cause(load, content, keywords, message):
    with pytest.raises(DataFileError, match=message):
        load("json", content, **keywords)


def test_a_fault_in_a_late_block_has_its_line_in_the_whole_file(load):
    with pytest.raises(DataFileError, match="line 4501: invalid JSON"):
        load("json", lines([{"pad": "x" * 1000}] * 4500, "\r\n") + "oops\n")


def test_rows_without_keys_are_kept(load):
    dataset = load("json", "{}\n" * 30_000 + '{"a": 1}\n{}')
    assert dataset.to_dict() == {"a": [None] * 30_000 + [1, None]}


def test_features_convert_values_and_fill_in_missing_columns(load):
    features = Features({"label": ClassLabel(names=["no", "yes"]), "n": List(Value("int8")), "absent": Value("bool")})
    dataset = load("json", '{"n": [1], "label": "yes"}\n', features=features)
    assert (dataset.features, dataset[0]) == (features, {"label": 1, "n": [1], "absent": None})


def test_nesting_is_read_up_to_the_limit_and_refused_past_it(load):
    def nested(depth):
        return '{"a": 1}\n{"v": ' + "[" * (depth - 1) + '"]}[{"' + "]" * (depth - 1) + "}\n"

    assert load("json", nested(60))[1]["v"] == json.loads(nested(60).splitlines()[1])["v"]
    for depth in (61, 200_000):
        with pytest.raises(DataFileError, match=r"line 2: .*deeper than the limit of 60"):
            load("json", nested(depth))


def test_a_line_past_the_limit_is_refused_but_an_array_on_one_line_is_not(load, monkeypatch):
    monkeypatch.setattr(chunks, "LONGEST_RECORD", 2 << 20)
    rows = [{"text": "x" * 100_000}] * 50
    assert load("json", json.dumps(rows)).to_list() == rows
    with pytest.raises(DataFileError, match=r"line 1: a record is longer than the limit of 2 MiB.*field="):
        load("json", json.dumps({"data": rows}))


# Buffers may outlive a test, so their pool must too.
COUNTED = pa.proxy_memory_pool(pa.default_memory_pool())
RECORDS = {f"id{n}": {"text": f"t{n}", "n": n} for n in range(50)}
PLAIN = list(RECORDS.values())
KEYED = [{"_key": key, **record} for key, record in RECORDS.items()]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("document", "keywords", "rows"),
    [
        (RECORDS, {}, KEYED),
        ({"version": 1, "data": RECORDS}, {}, KEYED),
        ({"data": RECORDS}, {"field": "data"}, KEYED),
        ({"version": 1, "data": PLAIN}, {}, PLAIN),
        ({name: [row[name] for row in PLAIN] for name in PLAIN[0]}, {}, PLAIN),
        ({name: {n: row[name] for n, row in enumerate(PLAIN)} for name in PLAIN[0]}, {}, PLAIN),
    ],
)
@pytest.mark.filterwarnings("ignore:Column")
def test_one_object_that_holds_many_rows_gets_a_warning_whose_advice_works(write, document, keywords, rows, indent):
    path = write(json.dumps(document, indent=indent))
    for streaming in (False, False, True):
        with pytest.warns(UserWarning, match="field=") as caught:
            list(load_dataset("json", data_files=path, split="train", streaming=streaming, **keywords))
        (field,) = re.findall(r'field="(.*)"', "\n".join(str(warning.message) for warning in caught))
        assert list(load_dataset("json", data_files=path, split="train", streaming=streaming, field=field)) == rows


@pytest.mark.filterwarnings("error")
def test_an_object_that_is_meant_as_a_row_gets_no_warning(load):
    assert len(load("json", '{"a": {"x": 1}, "b": {"y": 2}, "c": {"z": [{"k": 1}]}}')) == 1
    assert len(load("json", lines([RECORDS, RECORDS]))) == 2
    assert len(load("json", json.dumps([RECORDS]))) == 1
    assert len(load("json", json.dumps(RECORDS), features=dict.fromkeys(RECORDS, Json()))) == 1


def test_records_keyed_by_id_are_refused_where_they_cannot_be_one_row(load):
    features = Features(text=Value("string"), n=Value("int8"))
    with pytest.raises(DataFileError, match=r'50 keys would be the columns.*field="\*"'):
        load("json", json.dumps(RECORDS), features=features)
    assert load("json", json.dumps(RECORDS), features=features, field="*").to_list() == PLAIN
    many = json.dumps({f"id{n}": {"n": n} for n in range(5000)})
    with pytest.raises(DataFileError, match=r'5,000 keys would be the columns.*field="\*"'):
        load("json", many)
    assert len(load("json", many, field="*")) == 5000


@pytest.mark.parametrize(
    "text",
    [
        lines({"m": {f"k{n}": 1}} for n in range(20_000)),
        lines([{"m": {"k": 1}}] * 6000 + [{"m": {f'"{n}" k': 1}} for n in range(14_000)]).replace('": 1', '" : 1'),
        lines([{"m": [{f"k{n}": 1} for n in range(20_000)]}, {"m": []}]),
    ],
    ids=["lines", "late and oddly spelt", "list"],
)
def test_objects_with_a_new_key_each_take_memory_in_proportion_to_the_file(load, text):
    usual = pa.default_memory_pool()
    pa.set_memory_pool(COUNTED)
    try:
        assert load("json", text).to_list() == list(map(json.loads, text.splitlines()))
    finally:
        pa.set_memory_pool(usual)
    assert 0 < COUNTED.max_memory() < 100 * len(text)


def test_lines_with_a_new_column_each_are_refused_with_advice_that_works(load):
    rows = [{f"k{n}": 1} for n in range(20_000)]
    with pytest.raises(DataFileError, match=r"line 1: .* different keys.*under one key"):
        load("json", lines(rows))
    assert load("json", lines({"row": row} for row in rows))["row"] == rows


def test_sparse_rows_are_read_in_groups_of_bounded_size(write, monkeypatch):
    monkeypatch.setattr(reader, "_MOST_CELLS", 100)
    rows = [{f"k{n % 20}": n} for n in range(40)]
    block = Block(Finder().resolve([write(json.dumps(rows))])[0])
    assert max(map(len, get_format("json").read(block))) == 5
    assert present(rows_of(get_format("json"), block)) == rows


def test_columns_past_the_limit_are_refused(load, monkeypatch):
    with pytest.raises(DataFileError, match="line 1: there are 100,001 columns, and the limit is 100,000"):
        load("json", json.dumps(dict.fromkeys(range(100_001), 1)))
    monkeypatch.setattr("parmap.loading.tables.MOST_COLUMNS", 2)
    with pytest.raises(DataFileError, match="more columns than the limit of 2"):
        load("json", '{"a": 1, "b": 1}', '{"c": 1}')


@pytest.mark.parametrize("late", [{"n": 0.5}, {"n": 2**63}, {"new": 1}, {"day": "x"}, {"none": 1}, {"l": [1]}])
def test_lines_may_differ_from_those_that_arrow_took_the_types_from(late, monkeypatch):
    monkeypatch.setattr(fast, "_HEAD_BYTES", 200)
    for first in ({"n": 1, "day": "2024-01-02"}, {"n": 1, "none": None, "l": []}):
        rows = [first] * 100 + [first | late]
        table = read_lines(lines(rows).encode())
        assert table is None if late == {"n": 2**63} else present(table.to_pylist()) == present(rows)


leaves = st.none() | st.booleans() | st.integers(-(2**65), 2**65) | st.floats(allow_nan=False)
leaves |= st.sampled_from(["2024-01-02", "", 'é"\\', '"a": null', "\n{["])
keys = st.sampled_from(["a", "b", 'x"a'])
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner), max_leaves=4)
objects = st.lists(st.dictionaries(keys, values, min_size=1), max_size=6)


def present(rows):
    return [{key: value for key, value in row.items() if value is not None} for row in rows]


@settings(max_examples=150)
@given(objects, st.sampled_from(["\n", "\r\n", "\r", "\n\n"]), st.integers(1, 200), st.integers(1, 200))
def test_lines_in_blocks_of_any_size_are_what_python_parses(rows, end, block, chunk):
    with temporary_file(lines(rows, end).encode()) as file, tiny_chunks(chunk):
        read = [row for part in ranges(file, block) for row in rows_of(get_format("json"), part)]
    assert present(read) == present(rows)


@settings(max_examples=80)
@given(objects, st.sampled_from([None, 1]), st.sampled_from(["array", "field", "sequence"]), st.integers(1, 60))
def test_a_document_in_chunks_of_any_size_is_what_python_parses(rows, indent, shape, chunk):
    documents = {"array": [rows], "field": [{"n": 12.5e10, "data": rows}], "sequence": rows}[shape]
    text = "\n".join(json.dumps(document, indent=indent, ensure_ascii=False) for document in documents)
    with temporary_file(text.encode()) as file, tiny_chunks(chunk):
        read = rows_of(get_format("json", field="data" if shape == "field" else None), Block(file))
    assert present(read) == present(rows)

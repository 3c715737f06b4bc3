import codecs
import csv
import io
import re
import warnings
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import ClassLabel, DataFileError, Features, Value, load_dataset
from parmap.files import DataFile
from parmap.formats import chunks, get_format
from parmap.formats.csv.dialect import Dialect
from parmap.formats.csv.layout import CsvLayout
from parmap.formats.csv.options import parse_options
from parmap.formats.csv.parsing import ParsedChunk
from tests.formats.reading import ranges, rows_of, temporary_file, tiny_chunks

CLEAN = (
    'id,name,zip,price,note\n1,Zoë,01067,12.5,NA\n2,"Roe, Ann",90210,1234.75,"said ""hi"""\n3,José,00501,0.25,None\n'
)
ROWS = [
    {"id": 1, "name": "Zoë", "zip": "01067", "price": 12.5, "note": "NA"},
    {"id": 2, "name": "Roe, Ann", "zip": "90210", "price": 1234.75, "note": 'said "hi"'},
    {"id": 3, "name": "José", "zip": "00501", "price": 0.25, "note": "None"},
]


def saved(**dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


FORMS = {
    "clean": CLEAN,
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "pipes": saved(delimiter="|"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "old Mac line ends": saved(lineterminator="\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "Ctrl-Z": CLEAN + "\x1a",
    "byte order mark": codecs.BOM_UTF8 + saved(quoting=csv.QUOTE_ALL).encode(),
    "UTF-16": saved(delimiter="\t").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "rows of separators": CLEAN.replace("NA\n", "NA\n,,,,\n") + ",,,,\n,,\n",
    "title": "Sales\n" + CLEAN,
    "title with a comma": "Sales, by town\n\n" + saved(delimiter=";"),
    "padded title": "Sales,,,,\n,,,,\n" + CLEAN,
    "facts above": "Exported:,2024-01-02\nBy:,Ann\n\n" + CLEAN,
    "remarks above": "# version 2\n" + CLEAN,
    "Excel's hint": "sep=;\n" + saved(delimiter=";"),
    "separator at each end": CLEAN.replace("\n", ",\n"),
    "separator at the end of rows": CLEAN.replace("\n", ",\n").replace("note,", "note"),
    "spaces after separators": re.sub(r",(?! )", ", ", CLEAN),
    "decimal commas": saved(delimiter=";").replace(".", ","),
    "grouped digits": saved(delimiter=";").replace(".", ",").replace("1234", "1.234"),
    "digits grouped by spaces": saved(delimiter=";").replace(".", ",").replace("1234", "1\xa0234"),
}


# The keywords that the warning about each guess names.
GUESSED = {
    "rows of separators": {"skip_blank_lines": False},
    "title": {"skiprows": 1},
    "title with a comma": {"skiprows": 2},
    "padded title": {"skiprows": 2},
    "facts above": {"skiprows": 3},
    "remarks above": {"skiprows": 1},
    "spaces after separators": {"skipinitialspace": True},
    "decimal commas": {"decimal": ","},
    "grouped digits": {"decimal": ",", "thousands": "."},
    "digits grouped by spaces": {"decimal": ",", "thousands": "\xa0"},
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_each_way_of_saving_gives_the_clean_rows_and_a_guess_is_announced_once(write, form, streaming):
    path, settled = write(FORMS[form]), GUESSED.get(form, {})

    def read(**keywords):
        with warnings.catch_warnings(record=True, action="always") as caught:
            rows = list(load_dataset("csv", data_files=path, split="train", streaming=streaming, **keywords))
        return rows, [str(warning.message) for warning in caught]

    rows, messages = read()
    assert (repr(rows), len(messages)) == (repr(ROWS), bool(settled))
    if settled:
        keyword, value = next(iter(settled.items()))
        assert f"{keyword}={value!r}".replace("'", '"') in messages[0]
        rows, messages = read(**settled)
        assert ([row for row in rows if row["id"] is not None], messages) == (ROWS, [])


def test_a_title_above_a_table_of_words_is_passed_with_a_warning(load):
    with pytest.warns(UserWarning, match=r"line 2 was read as the header.*skiprows=1"):
        assert load("csv", "Our towns\nname;land\nOslo;NO\nRome;IT\n")["land"] == ["NO", "IT"]


@pytest.mark.filterwarnings("error")
def test_a_title_as_wide_as_the_table_gets_a_warning_where_numbers_give_it_away(load):
    content = "Sales,by town\nname,amount\nAnn,1\nBob,NA\nCy,3\n"
    with pytest.warns(UserWarning, match=r"line 1 was read as the header.*'amount'.*skiprows=1;"):
        assert load("csv", content)["by town"] == ["amount", "1", "NA", "3"]
    assert load("csv", content, skiprows=1)["amount"] == [1, None, 3]
    assert load("csv", content, skiprows=[1])["by town"] == [1, None, 3]
    assert len(load("csv", content, header=0)) == 4


def test_a_row_of_units_gets_a_warning(load):
    with pytest.warns(UserWarning, match=r"'kg'.*skiprows=\[1\]"):
        assert load("csv", "name,town,weight\n,,kg\nAnn,Oslo,61\nBob,Rome,82\n")["weight"] == ["kg", "61", "82"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cells", ["NA 1 2", "none 1 2 none", "A7 1", "x y z"])
def test_a_first_row_that_may_well_be_data_gets_no_warning(load, cells):
    assert len(load("csv", "key,value\n" + "".join(f"k,{cell}\n" for cell in cells.split()))) == len(cells.split())


def test_a_wide_table_is_read(load):
    names = [f"c{index}" for index in range(300)]
    dataset = load("csv", ",".join(names) + "\n" + (",".join(map(str, range(300))) + "\n") * 100)
    assert dataset.to_list() == [dict(zip(names, range(300), strict=True))] * 100


def test_windows_1252_is_read_with_a_warning(load):
    with pytest.warns(UserWarning, match='encoding="cp1252"'):
        assert load("csv", CLEAN.encode("cp1252")).to_list() == ROWS


@pytest.mark.parametrize(
    ("content", "line", "keyword", "settled", "rows"),
    [
        ("a;b\n1,234;x\n", 2, "decimal=", {"decimal": ","}, [[1.234, "x"]]),
        ("a;b\n7;x\n1,234;x\n", 3, "thousands=", {"thousands": ","}, [[7, "x"], [1234, "x"]]),
        ("a;b\n1.234;x\n", 2, "thousands=", {"thousands": "."}, [[1234, "x"]]),
        ("a\tb\nx\t27\ny\t8,20\n", 3, "decimal=", {"decimal": "."}, [["x", "27"], ["y", "8,20"]]),
        ("a,b;c\nu,v;w\n", 1, "sep=", {"sep": ";"}, [["u,v", "w"]]),
        ("1,Ann\n2,Bob\n", 1, "header=None", {"header": None}, [[1, "Ann"], [2, "Bob"]]),
        ("a,b\n1,2\n3,4,5\n", 3, "on_bad_lines=", {"on_bad_lines": "skip"}, [[1, 2]]),
        ("a,b\n1,x\n3\n", 3, "on_bad_lines=", {"on_bad_lines": "skip"}, [[1, "x"], [3, None]]),
        ("a,b\n1,2\nEnd of report\n", 3, "skipfooter=", {"skipfooter": 1}, [[1, 2]]),
        ("a,b\n1,2\na,b\n3,4\n", 3, "on_bad_lines=", {"on_bad_lines": "skip"}, [[1, 2], [3, 4]]),
        ('a\tb\n1\t"Hi" she said\n', 2, "quoting=3", {"quoting": 3}, [[1, '"Hi" she said']]),
        ('a\tb\n1\tx\n2\t"Hi\n3\ty\n', 3, "quoting=3", {"quoting": 3}, [[1, "x"], [2, '"Hi'], [3, "y"]]),
        ('a,b\n1,"x \\"y\\" z"\n', 2, "escapechar=", {"escapechar": "\\"}, [[1, 'x "y" z']]),
        ("text\nHello, world\nBye, now\n", 2, "sep=", {"sep": "\t"}, [["Hello, world"], ["Bye, now"]]),
        ("Towns\nname;land\nOslo;NO\n", 1, "skiprows=1", {"skiprows": 1}, [["Oslo", "NO"]]),
        ("Who,,What\na,b,c\nx,y,1\nu,v,2\n", 1, "skiprows=1", {"skiprows": 1}, [["x", "y", 1], ["u", "v", 2]]),
        (
            b"a,b\n1,\xc3\xa9\n2,\xe9\n",
            3,
            "encoding_errors=",
            {"encoding_errors": "replace"},
            [[1, "é"], [2, "\ufffd"]],
        ),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_line_and_the_keyword_that_settles_it(
    load, content, line, keyword, settled, rows
):
    with pytest.raises(DataFileError, match=f"data, line {line}: .*{keyword}"):
        load("csv", content)
    assert [list(row.values()) for row in load("csv", content, **settled)] == rows


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1 -2 +3", [1, -2, 3]),
        ("1 NA _", [1, None, None]),
        ("1.50 2 1e3 inf .5", [1.5, 2.0, 1000.0, float("inf"), 0.5]),
        ("007 8", ["007", "8"]),
        ("-01.5 8", ["-01.5", "8"]),
        ("+4915112345678 8", ["+4915112345678", "8"]),
        ("0x10 1", ["0x10", "1"]),
        ("1e999 1", ["1e999", "1"]),
        ("1-2 -", ["1-2", "-"]),
        ("NA None null", ["NA", "None", "null"]),
        ("US NA _", ["US", "NA", None]),
        ("True false _", [True, False, None]),
        ("True 1", ["True", "1"]),
        ("2024-01-02 2024-01-03", ["2024-01-02", "2024-01-03"]),
        ("9007199254740993 _", [9007199254740993, None]),
        ("9007199254740993 0.5", ["9007199254740993", "0.5"]),
        ("18446744073709551615 1", [18446744073709551615, 1]),
        ("18446744073709551615 -1", ["18446744073709551615", "-1"]),
        ("18446744073709551616 1", ["18446744073709551616", "1"]),
    ],
)
def test_a_column_gets_a_type_that_loses_nothing(load, cells, values):
    content = "key,value\n" + "".join(f"k,{cell.strip('_')}\n" for cell in cells.split())
    assert repr(list(load("csv", content)["value"])) == repr(values)


def test_numbers_that_stay_text_get_a_warning_with_the_keyword(load):
    with pytest.warns(UserWarning, match=r"line 3: '1,234.5' in the column 'b'.*thousands="):
        assert load("csv", 'a,b\nx,2\ny,"1,234.5"\n')["b"] == ["2", "1,234.5"]


@pytest.mark.parametrize("late", ["unknown", "007", "9007199254740993"])
@pytest.mark.parametrize("num_proc", [None, 2])
def test_text_in_a_late_block_leaves_earlier_cells_as_they_were_written(load, late, num_proc):
    dataset = load("csv", "pad,price\n" + f"{'x' * 995},1.50\n" * 4500 + f"x,{late}\n", num_proc=num_proc)
    assert list(dataset["price"]) == ["1.50"] * 4500 + [late]


def test_a_late_file_of_another_split_decides_the_type_of_all(write):
    train = write("pad,a,b,c\n" + f"{'x' * 995},1.50,1,\n" * 100)
    splits = load_dataset("csv", data_files={"train": train, "test": write("pad,a,b,c\nx,007,2.5,True\n")})
    assert repr(splits["train"].remove_columns("pad")[0]) == repr({"a": "1.50", "b": 1.0, "c": None})
    assert splits["test"][0] == {"pad": "x", "a": "007", "b": 2.5, "c": True}


def test_a_late_row_settles_whether_a_comma_is_decimal(load):
    dataset = load("csv", "pad;a\n" + f"{'x' * 995};1,250\n" * 100 + "x;0,5\n")
    assert list(dataset["a"]) == [1.25] * 100 + [0.5]


PRICES = Features({"pad": Value("string"), "price": Value("float64")})


@pytest.mark.parametrize("keywords", [{"sep": ";"}, {"features": PRICES}], ids=["sep", "features"])
def test_points_are_not_read_in_two_ways_when_a_decimal_comma_comes_late(write, keywords):
    path = write("pad;price\n" + f"{'x' * 993};1.234\n" * 5500 + "x;1,5\nx;1.234\n")
    assert set(load_dataset("csv", data_files=path, split="train", **keywords)["price"]) == {1234, 1.5}
    with pytest.raises(DataFileError, match=r"line 5502: '1,5' .* has a decimal comma.*thousands="):
        list(load_dataset("csv", data_files=path, split="train", streaming=True, **keywords))
    settled = load_dataset("csv", data_files=path, split="train", streaming=True, thousands=".", **keywords)
    assert {row["price"] for row in settled} == {1234, 1.5}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,5", "1.234", "2,500"], [1.5, 1234, 2.5]),
        (["1.234", "1,5"], [1234, 1.5]),
        (["1.234", "1.5"], [1.234, 1.5]),
        (["1.5", "2,5"], [1.5, 2.5]),
    ],
)
def test_a_declared_column_has_the_decimal_mark_that_its_other_files_show(load, cells, values, streaming):
    rows = load("csv", *(f"pad;price\nx;{cell}\n" for cell in cells), features=PRICES, streaming=streaming)
    assert [row["price"] for row in rows] == values


def test_a_stream_stops_with_the_line_where_its_first_rows_misled_it(write):
    path = write("pad,price\n" + f"{'x' * 995},1.50\n" * 6000 + "x,007\n")
    with pytest.raises(DataFileError, match=r"line 6002: '007' in the column 'price'.*features="):
        list(load_dataset("csv", data_files=path, split="train", streaming=True))
    features = Features({"price": Value("string")})
    rows = load_dataset("csv", data_files=path, split="train", streaming=True, features=features)
    assert [row["price"] for row in rows] == ["1.50"] * 6000 + ["007"]


def test_features_decide_how_cells_are_read(load):
    features = Features(
        {
            "n": Value("int8"),
            "code": Value("string"),
            "x": Value("float32"),
            "ok": Value("bool"),
            "label": ClassLabel(names=["neg", "pos"]),
        }
    )
    dataset = load("csv", "code,n,x,ok,label,unused\n1.50,007,+2,1,pos,u\nNA,3.0,NA,False,neg,u\n", features=features)
    assert dataset.features == features
    assert dataset.to_list() == [
        {"n": 7, "code": "1.50", "x": 2.0, "ok": True, "label": 1},
        {"n": 3, "code": "NA", "x": None, "ok": False, "label": 0},
    ]
    with pytest.raises(DataFileError, match=r"line 4: column 'n': '1.5' does not fit"):
        load("csv", 'a,n\n"two\nlines",1\nx,1.5\n', features=Features({"n": Value("int8")}))
    with pytest.raises(DataFileError, match=r"lacks \['z'\]"):
        load("csv", "a\n1\n", features=Features({"z": Value("int8")}))


def test_columns_are_matched_by_name_and_unrelated_files_are_refused(load):
    assert load("csv", "a,b\n1,x\n", "b;a\ny;2\n", "a\n3\n", "").to_dict() == {"a": [1, 2, 3], "b": ["x", "y", None]}
    with pytest.raises(DataFileError, match=r"the columns are \['u', 'v'\]"):
        load("csv", "a,b\n1,x\n", "u,v\n2,y\n")


def test_a_header_alone_gives_columns_and_no_rows(load):
    dataset = load("csv", "a,b\n")
    assert (dataset.column_names, len(dataset)) == (["a", "b"], 0)


def test_bad_lines_can_be_passed_with_a_warning_for_each(load):
    with pytest.warns(UserWarning, match="line [23]") as caught:
        assert load("csv", "a,b\n1,x,y\n2\n3,z\n", on_bad_lines="warn").to_dict() == {"a": [2, 3], "b": [None, "z"]}
    assert len(caught) == 2


def test_a_quote_that_is_never_closed_is_refused_at_the_limit_on_length(load, monkeypatch):
    monkeypatch.setattr(chunks, "LONGEST_RECORD", 1 << 20)
    with pytest.raises(DataFileError, match=r"line 22: a record is longer than the limit of 1 MiB.*quoting=3"):
        load("csv", "a,b\n" + "1,x\n" * 20 + '2,"y\n' + "3,z\n" * 1_000_000)


def test_a_field_of_megabytes_is_read(load):
    long = "word, and\nmore " * 200_000
    assert load("csv", f'a,b\n1,"{long}"\n2,x\n')["b"] == [long, "x"]


def test_quoted_line_breaks_at_the_edges_of_blocks_invent_no_rows(write):
    text = "7,looks like a row\n" * 5000
    path = write("n,text\n" + "".join(f'{n},"{text}"\n' for n in range(50)))
    rows = [{"n": n, "text": text} for n in range(50)]
    assert load_dataset("csv", data_files=path, split="train", num_proc=2).to_list() == rows
    shuffled = list(load_dataset("csv", data_files=path, split="train", streaming=True).shuffle(seed=1, buffer_size=4))
    assert shuffled != rows
    assert sorted(shuffled, key=lambda row: row["n"]) == rows


@settings(max_examples=150)
@given(
    rows=st.lists(st.lists(st.text('ab,;" \r\né', max_size=5), min_size=2, max_size=2).filter(any), max_size=12),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    bare_quotes=st.booleans(),
    block=st.integers(8, 40),
    chunk=st.integers(1, 30),
    order=st.randoms(use_true_random=False),
)
def test_blocks_of_any_size_in_any_order_hold_each_row_once(rows, end, bare_quotes, block, chunk, order):
    def field(text):
        plain = not re.search('[,\r\n]|^"' if bare_quotes else '[,\r\n"]', text)
        return text if plain else '"' + text.replace('"', '""') + '"'

    features = Features({"x": Value("string"), "y": Value("string")})
    format = get_format("csv", features, sep=",", header=0, keep_default_na=False, skipinitialspace=False)
    data = "".join(",".join(map(field, row)) + end for row in [["x", "y"], *rows]).encode()
    with temporary_file(data) as file:
        blocks = ranges(file, block, format.blocks([file])[0].context)
        with tiny_chunks(chunk):
            read = {part.start: rows_of(format, part) for part in order.sample(blocks, len(blocks))}
    assert [list(row.values()) for start in sorted(read) for row in read[start]] == rows


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(["a", ",", '"', '""', "\n", "\r\n", "\r", 'a,"b"\n', '"",""""\n', ",\r\n"]), max_size=9)
)
def test_arrows_parser_agrees_with_the_exact_one_on_any_text(parts):
    chunk = chunks.Chunk("".join(parts).encode() + b"x,y\n", chunks.FileLine(DataFile("/data", 0)))
    layout, options = CsvLayout(Dialect(b","), ("u", "v"), 2), parse_options({})

    def outcome():
        try:
            columns = ParsedChunk(chunk, layout, options).columns
        except DataFileError as error:
            return str(error)
        return [column.to_pylist() for column in columns.values()]

    with patch.object(ParsedChunk, "_by_arrow", return_value=None):
        exact = outcome()
    assert outcome() == exact


@settings(max_examples=150)
@given(st.lists(st.text("0123456789-.e+", min_size=1, max_size=5), min_size=1, max_size=4))
def test_a_cell_is_read_as_its_own_text_or_as_the_number_that_python_reads(cells):
    format = get_format("csv", header=0)
    with temporary_file(("a\n" + "\n".join(cells)).encode()) as file:
        values = [row["a"] for row in rows_of(format, format.blocks([file])[0])]
    try:
        numbers = [float(cell) for cell in cells]
    except ValueError:
        numbers = None
    codes = any(re.match(r"[+-]?0\d", cell) for cell in cells)
    assert values == (cells if numbers is None or codes or float("inf") in map(abs, numbers) else numbers)


@pytest.mark.parametrize("filler", [0, 20_000])
def test_stray_quotes_that_would_swallow_tab_separated_rows_are_refused(load, filler):
    content = "sentence\tlabel\n" + "plain\t1\n" * filler + '"Well\t1\nfine\t0\nit is 5"\t1\n'
    with pytest.raises(DataFileError, match=rf"line {filler + 2}: quotes join 3 lines.*quoting=3"):
        load("csv", content)
    assert load("csv", content, quoting=3)["sentence"][filler:] == ['"Well', "fine", 'it is 5"']
    assert load("csv", content, quoting=0)["sentence"][filler:] == ["Well\t1\nfine\t0\nit is 5"]


def test_quoted_tabs_and_line_breaks_that_do_not_look_like_rows_are_read(load):
    texts = ["def f():\n\treturn 1", "a\tb", "one\ntwo"]
    assert load("csv", "n\tcode\n" + "".join(f'1\t"{text}"\n' for text in texts))["code"] == texts


@pytest.mark.parametrize("header", ["name,city", '"name","city"'])
def test_joined_files_with_byte_order_marks_do_not_give_their_header_as_a_row(load, header):
    content = f"\ufeff{header}\nAnn,Rome\n" * 2
    with pytest.raises(DataFileError, match="line 3: this row repeats the names"):
        load("csv", content)
    assert load("csv", content, on_bad_lines="skip").to_list() == [{"name": "Ann", "city": "Rome"}] * 2

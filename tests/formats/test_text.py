import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import DataFileError, Features, Value
from parmap.formats import Block, get_format
from tests.formats.reading import ranges, rows_of, temporary_file, tiny_chunks

texts = st.text("aé😀 \r\n\x0b\u2028", max_size=40)
newlines = st.sampled_from([None, "", "\n", "\r", "\r\n"])


@settings(max_examples=300)
@given(texts, st.booleans(), newlines, st.integers(1, 20), st.integers(1, 20))
def test_blocks_of_any_size_hold_the_lines_that_python_reads(text, keep, newline, block, chunk):
    format = get_format("text", keep_linebreaks=keep, newline=newline)
    with temporary_file(text.encode()) as file, tiny_chunks(chunk):
        read = [row["text"] for part in ranges(file, block) for row in rows_of(format, part)]
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline=newline)
    assert read == [line if keep else line.removesuffix(newline) if newline else line.rstrip("\r\n") for line in lines]


def test_newline_says_what_ends_a_line_or_a_paragraph(load):
    assert load("text", "un\ndeux.\r suite\ntrois\n", newline="\n")["text"] == ["un", "deux.\r suite", "trois"]
    content = "a\r\nb\r\n\r\nc\n\nd"
    assert load("text", content, newline="\r\n", sample_by="paragraph")["text"] == ["a\r\nb", "c\n\nd"]
    assert load("text", content, newline="", sample_by="paragraph")["text"] == ["a\r\nb", "c", "d"]
    assert load("text", content, newline="", sample_by="document")["text"] == [content]
    with pytest.raises(ValueError, match="newline must be one of"):
        load("text", content, newline=";")


@settings(max_examples=80)
@given(texts, st.sampled_from(["utf-8", "utf-16"]), st.integers(1, 20))
def test_paragraphs_and_documents_do_not_depend_on_chunks(text, encoding, chunk):
    whole = io.StringIO(text, newline=None).read()
    with temporary_file(text.encode(encoding)) as file, tiny_chunks(chunk):
        paragraphs = rows_of(get_format("text", sample_by="paragraph"), Block(file))
        documents = rows_of(get_format("text", sample_by="document"), Block(file))
    assert [row["text"] for row in paragraphs] == [part for part in whole.split("\n\n") if part]
    assert documents == [{"text": whole}]


def test_a_byte_order_mark_is_no_part_of_the_first_line(load):
    assert load("text", "\ufeffone\n", "\ufefftwo\n".encode("utf-16-be"))["text"] == ["one", "two"]


def test_features_name_and_convert_the_column(load):
    assert load("text", "1\n2\n", features=Features({"n": Value("int8")})).to_dict() == {"n": [1, 2]}
    with pytest.raises(DataFileError, match="line 2: column 'n': 'x' does not fit"):
        load("text", "1\nx\n", features=Features({"n": Value("int8")}))


@pytest.mark.parametrize(
    ("content", "keywords"),
    [
        (b"one\ntwo\n\xff\xfe\n", {}),
        (b"one\ntwo\ncaf\xc3", {}),
        (b"one\ntwo\ncaf\xe9\n", {"encoding": "utf-8"}),
        ("one\ntwo\nx".encode("utf-16")[:-1], {}),
    ],
)
def test_bytes_that_cannot_be_decoded_are_refused_with_their_line(load, content, keywords):
    with pytest.raises(DataFileError, match=r"line 3: byte 0x.. is not valid.*encoding="):
        load("text", content, **keywords)


def test_windows_1252_that_first_shows_late_in_a_file_is_read(load):
    with pytest.warns(UserWarning, match="Windows-1252"):
        dataset = load("text", b"plain\n" * 50_000 + "“Größe” für 5 €\n".encode("cp1252"))
    assert dataset[-1] == {"text": "“Größe” für 5 €"}

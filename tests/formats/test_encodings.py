import sys
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import DataFileError, load_dataset
from parmap.files.opening import FIRST_READ
from parmap.formats import Block, get_format
from tests.formats.reading import ranges, rows_of, temporary_file
from tests.stacks import needs

WESTERN = [
    "café",
    "où à l’école",
    "São João, ações",
    "Größe: 5 m² für 3 €",
    "¿Qué año?",
    "“päättää” – Øre",
    "SÃO",
    "£5",
    "Hélène et Peña",
    "la città",
    "è vero",
    "Muñoz",
    "naïve – or not",
]
CZECH = "Příliš žluťoučký kůň úpěl ďábelské ódy"


@pytest.mark.parametrize(
    ("text", "codec"),
    [
        *((text, "cp1252") for text in WESTERN),
        *((text, "cp1250") for text in [CZECH, "Dvořák", "Dobrý večer", "Michał Wałęsa", "Zażółć gęślą jaźń"]),
        ("Привет", "cp1251"),
        ("geçersiz seçenek, yalnızca başında çıktı ayrıştırılan", "cp1254"),
        ("日本語", "shift_jis"),
        ("ポーランド共和国とポルトガル", "shift_jis"),
        ("北京是中国的首都", "gbk"),
    ],
)
@needs("chardet", "7", "cannot tell code pages apart")
def test_a_code_page_is_read_with_one_warning_whose_keyword_confirms_it(load, text, codec):
    content = f"a;b\n1;{text}".encode(codec)
    with pytest.warns(UserWarning, match="is not UTF-8") as caught:
        assert load("csv", content)["b"] == [text]
    (warning,) = caught
    with warnings.catch_warnings(action="error"):
        assert load("csv", content, encoding=str(warning.message).split('"')[1])["b"] == [text]


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
def test_without_a_new_chardet_what_the_first_release_read_is_read_and_other_alphabets_are_refused(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    for codec in ("cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        assert load("text", "\n".join(WESTERN).encode(codec))["text"] == WESTERN
    for content in ("Привет".encode("cp1251"), CZECH.encode("cp1250"), "日本語".encode("shift_jis")):
        with pytest.raises(DataFileError, match="encoding="):
            load("text", content)


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
@pytest.mark.parametrize("text", ["Poznań", "Kamiński", "Gdańsk Łódź Toruń", "dobrý den", "Veselý", "Plzeň", "děkuji"])
@needs("chardet", "7", "cannot tell code pages apart")
def test_a_few_czech_or_polish_words_are_right_or_refused(load, text):
    try:
        rows = load("text", text.encode("cp1250"))
    except DataFileError as error:
        assert "encoding=" in str(error)
        rows = load("text", text.encode("cp1250"), encoding="cp1250")
    assert rows["text"] == [text]


@needs("chardet", "7", "cannot tell code pages apart")
def test_every_block_has_the_encoding_of_the_file_in_whatever_order_it_is_read():
    # Alone, the last line would pass for French.
    lines = ["plain"] * 30_000 + [CZECH] + ["plain"] * 30_000 + ["crčme"]
    with temporary_file("\n".join(lines).encode("cp1250")) as file, pytest.warns(UserWarning) as caught:
        blocks = [rows_of(get_format("text"), block) for block in reversed(ranges(file, 50_000))]
    assert [row["text"] for rows in reversed(blocks) for row in rows] == lines
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("gap", [0, 400_000])
@pytest.mark.parametrize("codecs", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_a_file_that_mixes_encodings_is_refused(write, codecs, gap, streaming):
    first, second = ("Größe für Köln\n".encode(codec) for codec in codecs)
    path = write(first + b"plain\n" * gap + second)
    with pytest.raises(DataFileError, match=r"line \d+: .*encoding="):
        list(load_dataset("text", data_files=path, split="train", streaming=streaming))


@settings(max_examples=100)
@given(
    st.text(st.sampled_from("aé€😀\x1b$B+-~{ ") | st.characters(codec="utf-8", min_codepoint=1)),
    st.integers(0, 9),
    st.integers(0, 2),
)
def test_valid_utf8_is_never_misread(text, shift, reads):
    text = "x" + " " * (reads * FIRST_READ - shift) + text
    with temporary_file(text.encode()) as file, warnings.catch_warnings(action="error"):
        assert rows_of(get_format("text", sample_by="document", newline=""), Block(file)) == [{"text": text}]


@pytest.mark.parametrize(
    "text",
    ["one\0two\0three\0four\0five\0", "é\0 and more", "a,,b\n,\0,\n,,\0\n\0,\x1a,\n", "id\n1\0\n2\0\n3\0\n4\0\n"],
)
def test_nul_characters_do_not_make_utf8_utf16(load, text):
    assert load("text", text, sample_by="document")["text"] == [text]

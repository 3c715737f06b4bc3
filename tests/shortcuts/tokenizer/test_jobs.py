"""The shortcut in maps, filters and streams."""

import os
import sys
import threading
from functools import cache

import fastokens
import pytest
import transformers

from parmap import Dataset, ParmapError, load_dataset
from parmap.shortcuts.tokenizer import chat
from parmap.shortcuts.tokenizer.byte_pairs import BytePairEngine
from tests.shortcuts.tokenizer.kinds import PROSE, assembled

TEXTS = [f"{number} {PROSE[number % len(PROSE)]}" for number in range(1500)]
DATA = Dataset.from_dict({"text": TEXTS})
TOKENIZER = assembled()
TOKENIZER.chat_template = "{% for message in messages %}{{ message.role }}: {{ message.content }}{% endfor %}"
FORK = {"num_proc": 2, "start_method": "fork"}
HERE_AND_FORKED = pytest.mark.parametrize("how", [{}, FORK], ids=["here", "forked"])


@cache
def expected():
    return [TOKENIZER(text)["input_ids"] for text in TEXTS]


def encode(rows):
    return TOKENIZER(rows["text"])


def lines(result):
    return [reason for reason in result.report.reasons if "tokenizer" in reason and "fork" not in reason]


def ran(result):
    return any("ran on a faster engine" in line for line in lines(result))


@pytest.fixture
def engine_calls(monkeypatch):
    calls, call = [], BytePairEngine.__call__
    monkeypatch.setattr(BytePairEngine, "__call__", lambda self, texts: calls.extend(texts) or call(self, texts))
    return calls


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Return the process of each build of an engine. The class is new, so no earlier engine is used again."""
    real, path = fastokens.Tokenizer, tmp_path / "builds"
    path.touch()

    class Counting:
        @staticmethod
        def from_json_str(description):
            with open(path, "a") as file:
                print(os.getpid(), file=file)
            return real.from_json_str(description)

    monkeypatch.setattr(fastokens, "Tokenizer", Counting)
    return lambda: list(map(int, path.read_text().split()))


def spoil_engine(monkeypatch, from_row):
    """Make the engine drop each text's last token."""
    call = BytePairEngine.__call__

    def wrong(self, texts):
        rows = zip(texts, call(self, texts), strict=True)
        return [ids[:-1] if int(text.split()[0]) >= from_row else ids for text, ids in rows]

    monkeypatch.setattr(BytePairEngine, "__call__", wrong)


@HERE_AND_FORKED
@pytest.mark.parametrize("batched", [False, True])
def test_a_map_and_a_stream_give_the_tokenizers_rows(how, batched):
    out = DATA.map(encode, batched=batched, batch_size=100, **how)
    stream = DATA.to_iterable_dataset().map(encode, batched=batched, batch_size=100, **how)
    assert list(out["input_ids"]) == [row["input_ids"] for row in stream] == expected()
    assert ran(out) and ran(stream)
    assert len(lines(out)) == len(lines(stream)) == 1


@HERE_AND_FORKED
def test_a_filter_keeps_the_same_rows(how):
    out = DATA.filter(lambda row: len(TOKENIZER.encode(row["text"])) % 2, **how)
    assert list(out["text"]) == [text for text, ids in zip(TEXTS, expected(), strict=True) if len(ids) % 2]
    assert ran(out)


def test_a_worker_that_is_not_forked_builds_its_own_engine():
    tokenizer = assembled()
    out = DATA.map(lambda rows: tokenizer(rows["text"]), batched=True, num_proc=1, start_method="spawn")
    assert list(out["input_ids"]) == expected()
    assert ran(out)


def test_a_tokenizer_from_setup_is_served():
    out = DATA.map(lambda row, tokenizer: tokenizer(row["text"]), setup=lambda: {"tokenizer": assembled()}, **FORK)
    assert list(out["input_ids"]) == expected()
    assert ran(out)


@pytest.mark.parametrize("source", ["map", "stream of a table", "stream of a file"])
def test_forked_workers_inherit_one_engine(builds, source, tmp_path):
    DATA.to_json(path := tmp_path / "texts.jsonl")
    file = load_dataset("json", data_files=str(path), split="train", streaming=True)
    data = {"map": DATA, "stream of a table": DATA.to_iterable_dataset(), "stream of a file": file}[source]
    assert [row["input_ids"] for row in data.map(encode, **FORK)] == expected()
    assert builds() == [os.getpid()]


@HERE_AND_FORKED
def test_a_short_job_builds_no_engine(builds, how):
    out, stream = DATA.select(range(20)).map(encode, **how), DATA.to_iterable_dataset().take(20).map(encode, **how)
    assert list(out["input_ids"]) == [row["input_ids"] for row in stream] == expected()[:20]
    assert builds() == []
    assert ["too little text" in line for line in lines(out) + lines(stream)] == [True, True]


def test_the_switch_turns_it_off_and_the_key_of_the_cache_is_the_same(engine_calls, cache_dir):
    out = DATA.map(encode, shortcuts=False, load_from_cache_file=True)
    list(DATA.to_iterable_dataset().map(encode, shortcuts=False))
    assert (engine_calls, lines(out)) == ([], [])
    rows = iter(DATA.to_iterable_dataset().map(encode))
    assert [next(rows)["input_ids"] for _ in range(500)] == expected()[:500]
    assert engine_calls
    assert DATA.map(encode, load_from_cache_file=True).report.cached
    rows.close()


def test_without_the_extra_one_line_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    out = DATA.map(encode, **FORK)
    assert list(out["input_ids"]) == expected()
    assert ['pip install ".[tokenize]"' in line for line in lines(out)] == [True]


def test_a_tokenizer_that_is_written_in_python_gets_a_reason():
    tokenizer = transformers.ByT5Tokenizer()
    out = DATA.select(range(3)).map(lambda row: tokenizer(row["text"]))
    assert ["built on the package tokenizers" in line for line in lines(out)] == [True]


def test_the_tokenizer_and_transformers_are_as_they_were_afterwards():
    def state():
        base = transformers.tokenization_utils_base
        parts = (TOKENIZER, transformers.TokenizersBackend, base)
        return [dict(vars(part)) for part in parts], TOKENIZER.backend_tokenizer.to_str()

    def fail_late(row):
        return encode(row) if row["text"] != TEXTS[-1] else 1 / 0

    TOKENIZER("a call resets the truncation")
    before = state()
    assert ran(DATA.map(encode))
    with pytest.raises(ZeroDivisionError):
        DATA.map(fail_late)
    assert state() == before


def test_other_threads_and_the_body_of_a_loop_are_not_served(engine_calls):
    def also_in_a_thread(rows):
        thread = threading.Thread(target=TOKENIZER, args=["another thread"])
        thread.start()
        thread.join()
        return encode(rows)

    DATA.map(also_in_a_thread, batched=True)
    assert engine_calls == TEXTS
    for _ in DATA.to_iterable_dataset().map(encode):
        TOKENIZER("the loop")
    assert engine_calls[-1] == TEXTS[-1]
    assert "the loop" not in engine_calls


def test_a_function_that_needs_word_ids_soon_goes_without_the_engine(engine_calls):
    out = DATA.map(lambda row: {"words": encode(row).word_ids()})
    assert list(out["words"]) == [TOKENIZER(text).word_ids() for text in TEXTS]
    assert len(engine_calls) == 1
    assert "word_ids()" in str(lines(out))


@HERE_AND_FORKED
@pytest.mark.parametrize("from_row", [0, 700])
@pytest.mark.parametrize("keywords", [{"batched": True, "batch_size": 50}, {"on_error": "skip"}])
def test_a_wrong_engine_is_caught_and_its_rows_are_dropped(monkeypatch, cache_dir, how, from_row, keywords):
    spoil_engine(monkeypatch, from_row)
    with pytest.warns(RuntimeWarning, match="gave other input_ids than the tokenizer.*The map starts over without it"):
        out = DATA.map(encode, load_from_cache_file=True, **keywords, **how)
    assert list(out["input_ids"]) == expected()
    assert ["was turned off" in line for line in lines(out)] == [True]
    again = DATA.map(encode, load_from_cache_file=True, **keywords, **how)
    assert (again.report.cached, list(again["input_ids"])) == (True, expected())


def test_rows_that_a_wrong_engine_made_in_a_failed_run_are_dropped_too(monkeypatch, cache_dir, tmp_path):
    def fail_once(row):
        if row["text"] == TEXTS[1000] and not os.path.exists(flag):
            raise OSError
        return encode(row)

    flag = str(tmp_path / "flag")
    spoil_engine(monkeypatch, 0)
    with monkeypatch.context() as unchecked, pytest.raises(OSError, match="1,000 of 1,500 rows are saved"):
        unchecked.setattr("parmap.shortcuts.tokenizer.sample.Sample.takes", lambda *_: False)
        DATA.map(fail_once, load_from_cache_file=True)
    os.mkdir(flag)
    with pytest.warns(RuntimeWarning, match="starts over"):
        assert list(DATA.map(fail_once, load_from_cache_file=True)["input_ids"]) == expected()


def test_a_wrong_chat_is_caught(monkeypatch):
    def encode_chat(row):
        return TOKENIZER.apply_chat_template([{"role": "user", "content": row["text"]}])

    render = chat.render
    monkeypatch.setattr(chat, "render", lambda **keywords: [text + " " for text in render(**keywords)])
    with pytest.warns(RuntimeWarning, match="another text for a chat"):
        out = DATA.map(encode_chat)
    assert list(out["input_ids"]) == [TOKENIZER.encode(f"user: {text}") for text in TEXTS]


@HERE_AND_FORKED
@pytest.mark.parametrize("batched", [False, True])
def test_a_stream_goes_on_without_a_wrong_engine(monkeypatch, how, batched):
    spoil_engine(monkeypatch, 0)
    stream = DATA.to_iterable_dataset().map(encode, batched=batched, batch_size=50, **how)
    with pytest.warns(RuntimeWarning, match="The stream goes on without it"):
        assert [row["input_ids"] for row in stream] == expected()
    assert ["was turned off" in line for line in lines(stream)] == [True]


def test_a_function_with_state_is_not_called_again(monkeypatch):
    seen = set()

    def is_new(row):
        key = tuple(TOKENIZER.encode(row["text"]))
        return key not in seen and not seen.add(key)

    spoil_engine(monkeypatch, 0)
    with pytest.raises(ParmapError, match=r"the function changes .*seen.* Start over with shortcuts=False"):
        DATA.filter(is_new)

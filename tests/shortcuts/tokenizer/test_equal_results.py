"""Each kind of tokenizer and of call gives the same result inside a session as outside."""

import copy
import pickle
from contextlib import closing, contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers, processors

from parmap.shortcuts.tokenizer.sample import Sample
from parmap.shortcuts.tokenizer.shortcut import TokenizerSession
from tests.shortcuts.tokenizer.kinds import (
    CALLS,
    PARTS,
    PROSE,
    PUBLISHED,
    assembled,
    long_texts,
    odd_texts,
    plain,
    published,
)

RAN = "ran on a faster engine"
CHAT = [{"role": "user", "content": PROSE[0]}, {"role": "assistant", "content": PROSE[3]}]


@pytest.fixture(autouse=True)
def _no_sample(monkeypatch):
    """The shortcut's own comparison would hide a difference from these tests."""
    monkeypatch.setattr(Sample, "takes", lambda *_: False)


@contextmanager
def session():
    with closing(TokenizerSession(expected=1e9)) as opened, opened:
        yield opened.reasons


def outcome(call):
    try:
        return plain(call())
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("kind", [*PUBLISHED, *PARTS])
def test_every_served_call_gives_the_same_fields(kind):
    tokenizer = published(kind) if kind in PUBLISHED else assembled(**PARTS[kind])
    texts = PROSE + odd_texts(400)

    def results():
        return [plain(call(tokenizer, texts)) for call in CALLS.values()], plain(tokenizer(long_texts()))

    expected = results()
    with session() as reasons:
        assert results() == expected
    assert [RAN in reason for reason in reasons] == [True]


@settings(max_examples=120)
@given(
    text=st.sampled_from(PROSE) | st.text(max_size=5) | st.lists(st.sampled_from([*PROSE, ""]), max_size=3),
    side=st.sampled_from(["left", "right"]),
    keywords=st.fixed_dictionaries(
        {},
        optional={
            "add_special_tokens": st.booleans(),
            "padding": st.sampled_from([True, "max_length"]),
            "truncation": st.sampled_from([True, False, "only_first", "only_second"]),
            "max_length": st.integers(0, 60),
            "pad_to_multiple_of": st.sampled_from([1, 4]),
            "padding_side": st.sampled_from(["left", "right"]),
            "return_tensors": st.just("np"),
            "return_attention_mask": st.booleans(),
            "return_token_type_ids": st.booleans(),
            "return_special_tokens_mask": st.booleans(),
            "return_length": st.booleans(),
        },
    ),
)
@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
def test_any_mix_of_keywords_gives_the_same_result_or_error(text, side, keywords):
    tokenizer = assembled(**PARTS["as Llama 3"])
    tokenizer.truncation_side = side
    keywords = keywords | {"padding": keywords.get("padding", "return_tensors" in keywords)}
    expected = outcome(lambda: tokenizer(text, **keywords))
    with session():
        assert outcome(lambda: tokenizer(text, **keywords)) == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda tokenizer: tokenizer(PROSE, PROSE[::-1]),
        lambda tokenizer: tokenizer([("a b", "c"), ("d", "e")]),
        lambda tokenizer: tokenizer(["two", "words"], is_split_into_words=True),
        lambda tokenizer: tokenizer(PROSE, return_offsets_mapping=True),
        lambda tokenizer: tokenizer(PROSE, max_length=9, truncation=True, stride=2, return_overflowing_tokens=True),
        lambda tokenizer: tokenizer("a<|endoftext|>", split_special_tokens=True),
        lambda tokenizer: tokenizer("a", keyword_of_next_year=1),
        lambda tokenizer: tokenizer(["a", None]),
        lambda tokenizer: tokenizer(["a", "\ud800"]),
    ],
)
def test_other_calls_are_left_to_the_tokenizer(call):
    tokenizer = assembled()
    expected = outcome(lambda: call(tokenizer))
    with session() as reasons:
        assert outcome(lambda: call(tokenizer)) == expected
        assert RAN not in str(reasons)
        tokenizer(PROSE)
        tokenizer(PROSE)
        assert RAN in str(reasons)


def added_to_bert():
    tokenizer = copy.deepcopy(published("google-bert/bert-base-uncased"))
    tokenizer.add_tokens(["Ferry"])
    return tokenizer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: assembled(normalizer=normalizers.Lowercase()), "equal this one (Lowercase, ByteLevel, BPE)"),
        (lambda: assembled(pre_tokenizer=pre_tokenizers.Whitespace()), "equal this one (Whitespace, BPE)"),
        (lambda: assembled(model=models.BPE({"a": 0}, [], dropout=0.5)), "equal this one (ByteLevel, BPE)"),
        (lambda: assembled(post_processor=processors.TemplateProcessing(single="$A $A")), "repeats or drops the text"),
        (lambda: published("google-t5/t5-small"), "(Precompiled, WhitespaceSplit, Metaspace, Unigram)"),
        (added_to_bert, "added tokens that are searched for in normalized text"),
    ],
)
def test_other_tokenizers_are_left_alone_with_a_reason(make, reason):
    tokenizer = make()
    expected = plain(tokenizer(PROSE))
    with session() as reasons:
        assert plain(tokenizer(PROSE)) == expected
    assert [reason in line for line in reasons] == [True]


@pytest.mark.parametrize(
    "ask",
    [
        lambda result: [result.word_ids(1), result.tokens(2), result.sequence_ids(0), result.char_to_token(0, 5)],
        lambda result: [(encoding.ids, encoding.offsets, len(encoding.overflowing)) for encoding in result.encodings],
        lambda result: pickle.loads(pickle.dumps(result)).word_ids(3),
        lambda result: copy.copy(result)[4].offsets,
    ],
)
def test_what_is_asked_for_afterwards_is_that_of_the_call_itself(ask):
    tokenizer = assembled()
    expected = ask(tokenizer(PROSE, truncation=True, padding="max_length", max_length=50))
    with session() as reasons:
        result = tokenizer(PROSE, truncation=True, padding="max_length", max_length=50)
    assert RAN in str(reasons)
    tokenizer.add_tokens(["ferry does"])
    tokenizer("another call, with other settings", truncation=True, max_length=3)
    assert ask(result) == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["ferry does"]),
        lambda tokenizer: tokenizer.add_tokens(["e"]),
        lambda tokenizer: tokenizer.backend_tokenizer.add_tokens(["ferry does"]),
        lambda tokenizer: setattr(tokenizer, "add_eos_token", True),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", normalizers.Lowercase()),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", True),
    ],
)
def test_a_change_to_the_tokenizer_shows_in_the_next_call(change):
    reference, tokenizer = assembled(), assembled()
    change(reference)
    with session() as reasons:
        before = plain(tokenizer(PROSE))
        change(tokenizer)
        after = plain(tokenizer(PROSE))
    assert before != after == plain(reference(PROSE))
    assert "changed during the job" in str(reasons)


@pytest.mark.parametrize(
    ("chat", "keywords"),
    [
        (CHAT, {}),
        (CHAT[:1], {"add_generation_prompt": True, "return_dict": False}),
        (CHAT, {"tokenize": False}),
        ([CHAT, CHAT[:1]], {"padding": True, "return_tensors": "np"}),
        (CHAT, {"truncation": True, "max_length": 20}),
        (CHAT, {"continue_final_message": True}),
        ([{"role": "user", "content": text} for text in odd_texts(50)], {}),
        ([{"role": "user", "content": "<|im_end|>"}], {"sanitize_control_tokens": True}),
        ([{"role": "user", "content": None}], {}),
        ([CHAT[0] | {"name": None, "thinking": "so"}], {"chat_template": "{{ messages | tojson }}"}),
        (CHAT, {"chat_template": "{{ tools }}{{ documents }}{{ eos_token }}{{ n + 1 }}{{ range(2) | list }}", "n": 1}),
        (CHAT, {"chat_template": "{{ tools }}{{ n }}", "tools": [], "n": (1, range(2))}),
        (CHAT, {"chat_template": "{{ raise_exception('roles must alternate') }}"}),
        (CHAT, {"chat_template": "{{ messages.pop() }}"}),
        (CHAT, {"chat_template": "{{ messages }}", "messages": "twice"}),
        (
            CHAT,
            {"chat_template": "a {% generation %}b c{% endgeneration %} d", "return_assistant_tokens_mask": True},
        ),
    ],
)
def test_a_chat_gives_the_same_result_or_error(chat, keywords):
    tokenizer = assembled()
    tokenizer.chat_template = published("HuggingFaceTB/SmolLM2-135M-Instruct").chat_template
    expected = outcome(lambda: tokenizer.apply_chat_template(chat, **keywords))
    with session() as reasons:
        tokenizer("Chats are served from when the engine has run.")
        assert outcome(lambda: tokenizer.apply_chat_template(chat, **keywords)) == expected
    assert RAN in str(reasons)

"""Which tokenizers have a faster engine, and building it. Only what the differential tests cover is listed here."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

Engine = Callable[[list[str]], list[list[int]]]
"""Gives each text's ids, without special tokens, truncation or padding."""

# Building takes about as long as the tokenizer needs for this many characters for each token of its vocabulary.
_CHARACTERS_PER_TOKEN = 16
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = [
    {"type": "Split", "pattern": {"Regex": _WORDS % digits}, "behavior": "Isolated", "invert": False}
    for digits in (r"\p{N}", r"\p{N}{1,3}")  # Those of Qwen and of Llama 3.
]
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_PRE_TOKENIZERS = [
    [_BYTES],
    [_BYTES | {"add_prefix_space": True}],
    [{"type": "Digits", "individual_digits": True}, _BYTES],
    *([split, _BYTES | {"use_regex": False}] for split in _SPLITS),
]
_BPE_EXTRAS = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")


class NoEngineError(Exception):
    """Its text is a line for the report."""


def repays(backend: Any, characters: float) -> bool:
    """Tell whether so much text is worth building an engine for."""
    return bool(characters >= _CHARACTERS_PER_TOKEN * backend.get_vocab_size(with_added_tokens=False))


def engine_for(backend: Any) -> Engine:
    """Return the engine for a `tokenizers.Tokenizer`. A process builds it once, and forked workers inherit it."""
    model, normalizer, pre_tokenizer = backend.model, _settings(backend.normalizer), _settings(backend.pre_tokenizer)
    steps = [{key: step[key] for key in step if key != "trim_offsets"} for step in pre_tokenizer]
    if not (
        type(model).__name__ == "BPE"
        and not any(getattr(model, name) for name in _BPE_EXTRAS)
        and steps in _PRE_TOKENIZERS
        and normalizer in ([], [{"type": "NFC"}])
    ):
        parts = ", ".join([*(step["type"] for step in normalizer + steps), type(model).__name__])
        raise NoEngineError(f"the tokenizer ran as it is: no faster engine is known to equal this one ({parts})")
    try:
        from fastokens import Tokenizer
    except ImportError:
        raise NoEngineError(
            'the tokenizer could run several times faster: pip install ".[tokenize]" in a clone of parmap, '
            "or pip install fastokens"
        ) from None
    # The vocabulary comes last and is long, so only what comes before it is parsed.
    head, key, vocabulary = backend.to_str().partition(',"model":')
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder"))
    try:
        return _fastokens(Tokenizer, json.dumps(json.loads(head + "}") | unused)[:-1] + key + vocabulary)
    except Exception as error:
        raise NoEngineError(f"the tokenizer ran as it is: fastokens does not accept it ({error})") from None


def _settings(part: Any) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or a pre-tokenizer."""
    try:
        settings = json.loads(part.__getstate__()) if part is not None else {"normalizers": []}
    except Exception:
        settings = {"type": "custom"}  # One that is written in Python cannot be serialized.
    return list(settings.get("normalizers", settings.get("pretokenizers", [settings])))


@lru_cache(maxsize=2)
def _fastokens(tokenizer_class: Any, description: str) -> Engine:
    engine = tokenizer_class.from_json_str(description)
    return lambda texts: [encoding.ids for encoding in engine.encode_batch(texts)]


def unusual_text(backend: Any) -> Callable[[str], bool]:
    """Return a test for the texts that are left to the tokenizer itself.

    Those are the ones that it would normalize, since Unicode's tables differ between the engines, and the ones with an
    added token that is not found by a plain search.
    """
    tokens = backend.get_added_tokens_decoder().values()
    normalize = backend.normalizer.normalize_str if _settings(backend.normalizer) else None
    # Tokens that are not normalized are searched for first, which shows where two overlap.
    has_two_passes = any(not token.normalized for token in tokens)
    contents = [
        normalize(token.content) if normalize and token.normalized else token.content
        for token in tokens
        if token.lstrip or token.rstrip or token.single_word or (token.normalized and (has_two_passes or normalize))
    ]
    search = re.compile("|".join(map(re.escape, contents))).search if contents else None
    return lambda text: bool(
        (search and search(text)) or (normalize and not text.isascii() and normalize(text) != text)
    )

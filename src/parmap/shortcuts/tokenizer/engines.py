"""Which tokenizers have a faster engine, and building it. Only what the differential tests cover is listed here."""

import copy
import json
from collections.abc import Callable
from importlib import import_module
from typing import Any

from parmap.shortcuts.tokenizer.byte_pairs import BytePairEngine
from parmap.shortcuts.tokenizer.word_pieces import WordPieceEngine

Engine = Callable[[list[str]], list[list[int]]]
"""Gives each text's ids, without special tokens, truncation or padding."""

# An engine has repaid its start after about this many characters for each token of the vocabulary.
_CHARACTERS_PER_TOKEN = 16
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = [
    {"type": "Split", "pattern": {"Regex": _WORDS % digits}, "behavior": "Isolated", "invert": False}
    for digits in (r"\p{N}", r"\p{N}{1,3}")  # Those of Qwen and of Llama 3.
]
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
# For each model: the types of its normalizer's steps, and the steps of its pre-tokenizer.
_SERVED: dict[str, tuple[list[list[str]], list[list[Any]]]] = {
    "BPE": (
        [[], ["NFC"]],
        [
            [_BYTES],
            [_BYTES | {"add_prefix_space": True}],
            [{"type": "Digits", "individual_digits": True}, _BYTES],
            *([split, _BYTES | {"use_regex": False}] for split in _SPLITS),
        ],
    ),
    "WordPiece": ([["BertNormalizer"]], [[{"type": "BertPreTokenizer"}]]),
    "Unigram": ([["Precompiled"]], [[{"type": "WhitespaceSplit"}, _METASPACE]]),
}
# The only values of a model's settings that are served. An empty text counts as None.
_MODEL_SETTINGS: dict[str, dict[str, Any]] = {
    "BPE": dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")),
    "WordPiece": {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
    "Unigram": {"alpha": None},
}


class NoEngineError(Exception):
    """Its text says why, for the report."""


def repays(backend: Any, characters: float) -> bool:
    """Tell whether so much text is worth building an engine for."""
    return bool(characters >= _CHARACTERS_PER_TOKEN * backend.get_vocab_size(with_added_tokens=False))


def is_random(model: Any) -> bool:
    return bool(getattr(model, "dropout", None) or getattr(model, "alpha", None))


def is_table(part: Any) -> bool:
    """Tell whether it is SentencePiece's normalizer: a long table of characters, which cannot be changed or copied."""
    return type(part).__name__ == "Precompiled"


def twin_of(backend: Any) -> Any:
    """Return a `tokenizers.Tokenizer` like this one, without truncation or padding. The two share just the model."""
    twin, added = type(backend)(backend.model), backend.get_added_tokens_decoder()
    for name in ("normalizer", "pre_tokenizer", "post_processor"):
        part = getattr(backend, name)
        setattr(twin, name, part if is_table(part) else copy.deepcopy(part))
    twin.add_tokens([added[index] for index in sorted(added)])
    if twin.get_added_tokens_decoder() != added:
        raise NoEngineError("its added tokens are not numbered in order")
    return twin


def engine_for(backend: Any) -> Engine:
    """Return the engine for a `tokenizers.Tokenizer`. What is slow to build is kept, and forked workers inherit it."""
    model, kind = backend.model, type(backend.model).__name__
    normalizers = [step["type"] for step in _steps(backend.normalizer)]
    cuts = [{key: step[key] for key in step if key != "trim_offsets"} for step in _steps(backend.pre_tokenizer)]
    known_normalizers, known_cuts = _SERVED.get(kind, ([], []))
    settings = _MODEL_SETTINGS.get(kind, {})
    has_extras = any((getattr(model, name, None) or None) != value for name, value in settings.items())
    if has_extras or normalizers not in known_normalizers or cuts not in known_cuts:
        parts = ", ".join([*normalizers, *(step["type"] for step in cuts), kind])
        raise NoEngineError(f"no faster engine is known to equal this one ({parts})")
    if kind == "BPE":
        return BytePairEngine(_tokenizer_class("fastokens"), twin_of(backend))
    if any(token.normalized for token in backend.get_added_tokens_decoder().values()):
        raise NoEngineError("it has added tokens that are searched for in normalized text")
    return WordPieceEngine(_tokenizer_class("tokie"), twin_of(backend))


def _steps(part: Any) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or a pre-tokenizer."""
    try:
        settings = json.loads(part.__getstate__()) if part is not None else {"normalizers": []}
    except Exception:
        settings = {"type": "custom"}  # One that is written in Python cannot be serialized.
    return list(settings.get("normalizers", settings.get("pretokenizers", [settings])))


def _tokenizer_class(package: str) -> Any:
    try:
        return import_module(package).Tokenizer
    except ImportError:
        raise NoEngineError(
            'with the extra "tokenize" it would be several times faster '
            f'(pip install ".[tokenize]" in a clone of parmap, or pip install {package})'
        ) from None

"""Which tokenizers have a faster engine, and building it. Only what the differential tests cover is listed here."""

import copy
import json
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from parmap.shortcuts.tokenizer.byte_pairs import BytePairEngine
from parmap.shortcuts.tokenizer.word_pieces import WordPieceEngine

Engine = Callable[[list[str]], list[list[int] | None]]
"""Gives each text's ids, without special tokens, truncation or padding. None leaves a text to the tokenizer."""

# An engine has repaid its start after about this many characters for each token of the vocabulary.
_CHARACTERS_PER_TOKEN = 16
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = [
    {"type": "Split", "pattern": {"Regex": _WORDS % digits}, "behavior": "Isolated", "invert": False}
    for digits in (r"\p{N}", r"\p{N}{1,3}")  # Those of Qwen and of Llama 3.
]
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_BERT = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "strip_accents": None}


class _Served(NamedTuple):
    normalizers: list[list[Any]]
    pre_tokenizers: list[list[Any]]
    settings: dict[str, Any]
    """The model's. An empty text or False counts as None."""


# Unigram is missing because tokie picks another of two equally likely splits, as in a run of one digit.
_SERVED = {
    "BPE": _Served(
        [[], [{"type": "NFC"}]],
        [
            [_BYTES],
            [_BYTES | {"add_prefix_space": True}],
            [{"type": "Digits", "individual_digits": True}, _BYTES],
            *([split, _BYTES | {"use_regex": False}] for split in _SPLITS),
        ],
        dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")),
    ),
    "WordPiece": _Served(
        [[_BERT | {"lowercase": flag}] for flag in (False, True)],
        [[{"type": "BertPreTokenizer"}]],
        {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
    ),
}


class NoEngineError(Exception):
    """Its text says why, for the report."""


def repays(backend: Any, characters: float) -> bool:
    """Tell whether so much text is worth building an engine for."""
    return bool(characters >= _CHARACTERS_PER_TOKEN * backend.get_vocab_size(with_added_tokens=False))


def twin_of(backend: Any) -> Any:
    """Return a `tokenizers.Tokenizer` like this one, without truncation or padding. The two share just the model."""
    twin, added = type(backend)(backend.model), backend.get_added_tokens_decoder()
    for name in ("normalizer", "pre_tokenizer", "post_processor"):
        setattr(twin, name, copy.deepcopy(getattr(backend, name)))
    twin.add_tokens([added[index] for index in sorted(added)])
    if twin.get_added_tokens_decoder() != added:
        raise NoEngineError("its added tokens are not numbered in order")
    return twin


def engine_for(backend: Any) -> Engine:
    """Return the engine for a `tokenizers.Tokenizer`. What is slow to build is kept, and forked workers inherit it."""
    model, kind = backend.model, type(backend.model).__name__
    served, normalizers = _SERVED.get(kind), _steps(backend.normalizer)
    cuts = [{key: step[key] for key in step if key != "trim_offsets"} for step in _steps(backend.pre_tokenizer)]
    if not (
        served
        and normalizers in served.normalizers
        and cuts in served.pre_tokenizers
        and all((getattr(model, name) or None) == value for name, value in served.settings.items())
    ):
        parts = ", ".join([*(step["type"] for step in normalizers + cuts), kind])
        raise NoEngineError(f"no faster engine is known to equal this one ({parts})")
    if kind == "WordPiece" and any(token.normalized for token in backend.get_added_tokens_decoder().values()):
        raise NoEngineError("it has added tokens that are searched for in normalized text")
    engine, package = (BytePairEngine, "fastokens") if kind == "BPE" else (WordPieceEngine, "tokie")
    fast_class = _tokenizer_class(package)
    try:
        return engine(fast_class, twin_of(backend))
    except ValueError as error:
        raise NoEngineError(f"{package} does not accept it ({error})") from None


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

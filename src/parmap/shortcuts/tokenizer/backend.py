"""Stands in for a `tokenizers.Tokenizer` during a call, and makes whole encodings of an engine's ids."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from parmap.shortcuts.tokenizer.engines import NoEngineError, engine_for, unusual_text

# In characters: the first texts are encoded both ways, and then this share of the rest.
_CHECKED_FIRST = 20_000
_CHECKED_SHARE = 0.01
_FIELDS = ("ids", "type_ids", "attention_mask", "special_tokens_mask")


class _Template(NamedTuple):
    """The special tokens around a text, and the type ids of those and of the text."""

    before: list[int]
    after: list[int]
    types_before: list[int]
    types_after: list[int]
    type_id: int

    @classmethod
    def of(cls, backend: Any, add_special_tokens: bool) -> "_Template":
        """Read it off what the post-processor makes of a text of one token."""
        from tokenizers import Tokenizer, models

        probe = Tokenizer(models.WordLevel({"a": 0}, "a"))
        probe.post_processor = backend.post_processor
        encoding = probe.encode("a", add_special_tokens=add_special_tokens)
        if encoding.special_tokens_mask.count(0) != 1:
            raise NoEngineError("the tokenizer ran as it is: its post-processor repeats or drops the text")
        at, ids, types = encoding.special_tokens_mask.index(0), encoding.ids, encoding.type_ids
        return cls(ids[:at], ids[at + 1 :], types[:at], types[at + 1 :], types[at])


class _Encoding:
    """What transformers reads of a `tokenizers.Encoding` to fill a `BatchEncoding`. No user's code gets hold of one."""

    __slots__ = ("_length", "_missing", "_padding", "_template", "ids")
    n_sequences = 1

    def __init__(self, ids: list[int], template: _Template, padding: Any, width: int) -> None:
        self._length, self._template, self._padding = len(ids), template, padding
        if template.before or template.after:
            ids = template.before + ids + template.after
        self._missing = max(0, width - len(ids))
        self.ids = self._padded(ids, padding and padding["pad_id"])

    def _padded(self, values: list[int], filler: int) -> list[int]:
        if not self._missing:
            return values
        fill = [filler] * self._missing
        return fill + values if self._padding["direction"] == "left" else values + fill

    @property
    def attention_mask(self) -> list[int]:
        return self._padded([1] * (len(self.ids) - self._missing), 0)

    @property
    def special_tokens_mask(self) -> list[int]:
        return self._padded([1] * len(self._template.before) + [0] * self._length + [1] * len(self._template.after), 1)

    @property
    def type_ids(self) -> list[int]:
        template = self._template
        types = template.types_before + [template.type_id] * self._length + template.types_after
        return self._padded(types, self._padding and self._padding["pad_type_id"])


class FastBackend:
    """One worker's engine for one tokenizer, which goes on holding the truncation and the padding of each call."""

    def __init__(self, backend: Any) -> None:
        self._backend, self._engine, self._is_unusual = backend, engine_for(backend), unusual_text(backend)
        self._templates = {flag: _Template.of(backend, flag) for flag in (False, True)}
        self._settings, self._description = _settings(backend), backend.to_str()
        self._may_check: float = _CHECKED_FIRST
        self._copy: Any = None
        self._copy_lock = threading.Lock()
        self.difference: str | None = None
        """What the engine got wrong, if anything."""

    def why_not(self, backend: Any) -> str | None:
        """Return the reason, if there is one, to leave all further calls to the tokenizer."""
        if self._copy is not None:
            return "the tokenizer ran as it is from when the function asked for more than ids, as with word_ids()"
        if backend is not self._backend or _settings(backend) != self._settings:
            return "the tokenizer ran as it is from when it was changed"
        return None

    def encode(self, texts: Sequence[str], add_special_tokens: bool) -> tuple[list[Any], Callable[[], Any]] | None:
        """Return encodings that hold just the ids and masks, and a way to get the real ones. None leaves the call."""
        backend, template = self._backend, self._templates[add_special_tokens]
        truncation, padding, texts = backend.truncation, backend.padding, list(texts)
        added, kept = len(template.before) + len(template.after), None
        if truncation is not None:
            room = truncation["max_length"] - added
            if room <= 0 or truncation["stride"] or truncation["strategy"] == "only_second":
                return None
            kept = slice(-room, None) if truncation["direction"] == "left" else slice(room)
        unusual = {index: self._own_ids(text) for index, text in enumerate(texts) if self._is_unusual(text)}
        rows = self._engine(
            ["" if index in unusual else text for index, text in enumerate(texts)] if unusual else texts
        )
        for index, ids in unusual.items():
            rows[index] = ids
        rows = rows if kept is None else [ids[kept] for ids in rows]
        for text, ids in zip(texts, rows, strict=True):
            self._may_check += _CHECKED_SHARE * (len(text) + 1)
            if self._may_check > 0:
                self._may_check -= len(text) + 1
                ours = _Encoding(ids, template, padding, _width(padding, len(ids) + added))
                theirs = backend.encode(text, add_special_tokens=add_special_tokens)
                if differing := [name for name in _FIELDS if getattr(ours, name) != getattr(theirs, name)]:
                    self.difference = f"other {differing[0]} than the tokenizer for a text of {len(text):,} characters"
                    return None
        width = padding and _width(padding, max(map(len, rows)) + added)
        real = partial(self._real_encodings, texts, add_special_tokens, truncation, padding)
        return [_Encoding(ids, template, padding, width or 0) for ids in rows], real

    def _own_ids(self, text: str) -> list[int]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return list(compress(encoding.ids, encoding.attention_mask))

    def _real_encodings(self, texts: list[str], add_special_tokens: bool, truncation: Any, padding: Any) -> Any:
        """Encode with a copy, since the tokenizer may have had other calls, or been changed, in the meantime."""
        with self._copy_lock:
            copy = self._copy = self._copy or type(self._backend).from_str(self._description)
            copy.enable_truncation(**truncation) if truncation else copy.no_truncation()
            copy.enable_padding(**padding) if padding else copy.no_padding()
            return copy.encode_batch(texts, add_special_tokens=add_special_tokens)


def _settings(backend: Any) -> list[Any]:
    """Return what can be changed of a tokenizer in place. It is read for each call."""
    parts = (backend.normalizer, backend.pre_tokenizer, backend.post_processor)
    states = [None if part is None else part.__getstate__() for part in parts]
    return [*states, backend.get_added_tokens_decoder(), getattr(backend.model, "dropout", None)]


def _width(padding: Any, longest: int) -> int:
    """Return the length to which the encodings of a call are padded."""
    if padding is None:
        return 0
    width: int = longest if padding["length"] is None else padding["length"]
    return width + -width % (padding["pad_to_multiple_of"] or 1)

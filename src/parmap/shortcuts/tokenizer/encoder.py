"""Makes the `BatchEncoding` of a call from an engine's ids, and compares a sample with the tokenizer's own."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from parmap.execution.interface.shortcut import ShortcutError
from parmap.shortcuts.tokenizer import hooks
from parmap.shortcuts.tokenizer.engines import NoEngineError, engine_for, twin_of
from parmap.shortcuts.tokenizer.sample import Sample

# A call is served if it has no keywords but these, and the second group is off.
_SERVED = (
    *("add_special_tokens", "padding_strategy", "truncation_strategy", "max_length", "pad_to_multiple_of"),
    *("padding_side", "return_tensors", "return_token_type_ids", "return_attention_mask", "return_length"),
    *("return_special_tokens_mask", "verbose"),
)
_OFF = (
    *("stride", "is_split_into_words", "return_offsets_mapping", "return_overflowing_tokens"),
    *("split_special_tokens", "sanitize_control_tokens"),
)
_KNOWN = frozenset(("text", "text_pair", *_SERVED, *_OFF))


def served_texts(text: Any, keywords: dict[str, Any]) -> list[str] | None:
    """Return the texts of a call of `_encode_plus`, or None if it is not of a kind that the tests cover."""
    if keywords.get("text_pair") is not None or any(map(keywords.get, _OFF)) or not _KNOWN.issuperset(keywords):
        return None
    if type(text) is str:
        return [text]
    return list(text) if type(text) in (list, tuple) and set(map(type, text)) == {str} else None


class _Frame(NamedTuple):
    """The special tokens around a text, and the type ids of those and of the text."""

    before: list[int]
    after: list[int]
    types_before: list[int]
    types_after: list[int]
    type_id: int

    @classmethod
    def of(cls, backend: Any, add_special_tokens: bool) -> "_Frame":
        """Read it off what the post-processor makes of a text of one token."""
        from tokenizers import Tokenizer, models

        probe = Tokenizer(models.WordLevel({"a": 0}, "a"))
        probe.post_processor = backend.post_processor
        encoding = probe.encode("a", add_special_tokens=add_special_tokens)
        if encoding.special_tokens_mask.count(0) != 1:
            raise NoEngineError("its post-processor repeats or drops the text")
        at, ids, types = encoding.special_tokens_mask.index(0), encoding.ids, encoding.type_ids
        return cls(ids[:at], ids[at + 1 :], types[:at], types[at + 1 :], types[at])


class FastEncoder:
    """One worker's engine for one tokenizer. It holds no reference to the tokenizer, only to its backend."""

    def __init__(self, tokenizer: Any) -> None:
        from transformers import BatchEncoding

        if type(tokenizer)._convert_encoding is not hooks.base_class()._convert_encoding:
            raise NoEngineError("its class builds its results in a way of its own")
        backend = self._backend = tokenizer._tokenizer
        self._result_class, self._engine, self._twin = BatchEncoding, engine_for(backend), twin_of(backend)
        self._frames = {flag: _Frame.of(backend, flag) for flag in (False, True)}
        self._additions, self._added = hooks.additions, backend.get_added_tokens_decoder()
        self._size = backend.get_vocab_size()
        self._settings, self._sample, self._was_asked_for_more = self._read_settings(), Sample(), False

    def _read_settings(self) -> tuple[Any, ...]:
        """Return what can be changed in place, as far as it is cheap enough to read for each call."""
        backend = self._backend
        parts = (backend.normalizer, backend.pre_tokenizer, backend.post_processor)
        states = [None if part is None else part.__getstate__() for part in parts]
        return states, getattr(backend.model, "dropout", None), backend.id_to_token(self._size)

    def require_usable(self, tokenizer: Any) -> None:
        """Raise if all further calls must be left to the tokenizer."""
        if self._was_asked_for_more:
            raise NoEngineError("the function asked for more than ids, as with word_ids()")
        additions, self._additions = self._additions, hooks.additions
        has_new_tokens = additions != self._additions and self._backend.get_added_tokens_decoder() != self._added
        if has_new_tokens or tokenizer._tokenizer is not self._backend or self._read_settings() != self._settings:
            raise NoEngineError("it was changed during the job")

    def encode(
        self, original: Callable[..., Any], tokenizer: Any, texts: list[str], is_single: bool, keywords: dict[str, Any]
    ) -> Any:
        """Return what `original` would, or None to leave the call to it. Raise `ShortcutError` if the two differ."""
        backend, option = self._backend, keywords.get
        strategies = keywords["padding_strategy"], keywords["truncation_strategy"]
        tokenizer.set_truncation_and_padding(
            *strategies, option("max_length"), 0, option("pad_to_multiple_of"), option("padding_side")
        )
        truncation, padding, add_special_tokens = backend.truncation, backend.padding, keywords["add_special_tokens"]
        splits_special = option("split_special_tokens") is None and tokenizer.split_special_tokens
        if splits_special or backend.encode_special_tokens or type(add_special_tokens) is not bool:
            return None
        frame = self._frames[add_special_tokens]
        if truncation is None:
            rows = self._ids(texts)
        else:
            room = truncation["max_length"] - len(frame.before + frame.after)
            if room <= 0 or truncation["strategy"] == "only_second":
                return None
            kept = slice(-room, None) if truncation["direction"] == "left" else slice(room)
            rows = [ids[kept] for ids in self._ids(texts)]
        fields = _fields(rows, frame, padding, tokenizer, keywords)
        for ids in fields["input_ids"]:
            tokenizer._eventual_warn_about_too_long_sequence(ids, option("max_length"), option("verbose", True))
        if taken := [index for index, text in enumerate(texts) if self._sample.takes(text)]:
            ours = _fields([rows[index] for index in taken], frame, padding, tokenizer, keywords)
            theirs = original(
                tokenizer, **keywords | {"text": [texts[at] for at in taken], "return_tensors": None}
            ).data
            if list(ours.items()) != list(theirs.items()):
                name = next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), "fields")
                raise ShortcutError(f"other {name} than the tokenizer")
        if is_single and option("return_tensors") is None:
            fields = {name: values if name == "length" else values[0] for name, values in fields.items()}
        result = self._result_class(n_sequences=1)
        del result._encodings
        result.data = fields
        result._real_encodings = partial(self._real_encodings, texts, add_special_tokens, truncation, padding)
        return result.convert_to_tensors(option("return_tensors"))

    def _ids(self, texts: list[str]) -> list[Any]:
        rows = self._engine(texts)
        if None in rows:
            left = [text for text, ids in zip(texts, rows, strict=True) if ids is None]
            encodings = iter(self._twin.encode_batch(left, add_special_tokens=False))
            rows = [next(encodings).ids if ids is None else ids for ids in rows]
        return rows

    def _real_encodings(self, texts: list[str], add_special_tokens: bool, truncation: Any, padding: Any) -> Any:
        """Encode with a twin, since the tokenizer may have had other calls, or been changed, in the meantime."""
        self._was_asked_for_more, twin = True, twin_of(self._twin)
        if truncation:
            twin.enable_truncation(**truncation)
        if padding:
            twin.enable_padding(**padding)
        return twin.encode_batch(texts, add_special_tokens=add_special_tokens)


def _fields(rows: list[Any], frame: _Frame, padding: Any, tokenizer: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a batch, in transformers' order."""
    before, after, names = frame.before, frame.after, tokenizer.model_input_names
    fields = {"input_ids": [before + ids + after for ids in rows] if before or after else rows}
    if (wanted := keywords.get("return_token_type_ids")) or (wanted is None and "token_type_ids" in names):
        fields["token_type_ids"] = [frame.types_before + [frame.type_id] * len(ids) + frame.types_after for ids in rows]
    if (wanted := keywords.get("return_attention_mask")) or (wanted is None and "attention_mask" in names):
        fields["attention_mask"] = [[1] * len(ids) for ids in fields["input_ids"]]
    if keywords.get("return_special_tokens_mask"):
        fields["special_tokens_mask"] = [[1] * len(before) + [0] * len(ids) + [1] * len(after) for ids in rows]
    if padding is not None:
        width = max(map(len, fields["input_ids"])) if padding["length"] is None else padding["length"]
        width += -width % (padding["pad_to_multiple_of"] or 1)
        fillers = {"input_ids": padding["pad_id"], "token_type_ids": padding["pad_type_id"], "special_tokens_mask": 1}
        for name, lists in fields.items():
            filler = [fillers.get(name, 0)]
            if padding["direction"] == "left":
                fields[name] = [filler * (width - len(values)) + values for values in lists]
            else:
                fields[name] = [values + filler * (width - len(values)) for values in lists]
    if keywords.get("return_length"):
        fields["length"] = list(map(len, fields["input_ids"]))
    return fields

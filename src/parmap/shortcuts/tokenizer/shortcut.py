"""Decides for each call of a job whether the faster engine serves it, and keeps the reasons for the report."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from parmap.alerts import warn
from parmap.errors import ParmapError
from parmap.execution.interface.shortcut import ShortcutError
from parmap.introspect import StateWatch, state_reason
from parmap.introspect.walker import reached
from parmap.shortcuts.tokenizer import chat, hooks
from parmap.shortcuts.tokenizer.encoder import FastEncoder, served_texts
from parmap.shortcuts.tokenizer.engines import engine_for, repays
from parmap.shortcuts.tokenizer.sample import Sample

_RAN = "the tokenizer ran on a faster engine, with a sample checked against its own (shortcuts=False turns that off)"
_AS_IT_IS = "the tokenizer ran as it is: "
_TOO_SHORT = _AS_IT_IS + "there was too little text to repay building a faster engine"
_OTHER_CALLS = _AS_IT_IS + "no faster engine serves calls with pairs, split words, offsets, overflow or rare keywords"

_open_sessions: WeakSet["TokenizerSession"] = WeakSet()


class TokenizerShortcut:
    """The caller's part. `characters` is how much text each worker can expect, or 0 if that is not known."""

    def __init__(self, roots: Mapping[str, object], characters: float) -> None:
        self._roots, self._characters = roots, characters
        self._watch = StateWatch(roots) if roots else None

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenizerShortcut, ({}, self._characters)

    def before_fork(self) -> None:
        if self._characters and (base := hooks.base_class()):
            for value in self._reached():
                if issubclass(type(value), base) and repays(backend := vars(value)["_tokenizer"], self._characters):
                    with contextlib.suppress(Exception):  # The workers meet it again, and report it.
                        engine_for(backend)

    def open(self) -> "TokenizerSession":
        return TokenizerSession(self._characters)

    def summary(self, reasons: Iterable[str]) -> list[str]:
        lines = list(dict.fromkeys(reasons))
        if not lines and any(map(_has_no_hook, self._reached())):
            return [_AS_IT_IS + "only those of transformers 5 that are built on the package tokenizers are served"]
        return [line for line in lines if line != _TOO_SHORT] or lines

    def _reached(self) -> list[Any]:
        return [value for value, _ in reached(self._roots).values()]

    def give_up(self, error: ShortcutError, consequence: str, lost_state: str | None = None) -> str:
        if state := lost_state or (self._watch and self._watch.changed()):
            raise ParmapError(
                f"The faster tokenizer engine gave {error}. The rows that it made cannot be made again here, because "
                f"{state_reason(state)}. Start over with shortcuts=False."
            ) from None
        warn(f"The faster tokenizer engine gave {error}, so it was turned off. {consequence}", RuntimeWarning)
        return f"the faster tokenizer engine was turned off: it gave {error}"


def _has_no_hook(value: object) -> bool:
    bases = type(value).__mro__
    return hooks.base_class() not in bases and any(base.__name__ == "PreTrainedTokenizerBase" for base in bases)


class TokenizerSession:
    """One worker's part. The hooks call its last three methods, which return None to leave a call to transformers."""

    def __init__(self, expected: float) -> None:
        self.reasons: dict[str, None] = {}
        self._expected, self._chat_sample = expected, Sample()
        self._difference: str | None = None
        # For each tokenizer: the characters that it has encoded, then its encoder, or None once it is left alone.
        self._tokenizers: WeakKeyDictionary[Any, int | FastEncoder | None] = WeakKeyDictionary()
        _open_sessions.add(self)

    def __enter__(self) -> None:
        hooks.install()  # The function itself may be the first to import transformers, so this is tried each time.
        self._token = hooks.current.set(self)

    def __exit__(self, cause: type[BaseException] | None, *_: object) -> None:
        hooks.current.reset(self._token)
        # It outranks an error of the function, after which the rows so far would be kept for a rerun.
        if self._difference is not None:
            raise ShortcutError(self._difference)

    def close(self) -> None:
        _open_sessions.discard(self)
        if not _open_sessions:
            hooks.remove()

    def _encoder(self, tokenizer: Any, texts: list[str]) -> FastEncoder | None:
        known = self._tokenizers.get(tokenizer, 0)
        try:
            if isinstance(known, int):
                # Another library may have put a backend of its own there.
                if type(backend := tokenizer._tokenizer).__module__ != "tokenizers":
                    raise TypeError(f"its backend is from {type(backend).__module__}")
                known = self._tokenizers[tokenizer] = known + sum(map(len, texts))
                if not repays(backend, max(known, self._expected)):
                    self.reasons[_TOO_SHORT] = None
                    return None
                known = self._tokenizers[tokenizer] = FastEncoder(tokenizer)
            elif known is not None:
                known.require_usable(tokenizer)
        except Exception as error:
            self.reasons[f"{_AS_IT_IS}{error}"] = known = self._tokenizers[tokenizer] = None
        return known

    def encode(self, original: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        tokenizer, text = arguments if len(arguments) > 1 else (arguments[0], keywords["text"])
        if (texts := served_texts(text, keywords)) is None:
            self.reasons[_OTHER_CALLS] = None
        elif self._difference is None and (encoder := self._encoder(tokenizer, texts)) is not None:
            try:
                result = encoder.encode(original, tokenizer, texts, type(text) is str, keywords)
            except ShortcutError as error:
                # Raised here, the function could catch it, or its row be skipped.
                self._difference = str(error)
            else:
                self.reasons[_OTHER_CALLS if result is None else _RAN] = None
                return result
        return None

    def normalize_chat(self, original: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        (messages,) = arguments
        if _RAN not in self.reasons or keywords or not chat.is_plain(messages):
            return None
        return list(map(dict.copy, messages))

    def render_chat(self, original: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if _RAN not in self.reasons or self._difference or arguments or (texts := chat.render(**keywords)) is None:
            return None
        if self._chat_sample.takes("".join(texts)) and original(**keywords) != (texts, []):
            self._difference = "another text for a chat than the tokenizer"
            return None
        return texts, []

"""Gets between a tokenizer and its backend, for just the thread that makes a job's calls.

No tokenizer object is touched. While a job is open, one method of their base class has a hook, which does nothing
outside `with session`.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from parmap.alerts import warn
from parmap.errors import ParmapError
from parmap.execution.interface.shortcut import ShortcutError
from parmap.introspect import StateWatch, state_reason
from parmap.introspect.walker import reached
from parmap.shortcuts.tokenizer.backend import FastBackend
from parmap.shortcuts.tokenizer.engines import NoEngineError, engine_for, repays

_RAN = "the tokenizer ran on a faster engine, with a sample checked against its own (shortcuts=False turns that off)"
_TOO_SHORT = "the tokenizer ran as it is: there was too little text to repay building a faster engine"
_OTHER_CALLS = "the tokenizer ran as it is: no faster engine serves pairs, split words, offsets or overflow"
_NEED_MORE_THAN_IDS = ("return_offsets_mapping", "return_overflowing_tokens", "sanitize_control_tokens")

_current: ContextVar["TokenizerSession | None"] = ContextVar("parmap_tokenizer_session", default=None)
_open_sessions: WeakSet["TokenizerSession"] = WeakSet()


class TokenizerShortcut:
    """The caller's part. `characters` is how much text each worker can expect, or 0 if that is not known."""

    def __init__(self, roots: Mapping[str, object], characters: float) -> None:
        self._roots, self._characters = roots, characters
        self._watch = StateWatch(roots) if roots else None

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenizerShortcut, ({}, self._characters)

    def before_fork(self) -> None:
        if self._characters and (base := _base_class()):
            for value, _ in reached(self._roots).values():
                if issubclass(type(value), base) and repays(backend := vars(value)["_tokenizer"], self._characters):
                    with contextlib.suppress(NoEngineError):
                        engine_for(backend)

    def open(self) -> "TokenizerSession":
        return TokenizerSession(self._characters)

    def summary(self, reasons: Iterable[str]) -> list[str]:
        lines = list(dict.fromkeys(reasons))
        return [line for line in lines if line not in (_TOO_SHORT, _OTHER_CALLS)] or lines

    def give_up(self, error: ShortcutError, consequence: str, lost_state: str | None = None) -> str:
        if state := lost_state or (self._watch and self._watch.changed()):
            raise ParmapError(
                f"The faster tokenizer engine gave {error}. The rows that it made cannot be made again here, because "
                f"{state_reason(state)}. Start over with shortcuts=False."
            ) from None
        warn(f"The faster tokenizer engine gave {error}, so it was turned off. {consequence}", RuntimeWarning)
        return f"the faster tokenizer engine was turned off: it gave {error}"


class TokenizerSession:
    """One worker's part."""

    def __init__(self, expected: float) -> None:
        self.reasons: dict[str, None] = {}
        self.process = os.getpid()
        self._expected = expected
        self._difference: str | None = None
        # For each tokenizer: the characters that it has encoded, then its stand-in, or None once it is left alone.
        self._tokenizers: WeakKeyDictionary[Any, int | FastBackend | None] = WeakKeyDictionary()
        _open_sessions.add(self)

    def __enter__(self) -> None:
        # The function itself may be the first to import transformers, so this is asked each time.
        if (base := _base_class()) and base._encode_plus is _unhooked(base._encode_plus):
            _hook(base)
        self._token = _current.set(self)

    def __exit__(self, cause: type[BaseException] | None, *_: object) -> None:
        _current.reset(self._token)
        # It outranks an error of the function, after which the rows so far would be kept for a rerun.
        if self._difference is not None:
            raise ShortcutError(self._difference)

    def close(self) -> None:
        _open_sessions.discard(self)
        if not _open_sessions and (base := _base_class()):
            base._encode_plus = _unhooked(base._encode_plus)

    def call(self, original: Callable[..., Any], tokenizer: Any, keywords: dict[str, Any]) -> Any:
        """Run transformers' own code around the engine, so that its checks, warnings and tensors stay as they are."""
        if (fast := self._stand_in(tokenizer, keywords)) is not None:
            view = _TokenizerView(tokenizer, fast)
            # Whatever goes wrong is left to the tokenizer, which succeeds or raises in its own words.
            with contextlib.suppress(Exception):
                result = original(view, **keywords)
                self._difference = self._difference or fast.difference
                if (real_encodings := view._tokenizer.real_encodings) is not None:
                    self.reasons[_RAN] = None
                    del result._encodings
                    result._real_encodings = real_encodings
                return result
            self._difference = self._difference or fast.difference
        return original(tokenizer, **keywords)

    def _stand_in(self, tokenizer: Any, keywords: dict[str, Any]) -> FastBackend | None:
        text, backend = keywords.get("text"), tokenizer._tokenizer
        texts: Any = text if type(text) in (list, tuple) else [text]
        if (
            keywords.get("text_pair") is not None
            or any(map(keywords.get, ("is_split_into_words", *_NEED_MORE_THAN_IDS)))
            or set(map(type, texts)) != {str}
        ):
            self.reasons[_OTHER_CALLS] = None
            return None
        # Another library may have put a backend of its own there.
        if self._difference is not None or type(backend).__module__ != "tokenizers":
            return None
        known = self._tokenizers.get(tokenizer, 0)
        try:
            if isinstance(known, int):
                known = self._tokenizers[tokenizer] = known + sum(map(len, texts))
                if not repays(backend, max(known, self._expected)):
                    self.reasons[_TOO_SHORT] = None
                    return None
                known = self._tokenizers[tokenizer] = FastBackend(backend)
            elif known is not None and (reason := known.why_not(backend)):
                raise NoEngineError(reason)
        except Exception as error:
            self.reasons[str(error) if type(error) is NoEngineError else f"the tokenizer ran as it is: {error}"] = None
            known = self._tokenizers[tokenizer] = None
        return known


class _TokenizerView:
    """The tokenizer for the length of one call, but for its backend."""

    def __init__(self, tokenizer: Any, fast: FastBackend) -> None:
        self._viewed, self._tokenizer = tokenizer, _BackendView(tokenizer._tokenizer, fast)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)


class _BackendView:
    """It has no other attributes, so a call that sets or needs one raises, and is made again without it."""

    __slots__ = ("_fast", "_viewed", "real_encodings")
    encode_special_tokens = False

    def __init__(self, backend: Any, fast: FastBackend) -> None:
        self._viewed, self._fast = backend, fast
        self.real_encodings: Callable[[], Any] | None = None

    def encode_batch(self, texts: list[str], add_special_tokens: bool, is_pretokenized: bool) -> Any:
        self._viewed.encode_special_tokens = False
        if type(add_special_tokens) is bool and (encoded := self._fast.encode(texts, add_special_tokens)):
            encodings, self.real_encodings = encoded
            return encodings
        return self._viewed.encode_batch(texts, add_special_tokens=add_special_tokens, is_pretokenized=is_pretokenized)


class _EncodingsOnDemand:
    """Fills in the `_encodings` of a `BatchEncoding` that has none. It stays on the class, as results outlive a map."""

    def __get__(self, result: Any, owner: type) -> Any:
        if result is None or "_real_encodings" not in vars(result):
            raise AttributeError("_encodings")
        result._encodings = vars(result)["_real_encodings"]()
        return result._encodings


def _base_class() -> Any:
    return getattr(sys.modules.get("transformers.tokenization_utils_tokenizers"), "TokenizersBackend", None)


def _unhooked(method: Any) -> Any:
    return getattr(method, "parmap_original", method)


def _hook(base: Any) -> None:
    original = _unhooked(base._encode_plus)

    @wraps(original)
    def encode_plus(tokenizer: Any, *arguments: Any, **keywords: Any) -> Any:
        # A process that the function forks inherits the session, but could not report a difference.
        if (session := _current.get()) is None or arguments or session.process != os.getpid():
            return original(tokenizer, *arguments, **keywords)
        return session.call(original, tokenizer, keywords)

    vars(encode_plus)["parmap_original"] = original
    sys.modules[base.__module__].BatchEncoding._encodings = _EncodingsOnDemand()
    base._encode_plus = encode_plus

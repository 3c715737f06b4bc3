"""Catches the calls into transformers that the shortcut may serve.

No tokenizer object is touched. While any job is open, a few functions of transformers are wrapped. For a thread that is
not making a job's calls, each wrapper only calls the original.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

from parmap.system.processes import after_fork

current: ContextVar[Any] = ContextVar("parmap_tokenizer_session", default=None)
"""The session whose calls this thread is making."""
additions = 0
"""How often any thread has added tokens to any tokenizer."""

_installed: dict[tuple[Any, str], Any] = {}
# A process that the function forks could not report a difference.
after_fork(lambda: current.set(None))


def base_class() -> Any:
    """Return the class of the tokenizers that have a backend from `tokenizers`, if it has been imported."""
    return getattr(sys.modules.get("transformers.tokenization_utils_tokenizers"), "TokenizersBackend", None)


def install() -> None:
    if _installed or (base := base_class()) is None:
        return
    module = sys.modules["transformers.tokenization_utils_base"]
    module.BatchEncoding._encodings = _EncodingsOnDemand()
    for owner, name, wrap in (
        (base, "_add_tokens", _counting),
        (base, "_encode_plus", _handing_to("encode")),
        (module, "_normalize_chat_messages", _handing_to("normalize_chat")),
        (module, "render_jinja_template", _handing_to("render_chat")),
    ):
        if (original := vars(owner).get(name)) is not None:
            # The guard for threads wraps methods too, and may have put back a hook that was meant to be removed.
            is_left = getattr(getattr(original, "__code__", None), "co_filename", None) == __file__
            hook = original if is_left else wraps(original)(wrap(original))
            if _installed.setdefault((owner, name), hook) is hook:  # Another thread may be here too.
                setattr(owner, name, hook)


def remove() -> None:
    while _installed:
        (owner, name), hook = _installed.popitem()
        if vars(owner).get(name) is hook:
            setattr(owner, name, hook.__wrapped__)


def _handing_to(method: str) -> Callable[[Any], Any]:
    def wrap(original: Any) -> Any:
        def hook(*arguments: Any, **keywords: Any) -> Any:
            if (session := current.get()) is not None:
                try:
                    if (result := getattr(session, method)(original, arguments, keywords)) is not None:
                        return result
                except BaseException as error:
                    # transformers then succeeds, or raises in its own words. A panic in Rust is no `Exception`.
                    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                        raise
            return original(*arguments, **keywords)

        return hook

    return wrap


def _counting(original: Any) -> Any:
    def hook(*arguments: Any, **keywords: Any) -> Any:
        global additions
        try:
            return original(*arguments, **keywords)
        finally:
            additions += 1

    return hook


class _EncodingsOnDemand:
    """Fills in the `_encodings` of a `BatchEncoding` that has none. It stays on the class, as results outlive a map."""

    def __get__(self, result: Any, owner: type) -> Any:
        if result is None or "_real_encodings" not in vars(result):
            raise AttributeError("_encodings")
        result._encodings = vars(result)["_real_encodings"]()
        return result._encodings

"""Makes a tokenizer of transformers safe to share between threads.

Each call first writes its padding and truncation into the tokenizer, and then encodes. Another thread's call in between
would silently give it the wrong lengths. So while threads work, the calls of one tokenizer take turns.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from parmap.execution.guards.imports import ImportWatch
from parmap.system.processes import after_fork, release_after_fork

_CLASSES = {
    "transformers.tokenization_utils_base": "PreTrainedTokenizerBase",
    "transformers.tokenization_utils_tokenizers": "TokenizersBackend",
    "transformers.tokenization_utils_fast": "PreTrainedTokenizerFast",
}
# Older versions of `tokenizers` raise if a setting is written during a decode.
_METHODS = ["__call__", "encode", "encode_plus", "batch_encode_plus", "tokenize", "decode"]
# A method that was bound earlier, as in `encode = tokenizer.encode`, is not wrapped, but it calls one of these.
_METHODS += ["_encode_plus", "_batch_encode_plus", "_decode"]

_lock = threading.RLock()
_holders: list[None] = []
_originals: dict[tuple[type, str], Any] = {}
_turns: "WeakKeyDictionary[Any, threading.RLock]" = WeakKeyDictionary()
_late_modules = ImportWatch()
release_after_fork(_lock)
after_fork(_turns.clear)


@contextlib.contextmanager
def tokenizers_take_turns() -> Iterator[None]:
    """It holds for all threads, for as long as any is in such a block."""
    with _lock:
        _holders.append(None)
        for module in _CLASSES if len(_holders) == 1 else ():
            if not _wrap(module):
                _late_modules.after(module, functools.partial(_wrap, module))
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _late_modules.cancel()
                while _originals:
                    (cls, name), original = _originals.popitem()
                    setattr(cls, name, original)


def _wrap(module: str) -> bool:
    cls: Any = getattr(sys.modules.get(module), "__dict__", {}).get(_CLASSES[module])
    with _lock:
        for name in _METHODS if cls is not None and _holders else ():
            if name in vars(cls) and (cls, name) not in _originals:
                original = _originals[cls, name] = vars(cls)[name]
                setattr(cls, name, _in_turn(original))
    return cls is not None


def _in_turn(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with _turns.get(self) or _turns.setdefault(self, threading.RLock()):
            return method(self, *arguments, **keywords)

    return call

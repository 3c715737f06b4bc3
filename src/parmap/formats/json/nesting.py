"""The limit on nesting, checked before a parser recurses."""

import numpy as np

DEEPEST = 60
"""Arrow's files allow 64 levels."""

_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def depth(data: bytes) -> int:
    """Return how deep the brackets outside strings go."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(data.translate(None, _OTHER_BYTES).replace(b'""', b""), np.uint8)
    steps = _STEPS[marks]
    steps[np.logical_xor.accumulate(marks == ord('"'))] = 0
    return int(np.cumsum(steps, dtype=np.int32).max(initial=0))

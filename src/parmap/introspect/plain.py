"""Plain data (built-in containers of numbers and strings), checked and encoded without a Python loop."""

import gc
import marshal
from collections.abc import Iterator
from itertools import compress, islice
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
CONTAINERS = frozenset({list, tuple, dict, set, frozenset})

_PLAIN = ATOMS | CONTAINERS
_MAX_DEPTH = 10
_SLICE = 20_000


def encode(value: Any) -> bytes:
    """Encode plain data. Version 2 is the last that ignores identity and interning, and it sorts sets."""
    return marshal.dumps(value, 2)


def encode_in_slices(container: Any) -> Iterator[bytes]:
    """Encode a plain container without holding a second copy of it."""
    if isinstance(container, set | frozenset):
        strings = set(map(type, container)) == {str}
        container = sorted(container if strings else map(encode, container))
        yield encode(strings)
    for view in (container, container.values()) if isinstance(container, dict) else (container,):
        items = iter(view)
        while part := list(islice(items, _SLICE)):
            yield encode(part)


def is_plain(value: object) -> bool:
    """Tell whether a value is plain data that is shallow and shares few of its parts, as `encode` needs."""
    if type(value) not in CONTAINERS:
        return type(value) in ATOMS
    containers: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        # The collector lists the keys of a dict only if they are not all strings, and that is all we need of them.
        level = gc.get_referents(*containers)
        kinds = set(map(type, level))
        if kinds <= ATOMS:
            return True
        if not kinds <= _PLAIN:
            return False
        containers = (
            level if kinds <= CONTAINERS else [*compress(level, map(CONTAINERS.__contains__, map(type, level)))]
        )
        size = sum(map(len, containers))
        if size > 8 * len(containers) and size > 4 * sum(map(len, _distinct(containers))) + 10_000:
            return False
        if len(containers) > 100_000 and len(containers) > 1000 * len(set(map(id, containers[:100_000]))):
            return False  # A few small containers that refer to each other, multiplied at each level.
    return False


def _distinct(containers: list[Any]) -> Any:
    return dict(zip(map(id, containers), containers, strict=True)).values()

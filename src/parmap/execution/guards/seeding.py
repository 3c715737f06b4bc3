"""The global generators of `random`, NumPy and torch: seeded by position, put back, or made to differ."""

import operator
import os
import random
import struct
import sys
from collections.abc import Iterator
from typing import Any

from parmap.contexts import contextmanager
from parmap.execution.guards import cuda
from parmap.execution.guards.imports import ImportWatch

_LOW_32 = 0xFFFFFFFF
_ODD = 0x9E3779B1
_late_torch = ImportWatch()


class Seeder:
    """Seeds the three global generators from a seed, an epoch and a position."""

    def __init__(self, seed: int, epoch: int = 0) -> None:
        import hashlib

        try:
            text = f"{operator.index(seed)} {operator.index(epoch)}"
        except TypeError:
            raise TypeError(f"seed and epoch must be integers, not {seed!r} and {epoch!r}") from None
        # All three are Mersenne Twisters, so with one key they would draw the same bits.
        self._keys: tuple[int, ...] = struct.unpack("<3Q", hashlib.blake2b(text.encode(), digest_size=24).digest())

    def __call__(self, position: int) -> None:
        python_key, numpy_key, torch_key = self._keys
        position = int(position)
        random.seed(position << 64 | python_key)
        # NumPy's quick seeding and torch's take 32 bits. An odd multiplier gives 2**32 positions a seed each,
        # where a hash would give some rows of a large dataset the same one.
        step = (position + (position >> 32) * _ODD) * _ODD
        (sys.modules.get("numpy.random") or _numpy_random()).seed((numpy_key + step) & _LOW_32)
        torch_seed = (torch_key + step) & _LOW_32
        if (torch := _torch()) is not None:
            _seed_torch(torch, torch_seed)
        else:
            # For a function that imports torch itself: each worker's first call would else be unseeded.
            _late_torch.after("torch", lambda: _seed_torch(sys.modules["torch"], torch_seed))


def _numpy_random() -> Any:
    import numpy.random

    return numpy.random


def _torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "default_generator") else None


def _seed_torch(torch: Any, seed: int) -> None:
    # torch.manual_seed visits every kind of device, and costs a hundred times as much.
    torch.default_generator.manual_seed(seed)
    cuda.seed_generators(seed)


def reseed_from_entropy() -> None:
    """Give each generator that exists a state that no other process has."""
    _late_torch.cancel()
    random.seed(int.from_bytes(os.urandom(16)))
    numpy_random: Any = sys.modules.get("numpy.random")
    if hasattr(numpy_random, "seed"):
        _reseed_numpy(numpy_random)
    if (torch := _torch()) is not None:
        _seed_torch(torch, int.from_bytes(os.urandom(8)))


def _reseed_numpy(numpy_random: Any) -> None:
    # seed() with more than 32 bits runs through so much of NumPy that a fresh fork pays a millisecond in page faults.
    try:
        numpy_random.set_state(("MT19937", memoryview(os.urandom(624 * 4)).cast("I"), 624))
    except ValueError:  # The user has installed another bit generator.
        numpy_random.seed()


@contextmanager
def preserved_generators() -> Iterator[None]:
    """Put the global generators back as they were when the block ends."""
    numpy_random, torch = _numpy_random(), _torch()
    python_state, numpy_state = random.getstate(), numpy_random.get_state(legacy=False)
    torch_state = None if torch is None else torch.default_generator.get_state()
    try:
        with cuda.preserved_generators():
            yield
    finally:
        _late_torch.cancel()
        random.setstate(python_state)
        numpy_random.set_state(numpy_state)
        if torch is not None:
            torch.default_generator.set_state(torch_state)
        elif (imported := _torch()) is not None:
            imported.default_generator.seed()

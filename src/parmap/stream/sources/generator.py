"""Rows from a generator function. Each item of the lists in its keywords is a block."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping
from itertools import islice
from time import perf_counter
from typing import Any

from parmap.errors import SchemaError
from parmap.files.urls import is_url
from parmap.stream.core.cursor import shorter_than_before
from parmap.stream.core.reader import BlockReader
from parmap.stream.core.rows import Row
from parmap.stream.core.signature import digest, plain_form, sign
from parmap.stream.sources.identity import last_name
from parmap.transform.copies import copied

_CHUNK_SECONDS = 0.05


class GeneratorReader(BlockReader):
    def __init__(self, generator: Callable[..., Iterable[Any]], keywords: Mapping[str, Any]) -> None:
        if not callable(generator):
            raise TypeError(
                f"from_generator takes a function that makes a generator, not {type(generator).__name__}. "
                "Pass the function itself, and its arguments as gen_kwargs."
            )
        self._generator, self._keywords = generator, dict(keywords)
        self._sharded = {name: list(value) for name, value in keywords.items() if isinstance(value, list)}
        lengths = {name: len(items) for name, items in self._sharded.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"Each list in gen_kwargs gives one item to each shard, but their lengths differ: {lengths}. "
                "Pass what every shard needs whole as a tuple."
            )
        self._num_blocks = max([1, *lengths.values()])
        self.signature = sign(generator, self._keywords | {name: tuple(items) for name, items in self._sharded.items()})

    @property
    def num_blocks(self) -> int:
        return self._num_blocks

    def describe(self) -> str:
        return f"generator({self.signature.name}, {self._num_blocks} shards)"

    def identity(self) -> dict[str, str]:
        sharded = sorted(self._sharded.items())
        return {f"gen_kwargs[{name!r}]": digest(list(map(_label, items))) for name, items in sharded}

    def roots(self) -> dict[str, object]:
        return {"generator": self._generator, "gen_kwargs": self._keywords}

    def paths(self) -> list[str]:
        values = [*self._keywords.values(), *(items[0] for items in self._sharded.values() if items)]
        named = [os.fspath(value) for value in values if isinstance(value, str | os.PathLike)]
        return [os.path.abspath(path) for path in named if os.path.exists(path)]

    def read(self, block: int, start: int, epoch: int, want: Callable[[], int]) -> Generator[Any, None, None]:
        shard = (
            {name: items[block : block + 1] for name, items in self._sharded.items()} if self._num_blocks > 1 else {}
        )
        yield from in_chunks(self._generator(**self._keywords | shard), start, want, f"shard {block} of the generator")


def _label(item: object) -> object:
    """A file may be in another folder on the machine that resumes. The signature notices that, for a warning."""
    if isinstance(item, os.PathLike) or (isinstance(item, str) and (os.path.isabs(item) or is_url(item))):
        return last_name(os.fsdecode(item))
    return plain_form(item)


def in_chunks(items: Iterable[Any], start: int, want: Callable[[], int], name: str) -> Generator[list[Row], None, None]:
    """Gather rows, but never hold one back for long, nor lose those before an exception."""
    rows, chunk = iter(items), []
    try:
        if sum(1 for _ in islice(rows, start)) < start:
            raise shorter_than_before(name)
        size, deadline = want(), perf_counter() + _CHUNK_SECONDS
        for row in rows:
            if type(row) is not dict and not isinstance(row, Mapping):
                raise SchemaError(f"A row must be a dict, but {name} gave {type(row).__name__}.")
            # A copy, because a generator may fill the same dict, list or array for each row.
            chunk.append(copied(row if type(row) is dict else dict(row), keep_types=True))
            if len(chunk) >= size or perf_counter() > deadline:
                yield chunk
                chunk, size, deadline = [], want(), perf_counter() + _CHUNK_SECONDS
    except Exception:
        if chunk:
            yield chunk
        raise
    finally:
        if isinstance(rows, Generator):
            rows.close()
    if chunk:
        yield chunk

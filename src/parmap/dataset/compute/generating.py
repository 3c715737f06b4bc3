"""`Dataset.from_generator`: rows from a user's generator, written out as they come."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from operator import add
from typing import Any

import pyarrow as pa

from parmap import config
from parmap.alerts import warn
from parmap.dataset.compute.building import build_table
from parmap.errors import SchemaError
from parmap.execution import RunOptions
from parmap.introspect import Findings, walk
from parmap.system.identity import file_identity
from parmap.table.arrow.arrays import struct_array
from parmap.table.convert.encode import columns_of_rows, encode, infer
from parmap.table.convert.unify import TypedArray
from parmap.table.features import Features
from parmap.table.output import declared_array
from parmap.table.storage.stores import digest_of, even_part
from parmap.table.table import Table
from parmap.transform.copies import copied
from parmap.usage import Recorder

_PARTS_PER_WORKER = 8
_CHUNK_ROWS = 4096
_CHUNK_BYTES = 1 << 23


def generate_table(
    generator: Callable[..., Iterable[Any]],
    keywords: Mapping[str, Any],
    features: Features | None,
    *,
    num_proc: int | None,
    fingerprint: str | None,
    cache_dir: str | None,
) -> Table:
    """Run the generator once for each shard: each position in the lists among `keywords`."""
    if not callable(generator):
        raise TypeError(
            f"generator must be callable, but got {type(generator).__name__}. Pass the function, and do not call it."
        )
    lengths = {name: len(value) for name, value in keywords.items() if isinstance(value, list)}
    if len(set(lengths.values())) > 1:
        raise RuntimeError(
            f"Sharding is ambiguous: the lists in gen_kwargs have the lengths {lengths}. "
            "Use lists only for what is to be split among calls, and tuples for the rest."
        )
    options = RunOptions(num_proc=num_proc)
    shards = max([1, *lengths.values()])
    count = min(shards, max(1, options.workers() * _PARTS_PER_WORKER))
    roots = {"generator": generator, "gen_kwargs": keywords}
    findings = walk(roots, digest=True) if config.is_caching_enabled() else None
    paths = list(_paths_in(keywords)) if findings else []
    key = findings and _key(findings, features, fingerprint)
    return build_table(
        [even_part(shards, count, index) for index in range(count)],
        _Generate(generator, dict(keywords), features),
        key=digest_of(key) if key else None,
        name="from_generator",
        features=features,
        options=options,
        cache_dir=cache_dir,
        recorder=None if findings is None else Recorder.beside(findings, paths),
        released_key=digest_of([*key, *_file_identities(paths)]) if key and paths else None,
    )


def _key(findings: Findings, features: Features | None, fingerprint: str | None) -> list[object] | None:
    if findings.digest is None and fingerprint is None:
        warn(
            f"This dataset is not cached, because its generator depends on something that cannot be hashed: "
            f"{', '.join(findings.unhashable[:1])}. Pass fingerprint= to name this version of its rows yourself.",
            UserWarning,
        )
        return None
    described = features and json.dumps(features.to_dict())
    return ["from_generator", fingerprint, findings.digest, described]


def _paths_in(value: object) -> Iterator[str]:
    """Yield each local file and folder that the keywords name. They count as if they were in `depends_on`."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _paths_in(item)
    # "." and "/" are more often a separator than a folder of data, and far too large to list.
    elif isinstance(value, str | os.PathLike) and os.fsdecode(value).strip("./" + os.sep) and os.path.exists(value):
        yield os.fsdecode(value)


def _file_identities(paths: list[str]) -> Iterator[object]:
    """Yield what the first release's key held of these."""
    for path in paths:
        if os.path.isfile(path):
            yield file_identity(path)
        for folder, _, names in sorted(os.walk(path)):
            files = [os.path.join(folder, name) for name in sorted(names)]
            yield [(file, file_identity(file)) for file in files if os.path.isfile(file)]


@dataclass(frozen=True)
class _Generate:
    generator: Callable[..., Iterable[Any]]
    keywords: dict[str, Any]
    features: Features | None

    def __call__(self, shards: range) -> Iterator[pa.Table | dict[str, TypedArray]]:
        rows = chain.from_iterable(map(self._shard, shards))
        done, count = 0, 16
        keys: set[str] = set()
        # Each row is copied at once, since a generator may fill the same dict, list or array again.
        while chunk := [copied(row) if isinstance(row, Mapping) else row for row in islice(rows, count)]:
            pieces = self._pieces(columns_of_rows(chunk, done, keys), len(chunk), partial(add, done))
            # Rows without a key are rows too, and only a table can tell their number.
            yield pieces or pa.Table.from_struct_array(struct_array({}, len(chunk)))
            done += len(chunk)
            size = sum(piece.array.nbytes for piece in pieces.values())
            count = max(1, min(_CHUNK_ROWS, count * 8, count * _CHUNK_BYTES // max(size, 1)))

    def _shard(self, index: int) -> Iterable[Any]:
        return self.generator(
            **{
                name: value[index : index + 1] if isinstance(value, list) else value
                for name, value in self.keywords.items()
            }
        )

    def _pieces(self, columns: dict[str, list[Any]], count: int, row_of: Callable[[int], int]) -> dict[str, TypedArray]:
        if self.features is None:
            return {name: infer(values, column=name, row_of=row_of) for name, values in columns.items()}
        if extra := [name for name in columns if name not in self.features]:
            raise SchemaError(f"The generator gave the columns {extra}, which features ({list(self.features)}) lacks.")
        return {
            name: declared_array(
                encode(columns.get(name, [None] * count), feature, column=name, row_of=row_of), feature
            )
            for name, feature in self.features.items()
        }

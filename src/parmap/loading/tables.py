"""Reading files into the cache.

All splits are read as one table, so that they get the same features. An extra column tells their rows apart.
"""

import json
import os
import re
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.alerts import warn
from parmap.dataset.compute.building import AlreadyStored, Remark, build_table, cache_folder
from parmap.errors import DataFileError, SchemaError
from parmap.execution import RunOptions, imap
from parmap.execution.guards import usable_cpus
from parmap.files import DataFile
from parmap.files.content.aliases import CHEAP_BYTES, first_name, own_name
from parmap.files.content.digests import content_digests
from parmap.files.local import identity_of
from parmap.files.urls import released_name, without_signature
from parmap.formats import Block, FileFormat
from parmap.formats.base import Columns, NeedsSurveyError
from parmap.formats.chunks import MOST_COLUMNS
from parmap.loading.ahead import ReadAhead
from parmap.loading.reuse import ROWS_FOR_A_PART, EarlierLoads, PartNote, parse
from parmap.table.arrow.arrays import numpy_to_arrow
from parmap.table.convert.encode import stored
from parmap.table.features import Features, Value
from parmap.table.storage.stores import digest_of
from parmap.table.table import Table

_SPLIT_COLUMN = "__parmap_split__"
_BYTES_FOR_A_WORKER = 128 << 20
_MOST_THREADS = 4
_MOST_WORKERS = 16


def load_tables(
    format: FileFormat,
    files: Mapping[str, Sequence[DataFile]],
    *,
    num_proc: int | None,
    cache_dir: str | os.PathLike[str] | None,
    reuse: bool,
) -> dict[str, Table]:
    """Return the table of each split."""
    every = [file for split in files.values() for file in split]
    options, threads = _share_out(every, num_proc)
    cache, features = cache_folder(cache_dir), format.features
    versions = _versions(format, every, cache)
    earlier = EarlierLoads(cache, format, versions, reuse=reuse)
    if features is not None and len(files) > 1:
        features = Features({**features, _SPLIT_COLUMN: Value("int32")})

    def build(cut: Callable[[Sequence[DataFile]], Sequence[Block]]) -> Table:
        parts = _Parts(format, [len(split) for split in files.values()], lambda: cut(every), earlier)
        with _naming_places(parts), ReadAhead(parts.read, parts.__len__, threads) as ahead:
            return build_table(
                parts,  # type: ignore[arg-type]
                ahead if threads else parts.read,
                key=_key(format, files, versions.get),
                released_key=_key(format, files, _released_identity),
                was_misread=lambda: not format.reads_as_released(every),
                name="Loading",
                features=features,
                options=options,
                on_mixed_types=format.on_mixed_types,
                token_widths=False,
                cache_dir=cache_dir,
                reuse=reuse,
                on_cached=lambda entry, notes: earlier.record(entry, parts.blocks, notes),
            )

    def mapper(function: Callable[[Any], Any], items: Sequence[Any]) -> Any:
        return imap(function, items, num_proc=options.num_proc, backend=options.backend)

    table = None
    with suppress(NeedsSurveyError):
        table = build(format.parts)
    if table is None:
        table = build(lambda files: format.surveyed_parts(files, mapper, earlier.facts))
    # Arrow's allocator holds on to the buffers of the files, some 100 MB, for the rest of the job.
    pa.default_memory_pool().release_unused()
    if not table.column_names:
        others = f" and the {len(every) - 1:,} other files" if len(every) > 1 else ""
        raise DataFileError(f"There are no rows in {every[0].name}{others}. To get an empty dataset, pass features=.")
    return _by_split(table, list(files))


def _share_out(files: Sequence[DataFile], num_proc: int | None) -> tuple[RunOptions, int]:
    """Return the workers that read, or else the number of threads."""
    threads = 0
    if num_proc is None:
        num_proc = min(sum(file.size or 0 for file in files) // _BYTES_FOR_A_WORKER, usable_cpus(), _MOST_WORKERS)
        # A remote file keeps a thread waiting, not busy.
        threads = min(usable_cpus(), _MOST_THREADS) if all(file.is_local for file in files) else _MOST_THREADS
        num_proc = num_proc if num_proc > 1 else 0
    # These files exist only in this process.
    if any("memory://" in file.url for file in files):
        num_proc = 0
    # A cluster that the environment names for maps may not see these files.
    elsewhere = RunOptions().may_be_remote
    options = RunOptions(num_proc, "auto" if elsewhere and num_proc else None)
    return options, 0 if options.workers() or threads < 2 else threads


def _key(
    format: FileFormat, files: Mapping[str, Sequence[DataFile]], identify: Callable[[DataFile], object]
) -> str | None:
    """A file whose server gives no version could change unseen, so it is not cached."""
    if not all(file.version for split in files.values() for file in split):
        return None
    return json.dumps([format.fingerprint, [list(map(identify, split)) for split in files.values()]])


def _versions(format: FileFormat, files: Sequence[DataFile], cache: Path) -> dict[DataFile, str]:
    """Say in a word what each file is: a local one by its path and content, a remote one by its URL and version."""
    local = {file.url: identity_of(file) for file in files if file.is_local}
    contents: Mapping[str, str | None]
    if format.skips_much and sum(identity[0] for identity in local.values()) > CHEAP_BYTES:
        contents = {path: first_name(path, identity, own_name(path, identity)) for path, identity in local.items()}
    else:
        contents = content_digests(local, cache)

    def version(file: DataFile) -> object:
        if content := contents.get(file.url):
            return file.url, file.member, content
        return without_signature(file.url) + file.sample, file.to_json()

    return {file: digest_of([json.dumps(version(file))]) for file in files}


def _released_identity(file: DataFile) -> object:
    """Release 0.1 kept a URL's signature in the key."""
    name = released_name(file.url) if file.member is None else f"{file.member} in {released_name(file.url)}"
    return file.url, {**file.to_json(), "name": name}


class _Parts:
    """The blocks of all files, read by number. A hit in the cache never cuts them."""

    def __init__(
        self, format: FileFormat, file_counts: list[int], cut: Callable[[], Sequence[Block]], earlier: EarlierLoads
    ) -> None:
        self.format, self._file_counts, self._cut, self._earlier = format, file_counts, cut, earlier
        self._names: set[str] = set()
        self._split_ends: list[int] = []

    @cached_property
    def blocks(self) -> Sequence[Block]:
        blocks = self._cut()
        if len(self._file_counts) > 1:
            firsts = [number for number, block in enumerate(blocks) if not block.start] + [len(blocks)]
            self._split_ends = [firsts[count] for count in accumulate(self._file_counts)]
        self._known = self._earlier.repeating(blocks, self._split_of)
        return blocks

    def _split_of(self, number: int) -> int | None:
        return bisect_right(self._split_ends, number) if self._split_ends else None

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, number: int) -> int:
        return range(len(self))[number]

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("format", "blocks", "_known", "_split_ends", "_names")}

    def read(self, number: int) -> Generator[Columns | AlreadyStored | Remark, None, None]:
        block = self.blocks[number]
        if number in self._known:
            note, known = self._known[number]
            for message in note.warnings:
                warn(message)
            for rows in known:
                columns = self._marked(rows.columns(self.format.features), block, note.split)
                yield columns if rows.borrowed is None else AlreadyStored(columns, rows.borrowed)
        else:
            note = PartNote(self._split_of(number), {}, [], [])
            yield from (self._marked(it, block, note.split) for it in parse(self.format, block, number, note))
        yield Remark(note)

    def _marked(self, columns: Columns, block: Block, split: int | None) -> Columns:
        self._names.update(columns)
        if len(self._names) > MOST_COLUMNS:
            name = block.file.name
            raise DataFileError(f"With {name}, the rows have more columns than the limit of {MOST_COLUMNS:,}.")
        if split is None:
            return columns
        marks = np.full(len(next(iter(columns.values())).array), split, np.int32)
        return {**columns, _SPLIT_COLUMN: stored(numpy_to_arrow(marks), Value("int32"))}


def _by_split(table: Table, names: list[str]) -> dict[str, Table]:
    if len(names) == 1:
        return {names[0]: table}

    def split_of(row: int) -> int:
        array, index = table.locate(_SPLIT_COLUMN, row)
        return int(array[index].as_py())

    edges = [bisect_left(range(len(table)), split, key=split_of) for split in range(len(names) + 1)]
    data = table.project(name for name in table.column_names if name != _SPLIT_COLUMN)
    return {name: data.select(range(*ends)) for name, ends in zip(names, pairwise(edges), strict=True)}


@contextmanager
def _naming_places(parts: _Parts) -> Iterator[None]:
    """Put files and lines in place of the row numbers in what the join of types says, and say each warning once."""

    def place(match: re.Match[str]) -> str:
        number, row = divmod(int(match[1].replace(",", "")), ROWS_FOR_A_PART)
        return parts.format.locate(parts.blocks[number], row)

    def located(message: object) -> str:
        text = str(message)
        return re.sub(r"\brow (\d[\d,]*\d|\d)", place, text) if text.startswith("Column ") else text

    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield
    except SchemaError as error:
        raise SchemaError(located(error)) from None
    for category, message in dict.fromkeys((warning.category, str(warning.message)) for warning in caught):
        warn(located(message), category)

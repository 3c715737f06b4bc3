"""Reading files into the cache.

All splits are read as one table, so that they get the same features. An extra column tells their rows apart.
"""

import json
import os
import re
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from parmap.dataset.building import build_table
from parmap.errors import DataFileError, SchemaError
from parmap.execution import RunOptions, imap
from parmap.execution.guards import usable_cpus
from parmap.files import DataFile
from parmap.formats import Block, Format
from parmap.formats.base import Columns, NeedsSurveyError
from parmap.table.arrays import numpy_to_arrow
from parmap.table.encode import stored
from parmap.table.features import Features, Value
from parmap.table.table import Table

_SPLIT_COLUMN = "__parmap_split__"
_BYTES_FOR_A_WORKER = 16 << 20
_MOST_WORKERS = 16
# A row's place in the table is not known while it is read, so it is numbered by its part and its place in that.
_ROWS_FOR_A_PART = 1 << 40


def load_tables(
    format: Format,
    files: Mapping[str, Sequence[DataFile]],
    *,
    num_proc: int | None,
    cache_dir: str | os.PathLike[str] | None,
    reuse: bool,
) -> dict[str, Table]:
    """Return the table of each split."""
    every = [file for split in files.values() for file in split]
    options = _run_options(every, num_proc)
    features = format.features
    if features is not None and len(files) > 1:
        features = Features({**features, _SPLIT_COLUMN: Value("int32")})

    def build(cut: Callable[[Sequence[DataFile]], Sequence[Block]]) -> Table:
        parts = _Parts(format, [len(split) for split in files.values()], lambda: cut(every))
        with _naming_places(parts):
            return build_table(
                parts,  # type: ignore[arg-type]
                _Reader(format, len(files) > 1),
                key=_key(format, files),
                name="Loading",
                features=features,
                options=options,
                on_mixed_types=format.on_mixed_types,
                token_widths=False,
                cache_dir=cache_dir,
                reuse=reuse,
            )

    def mapper(function: Callable[[Any], Any], items: Sequence[Any]) -> Any:
        return imap(function, items, num_proc=options.num_proc, backend=options.backend)

    table = None
    with suppress(NeedsSurveyError):
        table = build(format.parts)
    if table is None:
        table = build(lambda files: format.surveyed_parts(files, mapper))
    if not table.column_names:
        others = f" and the {len(every) - 1:,} other files" if len(every) > 1 else ""
        raise DataFileError(f"There are no rows in {every[0].name}{others}. To get an empty dataset, pass features=.")
    return _by_split(table, list(files))


def _run_options(files: Sequence[DataFile], num_proc: int | None) -> RunOptions:
    if any("memory://" in file.url for file in files):
        return RunOptions()
    if num_proc is None:
        size = sum(file.size or 0 for file in files)
        # A remote file keeps a worker waiting, not busy.
        remote = sum(not file.is_local for file in files) // 8
        num_proc = min(max(min(size // _BYTES_FOR_A_WORKER, usable_cpus()), remote), _MOST_WORKERS)
        num_proc *= num_proc > 1
    # A cluster that the environment names for maps may not see these files.
    elsewhere = RunOptions().setting("backend").value == "ray"
    return RunOptions(num_proc, "auto" if elsewhere and num_proc else None)


def _key(format: Format, files: Mapping[str, Sequence[DataFile]]) -> str | None:
    """A file whose server gives no version could change unseen, so it is not cached."""
    if not all(file.version for split in files.values() for file in split):
        return None
    identities = [[(file.url, file.to_json()) for file in split] for split in files.values()]
    return json.dumps([format.fingerprint, identities])


class _Parts:
    """The blocks of all files, each with its number and its split's. A hit in the cache never cuts them."""

    def __init__(self, format: Format, file_counts: list[int], cut: Callable[[], Sequence[Block]]) -> None:
        self.format, self._file_counts, self._cut = format, file_counts, cut

    @cached_property
    def blocks(self) -> Sequence[Block]:
        return self._cut()

    def __len__(self) -> int:
        return len(self.blocks)

    @cached_property
    def _split_ends(self) -> list[int]:
        firsts = [number for number, block in enumerate(self.blocks) if not block.start] + [len(self)]
        return [firsts[count] for count in accumulate(self._file_counts)]

    def __getitem__(self, number: int) -> tuple[Block, int, int]:
        return self.blocks[number], number, bisect_right(self._split_ends, number)

    def __getstate__(self) -> dict[str, object]:
        return {"blocks": self.blocks, "_split_ends": self._split_ends}


@dataclass(frozen=True)
class _Reader:
    format: Format
    marks_splits: bool

    def __call__(self, part: tuple[Block, int, int]) -> Iterator[Columns]:
        block, number, split = part
        for columns in self.format.read(block, number * _ROWS_FOR_A_PART):
            if self.marks_splits:
                count = len(next(iter(columns.values())).array)
                marks = stored(numpy_to_arrow(np.full(count, split, np.int32)), Value("int32"))
                columns = {**columns, _SPLIT_COLUMN: marks}
            yield columns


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
        number, row = divmod(int(match[1].replace(",", "")), _ROWS_FOR_A_PART)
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
        warnings.warn(located(message), category, stacklevel=6)

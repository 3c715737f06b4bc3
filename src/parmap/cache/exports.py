"""The files that `cache_file_name` asks for: copies of a result, with all its columns, that HF can open."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from string import Formatter

import pyarrow as pa

from parmap.files.scratch import drafting, write_atomically
from parmap.system.identity import file_identity
from parmap.system.paths import reachable
from parmap.table.formatting import with_hf_schema
from parmap.table.storage.stores import digest_of, even_part
from parmap.table.table import Table

FORMAT = 1
DEFAULT_SUFFIX = "_{rank:05d}_of_{num_proc:05d}"


@dataclass(frozen=True)
class Export:
    name: str
    suffix_template: str = DEFAULT_SUFFIX

    def __post_init__(self) -> None:
        if not Path(self.name).suffix:
            raise ValueError(f"cache_file_name needs an extension such as .arrow, and is {self.name!r}.")
        if {field for _, field, _, _ in Formatter().parse(self.suffix_template) if field} != {"rank", "num_proc"}:
            raise ValueError(
                f"suffix_template must hold the fields rank and num_proc and no other, and is {self.suffix_template!r}."
            )

    def paths(self, shards: int) -> list[str]:
        stem, extension = os.path.splitext(self.name)
        if shards <= 1:
            return [self.name]
        return [stem + self.suffix_template.format(rank=rank, num_proc=shards) + extension for rank in range(shards)]

    def is_written(self, shards: int, entry: Path) -> bool:
        """Tell whether `entry` remembers writing these very files."""
        paths = self.paths(shards)
        with contextlib.suppress(OSError):
            return _receipt(entry, paths).read_text(encoding="utf-8") == _identities(paths)
        return False

    def write(self, table: Table, shards: int, entry: Path | None) -> list[str]:
        """Write the files, unless `entry` has done so."""
        paths = self.paths(shards)
        if entry and self.is_written(shards, entry):
            return paths
        for rank, path in enumerate(paths):
            _write_shard(table.select(even_part(table.num_rows, len(paths), rank)), Path(reachable(path)))
        with contextlib.suppress(OSError):
            if entry:
                write_atomically(_receipt(entry, paths), _identities(paths))
        return paths


def _receipt(entry: Path, paths: list[str]) -> Path:
    return entry / f"export-{digest_of(map(os.path.abspath, paths))}.json"


def _identities(paths: list[str]) -> str:
    return json.dumps([file_identity(reachable(path)) for path in paths])


def _write_shard(table: Table, path: Path) -> None:
    metadata = {**table.features.arrow_schema.metadata, b"parmap": json.dumps({"format": FORMAT})}
    path.parent.mkdir(parents=True, exist_ok=True)
    schema = table.features.arrow_schema.with_metadata(metadata)
    try:
        with drafting(path) as draft, draft.open("xb") as file, pa.ipc.new_stream(file, schema) as writer:
            for batch in table.batches():
                writer.write_table(with_hf_schema(batch, table.features).replace_schema_metadata(metadata))
    except OSError as error:
        if error.errno is None or "Cannot replace" in str(error):
            raise
        raise type(error)(error.errno, f"Cannot write {path.name} to {path.parent}: {error.strerror}.") from None

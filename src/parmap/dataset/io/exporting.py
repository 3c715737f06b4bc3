"""`to_parquet` and `to_json`, in bounded memory. pandas is needed only for keywords of its own."""

import codecs
import datetime
import io
import json
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import chain, starmap
from typing import IO, Any, TypeAlias

import pyarrow as pa

from parmap.alerts import warn
from parmap.contexts import contextmanager
from parmap.dataset.ops.batching import check_batch_size
from parmap.errors import SchemaError
from parmap.execution import RunOptions, imap
from parmap.files.scratch import drafting
from parmap.files.urls import keeping_secrets
from parmap.progress import Progress
from parmap.system.paths import from_file_url, resolved
from parmap.table.arrow.arrays import ARROW_VERSION
from parmap.table.arrow.mapped import read_ipc, write_ipc
from parmap.table.convert.decode import each_row, to_python
from parmap.table.features import Features
from parmap.table.formatting import to_frame, with_hf_schema
from parmap.table.table import Table

Target: TypeAlias = str | bytes | os.PathLike[str] | IO[bytes]
Options: TypeAlias = dict[str, Any]
Rendered: TypeAlias = tuple[str, dict[str, str]]
"""A batch's text, and warnings by topic."""
Render: TypeAlias = Callable[[pa.Table, int], Rendered]
"""Takes a batch and the number of its first row."""

_ROW_GROUP_BYTES = 1 << 25
# Pages end where their content says, as in HF's files, so a store that removes duplicates keeps only what changed.
_CHUNKING = {"min_chunk_size": 1 << 18, "max_chunk_size": 1 << 20, "norm_level": 0}
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MILLISECOND = datetime.timedelta(milliseconds=1)


@dataclass(frozen=True)
class ExportFile:
    """Where an export goes, and the keywords that all formats have."""

    target: Target
    batch_size: int | None
    num_proc: int | None
    storage: Options | None


def writer_count(num_proc: int | None) -> int:
    """Return how many threads or workers share an export. They never change its bytes."""
    return 1 if num_proc is None else max(1, RunOptions(num_proc).workers())


def write_parquet(table: Table, file: ExportFile, options: Options) -> int:
    import pyarrow.parquet as pq

    written, overlaps = 0, writer_count(file.num_proc) > 1
    options = {"write_page_index": True, **options}
    if options.get("use_content_defined_chunking", ARROW_VERSION >= 21) is True:
        options["use_content_defined_chunking"] = _CHUNKING
    with (
        _opened(file.target, None, file.storage) as opened,
        pq.ParquetWriter(opened, table.features.arrow_schema, **options) as writer,
        ThreadPoolExecutor(1) as thread,
    ):
        batches = counted_batches(table, file.batch_size, "Writing Parquet")
        groups = batches if file.batch_size else _row_groups(batches)
        group = next(groups, None)
        while group is not None:
            # A file has one writer. All that can run beside it is the gathering of the next rows.
            following = thread.submit(next, groups, None) if overlaps else None
            writer.write_table(with_hf_schema(group, table.features), row_group_size=group.num_rows)
            written += group.nbytes
            group = next(groups, None) if following is None else following.result()
        if chunking := options.get("use_content_defined_chunking"):
            writer.add_key_value_metadata({"content_defined_chunking": json.dumps(chunking)})
    return written


def write_json(table: Table, file: ExportFile, options: Options) -> int:
    from parmap.formats.json.declared import writer_for

    def arrays(name: str) -> Iterator[pa.ChunkedArray]:
        yield from (batch[name] for batch in table.project([name]).batches(None))

    compression, features = options.pop("compression", "infer"), table.features
    orient = options.pop("orient", "records")
    lines = options.pop("lines", orient == "records")
    is_plain = orient == "records" and options.keys() <= {"force_ascii"}
    render: Render
    if is_plain:
        writers = {name: writer for name, feature in features.items() if (writer := writer_for(arrays(name), feature))}
        render = partial(_json_records, features, writers, options.get("force_ascii", True), lines)
    else:
        if orient in ("split", "table"):
            options.setdefault("index", False)
        render = partial(_json_by_pandas, features, {"orient": orient, "lines": lines, **options})
    if not (is_plain or lines):
        return write_texts([render(table.to_arrow(), 0)], "utf-8", file, compression)
    with closing(rendered(table, render, file, "Writing JSON")) as results:
        texts = results if lines else chain([("[", {})], results, [("]\n", {})])
        return write_texts(texts, "utf-8", file, compression)


def _json_records(
    features: Features, writers: Options, ensure_ascii: bool, lines: bool, batch: pa.Table, start: int
) -> Rendered:
    encode = json.JSONEncoder(
        ensure_ascii=ensure_ascii, allow_nan=False, separators=(",", ":"), default=_jsonable
    ).encode
    columns = {name: to_python(batch[name], feature) for name, feature in features.items()}
    rows = list(each_row(columns | {name: list(map(writer, columns[name])) for name, writer in writers.items()}))
    notes = {}
    try:
        texts = list(map(encode, rows))
    except ValueError:
        texts = [encode(_finite(row)) for row in rows]
        notes["NaN"] = "JSON has no NaN and no infinity, so they are written as null. to_parquet() keeps them."
    return "\n".join(texts) + "\n" if lines else "," * (start > 0) + ",".join(texts), notes


def _json_by_pandas(features: Features, options: Options, batch: pa.Table, start: int) -> Rendered:
    return to_frame(batch, features, integer_object_nulls=True).to_json(**options).removesuffix("\n") + "\n", {}


def rendered(table: Table, render: Render, file: ExportFile, desc: str) -> Generator[Rendered, None, None]:
    """Render each batch, in order."""

    def batches() -> Iterator[tuple[pa.Table, int]]:
        start = 0
        for batch in counted_batches(table, file.batch_size, desc):
            yield batch, start
            start += batch.num_rows

    if (workers := writer_count(file.num_proc)) == 1:
        yield from starmap(render, batches())
        return
    # The pickle of a slice would carry all of its buffers.
    sent = ((write_ipc(batch).to_pybytes(), start) for batch, start in batches())
    with imap(partial(_render_sent, render), sent, num_proc=workers) as results:
        yield from results


def _render_sent(render: Render, sent: tuple[bytes, int]) -> Rendered:
    return render(read_ipc(sent[0]), sent[1])


def json_text(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=_jsonable)


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity. Like pandas, write null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _jsonable(value: Any) -> Any:
    """Write what JSON has no type for as HF does: instants and durations in milliseconds, the rest as text."""
    if isinstance(value, datetime.date):
        if not isinstance(value, datetime.datetime):
            value = datetime.datetime.combine(value, datetime.time())
        value = (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)) - _EPOCH
    if isinstance(value, datetime.timedelta):
        return value // _MILLISECOND
    if isinstance(value, datetime.time | Decimal):
        return str(value)
    try:
        return value.decode()
    except (AttributeError, UnicodeDecodeError):
        raise SchemaError(
            f"JSON cannot hold the value {value!r:.60}. Use to_parquet(), or remove or encode its column."
        ) from None


def counted_batches(table: Table, batch_size: int | None, desc: str) -> Iterator[pa.Table]:
    check_batch_size(batch_size or 1)
    with Progress(len(table), desc) as progress:
        for batch in table.batches(batch_size):
            yield batch
            progress.update(batch.num_rows)


def _row_groups(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += batch.nbytes
        if size >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(group)
            group, size = [], 0
    if group:
        yield pa.concat_tables(group)


def write_texts(results: Iterable[Rendered], encoding: str, file: ExportFile, compression: Any) -> int:
    """Write the texts, and then warn with each topic's first note."""
    written = 0
    first_notes: dict[str, str] = {}

    def texts() -> Iterator[str]:
        for text, notes in results:
            first_notes.update(notes | first_notes)
            yield text

    with _opened(file.target, compression, file.storage) as opened:
        for text in texts() if isinstance(opened, io.TextIOBase) else codecs.iterencode(texts(), encoding):
            opened.write(text)
            written += len(text)
    for note in first_notes.values():
        warn(note)
    return written


@contextmanager
def _opened(target: Target, compression: str | None, storage: Mapping[str, Any] | None) -> Iterator[Any]:
    """Open a path, URL or buffer. A local file appears only once it is whole."""
    if not isinstance(target, str | bytes | os.PathLike):
        if compression not in (None, "infer"):
            raise NotImplementedError(f"compression={compression!r} needs a path, and cannot be used with a buffer.")
        yield target
        return
    from fsspec.compression import compr
    from fsspec.core import OpenFile, get_compression, url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    name = from_file_url(os.fsdecode(target))
    with keeping_secrets(name, storage or {}):
        system, path = url_to_fs(name, **(storage or {}))
    compression = get_compression(name, compression)
    if not isinstance(system, LocalFileSystem) or (os.path.exists(path) and not os.path.isfile(path)):
        with keeping_secrets(name, storage or {}), OpenFile(system, path, "wb", compression) as file:
            yield file
        return
    final = resolved(path)
    final.parent.mkdir(parents=True, exist_ok=True)
    with drafting(final) as draft, draft.open("wb") as stored, compr[compression](stored, mode="w") as file:
        yield file

"""`to_parquet` and `to_json`, in bounded memory. pandas is needed only for keywords of its own."""

import codecs
import datetime
import io
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, TypeAlias

import pyarrow as pa

from parmap.alerts import warn
from parmap.dataset.ops.batching import check_batch_size
from parmap.errors import SchemaError
from parmap.files.scratch import drafting
from parmap.progress import Progress
from parmap.table.convert.decode import each_row, to_python
from parmap.table.formatting import to_frame, with_hf_schema
from parmap.table.table import Table

Target: TypeAlias = str | bytes | os.PathLike[str] | IO[bytes]
Options: TypeAlias = dict[str, Any]

_ROW_GROUP_BYTES = 1 << 25
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MILLISECOND = datetime.timedelta(milliseconds=1)


def write_parquet(
    table: Table, target: Target, batch_size: int | None, storage: Options | None, options: Options
) -> int:
    import pyarrow.parquet as pq

    written = 0
    options = {"write_page_index": True, **options}
    with (
        _opened(target, None, storage) as file,
        pq.ParquetWriter(file, table.features.arrow_schema, **options) as writer,
    ):
        batches = counted_batches(table, batch_size, "Writing Parquet")
        for group in batches if batch_size else _row_groups(batches):
            writer.write_table(with_hf_schema(group, table.features), row_group_size=group.num_rows)
            written += group.nbytes
    return written


def write_json(table: Table, target: Target, batch_size: int | None, storage: Options | None, options: Options) -> int:
    compression = options.pop("compression", "infer")
    orient = options.pop("orient", "records")
    lines = options.pop("lines", orient == "records")
    texts: Iterable[str]
    if orient == "records" and options.keys() <= {"force_ascii"}:
        records = _json_records(table, batch_size, options.get("force_ascii", True))
        texts = ("\n".join(rows) + "\n" for rows in records) if lines else _json_array(records)
    else:
        if orient in ("split", "table"):
            options.setdefault("index", False)
        batches = counted_batches(table, batch_size, "Writing JSON") if lines else iter([table.to_arrow()])
        frames = (to_frame(batch, table.features, integer_object_nulls=True) for batch in batches)
        texts = (frame.to_json(orient=orient, lines=lines, **options).removesuffix("\n") + "\n" for frame in frames)
    return write_texts(texts, "utf-8", target, compression, storage)


def _json_records(table: Table, batch_size: int | None, ensure_ascii: bool) -> Iterator[list[str]]:
    """Yield the text of each row, a batch at a time."""
    from parmap.formats.json.declared import writer_for

    def arrays(name: str) -> Iterator[pa.ChunkedArray]:
        yield from (batch[name] for batch in table.project([name]).batches(None))

    writers = {
        name: writer for name, feature in table.features.items() if (writer := writer_for(arrays(name), feature))
    }
    encode = json.JSONEncoder(
        ensure_ascii=ensure_ascii, allow_nan=False, separators=(",", ":"), default=_jsonable
    ).encode
    warned = False
    for batch in counted_batches(table, batch_size, "Writing JSON"):
        columns = {name: to_python(batch[name], feature) for name, feature in table.features.items()}
        rows = list(each_row(columns | {name: list(map(writer, columns[name])) for name, writer in writers.items()}))
        try:
            texts = list(map(encode, rows))
        except ValueError:
            texts = [encode(_finite(row)) for row in rows]
            if not warned:
                warn("JSON has no NaN and no infinity, so they are written as null. to_parquet() keeps them.")
            warned = True
        yield texts


def _json_array(batches: Iterable[list[str]]) -> Iterator[str]:
    yield "["
    for index, records in enumerate(batches):
        yield "," * (index > 0) + ",".join(records)
    yield "]\n"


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


def write_texts(texts: Iterable[str], encoding: str, target: Target, compression: Any, storage: Options | None) -> int:
    written = 0
    with _opened(target, compression, storage) as file:
        for text in texts if isinstance(file, io.TextIOBase) else codecs.iterencode(texts, encoding):
            file.write(text)
            written += len(text)
    return written


@contextmanager
def _opened(target: Target, compression: str | None, storage: Mapping[str, Any] | None) -> Iterator[Any]:
    """Open a path, URL or buffer. A local file appears only once it is whole."""
    if not isinstance(target, str | bytes | os.PathLike):
        if compression not in (None, "infer"):
            raise NotImplementedError(f"compression={compression!r} needs a path, and cannot be used with a buffer.")
        yield target
        return
    from fsspec.core import OpenFile, get_compression, url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    name = os.fsdecode(target)
    system, path = url_to_fs(name, **(storage or {}))
    compression = get_compression(name, compression)
    if not isinstance(system, LocalFileSystem) or (os.path.exists(path) and not os.path.isfile(path)):
        with OpenFile(system, path, "wb", compression) as file:
            yield file
        return
    final = Path(path).resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    with drafting(final) as draft, OpenFile(system, str(draft), "wb", compression) as file:
        yield file

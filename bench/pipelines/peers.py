"""Daft and Ray Data behind the few methods of HF that the jobs use, so that all systems run the same functions.

Both plan lazily, so only a whole job has a time. They save as Parquet without compression, the nearest that they
have to Arrow's files.
"""

import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

Function = Callable[[dict[str, Any]], Any]
_BATCH = 1000
# An image's tensor is large, and so few of them make a batch.
_MEDIA_BATCH = 50


def _array(values: Sequence[Any]) -> pa.Array:
    """Build lists from NumPy's buffers, as a careful user would."""
    if not isinstance(values[0], np.ndarray):
        return pa.array(values)
    block = np.stack(values)
    array = pa.array(block.reshape(-1))
    for width in reversed(block.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array


def _call(function: Function, batched: bool, table: pa.Table) -> dict[str, pa.Array]:
    """Return the columns that a function makes of these rows."""
    if batched:
        return {name: _array(values) for name, values in function(table.to_pydict()).items()}
    rows = table.to_pylist()
    if "image" in table.column_names:
        from PIL import Image

        rows = [row | {"image": Image.open(io.BytesIO(row["image"]["bytes"]))} for row in rows]
    results = list(map(function, rows))
    return {name: _array([result[name] for result in results]) for name in results[0]}


def _mapped(function: Function, batched: bool, dropped: Sequence[str], table: pa.Table) -> pa.Table:
    kept = {name: table[name] for name in table.column_names if name not in dropped}
    return pa.table(kept | _call(function, batched, table))


@dataclass
class _Frame:
    frame: Any
    column_names: list[str]
    sample: pa.Table
    """A few rows, which give the types that Daft must be told."""

    def cast_column(self, name: str, feature: object) -> Self:
        return self

    def filter(self, function: Function, num_proc: int) -> Self:
        marked = self.map(lambda row: {"keep": function(row)})
        return replace(self, frame=self._kept(marked.frame))

    def map(self, function: Function, batched: bool = False, remove_columns: Sequence[str] = (), **_: Any) -> Self:
        sample = _mapped(function, batched, remove_columns, self.sample)
        size = _MEDIA_BATCH if {"image", "audio"} & {*self.column_names} else _BATCH
        return type(self)(self._map(function, batched, remove_columns, size), sample.column_names, sample)

    def _map(self, function: Function, batched: bool, dropped: Sequence[str], size: int) -> Any:
        raise NotImplementedError

    def _kept(self, frame: Any) -> Any:
        raise NotImplementedError


class _DaftFrame(_Frame):
    def _map(self, function: Function, batched: bool, dropped: Sequence[str], size: int) -> Any:
        import daft

        names, made = self.column_names, pa.table(_call(function, batched, self.sample)).schema

        def on_series(*series: Any) -> Any:
            columns = _call(function, batched, pa.table([column.to_arrow() for column in series], names))
            return pa.StructArray.from_arrays(list(columns.values()), list(columns))

        udf = daft.func.batch(return_dtype=daft.DataType.from_arrow_type(pa.struct(made)), use_process=False)(on_series)
        frame = self.frame.into_batches(size).with_column("made", udf(*map(daft.col, names)))
        return frame.select(*(name for name in names if name not in dropped), daft.col("made").unnest())

    def _kept(self, frame: Any) -> Any:
        return frame.where(frame["keep"]).exclude("keep")

    def __getitem__(self, name: str) -> Any:
        self.frame = self.frame.collect()
        return self.frame.select(name).to_pydict()[name]

    def remove_columns(self, names: list[str]) -> Self:
        return replace(self, frame=self.frame.exclude(*names))

    def save_to_disk(self, folder: str) -> None:
        self.frame.write_parquet(folder, compression="uncompressed")


class _RayFrame(_Frame):
    def _map(self, function: Function, batched: bool, dropped: Sequence[str], size: int) -> Any:
        return self.frame.map_batches(
            partial(_mapped, function, batched, dropped), batch_format="pyarrow", batch_size=size
        )

    def _kept(self, frame: Any) -> Any:
        return frame.map_batches(lambda table: table.filter(table["keep"]).drop_columns("keep"), batch_format="pyarrow")

    def __getitem__(self, name: str) -> Any:
        import ray

        self.frame = self.frame.materialize()
        return [
            value for block in ray.get(self.frame.to_arrow_refs()) if len(block) for value in block[name].to_pylist()
        ]

    def remove_columns(self, names: list[str]) -> Self:
        return replace(self, frame=self.frame.drop_columns(names))

    def save_to_disk(self, folder: str) -> None:
        self.frame.write_parquet(folder, compression="none")


class Peer:
    """Stands in for the module `datasets`. Its start is not timed."""

    Image = object

    def __init__(self, name: str, workers: int, sample: pa.Table) -> None:
        self._is_ray, self._workers, self._sample = name == "ray-data", workers, sample
        if self._is_ray:
            from bench.systems.ray_data import start
        else:
            from bench.systems.daft_udfs import start  # type: ignore[assignment]
        start(workers)

    def warm(self, prepare: Callable[[], object]) -> None:
        """Have Ray's workers import what a job needs, which the other systems' workers inherit or share."""
        if self._is_ray:
            import ray.data

            def prepared(batch: Any) -> Any:
                prepare()
                return batch

            ray.data.range(self._workers, override_num_blocks=self._workers).map_batches(prepared).materialize()

    def load_dataset(self, builder: str, data_files: str, split: str) -> _Frame:
        if self._is_ray:
            import ray.data

            # One file is one task, and its blocks must be several to keep all workers busy.
            blocks = max(4 * self._workers, os.path.getsize(data_files) >> 24)
            frame = getattr(ray.data, f"read_{builder}")(data_files, override_num_blocks=blocks)
            return _RayFrame(frame, self._sample.column_names, self._sample)
        import daft

        return _DaftFrame(getattr(daft, f"read_{builder}")(data_files), self._sample.column_names, self._sample)

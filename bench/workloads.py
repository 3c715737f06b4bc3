"""The workloads: a function, its data, and what a system must be told to run it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from bench import functions as f

BATCH = 1000
_MESSAGES = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))
_TOKENS = {"input_ids": pa.list_(pa.int32()), "attention_mask": pa.list_(pa.int8())}


@dataclass(frozen=True)
class Workload:
    data: str
    rows: int
    on_row: Callable[[Any], Any]
    on_value: Callable[[Any], Any]
    reads: str
    writes: dict[str, pa.DataType]
    kind: Literal["map", "batched", "filter"] = "map"
    drops: tuple[str, ...] = ()

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.on_row)

    def call_on_rows(self, rows: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
        """Return the new columns for these rows, by a plain loop."""
        if self.kind == "batched":
            return self.call_on_values([row[self.reads] for row in rows])
        return self.columns_of(self._each(self.on_row, rows))

    def columns_of(self, results: list[Any]) -> dict[str, list[Any]]:
        """Turn what `on_row` returned for each row into columns."""
        if self.kind == "filter":
            return {"keep": results}
        return {name: [result[name] for result in results] for name in self.writes}

    def call_on_values(self, values: Sequence[Any]) -> dict[str, list[Any]]:
        """Return the new columns for these values of the column that the function reads."""
        if self.kind == "batched":
            return self.joined([self.on_value(values[at : at + BATCH]) for at in range(0, len(values), BATCH)])
        return dict.fromkeys(self.writes, self._each(self.on_value, values))

    def joined(self, parts: Sequence[dict[str, list[Any]]]) -> dict[str, list[Any]]:
        return {name: [value for part in parts for value in part[name]] for name in self.writes}

    def attach(self, table: pa.Table, columns: dict[str, list[Any]]) -> pa.Table:
        """Return the workload's output, given its input and the new columns."""
        arrays = {name: pa.array(values, self.writes[name]) for name, values in columns.items()}
        if self.kind == "filter":
            return table.filter(arrays["keep"])
        kept = {name: table[name] for name in table.column_names if name not in self.drops}
        return pa.table({**kept, **arrays})

    def _each(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        if not self.is_async:
            return [function(item) for item in items]
        import asyncio

        async def gather() -> list[Any]:
            results = []
            for at in range(0, len(items), BATCH):  # HF allows as many calls at once.
                results += await asyncio.gather(*map(function, items[at : at + BATCH]))
            return results

        return asyncio.run(gather())


WORKLOADS = {
    "identity": Workload("bools", 1_000_000, f.identity, f.identity, "flag", {"flag": pa.bool_()}),
    "lower": Workload("squad", 175_000, f.lower, f.lower_value, "context", {"lowered": pa.string()}),
    "filter": Workload("squad", 175_000, f.short_title, f.short_title_value, "title", {"keep": pa.bool_()}, "filter"),
    "wide": Workload("wide", 20_000, f.double, f.double_value, "label", {"doubled": pa.int64()}),
    "skew": Workload("skew", 2000, f.spin, f.spin_value, "steps", {"total": pa.int64()}),
    "tiny": Workload("squad", 100, f.lower, f.lower_value, "context", {"lowered": pa.string()}),
    "tokenize": Workload("squad", 20_000, f.tokenize, f.tokenize_values, "context", _TOKENS, "batched"),
    "image": Workload(
        "images", 4000, f.brightness, f.brightness_value, "image", {"brightness": pa.int64()}, drops=("image",)
    ),
    "numpy": Workload("numbers", 50_000, f.embed, f.embed_value, "number", {"embedding": pa.list_(pa.float32())}),
    "chat": Workload(
        "chats", 20_000, f.add_system_message, f.add_system_message_value, "messages", {"chat": _MESSAGES}
    ),
    "async": Workload("numbers", 3000, f.ask, f.ask_value, "number", {"answer": pa.int64()}),
    "compute": Workload("even", 20_000, f.spin, f.spin_value, "steps", {"total": pa.int64()}),
}
DEFAULT_WORKLOADS = [name for name in WORKLOADS if name != "compute"]

"""HF's notation for parts of splits: "train[:10%]", "train[-100:]+test", "all"."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from parmap.loading.data_files import SPLIT_NAME
from parmap.table.table import Table, concat_tables

_BOUND = r"(?:(-?\d[\d_]*)(%?))?"
_SLICE = re.compile(rf"({SPLIT_NAME})(?:\[{_BOUND}:{_BOUND}\])?(?:\((closest|pct1_dropremainder)\))?")


class Slice(NamedTuple):
    name: str
    start: int | None = None
    stop: int | None = None
    in_percent: bool = False
    equal_percents: bool = False
    """Each percent has the same number of rows, and the remainder is dropped."""

    @property
    def is_whole(self) -> bool:
        return self.start is None and self.stop is None

    def rows(self, count: int) -> range:
        if self.equal_percents and count < 100:
            raise ValueError(f"pct1_dropremainder needs 100 rows or more, and {self.name!r} has {count}")
        start, stop = (
            self._percent(bound, count) if self.in_percent and bound else bound for bound in (self.start, self.stop)
        )
        rows = range(count)[start:stop]
        return rows or range(0)

    def _percent(self, bound: int, count: int) -> int:
        return bound * (count // 100) if self.equal_percents else round(bound * count / 100)


def parse_split(spec: str, names: Sequence[str]) -> list[Slice]:
    if spec == "all":
        return [Slice(name) for name in names]
    slices = []
    for term in spec.split("+"):
        match = _SLICE.fullmatch(term.strip())
        if match is None:
            raise ValueError(f'Cannot read split={spec!r}. Examples: "train", "train[:10%]", "train[-100:]+test".')
        name, start, start_unit, stop, stop_unit, rounding = match.groups()
        if name not in names:
            raise ValueError(f'Unknown split "{name}". Should be one of {list(names)}.')
        in_percent = bool(start_unit or stop_unit)
        bounds = [int(bound) if bound else None for bound in (start, stop)]
        if in_percent and any(abs(bound or 0) > 100 for bound in bounds):
            raise ValueError(f"A percentage in split={spec!r} is not between -100 and 100")
        if rounding and not in_percent:
            raise ValueError(f"split={spec!r} names a rounding, which only a slice in percent has")
        slices.append(Slice(name, bounds[0], bounds[1], in_percent, rounding == "pct1_dropremainder"))
    return slices


def select_split(spec: str, tables: Mapping[str, Table]) -> Table:
    parts = [
        tables[part.name] if part.is_whole else tables[part.name].select(part.rows(len(tables[part.name])))
        for part in parse_split(spec, list(tables))
    ]
    return parts[0] if len(parts) == 1 else concat_tables(parts)

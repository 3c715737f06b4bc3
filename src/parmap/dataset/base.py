"""The state of a `Dataset`, and the few steps that all of its methods are made of."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

from parmap.dataset.access.reading import RowReader, TableRowReader
from parmap.hf.disguise import Disguised
from parmap.hf.info import DatasetInfo, as_info
from parmap.keywords import accept_defaults
from parmap.table.convert.decode import each_row, to_python
from parmap.table.features import Features
from parmap.table.formatting import Format
from parmap.table.storage.stores import Rows
from parmap.table.table import Table


def only_none(where: str, **keywords: object) -> None:
    """Refuse HF's keywords for its own cache files and fingerprints, unless they are None."""
    accept_defaults(where, keywords, dict.fromkeys(keywords))


class DatasetBase(Disguised):
    """A table, how its rows are shown, and what is known about them."""

    _hf_name = "Dataset"
    _table: Table
    _format: Format
    _info: DatasetInfo
    _split: str | None
    _last_reader: RowReader | None = None
    _last_twin: tuple[Format, DatasetInfo, Any] | None = None
    _indexes: Mapping[str, Any] = MappingProxyType({})
    """HF's search indexes, by name."""

    @classmethod
    def _from_table(cls, table: Table, info: Any = None, split: Any = None) -> Self:
        dataset = cls.__new__(cls)
        dataset._table = table
        dataset._describe(info, split)
        return dataset

    def _describe(self, info: Any, split: Any) -> None:
        self._format = Format()
        self._info = as_info(info)
        self._info.features = None
        self._split = None if split is None else str(split)

    def _derive(self, table: Table) -> Self:
        """Return a dataset of other rows or columns, with this one's info, split and format."""
        dataset = self._from_table(table, self._info, self._split)
        dataset._format = self._format.carried(self._names(), table.column_names)
        return dataset

    def _copy(self) -> Self:
        dataset = type(self).__new__(type(self))
        vars(dataset).update(vars(self), _info=self._info.copy(), _last_twin=None, _indexes=dict(self._indexes))
        return dataset

    # A dataset over a Python object overrides the steps from here to `_new_reader`, and so stays lazy.

    def _pick(self, rows: Rows) -> Self:
        return self._derive(self._table.select(rows))

    def _project(self, names: Sequence[str]) -> Self:
        return self._derive(self._table.project(names))

    def _drop(self, names: Collection[str]) -> Self:
        return self._project([name for name in self._names() if name not in names])

    def _rename(self, mapping: Mapping[str, str]) -> Self:
        dataset = self._derive(self._table.rename(mapping))
        dataset._format = self._format.renamed(mapping)
        return dataset

    def _columns(self, names: Sequence[str]) -> Table:
        """Return a table with at least those of these columns that exist."""
        return self._table

    def _features(self) -> Features:
        return self._table.features

    def _names(self) -> list[str]:
        return self._table.column_names

    def __len__(self) -> int:
        return self._table.num_rows

    def _head(self, count: int) -> list[dict[str, Any]]:
        """Return the first rows as they are stored."""
        rows = range(min(count, len(self)))
        columns = {name: to_python(self._table.read(name, rows), feature) for name, feature in self._features().items()}
        return list(each_row(columns))

    def _new_reader(self, format: Format) -> RowReader:
        return TableRowReader(self._table, format)

    def _reader(self) -> RowReader:
        reader = self._last_reader
        if reader is None or reader.format is not self._format:
            reader = self._last_reader = self._new_reader(self._format)
        return reader

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("_last_reader", "_last_twin", *(() if self._indexes else ("_indexes",)))
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __copy__(self) -> Self:
        return self._copy()

    def __deepcopy__(self, memo: object) -> Self:
        # Rows cannot change, so even a deep copy shares them.
        return self._copy()

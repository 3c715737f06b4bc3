"""How rows are handed to the user: as Python values, NumPy arrays, tensors, tables, or through a transform."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

import pyarrow as pa

from parmap.alerts import warn
from parmap.table.codecs.media import has_media
from parmap.table.convert.decode import holds_json, python_values, quote_kept, to_python
from parmap.table.convert.encode import encode_column
from parmap.table.features import Feature, Features, contains
from parmap.table.formatting.tensors import NumpyConverter, TorchConverter

_ALIASES = {
    "python": None,
    "np": "numpy",
    "pt": "torch",
    "pytorch": "torch",
    "pd": "pandas",
    "pl": "polars",
    "pa": "arrow",
    "pyarrow": "arrow",
}
_TYPES = (None, "numpy", "torch", "pandas", "polars", "arrow", "custom")
_ONLY_IN_HF = ("tensorflow", "tf", "jax")
_CONVERTERS = {"numpy": NumpyConverter, "torch": TorchConverter}


@dataclass(frozen=True)
class Format:
    """What `set_format` or `set_transform` chose. It takes HF's aliases (`"pt"`), and checks its values when made.

    A transform has the type `"custom"`, and may also be given as `kwargs["transform"]`, where `ds.format` shows it.
    """

    type: str | None = None
    columns: Sequence[str] | None = None
    output_all_columns: bool = False
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    transform: Callable[[dict[str, Any]], Any] | None = None

    def __post_init__(self) -> None:
        kwargs = dict(self.kwargs)
        transform = kwargs.pop("transform", self.transform)
        type_ = _ALIASES.get(self.type, self.type) if isinstance(self.type, str) else self.type
        if type_ is None and transform is not None:
            type_ = "custom"
        _check(type_, kwargs, transform)
        columns = [self.columns] if isinstance(self.columns, str) else self.columns
        object.__setattr__(self, "type", type_)
        object.__setattr__(self, "columns", None if columns is None else tuple(columns))
        object.__setattr__(self, "kwargs", kwargs)
        object.__setattr__(self, "transform", transform)

    @classmethod
    def from_hf(
        cls, type_: str | None, columns: Sequence[str] | None, output_all_columns: bool, kwargs: Mapping[str, Any]
    ) -> "Format":
        """Take over a format that HF set. One that only HF has must not keep the rows from being opened."""
        if type_ in _ONLY_IN_HF or (type_ in ("polars", "pl") and find_spec("polars") is None):
            warn(f"parmap has no {type_!r} format here, so this dataset gives Python values.", UserWarning)
            type_, kwargs = None, {}
        return cls(type_, columns, output_all_columns, kwargs)

    @property
    def is_plain(self) -> bool:
        """Whether values are Python's own. `columns` may still hide some."""
        return self.type is None

    @property
    def is_table(self) -> bool:
        """Whether a row or batch is a pandas, polars or Arrow table, and not a dict."""
        return self.type in ("pandas", "polars", "arrow")

    def as_keywords(self) -> dict[str, Any]:
        """Return the keywords of `set_format` that give this format, in parmap and in HF."""
        transform = {} if self.transform is None else {"transform": self.transform}
        return {
            "type": self.type,
            "format_kwargs": {**self.kwargs, **transform},
            "columns": None if self.columns is None else list(self.columns),
            "output_all_columns": self.output_all_columns,
        }

    def visible(self, names: Iterable[str]) -> list[str]:
        """Return those of these columns that a row shows, in the row's order."""
        chosen, others = self._partition(names)
        return chosen + others

    def renamed(self, mapping: Mapping[str, str]) -> "Format":
        """Return the format for the same data with renamed columns."""
        if self.columns is None:
            return self
        return replace(self, columns=[mapping.get(name, name) for name in self.columns])

    def carried(self, before: Iterable[str], after: Iterable[str]) -> "Format":
        """Return the format for the result of an operation: columns that were left out stay out, new ones join."""
        if self.columns is None:
            return self
        return replace(self, columns=sorted(set(after) - (set(before) - set(self.columns))))

    def row(self, table: pa.Table, features: Features) -> Any:
        """Format a table of one row."""
        if self.is_table:
            return self.batch(table, features)
        chosen, others = self._partition(table.column_names)
        if self.type in _CONVERTERS:
            converter = _CONVERTERS[self.type](self.kwargs)
            row = {name: converter.cell(table.column(name), features[name]) for name in chosen}
        else:
            row = first_row(self._transformed(_python_batch(table, chosen, features)))
        return _with_others(row, first_row(_python_batch(table, others, features)))

    def batch(self, table: pa.Table, features: Features) -> Any:
        """Format a table of any number of rows."""
        chosen, others = self._partition(table.column_names)
        batch: Any
        if self.type == "arrow":
            batch = with_hf_schema(table.select(chosen), features)
        elif self.type == "polars":
            batch = to_polars(table.select(chosen))
        elif self.type == "pandas":
            batch = to_frame(table.select(chosen), features, media=True)
        elif self.type in _CONVERTERS:
            converter = _CONVERTERS[self.type](self.kwargs)
            batch = {name: converter.column(table.column(name), features[name]) for name in chosen}
        else:
            batch = self._transformed(_python_batch(table, chosen, features))
        return _with_others(batch, _python_batch(table, others, features))

    def column(self, table: pa.Table, features: Features) -> Any:
        """Format the first column of a table. One that the format leaves out comes as Python values."""
        name = table.column_names[0]
        if self.columns is not None and name not in self.columns:
            return python_values(table.column(0), features[name])
        return self.batch(table.select([0]), features)[name]

    def values(self, batch: Mapping[str, list[Any]], features: Features | None) -> Any:
        """Format a batch of Python values whose media are already decoded. `features` may lack columns."""
        chosen, others = self._partition(batch)
        known: Mapping[str, Feature] = features or {}
        result: Any
        if self.type in ("arrow", "polars"):
            table, found = stored_again({name: batch[name] for name in chosen}, known)
            result = to_polars(table) if self.type == "polars" else with_hf_schema(table, found)
        elif self.type == "pandas":
            import pandas

            result = pandas.DataFrame({name: batch[name] for name in chosen})
        elif self.type in _CONVERTERS:
            converter = _CONVERTERS[self.type](self.kwargs)
            result = {name: converter.values(batch[name], known.get(name)) for name in chosen}
        else:
            result = self._transformed({name: batch[name] for name in chosen})
        return _with_others(result, {name: batch[name] for name in others})

    def row_values(self, row: Mapping[str, Any], features: Features | None) -> Any:
        """Format one row of Python values, as `values` does a batch."""
        if self.type not in _CONVERTERS:
            batch = self.values({name: [value] for name, value in row.items()}, features)
            return batch if self.is_table else first_row(batch)
        chosen, others = self._partition(row)
        converter = _CONVERTERS[self.type](self.kwargs)
        known: Mapping[str, Feature] = features or {}
        result = {name: converter.value(row[name], known.get(name)) for name in chosen}
        return _with_others(result, {name: row[name] for name in others})

    def _partition(self, names: Iterable[str]) -> tuple[list[str], list[str]]:
        """Return the columns to format, and those to add as they are."""
        if self.columns is None:
            return list(names), []
        names = list(names)
        others = [name for name in names if name not in self.columns] if self.output_all_columns else []
        return [name for name in names if name in self.columns], others

    def _transformed(self, batch: dict[str, Any]) -> Any:
        return batch if self.transform is None else self.transform(batch)


def first_row(batch: Any) -> dict[str, Any]:
    """Return the only row of a batch, which may have come from a user's transform."""
    try:
        return {name: values[0] for name, values in batch.items()}
    except (AttributeError, TypeError, IndexError, KeyError) as error:
        raise TypeError(
            f"A transform takes a batch and must return one, a dict of sequences. It returned {batch!r:.200}"
        ) from error


def stored_again(batch: Mapping[str, list[Any]], known: Mapping[str, Feature]) -> tuple[pa.Table, Features]:
    """Store Python values that were read from columns of the `known` features. Those of other columns are inferred."""
    arrays, features = {}, Features()
    for name, values in batch.items():
        if (feature := known.get(name)) is not None and holds_json(feature):
            values = [quote_kept(value, value, feature, feature) for value in values]
        arrays[name], features[name] = encode_column(values, column=name, feature=feature)
    return pa.table(arrays), features


def with_hf_schema(table: pa.Table, features: Features) -> pa.Table:
    """Label a table of storage types with its features, as HF's tables are, so that they survive a round trip."""
    if not table.num_columns:
        return table
    schema = Features({name: features[name] for name in table.column_names}).arrow_schema
    if table.schema.equals(schema):
        return table.replace_schema_metadata(schema.metadata)
    columns = [
        column if column.type == type_ else pa.chunked_array([chunk.cast(type_) for chunk in column.chunks], type_)
        for column, type_ in zip(table.columns, schema.types, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def to_frame(table: pa.Table, features: Features, *, media: bool = False, **options: Any) -> Any:
    """Return a `pandas.DataFrame` with JSON parsed, and with `media` decoded."""
    import pandas

    frame = table.replace_schema_metadata().to_pandas(**options)
    for name in table.column_names:
        feature = features[name]
        if holds_json(feature) or (media and has_media(feature)):
            values = (python_values if media else to_python)(table.column(name), feature)
            frame[name] = pandas.Series(values, dtype=object)
        elif contains(feature, lambda part: isinstance(part, dict)):
            # One missing dict would otherwise turn the integers in all the others into floats.
            frame[name] = table.column(name).to_pandas(integer_object_nulls=True)
    return frame


def to_polars(table: pa.Table, **options: Any) -> Any:
    """Return a `polars.DataFrame` of the values as they are stored: JSON as text, media as bytes and path."""
    import polars

    return polars.from_arrow(table, **options)


def _python_batch(table: pa.Table, names: Iterable[str], features: Features) -> dict[str, list[Any]]:
    return {name: python_values(table.column(name), features[name]) for name in names}


def _with_others(formatted: Any, others: dict[str, Any]) -> Any:
    if others:
        if not isinstance(formatted, MutableMapping):
            raise TypeError(
                f"output_all_columns=True needs a format that gives a dict, not {type(formatted).__name__}."
            )
        formatted.update(others)
    return formatted


def _check(type_: str | None, kwargs: Mapping[str, Any], transform: object) -> None:
    if type_ in _ONLY_IN_HF:
        raise ValueError(f"parmap has no {type_!r} format. Hugging Face datasets does: convert with .to_hf().")
    if type_ not in _TYPES:
        raise ValueError(f"Format type should be one of {list(_TYPES)}, but got {type_!r}.")
    if type_ in ("torch", "pandas", "polars") and find_spec(type_) is None:
        raise ValueError(f"The {type_!r} format needs a package that is not installed: pip install {type_}")
    if type_ == "custom" and not callable(transform):
        raise TypeError(f"A transform must be callable, not {type(transform).__name__}. reset_format() removes one.")
    if type_ != "custom" and transform is not None:
        raise TypeError(f"The {type_!r} format takes no transform. Use set_transform() or with_transform().")
    if kwargs and type_ not in (*_CONVERTERS, "custom"):
        raise TypeError(f"The {type_ or 'python'!r} format takes no keyword {next(iter(kwargs))!r}.")

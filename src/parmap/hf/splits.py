"""What `DatasetDict` and `IterableDatasetDict` have in common."""

import textwrap
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, methodcaller
from typing import Any, ClassVar, Self, TypeVar

from parmap.execution.protocol.failures import add_note
from parmap.hf.convert import import_hf
from parmap.hf.disguise import Disguised, is_hf

D = TypeVar("D")
T = TypeVar("T")


class SplitsBase(Disguised, dict[str, D]):
    """A dict from the names of splits to datasets or streams. Each method does to every split what its own does."""

    _split_class: ClassVar[type[Disguised]]

    def __missing__(self, name: object) -> D:
        raise KeyError(f"There is no split {name!r}. Available splits: {list(self)}")

    def __repr__(self) -> str:
        body = "\n".join(f"{name}: {split}" for name, split in self.items())
        return f"{self._hf_name}({{\n{textwrap.indent(body, '    ') or '    '}\n}})"

    def to_hf(self) -> Any:
        """Return the class of this name in `datasets`, over the same data, as in `library.train(splits.to_hf())`."""
        return getattr(import_hf(), self._hf_name)(self._each(methodcaller("to_hf")))

    @property
    def column_names(self) -> dict[str, Any]:
        """Each split's columns, as in `splits.column_names["train"]`."""
        return self._each(attrgetter("column_names"))

    @property
    def num_columns(self) -> dict[str, Any]:
        """Each split's number of columns, as in `splits.num_columns["train"]`."""
        return self._each(attrgetter("num_columns"))

    def cast(self, features: Any) -> Self:
        """Convert all columns of each split, as in `splits.cast(Features({"text": Value("large_string")}))`."""
        return self._all("cast", features)

    def cast_column(self, column: str, feature: Any) -> Self:
        """Convert one column of each split, as in `splits.cast_column("audio", Audio(sampling_rate=16000))`."""
        return self._all("cast_column", column, feature)

    def remove_columns(self, column_names: str | Sequence[str]) -> Self:
        """Drop columns from each split, as in `splits.remove_columns("url")`."""
        return self._all("remove_columns", column_names)

    def select_columns(self, column_names: str | Sequence[str]) -> Self:
        """Keep only these columns in each split, as in `splits.select_columns(["text", "label"])`."""
        return self._all("select_columns", column_names)

    def rename_column(self, original_column_name: str, new_column_name: str) -> Self:
        """Rename a column in each split, as in `splits.rename_column("label", "labels")`."""
        return self._all("rename_column", original_column_name, new_column_name)

    def rename_columns(self, column_mapping: Mapping[str, str]) -> Self:
        """Rename several columns in each split, as in `splits.rename_columns({"sentence": "text"})`."""
        return self._all("rename_columns", column_mapping)

    @abstractmethod
    def _empty(self) -> Any:
        """Return a dict for results. It is of parmap's own class, since a user's subclass may need arguments."""

    def _splits(self) -> dict[str, D]:
        wanted = self._split_class._hf_name
        for name, split in self.items():
            if not issubclass(type(split), self._split_class):
                hint = f" Convert it with {wanted}.from_hf()." if is_hf(split, wanted) else ""
                raise TypeError(f"The split {name!r} must be parmap's {wanted}, not {type(split).__name__}.{hint}")
        return dict(self)

    def _each(self, get: Callable[[D], T]) -> dict[str, T]:
        return {name: get(split) for name, split in self._splits().items()}

    def _named(self, change: Callable[[str, D], Any]) -> Self:
        result: Self = self._empty()
        for name, split in self._splits().items():
            try:
                result[name] = change(name, split)
            except Exception as error:
                add_note(error, f"This was in the split {name!r}.")
                raise
        return result

    def _all(self, method: str, /, *arguments: Any, **keywords: Any) -> Self:
        return self._named(lambda _, split: getattr(split, method)(*arguments, **keywords))

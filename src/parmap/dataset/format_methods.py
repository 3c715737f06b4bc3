"""The methods of `Dataset` and `DatasetDict` that choose how rows are shown. The stored rows never change."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self

from parmap.contexts import contextmanager
from parmap.dataset.base import DatasetBase
from parmap.dataset.ops.columns import existing
from parmap.table.formatting import Format


class FormatMethods(ABC):
    _copy: Callable[[], Self]

    @abstractmethod
    def _for_each(self, change: Callable[[DatasetBase], object]) -> None:
        """Call `change` with the dataset, or with each split."""

    def set_format(
        self,
        type: str | None = None,
        columns: str | Sequence[str] | None = None,
        output_all_columns: bool = False,
        **format_kwargs: Any,
    ) -> None:
        """Show rows as `"numpy"`, `"torch"`, `"pandas"`, `"polars"`, `"arrow"`, or Python values (None), from now on.

        Only `columns` are shown; with `output_all_columns` the others come too, as Python values. Other keywords go to
        `numpy.array` or `torch.tensor`. In a `DatasetDict`, this and the other methods for formats act on each split.

        >>> ds.set_format("torch", columns=["input_ids", "label"])
        """
        format_kwargs.update(format_kwargs.pop("format_kwargs", {}))

        def change(dataset: DatasetBase) -> None:
            names = None if columns is None else existing(columns, dataset._names())
            dataset._format = Format(type, names, output_all_columns, format_kwargs)

        self._for_each(change)

    def with_format(
        self,
        type: str | None = None,
        columns: str | Sequence[str] | None = None,
        output_all_columns: bool = False,
        **format_kwargs: Any,
    ) -> Self:
        """Like `set_format`, but return a new dataset and leave this one as it is.

        >>> ds.with_format("numpy")[:8]["label"]
        """
        dataset = self._copy()
        dataset.set_format(type, columns, output_all_columns, **format_kwargs)
        return dataset

    def reset_format(self) -> None:
        """Go back to Python values for all columns, with no transform.

        >>> ds.reset_format()
        """
        self.set_format()

    @contextmanager
    def formatted_as(
        self,
        type: str | None = None,
        columns: str | Sequence[str] | None = None,
        output_all_columns: bool = False,
        **format_kwargs: Any,
    ) -> Iterator[None]:
        """Like `set_format`, for the length of a `with` block.

        >>> with ds.formatted_as("pandas"):
        ...     frame = ds[:10]
        """
        with ExitStack() as stack:
            self._for_each(lambda dataset: stack.callback(setattr, dataset, "_format", dataset._format))
            self.set_format(type, columns, output_all_columns, **format_kwargs)
            yield

    def set_transform(
        self,
        transform: Callable[[dict[str, Any]], Any],
        columns: str | Sequence[str] | None = None,
        output_all_columns: bool = False,
    ) -> None:
        """Pass each batch that is read through `transform`, in place of a format. One row is a batch of one.

        The work is done at each read and only for the rows read, so batches that a sampler skips cost nothing.

        >>> ds.set_transform(lambda batch: tokenizer(batch["text"], padding=True, return_tensors="pt"))
        """
        self.set_format("custom", columns, output_all_columns, transform=transform)

    def with_transform(
        self,
        transform: Callable[[dict[str, Any]], Any],
        columns: str | Sequence[str] | None = None,
        output_all_columns: bool = False,
    ) -> Self:
        """Like `set_transform`, but return a new dataset and leave this one as it is.

        >>> augmented = ds.with_transform(add_noise)
        """
        return self.with_format("custom", columns, output_all_columns, transform=transform)

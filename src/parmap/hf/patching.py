"""What it takes to stand in for HF's own `map` and `filter`: which calls we can do exactly, and HF's kind of result.

`dataset` is HF's here, and `given` are the arguments of the call by name.
"""

import copy
import glob
import os
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from parmap.hf.convert import bare_hf_dataset, import_hf
from parmap.table.table import Table
from parmap.transform.access import row_access

TESTED_VERSIONS = ("5.2",)
"""Of `datasets`."""

# HF and parmap read and write the values of these features alike. Audio, for one, has another decoder in each.
_ALIKE = frozenset({"Value", "List", "LargeList", "ClassLabel", "Json", "Image"})
_PROBED_ROWS = 1000


def why_inexact(dataset: Any, given: Mapping[str, Any]) -> str | None:
    """Return why only HF's method gives what this call expects, if that is so."""
    datasets = import_hf()
    if ".".join(datasets.__version__.split(".")[:2]) not in TESTED_VERSIONS:
        return f"parmap is tested with datasets {', '.join(TESTED_VERSIONS)}, and this is {datasets.__version__}"
    if type(dataset) is not datasets.Dataset:
        return f"{type(dataset).__name__} is not HF's own class"
    if dataset.list_indexes():
        return "the dataset has a search index"
    if given.get("disable_nullable"):
        return "parmap has no disable_nullable"
    if dataset.format["type"] not in (None, "numpy", "torch", "pandas", "arrow", "custom"):
        return f"the dataset has the format {dataset.format['type']!r}"
    features, declared = dataset.features, given.get("features") or {}
    touched = [features[name] for name in _columns_read(dataset, given) if name in features]
    touched += [feature for name, feature in declared.items() if feature != features.get(name)]
    described = datasets.Features(dict(enumerate(touched))).to_dict()
    if kind := next((kind for kind in _kinds(described) if kind not in _ALIKE), None):
        return f"the function may use a column of the feature {kind}"
    return None


def _columns_read(dataset: Any, given: Mapping[str, Any]) -> list[str]:
    if names := given.get("input_columns"):
        return [names] if isinstance(names, str) else list(names)
    access = row_access(given.get("function")) if dataset.format["type"] is None else None
    return list(dataset.column_names if access is None else access.reads)


def _kinds(described: object) -> Iterator[str]:
    """Yield the class of each feature in the result of `Features.to_dict`, but for media that are not decoded."""
    if isinstance(described, dict):
        if isinstance(kind := described.get("_type"), str) and described.get("decode") is not False:
            yield kind
        for part in described.values():
            yield from _kinds(part)


def has_cache_file(given: Mapping[str, Any]) -> bool:
    """Tell whether HF would load the files that `cache_file_name` names, whatever function made them."""
    name, loads = given.get("cache_file_name"), given.get("load_from_cache_file")
    if name is None or not (import_hf().is_caching_enabled() if loads is None else loads):
        return False
    stem, extension = os.path.splitext(name)
    return bool(glob.glob(f"{glob.escape(stem)}*{extension}"))


def fits_as_hf(table: Table, name: str, old: Any) -> bool:
    """Tell whether HF would cast an overwritten column back to its old feature. It decides by the first rows."""
    try:
        cast_as_hf(old, table.to_arrow(range(min(len(table), _PROBED_ROWS)), [name]), 0)
    except (pa.ArrowException, TypeError, ValueError):
        return False
    return True


def cast_as_hf(feature: Any, rows: Any, _start: int) -> list[Any]:
    from datasets.table import cast_array_to_feature

    return [cast_array_to_feature(rows[0], feature, allow_primitive_to_str=False, allow_decimal_to_str=False)]


def hf_result(dataset: Any, table: Table | None, *, is_filter: bool, fingerprint: str | None) -> Any:
    """Return what HF's method returns for these rows. None stands for the rows that `dataset` has."""
    from datasets.arrow_dataset import transmit_format

    if table is None:
        return copy.deepcopy(dataset)
    info = dataset.info.copy()
    info.features = dataset.features if is_filter else import_hf().Features.from_dict(table.features.to_dict())
    result = bare_hf_dataset(table, info, dataset.split, flat=not is_filter)
    if fingerprint is None:
        from datasets.fingerprint import Hasher

        # The input's stands for its format too.
        fingerprint = Hasher.hash([dataset._fingerprint, result._fingerprint])
    result._fingerprint = fingerprint
    return transmit_format(lambda _: result)(dataset)

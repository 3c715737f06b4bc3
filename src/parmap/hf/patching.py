"""What it takes to stand in for HF's own `map` and `filter`: which calls we can do exactly, and HF's kind of result.

`dataset` is HF's here, and `given` are the arguments of the call by name.
"""

import copy
import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from parmap.hf.convert import bare_hf_dataset, import_hf
from parmap.hf.handover import as_hf
from parmap.table.features import Features, LargeList, List, arrow_type, as_feature, feature_to_dict
from parmap.table.table import Table
from parmap.transform.access import row_access

_OLDEST, _TOO_NEW = (3, 6), (6, 0)

# HF and parmap read and write the values of these features alike. Audio, for one, has another decoder in each.
_ALIKE = frozenset({"Value", "List", "LargeList", "ClassLabel", "Json", "Image"})
_PROBED_ROWS = 1000


def hf_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", import_hf().__version__)[:2]))


def why_inexact(dataset: Any, given: Mapping[str, Any]) -> str | None:
    """Return why only HF's method gives what this call expects, if that is so."""
    datasets = import_hf()
    if not _OLDEST <= hf_version() < _TOO_NEW:
        return f"parmap works inside datasets 3.6 to 5, and this is {datasets.__version__}"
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
    described = feature_to_dict(dict(enumerate(touched)))
    if kind := next((kind for kind in _kinds(described) if kind not in _ALIKE), None):
        return f"the function may use a column of the feature {kind}"
    return None


def _columns_read(dataset: Any, given: Mapping[str, Any]) -> list[str]:
    if names := given.get("input_columns"):
        return [names] if isinstance(names, str) else list(names)
    access = row_access(given.get("function")) if dataset.format["type"] is None else None
    return list(dataset.column_names if access is None else access.reads)


def _kinds(described: object) -> Iterator[str]:
    """Yield the class of each feature in the result of `feature_to_dict`, but for media that are not decoded."""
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


def as_inferred(feature: Any) -> Any:
    """Return the feature that HF finds for new values of this one. Older versions of pyarrow sort a dict's keys."""
    if isinstance(feature, List | LargeList):
        return replace(feature, feature=as_inferred(feature.feature))
    if isinstance(feature, dict):
        return {key.name: as_inferred(feature[key.name]) for key in pa.infer_type([dict.fromkeys(feature)])}
    return feature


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


def hf_result(dataset: Any, table: Table | None, given: Mapping[str, Any], *, is_filter: bool) -> Any:
    """Return what HF's method returns for these rows. None stands for the rows that `dataset` has."""
    from datasets.arrow_dataset import transmit_format

    if table is None:
        return copy.deepcopy(dataset)
    info = dataset.info.copy()
    info.features = dataset.features if is_filter else _result_features(table.features, dataset, given)
    result = bare_hf_dataset(table, info, dataset.split, flat=not is_filter)
    if (fingerprint := given.get("new_fingerprint")) is None:
        from datasets.fingerprint import Hasher

        # The input's stands for its format too.
        fingerprint = Hasher.hash([dataset._fingerprint, result._fingerprint])
    result._fingerprint = fingerprint
    return transmit_format(lambda _: result)(dataset)


def _is_same(theirs: Any, ours: Any) -> bool:
    # Equality overlooks the order of a dict's keys.
    return bool(as_feature(theirs) == ours and arrow_type(as_feature(theirs)) == arrow_type(ours))


def _result_features(ours: Features, dataset: Any, given: Mapping[str, Any]) -> Any:
    """Keep HF's own objects where they fit. Those of version 3 say more than ours, such as `Audio(mono=False)`."""
    declared = given.get("features") or {}
    theirs = import_hf().Features({**dataset.features, **as_hf(dict(declared))})
    kept = {name: theirs[name] for name in ours if name in theirs and _is_same(theirs[name], ours[name])}
    new = Features({name: feature for name, feature in ours.items() if name not in kept})._as_hf()
    return import_hf().Features({name: (kept if name in kept else new)[name] for name in ours}).copy()

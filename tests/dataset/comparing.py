"""Checks that what parmap gives is what Hugging Face datasets gives."""

import math
import sys
from collections.abc import Mapping

import datasets
import numpy as np

import parmap

COLUMNS = {
    "id": list(range(12)),
    "text": ["b", "a", "c", "a", "é", "b", "", "d", "a", "c", "b", "a"],
    "score": [0.5, None, 2.0, -1.0, 0.5, 3.25, None, 0.0, 1.5, 2.0, 7.0, 0.25],
    "group": [0, 1, 2, 0, 1, 2, 0, 1, 0, 0, 2, 1],
    "tokens": [[1, 2], [], [3], [4, 5, 6], [7], [8, 9], None, [1], [2], [3, 4], [5], [6]],
    # The keys are in the order to which older versions of pyarrow sort them for HF.
    "meta": [{"inner": {"tag": f"t{n % 3}"}, "n": n} for n in range(11)] + [None],
}


def both(columns=COLUMNS, features=None):
    """The same rows in each library. `features` builds them from a library's own classes."""
    return [
        library.Dataset.from_dict(columns, features=features and library.Features(features(library)))
        for library in (parmap, datasets)
    ]


def assert_same(ours, theirs):
    assert type(ours).__module__.startswith("parmap.")
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        for name in theirs:
            assert_same(ours[name], theirs[name])
        return
    assert ours.column_names == theirs.column_names
    assert ours.features.to_dict() == described_features(theirs.features)
    assert len(ours) == len(theirs)
    assert ours.to_list() == theirs.to_list()


def described_features(theirs):
    """HF's own description. That of version 3, which has other words for lists, is translated."""
    return theirs.to_dict() if hasattr(datasets, "List") else parmap.Features.from_dict(theirs.to_dict()).to_dict()


def described(value):
    """A form of a formatted value that is equal only for equal types, dtypes, shapes and values."""
    torch = sys.modules.get("torch")
    if isinstance(value, Mapping):
        return [(name, described(item)) for name, item in value.items()]
    if isinstance(value, list):
        return [described(item) for item in value]
    if torch is not None and isinstance(value, torch.Tensor):
        return "tensor", str(value.dtype), tuple(value.shape), described(value.tolist())
    if isinstance(value, np.ndarray | np.generic):
        items = list(value) if value.dtype == object and value.ndim else value.tolist()
        return type(value).__name__, str(value.dtype), value.shape, described(items)
    return "nan" if isinstance(value, float) and math.isnan(value) else value

"""What all classes of features have in common."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import pyarrow as pa

from parmap.errors import SchemaError
from parmap.table.features.disguise import BorrowsFromHf, blank


class FeatureType(BorrowsFromHf):
    """Equal to the feature of Hugging Face `datasets` that has the same name and settings."""

    # Converting values is built on these classes, so `parmap.table` hands them the two functions that they offer.
    _encode_values: ClassVar[Callable[[Iterable[Any], Any, str], list[Any]]]
    _decode_values: ClassVar[Callable[[Iterable[Any], Any], list[Any]]]

    @property
    def decode(self) -> bool:
        """Whether reading changes a stored value, as in `Value("int8").decode is False`."""
        return False

    @decode.setter
    def decode(self, value: bool) -> None:
        """HF's `IterableDataset.decode` sets this on every feature that has it."""

    def _as_hf(self) -> Any:
        return hf_features({"column": self})["column"]

    def __call__(self) -> pa.DataType:
        return self._as_hf()()

    def __deepcopy__(self, memo: Any) -> Any:
        # `ds.features` makes one at each read, and the default is slow beside `__getattr__`.
        twin = blank(type(self))
        vars(twin).update({name: copy.deepcopy(value, memo) for name, value in vars(self).items()})
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return blank, (type(self),), vars(self)

    def __eq__(self, other: object) -> bool:
        if type(other) is type(self):
            return self is other or vars(self) == vars(other)
        if isinstance(other, FeatureType) or not (is_described(other) or (type(other) is list and other)):
            return NotImplemented
        return bool(feature_to_dict(self) == feature_to_dict(other))

    __hash__ = None  # type: ignore[assignment]

    def encode_example(self, value: Any) -> Any:
        """Return a value as it is stored: `ClassLabel(names=["neg", "pos"]).encode_example("pos") == 1`."""
        return FeatureType._encode_values([value], self, self._type)[0]

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> Any:
        """Return a stored value as it is read: `Image().decode_example({"path": "cat.png", "bytes": None}).size`."""
        if token_per_repo_id and self.decode:
            return self._as_hf().decode_example(value, token_per_repo_id)
        return FeatureType._decode_values([value], self)[0]


def feature_to_dict(feature: Any) -> Any:
    """Describe a feature, ours or HF's, as HF does in its files: by its class and the settings that are not default."""
    if isinstance(feature, Mapping):
        return {name: feature_to_dict(inner) for name, inner in feature.items()}
    if isinstance(feature, list | tuple):
        return {"feature": feature_to_dict(feature[0]), "_type": "List"}
    if "_description" in vars(feature):  # a `Foreign`
        return copy.deepcopy(feature._description)
    described = {}
    for setting in dataclasses.fields(feature):
        value = getattr(feature, setting.name)
        if setting.name == "feature":
            described["feature"] = feature_to_dict(value)
        elif setting.name != "_type" and value is not None and value != setting.default:
            described[setting.name] = list(value) if setting.name == "names" else copy.copy(value)
    if feature._type != "Sequence":
        return {**described, "_type": feature._type}
    # Only datasets 3 has such objects. Around a dict, one stands for a dict of lists.
    if isinstance(feature.feature, Mapping):
        return {name: {**described, "feature": it, "_type": "List"} for name, it in described["feature"].items()}
    return {**described, "_type": "List"}


def portable_dict(feature: Any) -> Any:
    """Like `feature_to_dict`, in words that every version of HF reads. Version 3 has two others for `List`."""
    if isinstance(feature, Mapping):
        return {name: portable_dict(inner) for name, inner in feature.items()}
    described = feature_to_dict(feature)
    if feature._type in ("List", "LargeList"):
        inner = described["feature"] = portable_dict(feature.feature)
        of_dicts = isinstance(feature.feature, Mapping)
        if feature._type == "List" and (of_dicts or type(inner) is list) and described.keys() == {"feature", "_type"}:
            return [inner]
        if feature._type == "List" and not of_dicts:
            described["_type"] = "Sequence"
    return described


def hf_features(features: Mapping[str, Any]) -> Any:
    """Return the `Features` of the installed HF for these of ours."""
    import datasets

    converted = datasets.Features()
    for name, feature in features.items():
        try:
            converted.update(datasets.Features.from_dict({name: portable_dict(feature)}))
        except ValueError as error:
            raise SchemaError(
                f"Column {name!r} is {feature!r}, which datasets {datasets.__version__} does not have. "
                "Upgrade datasets, or cast the column to another feature."
            ) from error
    return converted


def is_described(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "_type")

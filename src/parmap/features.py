"""The column types, where scripts written for Hugging Face `datasets` look for them: `datasets.features.Audio`."""

from typing import TYPE_CHECKING

from parmap.hf.handover import module_attribute
from parmap.table.features import (
    Array2D,
    Array3D,
    Array4D,
    Array5D,
    Audio,
    ClassLabel,
    Features,
    Image,
    Json,
    LargeList,
    List,
    Sequence,
    Value,
)

__all__ = [
    "Array2D",
    "Array3D",
    "Array4D",
    "Array5D",
    "Audio",
    "ClassLabel",
    "Features",
    "Image",
    "Json",
    "LargeList",
    "List",
    "Sequence",
    "Value",
]

if not TYPE_CHECKING:
    __path__ = []  # HF's is a package, and scripts import from `datasets.features.features`.

    def __getattr__(name: str) -> object:
        return module_attribute(__name__, name)

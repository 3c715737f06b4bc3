"""The column types, where scripts written for Hugging Face `datasets` look for them: `datasets.features.Audio`."""

import sys
from typing import TYPE_CHECKING

from parmap.hf.missing import missing_top_level
from parmap.table.features import Audio, ClassLabel, Features, Image, Json, LargeList, List, Sequence, Value

__all__ = ["Audio", "ClassLabel", "Features", "Image", "Json", "LargeList", "List", "Sequence", "Value"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise missing_top_level(name, sys._getframe().f_back, __name__)

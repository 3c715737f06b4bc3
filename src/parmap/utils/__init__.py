"""The switches that scripts written for Hugging Face `datasets` reach through `datasets.utils`."""

from parmap.config import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from parmap.hf.handover import module_attribute
from parmap.utils import logging
from parmap.utils.logging import disable_progress_bar, enable_progress_bar, is_progress_bar_enabled

__all__ = [
    "are_progress_bars_disabled",
    "disable_progress_bar",
    "disable_progress_bars",
    "enable_progress_bar",
    "enable_progress_bars",
    "is_progress_bar_enabled",
    "logging",
]


def __getattr__(name: str) -> object:
    return module_attribute(__name__, name)

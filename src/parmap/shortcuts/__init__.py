"""Faster ways to the same rows. Without this folder only the speed would change.

This module is the one way in. `find_shortcut` stands in for a function's calls, and `find_call_shortcut` works inside
them. Each may always answer None, and what they find may leave any row or call to the plain way.
"""

import sys
from collections.abc import Callable, Mapping

from parmap.execution.interface.shortcut import CallShortcut
from parmap.introspect import Findings, walk
from parmap.shortcuts.formula.reading import Formula, read_formula
from parmap.shortcuts.formula.shortcut import FormulaShortcut
from parmap.shortcuts.formula.texts import METHODS
from parmap.shortcuts.tokenizer.shortcut import TokenizerShortcut
from parmap.table.codecs.media import has_media
from parmap.table.features import Features
from parmap.transform.chunks import ColumnReader
from parmap.transform.mapper import Shortcut
from parmap.transform.spec import MapConfig

__all__ = ["find_call_shortcut", "find_shortcut", "is_cheap"]

_LONG = 512


def find_shortcut(config: MapConfig, source: ColumnReader) -> Shortcut | None:
    """Return a way to compute a map or filter without calling its function, or None."""
    formula = _formula(config)
    return None if formula is None else FormulaShortcut(formula, config.spec, source)


def is_cheap(config: MapConfig, features: Features, row_bytes: Callable[[], float]) -> bool:
    """Tell whether the function is a formula that costs little, even for rows that turn out to need real calls.

    `row_bytes` estimates the text that it reads of a row.
    """
    if (formula := _formula(config)) is None:
        return False
    # A method such as `split` takes far longer over a document than a hash does.
    if any(step.name == "LOAD_ATTR" and step.argument in METHODS for step in formula.program) and row_bytes() > _LONG:
        return False
    return formula.reaches_only_data() and not any(has_media(features[it]) for it in formula.columns & features.keys())


def _formula(config: MapConfig) -> Formula | None:
    # Only a real call can be timed, or tell which columns it set.
    needs_calls = config.timeout is not None or config.is_incremental or not config.format.is_plain
    return None if needs_calls else read_formula(config.spec)


def find_call_shortcut(
    roots: Mapping[str, object], findings: Findings | None, text_size: Callable[[], float]
) -> CallShortcut | None:
    """Return a way to speed up the tokenizers that the user's objects reach, or None.

    `text_size` estimates the bytes of text that each worker will get, and gives 0 if that is not known.
    """
    if findings is None and ("transformers" in sys.modules or any(name.startswith("setup") for name in roots)):
        findings = walk(roots)
    if findings is None or "transformers" not in findings.packages | findings.names:
        return None
    return TokenizerShortcut(roots, text_size())

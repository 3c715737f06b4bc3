"""Faster ways to the same rows. Without this folder only the speed would change.

`find_shortcut` is the one way in. It may always answer None, and so may each step of the shortcut that it finds.
"""

from parmap.shortcuts.formula.reading import read_formula
from parmap.shortcuts.formula.shortcut import FormulaShortcut
from parmap.transform.chunks import ColumnReader
from parmap.transform.mapper import Shortcut
from parmap.transform.spec import MapConfig

__all__ = ["find_shortcut"]


def find_shortcut(config: MapConfig, source: ColumnReader) -> Shortcut | None:
    """Return a way to compute a map or filter without calling its function, or None."""
    # Only a real call can be timed.
    formula = read_formula(config.spec) if config.format.is_plain and config.timeout is None else None
    return None if formula is None else FormulaShortcut(formula, config.spec, source)

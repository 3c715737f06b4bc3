"""Cells as the features that the user declared."""

import pyarrow as pa
import pyarrow.compute as pc

from parmap.formats.csv.options import CsvOptions
from parmap.formats.csv.values import Column, Form
from parmap.table.features import Feature, Value


def holds_fractions(feature: Feature) -> bool:
    return isinstance(feature, Value) and (
        pa.types.is_floating(feature.pa_type) or pa.types.is_decimal(feature.pa_type)
    )


def has_decimal_comma(forms: Form, elsewhere: Form) -> bool:
    """For a chunk between semicolons. Where it has only the likes of 1.234 or 1,234, the column's other cells tell."""
    evidence = forms if forms & (Form.COMMA | Form.POINT | Form.TEXT) else elsewhere
    return Form.COMMA in evidence and not evidence & (Form.POINT | Form.TEXT)


def prepare(column: Column, feature: Feature, options: CsvOptions, comma: bool) -> pa.Array:
    """Respell the cells, so that a cast from text to the feature gives their meaning. `comma` is decimal."""
    if not isinstance(feature, Value):
        return column.text
    type = feature.pa_type
    if pa.types.is_boolean(type):
        spelled = options.true_values or options.false_values
        return column.booleans() if spelled and Form.BOOL in column.forms() else column.trimmed()
    if pa.types.is_integer(type):
        # pandas writes 1.0 in a column of integers that has a gap.
        return pc.replace_substring_regex(column.spelled_plainly(), r"^(-?\d+)\.0$", r"\1")
    if holds_fractions(feature):
        return column.spelled_plainly(comma)
    return column.trimmed() if pa.types.is_temporal(type) else column.text

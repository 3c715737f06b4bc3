"""Cells as the features that the user declared."""

import pyarrow as pa
import pyarrow.compute as pc

from parmap.formats.csv.options import CsvOptions
from parmap.formats.csv.values import Column, Form
from parmap.table.features import Feature, Value


def prepare(column: Column, feature: Feature, options: CsvOptions, sep: bytes) -> pa.Array:
    """Respell the cells, so that a cast from text to the feature gives their meaning."""
    if not isinstance(feature, Value):
        return column.text
    type = feature.pa_type
    if pa.types.is_boolean(type):
        spelled = options.true_values or options.false_values
        return column.booleans() if spelled and Form.BOOL in column.forms() else column.trimmed()
    if pa.types.is_integer(type):
        # pandas writes 1.0 in a column of integers that has a gap.
        return pc.replace_substring_regex(column.spelled_plainly(), r"^(-?\d+)\.0$", r"\1")
    if pa.types.is_floating(type) or pa.types.is_decimal(type):
        forms = column.forms() if sep == b";" else Form(0)
        return column.spelled_plainly(comma=Form.COMMA in forms and not forms & (Form.POINT | Form.TEXT))
    return column.trimmed() if pa.types.is_temporal(type) else column.text

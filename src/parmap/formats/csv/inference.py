"""From the forms that a table's columns show to their types. All here is a function of those facts alone."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from parmap.formats.csv.values import ColumnType, Form

_POINTS = Form.POINT | Form.POINT_OR_GROUP
_COMMAS = Form.COMMA | Form.COMMA_OR_GROUP
_FRACTIONS = Form.FLOAT | _POINTS | _COMMAS

_EITHER_MARK = 'Pass decimal="," or decimal=".", and thousands= if digits are grouped.'


class MarkContext(NamedTuple):
    """What, beside a column's own cells, bears on the meaning of a comma or a point."""

    sep: bytes
    sep_was_given: bool
    has_decimal_commas: bool = False
    has_decimal_points: bool = False

    def with_evidence(self, forms: Mapping[str, Form]) -> "MarkContext":
        marks = [column & (Form.POINT | Form.COMMA) for column in forms.values() if Form.TEXT not in column]
        return self._replace(has_decimal_commas=Form.COMMA in marks, has_decimal_points=Form.POINT in marks)


class Decision(NamedTuple):
    type: ColumnType | None
    """None if the column is ambiguous."""
    doubt: Form = Form(0)
    """The form of the cells that `message` is about. With a type, the message is a warning."""
    message: str = ""


@lru_cache(maxsize=1024)
def decide(forms: Form, setting: MarkContext) -> Decision:
    numeric = forms & (Form.INT | _FRACTIONS | Form.GROUPED)
    if Form.TEXT in forms or (Form.BOOL in forms and numeric):
        return Decision(ColumnType.TEXT)
    if Form.BOOL in forms:
        return Decision(ColumnType.BOOL)
    if not numeric:
        return Decision(ColumnType.TEXT if Form.NA_WORD in forms else ColumnType.EMPTY)
    if Form.GROUPED in forms or (forms & _COMMAS and Form.POINT in forms):
        return _stays_text(Form.GROUPED if Form.GROUPED in forms else forms & _COMMAS)
    if not forms & _FRACTIONS:
        return Decision(_integers(forms))
    if Form.PAST_FLOAT in forms:
        return Decision(ColumnType.TEXT)
    if forms & _COMMAS:
        return _with_commas(forms, setting)
    european = setting.has_decimal_commas or not (setting.has_decimal_points or setting.sep_was_given)
    if forms & _POINTS == Form.POINT_OR_GROUP and setting.sep == b";" and european:
        return Decision(None, Form.POINT_OR_GROUP, f"may have a decimal point or grouped digits. {_EITHER_MARK}")
    return Decision(ColumnType.FLOAT)


def has_decimal_comma(forms: Form, elsewhere: Form) -> bool:
    """For a chunk of declared numbers. Where it has only the likes of 1.234 or 1,234, the column's other cells tell."""
    evidence = forms if forms & (Form.COMMA | Form.POINT | Form.TEXT) else elsewhere
    return Form.COMMA in evidence and not evidence & (Form.POINT | Form.TEXT)


def _integers(forms: Form) -> ColumnType:
    if Form.PAST_INT64 in forms:
        return ColumnType.TEXT if Form.NEGATIVE in forms else ColumnType.UINT
    return ColumnType.LARGE_INT if Form.PAST_FLOAT in forms else ColumnType.INT


def _with_commas(forms: Form, setting: MarkContext) -> Decision:
    """Semicolons separate fields where commas are decimal. Elsewhere 8,20 is as likely two labels."""
    if setting.sep == b";":
        if Form.COMMA in forms or (setting.has_decimal_commas and not setting.has_decimal_points):
            return Decision(ColumnType.COMMA_FLOAT)
        return Decision(None, Form.COMMA_OR_GROUP, f"may have a decimal comma or grouped digits. {_EITHER_MARK}")
    if setting.sep_was_given or setting.sep == b",":
        return _stays_text(forms & _COMMAS)
    advice = 'Pass decimal="," or thousands="," to read numbers, or decimal="." to keep the text.'
    return Decision(None, forms & _COMMAS, f"may be a number or a list of numbers. {advice}")


def _stays_text(doubt: Form) -> Decision:
    advice = 'Pass decimal="," or thousands= to read numbers, or decimal="." to keep the text without this warning.'
    return Decision(ColumnType.TEXT, doubt, f"may be a number, but the column was read as text. {advice}")

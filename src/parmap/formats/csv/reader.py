"""CSV: types that are settled before any row is converted.

"1.50" cannot be had back from 1.5, so a column's type must be known from the start. The first rows suggest the types,
and each chunk is checked against them. If one differs, a load surveys all rows and starts over.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

from parmap.alerts import warn
from parmap.errors import DataFileError
from parmap.files import DataFile
from parmap.files.opening import FIRST_READ
from parmap.formats.base import (
    BLOCK_BYTES,
    PART_BYTES,
    Block,
    ByteRanges,
    Columns,
    Facts,
    FileFormat,
    Mapper,
    NeedsSurveyError,
)
from parmap.formats.chunks import Chunk, FileLine, Lines
from parmap.formats.csv.declared import as_declared, holds_bytes, holds_fractions, holds_text
from parmap.formats.csv.inference import Decision, MarkContext, decide, has_decimal_comma
from parmap.formats.csv.layout import ROW_NAMES, CsvLayout, layout_of
from parmap.formats.csv.options import parse_options
from parmap.formats.csv.parsing import ParsedChunk, parse_block
from parmap.formats.csv.values import NO_FORM, ColumnType, Form, TextColumn
from parmap.formats.pieces import strings, to_pieces
from parmap.formats.textfiles import open_text, plain_head, was_misread
from parmap.table.features import Features, Json

_SPELLING = ", or say how its cells are spelled with decimal=, thousands=, na_values= or true_values="
_SAMPLE_FILES = 16
_BYTES_FOR_A_COLUMN = 128 << 10
_MARKS = Form.COMMA | Form.POINT | Form.POINT_OR_GROUP | Form.TEXT
_NAMES = {ColumnType.BOOL: "booleans", ColumnType.TEXT: "text"}


@dataclass(frozen=True)
class _Plan:
    first: DataFile | None = None
    names: tuple[str, ...] = ()
    setting: MarkContext = MarkContext(b",", False)  # noqa: RUF009
    forms: dict[str, Form] = field(default_factory=dict)
    streaming: bool = False
    chunk_bytes: int = 0
    is_surveyed: bool = False

    def announce(self, notes: Iterable[str]) -> None:
        """Give each warning once, however many blocks have cause for it."""
        for note in notes:
            if note not in self._announced:
                self._announced.add(note)
                warn(note)

    @cached_property
    def _announced(self) -> set[str]:
        return set()

    @cached_property
    def text_seen(self) -> set[str]:
        """The columns in which this process has read a cell that can only be text."""
        return set()

    @cached_property
    def comma_note(self) -> str:
        """The text is the same for every chunk and worker, so that the user gets it once."""
        names = [name for name, forms in self.forms.items() if Form.COMMA in forms and Form.TEXT not in forms]
        return (
            f"Loading {self.first and self.first.name}, numbers such as 1,5 were read with a decimal comma"
            + (f", as in the column {names[0]!r}" if names else "")
            + '. Pass decimal="," to confirm that, with thousands= if digits are grouped, or decimal="." to keep text.'
        )


class CsvFormat(FileFormat):
    def __init__(self, features: Features | None, **keywords: Any) -> None:
        has_text = any(map(holds_text, (features or {}).values()))
        self._options = replace(parse_options(keywords), declared=tuple(features or ()), declares_text=has_text)
        self.skips_much = self._options.nrows is not None
        super().__init__(features, self._options)

    def blocks(self, files: Sequence[DataFile]) -> Sequence[Block]:
        plan, sample = self._sampled(files, 4 * BLOCK_BYTES)
        self._report_doubts(plan, sample)
        return ByteRanges(files, BLOCK_BYTES, self._can_cut, replace(plan, streaming=True))

    def parts(self, files: Sequence[DataFile]) -> Sequence[Block]:
        plan, sample = self._sampled(files, FIRST_READ // 2)
        if self.features is None and any(decide(forms, plan.setting).doubt for forms in plan.forms.values()):
            raise NeedsSurveyError(f"The first rows of {sample[0].file.name} leave the type of a column open.")
        return self._parts(files, plan)

    def surveyed_parts(
        self, files: Sequence[DataFile], mapper: Mapper, known: Callable[[Block], Facts | None]
    ) -> Sequence[Block]:
        plan, _ = self._sampled(files, 0)
        parts = self._parts(files, plan)
        noted = [known(part) for part in parts]
        forms = _joined(plan.forms, (facts["forms"] for facts in noted if facts))
        for facts in filter(None, noted):
            unseen = facts["read_as"].keys() - facts["forms"].keys()
            # The file that made such a column text is gone. Parsing the part again gives its facts what they lack.
            if any(Form.TEXT not in forms.get(name, NO_FORM) for name in unseen):
                facts["is_stale"] = True
        unknown = [part for part, facts in zip(parts, noted, strict=True) if not facts or "is_stale" in facts]
        forms = _joined(forms, mapper(self._survey, unknown))
        plan = replace(plan, forms=forms, setting=plan.setting.with_evidence(forms), is_surveyed=True)
        self._report_doubts(plan, parts)
        return self._parts(files, plan)

    def read(self, block: Block, first_row: int = 0) -> Generator[Columns, None, None]:
        return self.read_part(block, first_row, {})

    def read_part(self, part: Block, first_row: int, facts: Facts) -> Generator[Columns, None, None]:
        plan, layout = part.context, layout_of(part.file, self._options)
        names = self._names(part.file, layout, plan)
        facts |= {"read_as": {name: self._read_as(name, plan) for name in names}, "forms": {}}
        plan.announce(() if part.start else layout.notes)
        chunks = self._cells(part, layout)
        # A block without rows still shows the columns.
        first = next(chunks, None) or ParsedChunk(Chunk(b"", FileLine(part.file)), layout, self._options)
        for cells in chain([first], chunks) if names else ():
            plan.announce(sorted(cells.notes))
            columns = {name: self._typed(name, plan, layout, cells, facts["forms"]) for name in names}
            yield to_pieces(columns, self.features, first_row, cells.place, advice=_SPELLING)
            first_row += len(columns[names[0]])

    def would_repeat(self, part: Block, facts: Facts) -> bool:
        plan, names = part.context, facts["read_as"].keys()
        if "is_stale" in facts or (self.features is None and not _goes_with(names, plan)):
            return False
        is_alike = all(self._read_as(name, plan) == how for name, how in facts["read_as"].items())
        if self.features is not None or plan.is_surveyed:
            return is_alike

        def follows(name: str) -> bool:
            known, own = plan.forms.get(name, NO_FORM), facts["forms"].get(name)
            before, now = decide(known, plan.setting), decide(known | (own or 0), plan.setting)
            return Form.TEXT in known or (own is not None and _may_follow(before, now, plan))

        # A survey reads only the new files, and may well end in the types that this part has.
        if not (is_alike and all(map(follows, names))):
            raise NeedsSurveyError(f"The first rows suggest other types than {part.file.name} was read with.")
        return True

    def _read_as(self, name: str, plan: _Plan) -> str:
        """Say all that the plan adds to a column's values."""
        known = plan.forms.get(name, NO_FORM)
        if self.features is not None:
            return str(int(known & _MARKS)) if holds_fractions(self.features[name]) else ""
        type = decide(known, plan.setting).type or ColumnType.TEXT
        return ColumnType.INT.name if type is ColumnType.LARGE_INT else type.name

    def reads_as_released(self, files: Sequence[DataFile]) -> bool:
        if any(holds_bytes(feature) or feature == Json(decode=False) for feature in (self.features or {}).values()):
            return False
        return not any(map(self._was_misread, files))

    def _was_misread(self, file: DataFile) -> bool:
        layout = layout_of(file, self._options)
        if not layout.is_as_released or was_misread(file, self._options.decoding):
            return True
        if not self.features:
            return False
        # With features, the first release dropped rows without content, and read "" as None.
        sep, quote = re.escape(layout.dialect.sep), re.escape(layout.dialect.quote)
        pattern = rb"[\r\n][ \t%s%s]+[\r\n]" % (sep, quote)
        if layout.quotes_empty_text and quote:
            pattern += rb"|[%s\r\n]%s[%s\r\n]" % (sep, quote * 2, sep)
        with open_text(Block(file), self._options.decoding, warns=False) as text:
            return any(re.search(pattern, b"\n%s\n" % chunk.data) for chunk in text.chunks(Lines()))

    def _cells(self, block: Block, layout: CsvLayout, quiet: bool = False) -> Iterator[ParsedChunk]:
        options = self._options
        if quiet and options.on_bad_lines == "warn":
            options = replace(options, on_bad_lines="skip")
        chunk_bytes = block.context.chunk_bytes if block.context else 0
        return parse_block(block, layout, options, chunk_bytes, warns=not quiet)

    def _parts(self, files: Sequence[DataFile], plan: _Plan) -> Sequence[Block]:
        # A chunk has a cost for each column, so a wide table needs large chunks.
        chunk_bytes = min(max(len(plan.names) * _BYTES_FOR_A_COLUMN, 2 * BLOCK_BYTES), 4 * PART_BYTES)
        plan = replace(plan, chunk_bytes=chunk_bytes)
        # Each worker scans the bytes before its part, which would multiply a download.
        return ByteRanges(files, max(PART_BYTES, chunk_bytes), lambda file: file.is_local and self._can_cut(file), plan)

    def _can_cut(self, file: DataFile) -> bool:
        if self._options.counts_rows or plain_head(file, self._options.decoding) is None:
            return False
        layout = layout_of(file, self._options)
        return layout.body_offset < FIRST_READ * 8 and layout.dialect.sep.isascii() and layout.above < 10_000

    def _names(self, file: DataFile, layout: CsvLayout, plan: _Plan) -> list[str]:
        """Choose the columns to read, and refuse a file that has little in common with the first."""
        names, wanted = list(layout.names), self._options.usecols
        if not names:
            return list(self.features or ())
        if wanted is not None:
            if missing := [key for key in wanted if key not in names and key not in range(len(names))]:
                raise DataFileError(f"{file.name} lacks {missing}, which usecols= names. It has {names}.")
            names = [name for index, name in enumerate(names) if name in wanted or index in wanted]
        if self.features is not None:
            if missing := sorted(self.features.keys() - set(names)):
                raise DataFileError(
                    f"{file.name} lacks {missing}, which features= names. It has {names}. "
                    "If the file has no header, pass column_names= too."
                )
            return list(self.features)
        if plan.first is not None and not _goes_with(names, plan):
            raise DataFileError(
                f"{file.name}, line 1: the columns are {names}, but {plan.first.name} has {list(plan.names)}. Load "
                "the files apart, keep their common columns with usecols=, or rename all with header=0 and names=."
            )
        return sorted(names, key=lambda name: name == ROW_NAMES and not layout.header[0]) if layout.header else names

    def _sampled(self, files: Sequence[DataFile], size: int) -> tuple[_Plan, list[Block]]:
        """Look at about `size` bytes, and at no more than the first chunk of a remote file."""
        plan, forms, sample = _Plan(), dict[str, Form](), list[Block]()
        for file in files:
            layout = layout_of(file, self._options)
            if not layout.names:
                continue
            if plan.first is None:
                setting = MarkContext(layout.dialect.sep, self._options.sep is not None)
                plan = _Plan(file, tuple(self._names(file, layout, plan)), setting)
            sample.append(Block(file))
            # Declared types leave only the decimal mark open, and only between semicolons.
            if self.features is not None and layout.dialect.sep != b";":
                break
            # A fault in these rows is raised when their turn comes.
            with suppress(DataFileError):
                for cells in self._cells(sample[-1], layout, quiet=True):
                    self._add_forms(cells, self._names(file, layout, plan), forms)
                    size = size - cells.size if file.is_local else 0
                    if size <= 0:
                        break
            if size <= 0 or len(sample) == _SAMPLE_FILES:
                break
        return replace(plan, forms=forms, setting=plan.setting.with_evidence(forms)), sample

    def _survey(self, block: Block) -> dict[str, Form]:
        layout, forms = layout_of(block.file, self._options), dict(block.context.forms)
        names = self._names(block.file, layout, block.context)
        for cells in self._cells(block, layout, quiet=True):
            self._add_forms(cells, names, forms)
        return forms

    def _add_forms(self, cells: ParsedChunk, names: Iterable[str], forms: dict[str, Form]) -> None:
        for name in names:
            if Form.TEXT not in (known := forms.get(name, NO_FORM)):
                forms[name] = known | TextColumn(cells.columns[name], name, self._options).forms()

    def _report_doubts(self, plan: _Plan, blocks: Sequence[Block]) -> None:
        for name, forms in plan.forms.items() if self.features is None else ():
            decision = decide(forms, plan.setting)
            if decision.doubt:
                examples = (example for block in blocks for example in self._examples(block, name, decision.doubt))
                message = f"{next(examples)} {decision.message}"
                if decision.type is None:
                    raise DataFileError(message)
                warn(message)

    def _examples(self, block: Block, name: str, form: Form) -> Iterator[str]:
        layout = layout_of(block.file, self._options)
        for cells in self._cells(block, layout, quiet=True) if name in layout.names else ():
            column = TextColumn(cells.columns[name], name, self._options)
            if column.forms() & form:
                yield _example(column, name, form, cells)

    def _typed(self, name: str, plan: _Plan, layout: CsvLayout, cells: ParsedChunk, seen: dict[str, int]) -> Any:
        """Convert a chunk's column, and add its forms to `seen` unless they can bear on nothing."""
        keeps_empty = layout.quotes_empty_text and self.features is not None and holds_text(self.features[name])
        column = TextColumn(cells.columns[name] if layout.names else strings([]), name, self._options, keeps_empty)
        known = plan.forms.get(name, NO_FORM)
        if self.features is not None:
            feature, comma = self.features[name], False
            if layout.dialect.sep == b";" and holds_fractions(feature):
                comma = has_decimal_comma(column.forms(), known)
                if comma:
                    _check_late_comma(column, name, plan, cells)
                    plan.announce([plan.comma_note])
            return as_declared(column, feature, self._options, comma)
        if Form.TEXT in known and (plan.streaming or name in plan.text_seen):
            if not seen.get(name, 0) & Form.TEXT:
                seen.pop(name, None)
            return column.text
        forms = column.forms()
        seen[name] = int(seen.get(name, 0) | forms)
        if Form.TEXT in forms:
            plan.text_seen.add(name)
        before, now = decide(known, plan.setting), decide(known | forms, plan.setting)
        if (before.type, now.type) == (ColumnType.FLOAT, ColumnType.COMMA_FLOAT) and Form.COMMA in forms:
            _check_late_comma(column, name, plan, cells)
        if not _may_follow(before, now, plan):
            example = _example(column, name, now.doubt or _novelty(forms, known), cells)
            if now.type is None:
                raise NeedsSurveyError(f"{example} {now.message}")
            kind = _NAMES.get(before.type or ColumnType.TEXT, "numbers")
            raise NeedsSurveyError(
                f"{example} does not fit the first rows, which were read as {kind}. "
                f'A stream cannot go back, so declare the columns with features=, this one as Value("string").'
            )
        if now.type is ColumnType.COMMA_FLOAT:
            plan.announce([plan.comma_note])
        return column.convert(now.type or ColumnType.TEXT)


def _goes_with(names: Collection[str], plan: _Plan) -> bool:
    return set(names) <= set(plan.names) or set(names) >= set(plan.names)


def _joined(forms: Mapping[str, Form], others: Iterable[Mapping[str, int]]) -> dict[str, Form]:
    joined = dict(forms)
    for name, form in chain.from_iterable(other.items() for other in others):
        joined[name] = joined.get(name, NO_FORM) | form
    return joined


def _check_late_comma(column: TextColumn, name: str, plan: _Plan, cells: ParsedChunk) -> None:
    """A decimal comma that the first rows lack turns an earlier 1.234 into 1234. A load can look; a stream cannot."""
    known = plan.forms.get(name, NO_FORM)
    if not known & (Form.COMMA | Form.POINT | Form.TEXT) and (Form.POINT_OR_GROUP in known or not plan.streaming):
        raise NeedsSurveyError(
            f"{_example(column, name, Form.COMMA, cells)} has a decimal comma, but the points in the first rows were "
            'read as decimal points. Pass decimal="," and thousands=".".'
        )


def _may_follow(before: Decision, now: Decision, plan: _Plan) -> bool:
    """Tell whether the rows so far have the values that they would have under the new decision."""
    if now == before or (before.type, now.type) == (ColumnType.INT, ColumnType.FLOAT):
        return True
    if not plan.streaming or now.type is None:
        return False
    if before.type in (ColumnType.INT, ColumnType.FLOAT):
        return now.type in (ColumnType.LARGE_INT, ColumnType.COMMA_FLOAT)
    return before.type in (ColumnType.EMPTY, ColumnType.TEXT)


def _novelty(forms: Form, known: Form) -> Form:
    new = forms & ~known
    return next((form for form in (Form.TEXT, Form.PAST_FLOAT, Form.BOOL) if form in new), new)


def _example(column: TextColumn, name: str, form: Form, cells: ParsedChunk) -> str:
    row = column.first_with(form)
    return f"{cells.place(row)}: {(column.text[row].as_py() or '')[:40]!r} in the column {name!r}"

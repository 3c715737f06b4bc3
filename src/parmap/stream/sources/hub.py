"""Rows from the files of a dataset on the Hub, or of a folder in its layout."""

from collections.abc import Callable, Sequence
from functools import cached_property

from parmap.files import DataFile
from parmap.formats import Block, FileFormat
from parmap.stream.core.plan import Step
from parmap.stream.sources.files import FileReader

# Cutting a file into blocks costs requests before the first row. States depend on this number, so it cannot change.
_MOST_FILES_CUT = 256


class HubReader(FileReader):
    """`through_hf` makes the plan that release 0.1 had in this reader's place, for the states that it wrote."""

    def __init__(self, format: FileFormat, files: Sequence[DataFile], through_hf: Callable[[], Step]) -> None:
        super().__init__(format, files)
        self.through_hf = through_hf

    @cached_property
    def _blocks(self) -> Sequence[Block]:
        if len(self._files) > _MOST_FILES_CUT:
            return [Block(file) for file in self._files]
        # Each block costs a request, which the Hub limits, so text is cut as coarsely as for a load.
        return (self._format.blocks if self._format.counts_rows else self._format.parts)(self._files)

    def _pieces(self, block: Block) -> Sequence[Block]:
        is_uncut = len(self._files) > _MOST_FILES_CUT and self._format.counts_rows
        return self._format.blocks([block.file]) if is_uncut else [block]

    def describe(self) -> str:
        return super().describe().replace("files", "hub", 1)

"""Rows from the files of a dataset on the Hub, or of a folder in its layout."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

from parmap.files import DataFile
from parmap.formats import Block, FileFormat
from parmap.stream.core.plan import Step
from parmap.stream.sources.files import FileReader

# The Hub limits requests. Each file that is cut costs some before the first row, and each block costs one.
# States depend on these numbers, so they cannot change.
_MOST_FILES_CUT = 256
_FEW_BLOCKS = 512
_JOINED_BYTES = 4 << 20


class HubReader(FileReader):
    """`through_hf` makes the plan that release 0.1 had in this reader's place, for the states that it wrote."""

    def __init__(self, format: FileFormat, files: Sequence[DataFile], through_hf: Callable[[], Step]) -> None:
        super().__init__(format, files)
        self.through_hf = through_hf

    @cached_property
    def _blocks(self) -> Sequence[Block]:
        if len(self._files) > _MOST_FILES_CUT:
            return [Block(file) for file in self._files]
        if not self._format.counts_rows:
            return self._format.parts(self._files)
        groups = self._format.blocks(self._files)
        size = sum(file.size or 0 for file in self._files)
        return groups if len(groups) <= _FEW_BLOCKS else _joined(groups, min(size // _FEW_BLOCKS, _JOINED_BYTES))

    def _pieces(self, block: Block) -> Sequence[Block]:
        if len(self._files) <= _MOST_FILES_CUT or not self._format.counts_rows:
            return [block]
        return _joined(self._format.blocks([block.file]), min((block.file.size or 0) // 8, _JOINED_BYTES))

    def describe(self) -> str:
        return super().describe().replace("files", "hub", 1)


def _joined(groups: Sequence[Block], size: int) -> list[Block]:
    """Join the neighbouring row groups of each file to blocks of about this many bytes."""
    firsts = [index for index, group in enumerate(groups) if not group.start]
    blocks = []
    for first, end in pairwise([*firsts, len(groups)]):
        step = max(1, size * (end - first) // (groups[first].file.size or 1))
        for run in (groups[start : min(start + step, end)] for start in range(first, end, step)):
            rows = None if run[0].num_rows is None else sum(group.num_rows or 0 for group in run)
            blocks.append(run[0]._replace(stop=run[-1].stop, num_rows=rows))
    return blocks

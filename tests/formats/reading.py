"""Reading through a format itself, with blocks and chunks of any size."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from parmap.files.patterns import Finder
from parmap.formats import Block, chunks, textfiles
from parmap.table.convert.decode import to_python


@contextmanager
def temporary_file(data):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data")
        path.write_bytes(data)
        yield Finder().resolve([path])[0]


@contextmanager
def tiny_chunks(size):
    sizes = {"BLOCK_BYTES": size, "OVERHANG": size, "FIRST_READ": max(size, 4)}
    with patch.multiple(chunks, **sizes), patch.multiple(textfiles, **sizes):
        yield


def ranges(file, size, context=None):
    return [Block(file, start, start + size, context=context) for start in range(0, file.size, size)]


def rows_of(format, block):
    rows = []
    for pieces in format.read(block):
        columns = {name: to_python(piece.array, piece.stats.forms[0]) for name, piece in pieces.items()}
        rows += [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return rows

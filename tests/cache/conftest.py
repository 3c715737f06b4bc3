import os

import pytest

from parmap import Dataset
from tests.execution.support import log


class Counter:
    """Counts calls in any process, through a file that the cache key cannot see."""

    def __init__(self, path):
        self.path = str(path)

    def __call__(self, row):
        log(self.path, row)

    def take(self):
        """Return the rows since the last look."""
        if not os.path.exists(self.path):
            return []
        with open(self.path) as file:
            rows = sorted(map(int, file))
        os.unlink(self.path)
        return rows


@pytest.fixture
def count(tmp_path):
    return Counter(tmp_path / "calls.txt")


@pytest.fixture
def source(tmp_path, cache_dir):
    """A file-backed dataset of 200 rows, in `source.arrow`."""
    import pyarrow as pa

    table = pa.table({"n": range(200), "text": [f"row {i}" for i in range(200)]})
    with pa.ipc.new_stream(tmp_path / "source.arrow", table.schema) as writer:
        writer.write_table(table)
    return Dataset.from_file(str(tmp_path / "source.arrow"))


@pytest.fixture
def double(count):
    def double(row):
        count(row["n"])
        return {"m": row["n"] * 2}

    return double

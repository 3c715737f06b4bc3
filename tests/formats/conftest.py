import itertools

import pytest

from parmap import load_dataset


@pytest.fixture
def write(tmp_path):
    """Write text or bytes to a new file, and return its path."""
    numbers = itertools.count()

    def write(content, name="data"):
        path = tmp_path / str(next(numbers)) / name
        path.parent.mkdir()
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture
def load(write):
    """Load files with the given contents as one dataset."""

    def load(format, *contents, **keywords):
        return load_dataset(format, data_files=[write(content) for content in contents], split="train", **keywords)

    return load

import mmap
import os
import re
from pathlib import Path

import pytest

import parmap
from parmap.system import files

ONLY_IN_SYSTEM = re.compile(
    r"""["']/(proc|sys|dev)/|\bfcntl\b|sys\.platform|os\.name\b|select\.poll|signal\.(pthread_|SIGKILL|SIGRT|pause)"""
    r"|os\.(pread|pwrite|fork|getuid|memfd_create|register_at_fork|sched_\w+)\("
)


def test_no_other_package_makes_a_call_that_differs_between_systems():
    package = Path(parmap.__file__).parent
    found = [
        f"{path.relative_to(package)}: {match[0]}"
        for path in package.rglob("*.py")
        if path.parent != package / "system"
        for match in ONLY_IN_SYSTEM.finditer(path.read_text())
    ]
    assert found == []


def test_a_file_is_locked_until_its_descriptor_closes(tmp_path):
    descriptor = files.create_locked(tmp_path / "lock")
    assert files.is_locked(tmp_path / "lock") and os.listdir(tmp_path) == ["lock"]
    os.close(descriptor)
    assert not files.is_locked(tmp_path / "lock")
    with pytest.raises(FileNotFoundError):
        files.is_locked(tmp_path / "other")


def test_a_mapped_file_that_was_replaced_is_listed_as_deleted(tmp_path):
    path = tmp_path / "a file é"
    path.write_bytes(b"old")
    assert str(path) not in files.mapped_files()
    with open(path, "r+b") as old, mmap.mmap(old.fileno(), 0):
        assert str(path) in files.mapped_files()
        path.unlink()
        path.write_bytes(b"new")
        with open(path, "r+b") as new, mmap.mmap(new.fileno(), 0):
            assert {str(path), f"{path} (deleted)"} <= files.mapped_files()

import os
import re
import sys
from pathlib import Path

import pyarrow as pa
import pytest

import parmap
from parmap.system import files

ONLY_IN_SYSTEM = re.compile(
    r"""["']/(proc|sys|dev)/(?!shm is )|\bfcntl\b|sys\.platform|os\.name\b|select\.poll"""
    r"|signal\.(pthread_|SIGKILL|SIGRT|pause)"
    r"|os\.(pread|pwrite|fork|getuid|memfd_create|register_at_fork|sched_\w+)\("
)


def test_no_other_package_makes_a_call_that_differs_between_systems():
    package = Path(parmap.__file__).parent
    found = [
        f"{path.relative_to(package)}: {match[0]}"
        for path in package.rglob("*.py")
        if path.parent != package / "system"
        for match in ONLY_IN_SYSTEM.finditer(path.read_text(encoding="utf-8"))
    ]
    assert found == []


def test_a_file_is_locked_until_its_descriptor_closes(tmp_path):
    descriptor = files.create_locked(tmp_path / "lock")
    assert files.is_locked(tmp_path / "lock") and os.listdir(tmp_path) == ["lock"]
    os.close(descriptor)
    assert not files.is_locked(tmp_path / "lock")
    with pytest.raises(FileNotFoundError):
        files.is_locked(tmp_path / "other")


def test_bytes_are_read_and_written_at_a_position_unchanged_and_without_moving(tmp_path):
    data = b"one\r\ntwo\n\x1athree"
    for descriptor in files.anonymous_file("test"), files.open_descriptor(tmp_path / "a", os.O_RDWR | os.O_CREAT):
        os.write(descriptor, b"head")
        files.write_at(descriptor, data, 4)
        assert files.read_at(descriptor, 100, 2) == b"ad" + data
        assert os.lseek(descriptor, 0, os.SEEK_CUR) == 4
        os.close(descriptor)
    assert (tmp_path / "a").read_bytes() == b"head" + data


def test_path_and_descriptor_agree_on_a_change_whose_time_of_writing_was_set_back(tmp_path):
    path = tmp_path / "é 数.txt"
    path.write_bytes(b"old")
    before = files.status_of(path)
    while files.status_of(path).st_ctime_ns == before.st_ctime_ns:  # The system's clock moves in steps.
        path.write_bytes(b"new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with open(path, "rb") as file:
        for now in files.status_of(file.fileno()), files.status_of(path):
            assert (now.st_size, now.st_mtime_ns, now.st_ino) == (3, before.st_mtime_ns, before.st_ino)
            assert now.st_ctime_ns == files.status_of(path).st_ctime_ns > before.st_ctime_ns


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists the files that a process has mapped")
def test_two_mappings_are_of_one_file_only_if_it_was_not_replaced_between_them(tmp_path):
    path, buffers = tmp_path / "a file é", []
    for _ in range(2):
        path.unlink(missing_ok=True)
        path.write_bytes(b"rows")
        buffers += [pa.memory_map(str(path)).read_buffer() for _ in range(2)]
    buffers.append(pa.allocate_buffer(8))
    old, old_again, new, new_again, in_memory = map(files.files_by_address(), (it.address for it in buffers))
    assert old == old_again != new == new_again and in_memory is files.files_by_address()(0) is None

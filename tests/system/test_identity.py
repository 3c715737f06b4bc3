import os

from parmap.system.identity import file_identity


def test_a_path_and_a_descriptor_give_one_identity(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"abc")
    with path.open("rb") as file:
        assert file_identity(file.fileno()) == file_identity(path) == file_identity(str(path))
    assert file_identity(path)[:2] == (3, path.stat().st_mtime_ns)


def test_an_edit_that_keeps_size_and_modification_time_changes_the_identity(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"abc")
    before = file_identity(path)
    while file_identity(path)[1] == before[1]:  # Until the clock has ticked.
        path.write_bytes(b"xyz")
    os.utime(path, ns=(before[1], before[1]))
    assert file_identity(path)[:2] == before[:2]
    assert file_identity(path) != before

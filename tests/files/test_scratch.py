import os

import pytest

from parmap.cache.cleaning import clean
from parmap.files.scratch import Scratch, unknown_homes, write_atomically

LEAVE = """
    import os, sys
    from parmap.files.scratch import Scratch
    scratch = Scratch()
    (scratch.path / "left.txt").touch()
    if sys.argv[1] == "kill":
        os.kill(os.getpid(), 9)
"""


def test_a_later_process_removes_what_a_killed_one_left_but_not_what_is_in_use(cache_dir, run_script):
    mine = Scratch()
    run_script(LEAVE, "kill", check=False)
    assert len(list(cache_dir.rglob("left.txt"))) == 1
    run_script(LEAVE, "exit")
    assert list((cache_dir / "tmp").iterdir()) == [mine.path.parent]


def test_what_others_keep_in_the_caches_tmp_stays(cache_dir):
    theirs = cache_dir / "tmp" / "12345-checkpoints" / "weights"
    theirs.parent.mkdir(parents=True)
    theirs.touch()
    for path in theirs, theirs.parent:
        os.utime(path, (86_400, 86_400))
    Scratch()
    clean(cache_dir, abandoned=unknown_homes(cache_dir))
    assert theirs.exists()


def test_where_read_only_files_cannot_be_deleted_no_draft_of_one_is_left(tmp_path, monkeypatch):
    def as_on_windows(call):
        def refusing(*paths):
            if not os.stat(paths[-1]).st_mode & 0o200:
                raise PermissionError
            call(*paths)

        return refusing

    (path := tmp_path / "own" / "rows").parent.mkdir()
    path.write_text("old")
    path.chmod(0o444)
    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(os, "replace", as_on_windows(os.replace))
        patch.setattr(os, "unlink", as_on_windows(os.unlink))
        write_atomically(path, "new")
    assert [it.read_text() for it in path.parent.iterdir()] == ["old"]


@pytest.mark.needs("fork")
def test_a_forked_child_leaves_its_parents_folder(cache_dir):
    scratch = Scratch()
    if (child := os.fork()) == 0:
        scratch.remove()
        os._exit(0)
    os.waitpid(child, 0)
    path = scratch.path
    assert path.is_dir()
    del scratch
    assert not path.exists()

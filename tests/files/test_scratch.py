import os

import pytest

from parmap.files.scratch import Scratch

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

import json
import os
import time
from dataclasses import asdict, replace

import pytest

from parmap.files.owners import Life, OwnedFolder, Owner, life_of
from parmap.system.locks import Reach, reach_of

HERE = Owner("node1", "boot", 1, os.getpid(), 5, Reach.MACHINE, "lustre")
NOBODY = 2**22 + 4
OTHER = {"host": "node2", "boot": "other"}


@pytest.mark.parametrize(
    ("reach", "differences", "at_once", "after_a_day"),
    [
        (Reach.MACHINE, {}, Life.ENDED, Life.ENDED),
        (Reach.MACHINE, {"namespace": 2}, Life.ENDED, Life.ENDED),
        (Reach.MACHINE, {"boot": "other"}, Life.UNKNOWN, Life.UNKNOWN),
        (Reach.MACHINE, {"host": "a clone"}, Life.UNKNOWN, Life.UNKNOWN),
        (Reach.MACHINE, {"namespace": 2, "device": 6}, Life.UNKNOWN, Life.UNKNOWN),
        (Reach.CLUSTER, OTHER, Life.ENDED, Life.ENDED),
        (Reach.CLUSTER, {**OTHER, "reach": Reach.MACHINE}, Life.UNKNOWN, Life.UNKNOWN),
        (Reach.CLUSTER, {**OTHER, "file_system": "nfs"}, Life.UNKNOWN, Life.UNKNOWN),
        (Reach.DISK, OTHER, Life.UNKNOWN, Life.ENDED),
        (Reach.DISK, {**OTHER, "reach": Reach.MACHINE}, Life.UNKNOWN, Life.UNKNOWN),
        (Reach.NONE, {}, Life.RUNNING, Life.RUNNING),
        (Reach.NONE, {"pid": NOBODY}, Life.ENDED, Life.ENDED),
        (Reach.NONE, {"pid": NOBODY, "namespace": 2}, Life.UNKNOWN, Life.UNKNOWN),
        (Reach.MACHINE, {"reach": Reach.NONE}, Life.RUNNING, Life.RUNNING),
    ],
)
def test_a_free_lock_proves_an_end_only_where_it_would_have_been_seen(
    tmp_path, reach, differences, at_once, after_a_day
):
    viewer = replace(HERE, reach=reach)
    (tmp_path / "owner.lock").touch()
    (tmp_path / "owner.json").write_text(json.dumps(asdict(replace(viewer, **differences))))
    assert life_of(tmp_path, viewer) is at_once
    for path in tmp_path, *tmp_path.iterdir():
        os.utime(path, (time.time() - 86_400,) * 2)
    assert life_of(tmp_path, viewer) is after_a_day


def test_a_held_lock_proves_life_to_any_viewer(tmp_path):
    folder = OwnedFolder(tmp_path / "mine")
    assert Owner.of(folder.path) == Owner.here(tmp_path)
    assert life_of(folder.path, HERE) is life_of(folder.path, None) is Life.RUNNING
    folder.remove()
    assert not folder.path.exists()


@pytest.mark.parametrize(
    ("file_system", "options", "reach"),
    [
        ("ext4", "rw,relatime", Reach.DISK),
        ("lustre", "rw,flock,lazystatfs", Reach.CLUSTER),
        ("lustre", "rw,localflock,lazystatfs", Reach.MACHINE),
        ("nfs4", "rw,vers=4.2,local_lock=none", Reach.CLUSTER),
        ("nfs", "rw,vers=3,nolock,local_lock=all", Reach.MACHINE),
        ("nfs", "rw,vers=3,local_lock=flock", Reach.MACHINE),
        ("fuse.sshfs", "rw", Reach.MACHINE),
    ],
)
def test_a_mount_s_locks_span_machines_only_if_it_says_so(file_system, options, reach):
    assert reach_of(file_system, options) is reach

"""A cache that machines share, on a file system whose locks do not reach from one to the other."""

import errno
import os
import subprocess
import sys
import time
import warnings

import pytest

from parmap import Dataset, load_from_disk
from parmap.cache import exports
from parmap.cache.cleaning import list_entries
from parmap.cli import main
from parmap.files.scratch import Scratch
from parmap.system import locks

fcntl = pytest.importorskip("fcntl", reason="on Windows the server of a share keeps the locks")

DOUBLED = list(range(0, 400, 2))
LOCAL_LOCKS = [("/", "lustre", "rw,localflock")]

# It stops in the middle of its work until it gets a line.
OTHER_MACHINE = f"""
import fcntl, os, socket, sys
import parmap
from parmap.files import owners, scratch
from parmap.system import locks

fcntl.flock = lambda *arguments: None
locks._mounts = lambda: {LOCAL_LOCKS}
owners.boot_id = lambda: "another boot"
if sys.argv[2] == "node7":
    socket.gethostname = lambda: "node7"

def pause():
    os.write(1, b"paused\\n")
    os.read(0, 1)

def double(row):
    if row["n"] == 199:
        pause()
    return dict(m=row["n"] * 2)

temporary = scratch.Scratch()
(temporary.path / "rows").touch()
source = parmap.Dataset.from_file("source.arrow")
if sys.argv[1] == "map":
    assert source.map(double, new_fingerprint="double")["m"] == list(range(0, 400, 2))
else:
    from parmap.dataset.io import saving

    saving.write_json = lambda *arguments, write=saving.write_json: (write(*arguments), pause())
    source.save_to_disk("theirs")
assert (temporary.path / "rows").exists()
"""


@pytest.fixture
def elsewhere(source, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_mounts", lambda: LOCAL_LOCKS)
    started = []

    def start(work, host="node7"):
        command, pipe = [sys.executable, "-c", OTHER_MACHINE, work, host], subprocess.PIPE
        started.append(job := subprocess.Popen(command, cwd=tmp_path, stdin=pipe, stdout=pipe))
        assert job.stdout.readline() == b"paused\n"
        return job

    yield start
    for job in started:
        with job:
            job.kill()


def finish(job):
    job.communicate()
    assert job.returncode == 0


def cleaned(capsys, *arguments):
    assert main(["cache", "clean", *arguments]) == 0
    return capsys.readouterr().out


def age(folder, days):
    for path in [folder, *folder.rglob("*")]:
        os.utime(path, (time.time() - days * 86_400,) * 2)


@pytest.mark.parametrize("host", ["node7", "the same name"])
def test_two_machines_compute_one_step_and_neither_cleans_the_other_s_work(elsewhere, host, source, double, capsys):
    job = elsewhere("map", host)
    Scratch()
    assert "Removed 0 entries" in cleaned(capsys, "--max-size", "0")
    out = source.map(double, new_fingerprint="double")
    finish(job)
    assert out["m"] == DOUBLED
    again = source.map(double, new_fingerprint="double")
    assert again.report.cached and again["m"] == DOUBLED


def test_a_dead_machine_s_rows_are_resumed_and_its_leftovers_go_only_when_the_user_says_so(
    elsewhere, source, double, count, cache_dir, capsys
):
    with elsewhere("map") as job:
        job.kill()
    age(cache_dir / "tmp", 3)
    out = source.map(double, new_fingerprint="double")
    assert out["m"] == DOUBLED and "resumed" in out.report.reasons[-1] and 0 not in count.take()
    for arguments in [], ["--abandoned-after", "4d"]:
        assert "Kept what belongs to 1 process on node7" in cleaned(capsys, *arguments)
    assert "Would remove 1 entry" in cleaned(capsys, "--abandoned-after", "2d", "--dry-run")
    assert list(cache_dir.rglob("rows"))
    assert "Removed the temporary files of 1 process" in cleaned(capsys, "--abandoned-after", "2d")
    assert not list(cache_dir.rglob("rows")) and [item.state for item in list_entries(cache_dir)] == ["whole"]


def test_a_half_made_save_of_a_machine_with_the_same_name_stays(elsewhere, source, tmp_path):
    job = elsewhere("save", "the same name")
    age(next(tmp_path.glob(".parmap-saving-*")), 3)
    source.save_to_disk(tmp_path / "ours")
    finish(job)
    assert load_from_disk(tmp_path / "theirs")["n"] == list(range(200))


def test_two_machines_that_hand_one_dataset_to_hf_do_not_replace_each_other_s_copy(source, monkeypatch):
    def hand_over():
        return source.shuffle(seed=0).add_column("m", DOUBLED).to_hf().cache_files[0]["filename"]

    def write_beside_another(*arguments, write=exports._write_shard):
        monkeypatch.setattr(exports, "_write_shard", write)
        theirs.extend([path := hand_over(), os.stat(path).st_ino])
        write(*arguments)

    theirs = []
    monkeypatch.setattr("parmap.cache.lookup.has_locks", lambda cache: False)
    monkeypatch.setattr(exports, "_write_shard", write_beside_another)
    ours = hand_over()
    assert os.stat(theirs[0]).st_ino == theirs[1]
    assert hand_over() in (ours, theirs[0])


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS], ids=["ENOLCK", "ENOSYS"])
@pytest.mark.parametrize("fails_later", [False, True])
def test_the_cache_works_without_locks(source, double, cache_dir, capsys, monkeypatch, number, fails_later):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    if fails_later:
        Scratch()
    monkeypatch.setattr(fcntl, "flock", refuse)
    with warnings.catch_warnings(action="ignore" if fails_later else "error"):
        out = source.map(double)
        assert out["m"] == DOUBLED and source.map(double).report.cached
        assert "Removed 0 entries" in cleaned(capsys, "--max-size", "0")
        del out
        assert "Removed 1 entry" in cleaned(capsys, "--max-size", "0")


def test_cleaning_a_read_only_cache_says_so(source, double, cache_dir, monkeypatch):
    def open_read_only(path, flags, *arguments, real=os.open, **keywords):
        if flags & os.O_CREAT and str(path).startswith(str(cache_dir)):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        return real(path, flags, *arguments, **keywords)

    source.map(double)
    monkeypatch.setattr(os, "open", open_read_only)
    with pytest.warns(UserWarning, match="Cannot clean the cache .*: it is read-only here"):
        assert source.cleanup_cache_files() == 0
    with pytest.raises(SystemExit, match="it is read-only here"):
        main(["cache", "clean", "--max-size", "0"])
    assert [item.state for item in list_entries(cache_dir)] == ["whole"]


def test_pathos_says_that_it_needs_shared_memory(monkeypatch):
    monkeypatch.setattr("parmap.system.files.has_shared_memory", lambda: False)
    with pytest.raises(OSError, match="/dev/shm is not writable"):
        Dataset.from_dict({"n": [1, 2]}).map(print, backend="pathos", num_proc=2)


def test_a_stream_needs_no_shared_memory(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), "/dev/shm")

    stream = Dataset.from_dict({"n": range(50)}).to_iterable_dataset(5).shuffle(seed=1)
    stream.set_epoch(2)
    monkeypatch.setattr("parmap.stream.core.loaders.RawArray", refuse)
    without = Dataset.from_dict({"n": range(50)}).to_iterable_dataset(5).shuffle(seed=1)
    without.set_epoch(2)
    assert list(without) == list(stream)

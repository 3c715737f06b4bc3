import os
import shutil
import time
from types import SimpleNamespace

import pytest
import xxhash

from parmap.cache.cleaning import clean
from parmap.files.content import digests
from parmap.files.content.digests import content_digest
from parmap.system.identity import file_identity


@pytest.fixture
def clock(monkeypatch):
    """The module's clock, which stands an hour ahead until a test sets it."""
    clock = SimpleNamespace(now=time.time_ns() + 3600 * 10**9, time=time.time, slept=[])
    clock.time_ns, clock.sleep = lambda: clock.now, clock.slept.append
    monkeypatch.setattr(digests, "time", clock)
    return clock


@pytest.fixture
def reads(monkeypatch, cache_dir, clock):
    paths, read = [], digests._read
    monkeypatch.setattr(digests, "_read", lambda path, identity: paths.append(path) or read(path, identity))
    return paths


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    return str(tmp_path / "a")


def as_new_process(path):
    digests._log_of.cache_clear()
    return content_digest(path)


def rewrite(path, data):
    """Keep the modification time."""
    before = file_identity(path)
    while file_identity(path) == before:
        with open(path, "wb") as file:
            file.write(data)
        os.utime(path, ns=(before[1], before[1]))


@pytest.mark.parametrize("size", [0, 3, 1 << 18, (1 << 19) + 1])
def test_an_untouched_file_is_read_once(path, reads, size):
    rewrite(path, data := os.urandom(size))
    assert content_digest(path) == content_digest(path) == as_new_process(path) == xxhash.xxh3_128_hexdigest(data)
    assert reads == [path]


def test_a_touched_file_is_read_once_more_and_keeps_its_digest(path, reads):
    first = content_digest(path)
    os.replace(shutil.copy(path, path + ".copy"), path)
    assert as_new_process(path) == as_new_process(path) == first
    assert reads == [path, path]


def test_an_edit_that_keeps_size_and_modification_time_gives_another_digest(path, reads):
    content_digest(path)
    rewrite(path, b"xyz")
    assert content_digest(path) == xxhash.xxh3_128_hexdigest(b"xyz")


def test_a_file_written_within_the_clocks_tick_is_not_remembered(path, reads, clock):
    clock.now = file_identity(path)[2] + 1000
    assert content_digest(path) == content_digest(path) == xxhash.xxh3_128_hexdigest(b"abc")
    assert (reads, clock.slept) == ([path, path], [])


def test_the_rest_of_the_tick_is_waited_for_where_a_second_read_would_take_longer(path, reads, clock, monkeypatch):
    monkeypatch.setattr(digests, "_COARSE_TICK_NS", digests._FINE_TICK_NS)
    rewrite(path, bytes(5000))
    clock.now = file_identity(path)[2] + digests._FINE_TICK_NS - 1000
    assert content_digest(path) == content_digest(path)
    assert (reads, clock.slept) == ([path], [1e-6])


def test_a_file_that_is_no_longer_as_it_was_seen_has_no_digest(path, reads):
    seen = file_identity(path)
    for data in (b"xyz", b"x", b"longer"):
        rewrite(path, data)
        assert content_digest(path, seen) is None


def test_a_file_that_changes_while_it_is_read_has_no_digest(path, reads, monkeypatch):
    hasher = SimpleNamespace(update=lambda data: rewrite(path, b"xyz"))
    monkeypatch.setattr(digests.xxhash, "xxh3_128", lambda: hasher)
    assert content_digest(path) is None


def test_each_byte_of_a_file_that_is_read_in_pieces_counts(path, reads, monkeypatch):
    monkeypatch.setattr(digests, "_PIECE_BYTES", 4)
    found = set()
    for data in [bytes(10), bytes(12), *(bytes(at) + b"x" + bytes(9 - at) for at in range(10)), bytes(10)]:
        rewrite(path, data)
        found.add(content_digest(path))
    assert len(found - {None}) == 12


def test_a_folder_has_no_digest_and_a_missing_file_raises(tmp_path, reads):
    assert content_digest(str(tmp_path)) is None
    with pytest.raises(FileNotFoundError):
        content_digest(str(tmp_path / "missing"))


def test_without_a_writable_cache_the_process_remembers(path, reads, cache_dir):
    cache_dir.write_text("not a folder")
    assert content_digest(path) == content_digest(path) == xxhash.xxh3_128_hexdigest(b"abc")
    assert reads == [path]


def test_a_large_file_that_another_process_has_read_is_not_read_again(path, reads, cache_dir):
    rewrite(path, bytes(100_000))
    first = content_digest(path)
    digests._log_of(cache_dir, os.path.dirname(path)).records.clear()
    assert (content_digest(path), reads) == (first, [path])


@pytest.mark.parametrize("damage", [lambda log: log[:-5], lambda log: log[:9] + bytes(4) + log[13:]])
def test_a_damaged_log_costs_one_read(path, reads, cache_dir, damage):
    first = content_digest(path)
    (log,) = (cache_dir / "digests").iterdir()
    log.write_bytes(damage(log.read_bytes()))
    assert as_new_process(path) == as_new_process(path) == first
    assert reads == [path, path]


def test_the_log_of_a_file_that_is_often_touched_stays_short(path, reads, cache_dir):
    for _ in range(20):
        rewrite(path, b"abc")
        as_new_process(path)
    (log,) = (cache_dir / "digests").iterdir()
    assert log.stat().st_size <= 3 * 32


def test_cleaning_forgets_only_the_folders_that_were_not_used_for_long(path, reads, cache_dir):
    content_digest(path)
    (log,) = (cache_dir / "digests").iterdir()
    os.utime(log, (0, 0))
    as_new_process(path)
    clean(cache_dir)
    assert log.exists()
    os.utime(log, (0, 0))
    clean(cache_dir, dry_run=True)
    assert log.exists()
    clean(cache_dir)
    assert not log.exists()

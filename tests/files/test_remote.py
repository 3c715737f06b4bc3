import os
import random
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from parmap import DataFileError
from parmap.files.fetch import fetch_many
from parmap.files.opening import open_stored
from parmap.files.patterns import Finder
from tests.http_server import serve

DATA = random.Random(0).randbytes(300_000)


@pytest.fixture
def server(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    with serve(tmp_path) as server:
        yield server


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ignore_range": True},
        {"ignore_range": True, "length": False},
        {"false_range": True},
        {"longest_range": 999},
        {"etag": False},
    ],
    ids=str,
)
def test_any_range_has_the_right_bytes_whatever_the_server_does_with_range(server, settings):
    server.set(**settings)
    (file,) = Finder().resolve([server.url("moved/data")])
    assert file.seekable == (not settings.keys() & {"ignore_range", "false_range"})
    with open_stored(file) as stored:
        for start, size in [(200_000, 10), (200_010, 5000), (7, 3), (299_990, 100), (300_000, 1)]:
            stored.seek(start)
            assert stored.read(size) == DATA[start : start + size]


def test_a_broken_connection_is_resumed_from_the_byte_that_it_reached(server):
    (file,) = Finder().resolve([server.url("data")])
    server.reset()
    server.set(drop_always=10_000)
    assert open_stored(file).read() == DATA
    assert (server.request_count, server.bytes_served) == (30, len(DATA))


def test_a_broken_connection_is_resumed_on_a_server_that_ignores_range(server):
    server.set(ignore_range=True)
    (file,) = Finder().resolve([server.url("data")])
    server.drop(times=3, after=100_000)
    assert open_stored(file).read() == DATA


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_failing_server_is_asked_again_after_longer_and_longer_waits(server, waits, status):
    server.fail(times=4, status=status)
    assert fetch_many([server.url("data")]) == [DATA]
    assert len(waits) == 4
    assert waits == sorted(waits)
    assert waits[-1] > 8 * waits[0]


def test_a_server_that_keeps_failing_is_given_up_with_the_cause_and_no_secret(server):
    server.fail(times=100)
    with pytest.raises(DataFileError, match=r"/data could not be read in 9 tries.*503") as caught:
        Finder().resolve([server.url("data").replace("//", "//ann:secret@") + "?signature=secret"])
    assert isinstance(caught.value, ConnectionError)
    assert "secret" not in str(caught.value)


def test_a_missing_file_is_not_asked_for_again(server):
    with pytest.raises(FileNotFoundError, match=r"absent.*404"):
        Finder().resolve([server.url("absent")])
    assert server.request_count == 1


def test_credentials_come_from_storage_options_or_the_url(server):
    server.set(authorization="Basic YW5uOnB3")
    with pytest.raises(PermissionError, match="storage_options"):
        Finder().resolve([server.url("data")])
    (file,) = Finder({"headers": {"Authorization": "Basic YW5uOnB3"}}).resolve([server.url("data")])
    assert open_stored(file).read(5) == DATA[:5]
    assert fetch_many([server.url("data").replace("//", "//ann:pw@")]) == [DATA]


@pytest.mark.parametrize(("etag", "new"), [(True, DATA[::-1]), (False, DATA + b"x"), (False, b"x")], ids="abc")
def test_a_file_that_changes_between_reads_is_noticed(server, tmp_path, etag, new):
    server.set(etag=etag)
    stored = open_stored(Finder().resolve([server.url("data")])[0])
    assert stored.read(10) == DATA[:10]
    (tmp_path / "new").write_bytes(new)
    (tmp_path / "new").replace(tmp_path / "data")
    with pytest.raises(DataFileError, match="data changed while it was in use"):
        stored.read()


def test_a_parent_and_its_forked_child_both_read_on_from_a_half_read_answer(server, run_script, tmp_path):
    script = """
        import os, sys
        from parmap.files.opening import open_stored
        from parmap.files.patterns import Finder

        stored = open_stored(Finder().resolve([sys.argv[1]])[0])
        start = stored.read(50_000) + stored.read(10)
        child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0
        assert start + stored.read() == open("data", "rb").read()
    """
    run_script(script, server.url("data"))
    assert [request["range"] for request in server.requests].count("bytes=50000-249999") == 1
    assert any(request["range"] == "bytes=50010-299999" for request in server.requests)


def test_many_files_are_fetched_at_once_and_no_thread_is_left(server, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    server.set(together=3)
    threads = set(threading.enumerate())
    locations = [*map(server.url, "cabc"), tmp_path / "a", f"file://{tmp_path}/b"]
    assert fetch_many(locations) == [b"c", b"a", b"b", b"c", b"a", b"b"]
    assert (server.request_count, server.most_at_once) == (3, 3)
    assert set(threading.enumerate()) <= threads


def test_fetching_resumes_and_names_the_file_that_is_missing(server, tmp_path):
    (tmp_path / "empty").touch()
    server.drop(times=2, after=1000)
    assert fetch_many([server.url("data"), server.url("empty")]) == [DATA, b""]
    assert server.bytes_served == len(DATA)
    with pytest.raises(FileNotFoundError, match="absent"):
        fetch_many([server.url("data"), server.url("absent")])


class FlakyFileSystem(MemoryFileSystem):
    protocol = "flaky"
    failures = 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def cat_file(self, *arguments, **keywords):
        if FlakyFileSystem.failures:
            FlakyFileSystem.failures -= 1
            raise ConnectionResetError
        return super().cat_file(*arguments, **keywords)


def test_other_file_systems_are_globbed_retried_and_checked_through_fsspec(waits):
    fsspec.register_implementation("flaky", FlakyFileSystem, clobber=True)
    folder = f"/{os.getpid()}-remote"
    FlakyFileSystem().pipe({f"{folder}/b.txt": b"second", f"{folder}/a.txt": DATA, f"{folder}/.hidden.txt": b""})
    first, second = Finder().resolve([f"flaky://{folder}/*.txt"])
    FlakyFileSystem.failures = 2
    assert open_stored(first, 100).read(50) == DATA[100:150]
    assert len(waits) == 2
    FlakyFileSystem().pipe(f"{folder}/b.txt", b"SECOND")
    with pytest.raises(DataFileError, match="changed"):
        open_stored(second).read()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("after", [0, 100_000])
@pytest.mark.parametrize("ignore_range", [True, False])
@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.parametrize("etag", [True, False])
def test_a_break_is_not_taken_for_the_end_of_a_file_of_unknown_size(server, etag, chunked, ignore_range, after):
    server.set(ignore_range=ignore_range, length=False, etag=etag, chunked=chunked)
    (file,) = Finder().resolve([server.url("data")])
    server.drop(times=1, after=max(after, 1))
    with open_stored(file) as stored:
        assert stored.read() == DATA
    server.drop(times=1, after=after)
    assert fetch_many([server.url("data")]) == [DATA]


def test_a_file_that_comes_in_chunks_is_fetched_once(server):
    server.set(ignore_range=True, length=False, etag=False, chunked=True)
    assert fetch_many([server.url("data")]) == [DATA]
    assert server.request_count == 1


@pytest.mark.parametrize("ignore_range", [True, False])
def test_a_server_may_state_the_size_only_in_a_later_answer(server, ignore_range):
    server.set(ignore_range=True, length=False, chunked=True)
    (file,) = Finder().resolve([server.url("data")])
    server.set(ignore_range=ignore_range, length=True)
    assert open_stored(file).read() == DATA


def half_read(server, size):
    """A reader whose answer ends at the byte that it has reached."""
    (file,) = Finder().resolve([server.url("data")])
    server.drop(times=1, after=size)
    stored = open_stored(file)
    assert stored.read(size) == DATA[:size]
    return stored


@pytest.mark.parametrize("new", [DATA[::-1], DATA[:500]], ids=["other", "shorter"])
@pytest.mark.parametrize("length", [True, False])
def test_two_contents_of_a_file_without_a_version_are_not_joined(server, tmp_path, length, new):
    server.set(ignore_range=True, etag=False, length=length, chunked=True)
    stored = half_read(server, 1000)
    (tmp_path / "data").write_bytes(new)
    with pytest.raises(DataFileError, match="data changed while it was in use"):
        stored.read()


@pytest.mark.parametrize("new", [DATA[::-1], DATA[:500], None], ids=["other", "shorter", "gone"])
def test_an_end_that_is_not_marked_and_cannot_be_confirmed_gets_a_warning(server, tmp_path, new):
    server.set(ignore_range=True, etag=False, length=False)
    stored = half_read(server, 1000)
    (tmp_path / "data").unlink()
    if new:
        (tmp_path / "data").write_bytes(new)
    with pytest.warns(UserWarning, match="data may be cut short after 1,000 bytes") as caught:
        assert (stored.read(), stored.read()) == (b"", b"")
    assert len(caught) == 1

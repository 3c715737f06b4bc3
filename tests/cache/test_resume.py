import collections
import copy
import os
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from parmap import WorkerDiedError
from parmap.cache.entry import Entry
from tests.execution import support

ALL = list(range(200))

# `pause` holds a row until its file is gone, so that a test can act at a known point.
JOB = """
import os, sys, time, parmap
from tests.execution.support import log

def double(row):
    log("calls.txt", row["n"])
    while row["n"] == 160 and os.access("pause", os.F_OK):
        open("paused", "w").close()
        time.sleep(0.01)
    time.sleep(0.01)
    return {"m": row["n"] * 2}

out = parmap.Dataset.from_file("source.arrow").map(double, num_proc=int(sys.argv[1]), backend=sys.argv[2])
assert out[:]["m"] == list(range(0, 400, 2)) and out[:]["n"] == list(range(200))
print(out.report.cached, out.report.reasons[-1])
"""


@pytest.fixture
def start(source, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    started = []

    def start(num_proc, backend="auto"):
        log = tmp_path / f"log{len(started)}.txt"
        with log.open("w") as file:
            command = [sys.executable, "job.py", str(num_proc), backend]
            env = {**os.environ, "HF_DATASETS_DISABLE_PROGRESS_BARS": "0", **support.importable()}
            job = support.start_in_terminal(command, cwd=tmp_path, stdout=file, stderr=file, env=env)
        job.log = lambda: log.read_text(errors="replace")
        started.append(job)
        return job

    yield start
    for job in started:
        job.kill()
        job.wait()


def wait_for(condition):
    while not condition():
        time.sleep(0.02)


def finish(job):
    assert job.wait() == 0, job.log()
    return job.log()


@pytest.mark.parametrize("how", ["kill", "Ctrl-C"])
def test_a_killed_map_resumes_on_another_backend_with_only_the_missing_rows(how, start, tmp_path, count):
    (tmp_path / "pause").touch()
    job = start(2)
    wait_for((tmp_path / "paused").exists)
    family = [process.pid for process in psutil.Process(job.pid).children(recursive=True)]
    job.kill() if how == "kill" else support.press_ctrl_c(job)
    assert job.wait() != 0
    support.wait_until_gone(family)
    before = count.take()
    (tmp_path / "pause").unlink()
    log = finish(start(3, "loky"))
    saved = int(re.search(r"resumed: (\d+) rows", log)[1])
    again = count.take()
    assert saved >= 80
    assert len(again) == len(set(again)) == 200 - saved
    assert set(before) | set(again) == set(ALL)
    assert f"{saved}/200" in log
    assert how == "kill" or f"{saved} of 200 rows are saved" in job.log()


@pytest.mark.parametrize("num_proc", [None, 2])
def test_an_exception_says_what_is_saved_and_the_rerun_computes_the_rest(source, tmp_path, count, num_proc):
    broken = tmp_path / "broken"

    def fragile(row):
        if row["n"] == 199 and os.access(broken, os.F_OK):
            raise OSError("the service is down")
        count(row["n"])
        return {"m": 0.5 if row["n"] == 199 else row["n"]}

    broken.touch()
    with pytest.raises(OSError, match="the service is down") as caught:
        source.map(fragile, num_proc=num_proc)
    saved = int(re.fullmatch(r"(\d+) of 200 rows are saved.*", caught.value.__notes__[-1])[1])
    count.take()
    broken.unlink()
    assert source.map(fragile)[:]["m"] == [*ALL[:-1], 0.5]
    assert len(count.take()) == 200 - saved < 200


def test_after_a_crash_skipping_the_row_keeps_the_saved_work(source, count):
    def crash(row):
        if row["n"] == 199:
            os._exit(3)
        count(row["n"])
        return {"m": row["n"]}

    with pytest.raises(WorkerDiedError, match=r"(?s)row 199.*\d+ of 200 rows are saved"):
        source.map(crash, num_proc=1, retries=0)
    count.take()
    with pytest.warns(UserWarning, match="Skipped 1 row"):
        assert source.map(crash, num_proc=1, retries=0, on_error="skip")[:]["m"] == ALL[:-1]
    assert 0 not in count.take()


def test_a_function_with_state_starts_again_from_the_first_row(source, tmp_path):
    broken = tmp_path / "broken"

    def run():
        seen = set()

        def first_time(row):
            if row["n"] == 199 and os.access(broken, os.F_OK):
                raise OSError
            return row["n"] % 3 not in seen and not seen.add(row["n"] % 3)

        return source.filter(first_time)

    broken.touch()
    with pytest.raises(OSError, match=r"row 199\.\nThe next run starts from the first row, because .*'seen'\.$"):
        run()
    broken.unlink()
    assert run()[:]["n"] == [0, 1, 2]


def test_four_processes_compute_each_row_once(start, tmp_path, count):
    (tmp_path / "pause").touch()
    jobs = [start(2) for _ in range(4)]
    wait_for(lambda: sum("Another process is computing this map (double)" in job.log() for job in jobs) == 3)
    (tmp_path / "pause").unlink()
    assert sorted("True cached" in finish(job) for job in jobs) == [False, True, True, True]
    assert count.take() == ALL


def test_a_waiting_process_takes_over_from_what_a_dead_one_committed(start, tmp_path, count):
    (tmp_path / "pause").touch()
    first = start(1)
    wait_for((tmp_path / "paused").exists)
    second = start(2)
    wait_for(lambda: "Waiting" in second.log())
    first.kill()
    (tmp_path / "pause").unlink()
    assert "resumed" in finish(second)
    calls = collections.Counter(count.take())
    assert sorted(calls) == ALL
    assert all(calls[row] == 1 for row in range(100))


@pytest.mark.parametrize(
    ("num_proc", "batched", "is_async"),
    [(None, False, False), (1, False, False), (None, True, False), (1, False, True)],
)
def test_no_row_before_an_exception_is_computed_again(source, tmp_path, count, num_proc, batched, is_async):
    broken = str(tmp_path / "broken")

    def fragile(row):
        for n in row["n"] if batched else [row["n"]]:
            if n == 150 and os.access(broken, os.F_OK):
                raise OSError("the service is down")
            count(n)
        return {"m": row["n"]}

    async def waiting(row):
        return fragile(row)

    keywords = {"function": waiting if is_async else fragile, "batched": batched, "batch_size": 10}
    os.mkdir(broken)
    with pytest.raises(OSError, match="of 200 rows are saved") as caught:
        source.map(**keywords, num_proc=num_proc)
    saved = int(caught.value.__notes__[-1].split()[0])
    count.take()
    os.rmdir(broken)
    assert source.map(**keywords)[:]["m"] == ALL
    again = count.take()
    # A worker may have finished its next task before the caller heard of the exception.
    assert (again[0], len(set(again)), len(again)) == (150, 200 - saved, 200 - saved)
    assert num_proc or saved == 150


def test_state_that_setup_made_is_not_resumed(source, tmp_path):
    broken = str(tmp_path / "broken")

    def is_new(row, seen):
        if row["n"] == 150 and os.access(broken, os.F_OK):
            raise OSError("the service is down")
        return row["n"] % 10 not in seen and not seen.add(row["n"] % 10)

    def fresh():
        return {"seen": set()}

    os.mkdir(broken)
    with pytest.raises(OSError, match="the service is down"):
        source.filter(is_new, setup=fresh)
    os.rmdir(broken)
    assert source.filter(is_new, setup=fresh)[:]["n"] == ALL[:10]


def test_a_worker_killed_while_it_writes_leaves_a_right_entry(source, tmp_path):
    from parmap.cache.segments import _BlobSink

    killed = str(tmp_path / "killed")

    def die_in_the_write(self, data):
        self.file.write(bytes(data)[: len(data) // 2])
        self.file.flush()
        support.kill_self()

    def pad(row):
        if row["n"] == 100 and not os.path.exists(killed):
            os.mkdir(killed)
            _BlobSink.write = die_in_the_write
        return {"m": str(row["n"]) * 100}

    first = source.map(pad, num_proc=2, new_fingerprint="pad")
    again = source.map(pad, new_fingerprint="pad")
    assert (first.report.retries, again.report.cached) == (1, True)
    assert first[:]["m"] == again[:]["m"] == [str(n) * 100 for n in ALL]


def test_threads_that_ask_for_one_map_compute_each_row_once(source, double, count):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: source.map(double)[:]["m"], range(4)))
    assert results == [list(range(0, 400, 2))] * 4
    assert count.take() == ALL


def sections(source, broken, **keywords):
    """Give each row the last heading before it. Only row 50 has one."""
    seen = []

    def section(row):
        if row["n"] in (49, 155) and (broken / str(row["n"])).exists():
            raise OSError("the service is down")
        if row["n"] == 50:
            seen.append("heading")
        return {"section": len(seen)}

    return source.map(section, **keywords)


def test_the_run_after_a_failure_says_that_state_made_it_start_again(source, tmp_path, cache_dir):
    (tmp_path / "155").touch()
    with pytest.raises(OSError, match="starts from the first row") as caught:
        sections(source, tmp_path)
    assert "saved" not in "".join(caught.value.__notes__)
    assert not list(cache_dir.rglob("*.segment"))
    (tmp_path / "155").unlink()
    out = sections(source, tmp_path)
    assert out[:]["section"] == [0] * 50 + [1] * 150
    assert re.search("started from the first row: the function changes .*'seen'", out.report.reasons[-1])


@pytest.mark.parametrize("num_proc", [None, 1])
def test_saved_rows_are_given_up_when_an_earlier_row_turns_out_to_change_state(source, tmp_path, cache_dir, num_proc):
    (tmp_path / "49").touch()
    with pytest.raises(OSError, match="of 200 rows are saved"):
        sections(source, tmp_path)
    # As if a second worker, which never met the heading, had finished the last rows.
    entry = Entry(next(cache_dir.rglob("journal.jsonl")).parent)
    first = [commit for commit in entry.commits() if commit.state is None]
    shift = 200 - first[-1].stop
    last = copy.deepcopy(first)
    for part in (part for commit in last for part in (commit, *commit.outputs)):
        part.start, part.stop = part.start + shift, part.stop + shift
    entry.restart(first + last)
    (tmp_path / "49").unlink()
    out = sections(source, tmp_path, num_proc=num_proc)
    assert out[:]["section"] == [0] * 50 + [1] * 150
    assert out.report.reasons[-1].startswith(f"resumed: {first[-1].stop} row")


@pytest.mark.filterwarnings("ignore:The function changes")
def test_a_result_with_state_serves_only_its_own_number_of_workers(source, tmp_path):
    runs = [sections(source, tmp_path, num_proc=num_proc) for num_proc in (2, 2, 3, None, 1)]
    assert [out.report.cached for out in runs] == [False, True, False, False, True]
    assert runs[3][:]["section"] == [0] * 50 + [1] * 150
    assert "from another number of workers, and the function changes" in runs[2].report.reasons[-1]


@pytest.mark.parametrize("num_proc", [None, 2])
@pytest.mark.parametrize(
    "pattern", ["entries", "journal.jsonl", pytest.param("*.segment", marks=pytest.mark.needs("changing mapped files"))]
)
@pytest.mark.parametrize("fails", [False, True])
def test_no_error_says_that_rows_are_saved_once_they_are_deleted(source, cache_dir, num_proc, pattern, fails):
    def delete(row):
        if row["n"] == 199:
            wait_for(lambda: any(path.stat().st_size for path in cache_dir.rglob("journal.jsonl")))
            for path in list(cache_dir.rglob(pattern)):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
            if fails:
                raise OSError("the service is down")
        return {"m": repr(row["n"])}

    with pytest.raises(OSError, match=r"the service is down|was deleted while in use") as caught:
        source.map(delete, num_proc=num_proc)
    assert "saved" not in str(caught.value) + "".join(getattr(caught.value, "__notes__", ()))

"""`backend="threads"`, and the user's own pools of threads. `test_contract.py` has what all backends promise."""

import asyncio
import contextlib
import itertools
import multiprocessing.pool
import os
import sqlite3
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parmap
from parmap import Dataset, imap, usage
from parmap.execution.guards.threads import unknown_python_threads
from tests.execution.support import log, logged, wait_for

POOLS = {"threads": lambda count: contextlib.nullcontext("threads"), "executor": ThreadPoolExecutor}
POOLS["multiprocessing"] = multiprocessing.pool.ThreadPool
CACHED = {"load_from_cache_file": True}


@pytest.fixture(params=POOLS)
def on_threads(request, cache_dir):
    with POOLS[request.param](4) as backend:
        yield {"backend": backend, "num_proc": 4}


@pytest.fixture
def patient(monkeypatch):
    """On a busy machine, many threads can take more than a second to close their job."""
    monkeypatch.setattr("parmap.execution.scheduler.thread_workers._FINISH_SECONDS", 60)


def numbers(count):
    return Dataset.from_dict({"n": list(range(count))})


def ours():
    return [thread for thread in threading.enumerate() if thread.name == "worker of parmap"]


@settings(max_examples=15)
@given(st.lists(st.text(max_size=3), max_size=150), st.integers(1, 9), st.integers(1, 20))
def test_maps_filters_and_streams_give_the_rows_of_a_plain_loop(texts, threads, size):
    def twice(batch):
        return {"text": [text for text in batch["text"] for _ in range(2)]}

    dataset, options = Dataset.from_dict({"text": texts}), {"backend": "threads", "num_proc": threads}
    expected = [text for text in texts for _ in range(2) if text.isalpha()]
    for source in (dataset, dataset.to_iterable_dataset()):
        doubled = source.map(twice, batched=True, batch_size=size, **options)
        assert [row["text"] for row in doubled.filter(lambda row: str.isalpha(row["text"]), **options)] == expected


def test_objects_that_cannot_travel_go_in_and_come_out_as_they_are(on_threads):
    database, items = sqlite3.connect(":memory:", check_same_thread=False), [(part for part in ()) for _ in range(50)]
    with contextlib.closing(database):
        results = imap(lambda item: (item, database), items, **on_threads)
        assert list(results) == [(item, database) for item in items]
    assert results.report.serializer is None

    error = ValueError(items[0])

    def fail(item):
        raise error

    with pytest.raises(ValueError) as caught:
        list(imap(fail, [0], **on_threads))
    assert caught.value is error


def test_hundreds_of_threads_wait_at_once_write_one_file_and_end_with_their_map(cache_dir, patient):
    everyone = threading.Barrier(300)

    def wait(row, rank):
        everyone.wait(60)
        return {"rank": rank}

    mapped = numbers(300).map(wait, with_rank=True, backend="threads", num_proc=300, new_fingerprint="wait", **CACHED)

    assert sorted(mapped["rank"]) == list(range(300))
    assert len(list(cache_dir.glob("entries/*/*/*.segment"))) == 1
    assert not ours()


def test_setup_runs_once_in_each_thread_which_then_uses_what_it_made_in_later_maps_too(tmp_path):
    def connect(rank):
        log(tmp_path / "ranks", rank)
        return {"database": sqlite3.connect(":memory:")}  # It refuses any other thread.

    def ask(item, database):
        return database.execute("select ? + 1", [item]).fetchone()[0]

    with parmap.get_executor("threads") as executor:
        for _ in range(2):
            assert list(imap(ask, range(99), setup=connect, backend=executor, num_proc=3)) == list(range(1, 100))
    assert sorted(logged(tmp_path / "ranks")) == [0, 1, 2]
    assert not ours()


def test_what_threads_cannot_do_is_refused(on_threads):
    with pytest.raises(ValueError, match="timeout=1 needs a worker process that can be killed"):
        numbers(4).map(dict, timeout=1, **on_threads)
    with pytest.raises(ValueError, match="seed= cannot be honoured on threads"):
        numbers(4).map(lambda row: {"m": str(row)}, seed=0, **on_threads)
    with pytest.raises(ValueError, match="seed= cannot be honoured on threads"):
        list(numbers(4).to_iterable_dataset().map(dict, seed=0, **on_threads))
    with pytest.raises(ValueError, match="has no start methods"):
        imap(str, [0], start_method="fork", **on_threads)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_failed_map_resumes_and_its_result_is_cached(on_threads, tmp_path, is_async):
    def negate(row):
        if row["n"] == 350 and not os.access(tmp_path / "mended", os.F_OK):
            raise KeyError("not yet")
        log(tmp_path / "calls", row["n"])
        return {"m": -row["n"]}

    async def later(row):
        await asyncio.sleep(0)
        return negate(row)

    function = later if is_async else negate
    with pytest.raises(KeyError):
        numbers(400).map(function, **on_threads, **CACHED)
    (tmp_path / "mended").touch()
    (tmp_path / "calls").unlink()

    assert list(numbers(400).map(function, **on_threads, **CACHED)["m"]) == [-n for n in range(400)]
    assert 0 < len(logged(tmp_path / "calls")) < 400
    assert numbers(400).map(function, **on_threads, **CACHED).report.cached


def test_a_function_that_can_change_nothing_shares_its_cache_with_other_backends(cache_dir):
    def square(row):
        return {"m": pow(row["n"], 2)}

    numbers(50).map(square, backend="threads", num_proc=3, **CACHED)
    assert numbers(50).map(square, **CACHED).report.cached


def test_state_that_threads_share_gets_a_warning_and_is_neither_resumed_nor_served_to_other_backends(
    on_threads, tmp_path
):
    seen = set()

    def is_new(row):
        if row["n"] == 390 and not os.access(tmp_path / "mended", os.F_OK):
            raise KeyError("not yet")
        before = len(seen)
        seen.add(row["n"] % 5)
        return len(seen) > before

    with pytest.raises(KeyError) as caught:
        numbers(400).filter(is_new, **on_threads, **CACHED)
    assert "starts from the first row, because the function changes" in caught.value.__notes__[-1]

    (tmp_path / "mended").touch()
    for is_hit in (False, True):
        seen.clear()
        with pytest.warns(UserWarning, match="changes .*seen.*, which all threads share, in an order that differs"):
            assert numbers(400).filter(is_new, **on_threads, **CACHED).report.cached == is_hit
    with pytest.warns(UserWarning, match="each worker has its own copy"):
        assert not numbers(400).filter(is_new, num_proc=4, **CACHED).report.cached


def test_rows_made_with_a_scratch_buffer_that_threads_may_have_mixed_up_serve_no_other_backend(cache_dir):
    buffer = []

    def spell(row):
        buffer.extend(str(row["n"]))
        spelled = " ".join(buffer)
        buffer.clear()
        return {"spelled": spelled}

    with warnings.catch_warnings(action="ignore"):
        numbers(30).map(spell, backend="threads", num_proc=2, **CACHED)
    assert not numbers(30).map(spell, **CACHED).report.cached


def test_a_variable_that_one_thread_reads_belongs_to_the_cached_result(cache_dir, monkeypatch):
    def read(row):
        import os

        return {"mode": os.environ["MODE"] if row["n"] == 77 else ""}

    for mode in ("a", "b"):
        monkeypatch.setenv("MODE", mode)
        assert numbers(200).map(read, backend="threads", num_proc=8, **CACHED)[77]["mode"] == mode
    assert not usage.is_recording()


def test_each_thread_notes_only_its_own_media():
    both, noted = threading.Barrier(2), {}

    def note(name):
        with usage.Recorder(files=True, among_threads=True) as recorder:
            both.wait(60)
            usage.note(usage.MEDIA, name, "stamp")
            usage.replay({usage.MEDIA: {f"{name} again": "stamp"}})
            both.wait(60)
        noted[name] = list(recorder.take()[usage.MEDIA])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(note, "ab"))
    assert noted == {"a": ["a", "a again"], "b": ["b", "b again"]}


@pytest.mark.parametrize("is_bound_early", [False, True])
def test_a_shared_tokenizer_gives_each_call_its_own_lengths(tokenizer_dir, is_bound_early):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_dir)
    tokenizer.pad_token, plain = tokenizer.eos_token, type(tokenizer).__call__
    encode = tokenizer.encode if is_bound_early else lambda text, **keywords: tokenizer(text, **keywords)["input_ids"]

    def length(row):
        return {"length": len(encode("a b c " * 9, truncation=True, max_length=1 + row["n"] % 20))}

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        mapped = numbers(1500).map(length, backend="threads", num_proc=8)
    finally:
        sys.setswitchinterval(interval)

    assert list(mapped["length"]) == [1 + n % 20 for n in range(1500)]
    assert type(tokenizer).__call__ is plain


def test_threads_take_the_callers_torch_and_numpy_modes_and_a_pool_gets_its_own_back():
    import torch

    def modes(_=None):
        return torch.is_grad_enabled(), np.geterr()["divide"]

    with ThreadPoolExecutor(1) as pool:
        with torch.no_grad(), np.errstate(divide="raise"):
            assert [*imap(modes, [0], backend="threads"), *imap(modes, [0], backend=pool)] == [(False, "raise")] * 2
        assert pool.submit(modes).result() == (True, "warn")


def test_an_error_does_not_wait_for_a_call_that_hangs_and_no_fork_is_made_beside_that_call():
    released, began = threading.Event(), threading.Event()

    def work(item):
        if item == 1:
            began.set()
            released.wait()
        began.wait(60)
        raise KeyError(item)

    with pytest.raises(KeyError):
        list(imap(work, range(2), backend="threads", num_proc=2))
    assert any("worker of parmap" in thread for thread in unknown_python_threads())
    released.set()
    wait_for(lambda: not ours())


def test_large_results_do_not_pile_up_behind_a_slow_item():
    drawn, block = itertools.count(), np.zeros(1 << 20, np.uint8)

    def work(item):
        if item == 0:
            threading.Event().wait(0.5)
        return block

    with imap(work, drawn, backend="threads", num_proc=2) as results:
        next(results)
    assert next(drawn) < 1000


def test_a_pool_that_was_shut_down_is_an_error():
    with ThreadPoolExecutor(1) as pool:
        pass
    with pytest.raises(parmap.WorkerDiedError, match="cannot schedule new futures after shutdown"):
        list(imap(str, [0], backend=pool))

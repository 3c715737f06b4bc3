import asyncio
import time

import pytest

from parmap import config, imap
from tests.execution import support


def test_unordered_results_come_as_they_finish(tmp_path):
    def work(item):
        support.wait_for(lambda: item or (tmp_path / "go").exists())
        return item

    with imap(work, range(2), num_proc=2, ordered=False) as results:
        assert next(results) == 1
        (tmp_path / "go").touch()
        assert list(results) == [0]


@pytest.mark.parametrize("num_proc", [None, 1])
def test_unordered_async_results_do_not_wait_for_their_neighbours(num_proc, tmp_path):
    async def work(item):
        while item == 0 and not (tmp_path / "go").exists():
            await asyncio.sleep(0.01)
        return item

    with imap(work, range(5), num_proc=num_proc, ordered=False) as results:
        assert sorted(next(results) for _ in range(4)) == [1, 2, 3, 4]
        (tmp_path / "go").touch()
        assert list(results) == [0]


@pytest.mark.filterwarnings("ignore:item .* was skipped")
@pytest.mark.parametrize("num_proc", [None, 2])
@pytest.mark.parametrize("ordered", [True, False])
def test_limited_async_calls_give_each_result_once(num_proc, ordered):
    async def work(item):
        await asyncio.sleep(0.25 if item % 100 == 1 else 0)
        return 1 // (item % 7 != 0) * item

    results = imap(work, iter(range(300)), num_proc=num_proc, ordered=ordered, max_concurrency=8, on_error="skip")
    assert (list if ordered else sorted)(results) == [item for item in range(300) if item % 7]
    assert len(results.report.errors) == 43


@pytest.mark.parametrize("num_proc", [None, 2])
def test_an_error_of_limited_async_calls_comes_after_the_results_before_it(num_proc, monkeypatch):
    monkeypatch.setattr("parmap.execution.scheduler.results._ERROR_SECONDS", 100)  # One worker may start late.

    async def work(item):
        await asyncio.sleep(0.3 * (item == 5))
        return 1 // (item - 5) * 0 + item

    results = imap(work, range(20), num_proc=num_proc, max_concurrency=4)
    assert [next(results) for _ in range(5)] == list(range(5))
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize("desc", [None, "Asking"])
def test_desc_shows_a_progress_bar(desc, capsys, monkeypatch):
    monkeypatch.setattr(config, "are_progress_bars_disabled", lambda: False)
    list(imap(time.sleep, [0.1] * 4, desc=desc))
    shown = capsys.readouterr().err
    assert ("Asking: 100%" in shown and "4/4" in shown) if desc else not shown

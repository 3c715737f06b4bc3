import pytest


def test_an_unknown_threads_lock_hangs_a_bare_fork_so_workers_start_afresh(observe, tmp_path):
    (tmp_path / "shared.py").write_text(
        "import threading\nLOCK = threading.Lock()\ndef work():\n    with LOCK:\n        return 1\n"
    )
    seen = observe(
        """
        import warnings
        import shared
        from forking import bare_fork, held, mapped, plan

        with held(shared.LOCK, "uploader"):
            seen.update(bare=bare_fork(shared.work), backend=plan().backend, rows=mapped(shared.work, 1))
            seen["reasons"] = " ".join(plan().reasons)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                seen["obeyed"] = mapped(lambda: "forking" in sys.modules and os.getppid(), 1, start_method="fork")
            seen.update(warnings=" ".join(str(warning.message) for warning in caught), pid=os.getpid())
        seen["afterwards"] = plan().start_method
        """
    )
    assert (seen["bare"], seen["backend"], seen["rows"], seen["afterwards"]) == ("hangs", "loky", [1], "fork")
    assert "'uploader' (in forking.hold)" in seen["reasons"]
    assert "uploader" in seen["warnings"]
    assert seen["obeyed"] == [seen["pid"]]


def test_housekeeping_threads_and_idle_pools_keep_the_fork(observe):
    seen = observe(
        """
        import concurrent.futures, multiprocessing.pool, threading
        import fsspec.asyn, joblib, loky, pathos.pools, tqdm
        from forking import eventually, mapped, plan

        starts = {
            "tqdm": lambda: tqdm.tqdm(total=1),
            "fsspec": fsspec.asyn.get_loop,
            "timer": lambda: threading.Timer(1000, print).start(),
            "futures": lambda: (pool := concurrent.futures.ThreadPoolExecutor(1), pool.submit(abs, 1).result()),
            "thread pool": lambda: multiprocessing.pool.ThreadPool(1),
            "pathos": lambda: pathos.pools.ProcessPool(1),
            "joblib": lambda: joblib.Parallel(2)([joblib.delayed(abs)(1)]),
        }
        kept = {}
        for name, start in starts.items():
            before = threading.active_count()
            kept[name] = start()
            assert threading.active_count() > before, name
            seen[name] = eventually(lambda: plan().start_method == "fork") and mapped(lambda: 1) == [1, 1]
        kept["pathos"].terminate()
        joblib.externals.loky.get_reusable_executor().shutdown(kill_workers=True)
        """
    )
    assert len(seen) == 7
    assert all(seen.values()), seen


@pytest.mark.parametrize(
    "start",
    [
        "concurrent.futures.ThreadPoolExecutor(1).submit(work)",
        "pool = multiprocessing.pool.ThreadPool(1); pool.apply_async(work)",
        "threading.Timer(0, work).start()",
        "_thread.start_new_thread(work, ())",
        "threading.Thread(target=lambda: list(parmap.imap(work, [0]))).start()",
    ],
)
def test_a_thread_that_runs_the_users_code_rules_fork_out(observe, start):
    seen = observe(
        f"""
        import _thread, concurrent.futures, multiprocessing.pool, threading
        import parmap
        from forking import plan
        begun = threading.Event()

        def work(*args):
            begun.set()
            threading.Event().wait()

        {start}
        begun.wait()
        seen.update(backend=plan().backend, reasons=" ".join(plan().reasons))
        """
    )
    assert seen["backend"] == "loky"
    assert "__main__.work" in seen["reasons"]


def test_a_map_in_another_thread_and_a_main_thread_that_waits_keep_the_fork(observe):
    seen = observe(
        """
        import concurrent.futures, threading
        from forking import eventually, mapped, plan

        def wait_for_release():
            open("begun", "w").close()
            return eventually(lambda: os.path.exists("release"))

        def forks():
            return eventually(lambda: plan().start_method == "fork")

        thread = threading.Thread(target=lambda: seen.update(joined=forks()))
        thread.start()
        thread.join()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            seen["awaited"] = pool.submit(forks).result()
            other = pool.submit(mapped, wait_for_release, 1)
            eventually(lambda: os.path.exists("begun"))
            seen["beside_a_map"] = [plan().start_method for _ in range(20)] == ["fork"] * 20
            open("release", "w").close()
            seen["other"] = other.result()
        """
    )
    assert seen == {"joined": True, "awaited": True, "beside_a_map": True, "other": [True]}

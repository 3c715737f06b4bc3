def test_a_child_killed_while_it_holds_tqdms_lock_blocks_the_parent_unless_it_is_a_worker(observe):
    seen = observe(
        """
        import signal
        import parmap
        from tqdm import tqdm
        from forking import bare_fork, mapped

        def die_while_drawing():
            tqdm.get_lock().acquire()
            os.kill(os.getpid(), signal.SIGKILL)

        def parent_can_draw():
            lock = tqdm.get_lock().mp_lock
            return lock.acquire(False) and lock.release() is None

        tqdm.get_lock()
        try:
            mapped(die_while_drawing, 1, retries=0, start_method="fork")
        except parmap.WorkerDiedError:
            seen["after_worker"] = parent_can_draw()
        bare_fork(die_while_drawing)
        seen["after_bare"] = parent_can_draw()
        """
    )
    assert seen == {"after_worker": True, "after_bare": False}


def test_fsspecs_lock_loop_and_file_systems_work_in_a_worker(observe):
    seen = observe(
        """
        import fsspec.asyn
        from forking import bare_fork, held, mapped, plan

        class Remote(fsspec.asyn.AsyncFileSystem):
            def __init__(self, greeting, **options):
                super().__init__(**options)
                self.greeting = greeting

            async def _cat_file(self, path, **options):
                return self.greeting + path

        inherited = Remote("hello ")
        inherited.cat_file("parent")
        afresh = lambda: Remote("hi ").cat_file("worker")
        again = lambda: inherited.cat_file("worker")

        seen.update(start=plan().start_method, bare_inherited=bare_fork(again), inherited=mapped(again))
        with held(fsspec.asyn.get_lock(), "fsspecIO"):
            seen.update(bare_afresh=bare_fork(afresh), afresh=mapped(afresh))
        seen["parent"] = inherited.cat_file("parent")
        """
    )
    assert "not fork-safe" in seen.pop("bare_inherited")
    assert seen == {
        "start": "fork",
        "inherited": ["hello worker"] * 2,
        "bare_afresh": "hangs",
        "afresh": ["hi worker"] * 2,
        "parent": "hello parent",
    }


def test_a_stream_that_another_thread_is_writing_to_hangs_a_bare_fork_but_no_worker(observe):
    seen = observe(
        """
        import io, threading
        from forking import bare_fork
        from parmap.execution.guards import plan_repair

        class Terminal(io.RawIOBase):
            parent, busy, written = os.getpid(), threading.Event(), b""

            def writable(self):
                return True

            def write(self, data):
                if os.getpid() == self.parent:
                    self.busy.set()
                    threading.Event().wait()
                self.written += bytes(data)
                return len(data)

        terminal = Terminal()
        sys.stderr = stream = io.TextIOWrapper(io.BufferedWriter(terminal))
        threading.Thread(target=lambda: print("the parent's bar", file=stream, flush=True), daemon=True).start()
        terminal.busy.wait()

        def speak():
            print("worker", file=stream, flush=True)
            return terminal.written.decode()

        repair = plan_repair(2)
        seen.update(bare=bare_fork(speak), guarded=bare_fork(lambda: repair.apply(True) or speak()))
        """
    )
    assert seen == {"bare": "hangs", "guarded": "worker\n"}


def test_an_import_that_another_thread_has_begun_hangs_a_bare_fork_but_no_worker(observe, tmp_path):
    (tmp_path / "slow.py").write_text("import __main__\n__main__.pause()\nVALUE = 7\n")
    seen = observe(
        """
        import threading
        from forking import bare_fork
        from parmap.execution.guards import plan_repair

        parent, begun = os.getpid(), threading.Event()

        def pause():
            if os.getpid() == parent:
                begun.set()
                threading.Event().wait()

        def use():
            import slow
            return slow.VALUE

        repair = plan_repair(2)
        threading.Thread(target=use, daemon=True).start()
        begun.wait()
        seen.update(bare=bare_fork(use), guarded=bare_fork(lambda: repair.apply(True) or use()))
        """
    )
    assert seen == {"bare": "hangs", "guarded": 7}


def test_beside_a_half_read_arrow_scanner_a_worker_opens_the_same_file_afresh(observe):
    seen = observe(
        """
        import numpy, pyarrow, pyarrow.dataset, pyarrow.parquet
        import parmap

        pyarrow.parquet.write_table(pyarrow.table({"n": numpy.arange(200_000)}), "n.parquet", row_group_size=500)
        batches = pyarrow.dataset.dataset("n.parquet").to_batches(batch_readahead=1, fragment_readahead=1)
        next(batches)
        rows = parmap.load_dataset("parquet", data_files="n.parquet", split="train").select(range(4))
        out = rows.map(lambda row: {"all": pyarrow.parquet.read_table("n.parquet").num_rows}, num_proc=2, timeout=100)
        seen.update(start=out.report.start_method, rows=list(out["all"]))
        """
    )
    assert seen == {"start": "fork", "rows": [200_000] * 4}

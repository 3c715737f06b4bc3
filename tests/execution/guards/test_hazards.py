import pytest

from parmap.execution.guards import Hazard, choose_start_method

CURABLE = Hazard("torch", "torch has a pool", "workers avoid it")
INCURABLE = Hazard("cuda", "CUDA is initialized", None)


def test_linux_forks_when_every_hazard_has_a_cure():
    assert choose_start_method([], "linux").fork
    choice = choose_start_method([CURABLE], "linux")
    assert choice.fork
    assert "torch has a pool: workers avoid it" in choice.reasons


def test_one_hazard_without_a_cure_rules_fork_out():
    assert choose_start_method([CURABLE, INCURABLE], "linux") == (False, ("no fork: CUDA is initialized",))


@pytest.mark.parametrize(("platform", "word"), [("darwin", "macOS"), ("win32", "Windows"), ("freebsd14", "freebsd14")])
@pytest.mark.parametrize("hazards", [[], [CURABLE]])
def test_other_platforms_never_fork(platform, word, hazards):
    choice = choose_start_method(hazards, platform)
    assert not choice.fork
    assert word in choice.reasons[0]


def test_polars_hangs_a_bare_fork_so_workers_start_afresh(observe):
    seen = observe(
        """
        import polars
        from forking import bare_fork, mapped, plan

        def groups():
            return len(polars.DataFrame({"n": range(100_000)}).group_by(polars.col("n") % 3).len())

        seen["imported"] = [plan().start_method, mapped(groups, 1)]
        groups()
        seen.update(bare=bare_fork(groups), used=[plan().backend, mapped(groups, 1)], reasons=" ".join(plan().reasons))
        """
    )
    assert "polars" in seen.pop("reasons")
    assert seen == {"imported": ["fork", [3]], "bare": "hangs", "used": ["loky", [3]]}


def test_threads_are_known_by_the_names_that_native_runtimes_give_them(observe):
    seen = observe(
        """
        import threading
        from parmap.execution.guards import find_hazards, threads

        threads._NAMING_SECONDS = 1000
        thread = threading.Thread(target=threading.Event().wait, name="parmap-test", daemon=True)
        thread.start()
        for name in ["tokio-runtime-w", "grpc_global_tim", "event_engine", "tf_XLAEigen", "jemalloc_bg_thd", "python"]:
            with open(f"/proc/self/task/{thread.native_id}/comm", "w") as file:
                file.write(name)
            seen[name] = [hazard.name for hazard in find_hazards() if hazard.cure is None]
        """
    )
    assert list(seen.values()) == [["tokio"], ["grpc"], ["grpc"], ["xla"], [], []]


def test_a_settled_thread_is_not_read_again_and_is_forgotten_when_it_ends(observe):
    seen = observe(
        """
        import threading
        from forking import eventually
        from parmap.execution.guards import threads

        threads._NAMING_SECONDS, done, reads = 0, threading.Event(), []
        sys.addaudithook(lambda event, args: event == "open" and reads.append(args[0]))
        thread = threading.Thread(target=done.wait)
        thread.start()
        name = f"/proc/self/task/{thread.native_id}/comm"
        with open(name, "w") as file:
            file.write("tokio-runtime-w")
        reads.clear()
        seen.update(alive=[threads.native_runtimes() for _ in range(5)], reads=reads.count(name))
        done.set()
        seen["forgotten"] = eventually(lambda: not threads.native_runtimes())
        """
    )
    assert seen == {"alive": [["tokio"]] * 5, "reads": 2, "forgotten": True}


def test_torchs_own_cuda_flag_rules_fork_out_and_transformers_does_not(observe, tokenizer_dir):
    seen = observe(
        """
        import torch, transformers
        from forking import plan
        transformers.AutoTokenizer.from_pretrained(sys.argv[1])(["one two"] * 8)
        loader = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
        next(loader)
        seen["before"] = plan().start_method
        del loader
        torch.cuda._initialized = True
        seen.update(flag_is_torchs=torch.cuda.is_initialized(), after=plan().backend)
        """,
        tokenizer_dir,
    )
    assert seen == {"before": "fork", "flag_is_torchs": True, "after": "loky"}

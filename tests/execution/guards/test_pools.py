import pytest

from parmap.execution.guards import usable_cpus
from parmap.execution.guards.pools import pool_environment


def test_torch_hangs_a_bare_fork_but_no_worker_and_the_parent_is_unchanged(observe):
    seen = observe(
        """
        import multiprocessing, random, signal
        import numpy, threadpoolctl, torch
        from forking import bare_fork, mapped, plan
        from parmap.execution.guards import repair_forked_child

        def multiply():
            return (torch.ones(400, 400) @ torch.ones(400, 400)).sum().item()

        def settings():
            sizes = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
            return (
                dict(os.environ), torch.get_num_threads(), sizes, os.sched_getaffinity(0),
                random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
                multiprocessing.get_start_method(allow_none=True), list(sys.meta_path),
                [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD)],
            )

        def draw():
            return [random.random(), numpy.random.rand(), torch.rand(1).item()]

        torch.set_num_threads(2)
        multiply()
        import parmap.execution, pyarrow
        before = settings()
        seen.update(bare=bare_fork(multiply), guarded=mapped(multiply), alone=mapped(multiply, 1))
        seen["loader"] = bare_fork(lambda: repair_forked_child() or multiply())
        seen.update(start=plan().start_method, reasons=" ".join(plan().reasons))
        seen["bare_draws"] = [bare_fork(draw), bare_fork(draw)]
        seen["draws"] = [mapped(draw, 1)[0], mapped(draw, 1)[0]]
        mapped(os.getpid, 1, start_method="spawn")
        seen["changed"] = [index for index, pair in enumerate(zip(before, settings())) if pair[0] != pair[1]]

        os.environ["OMP_NUM_THREADS"] = "2"
        seen["with_a_number_set"] = mapped(multiply)
        """
    )
    product = 400.0**3
    assert seen["bare"] == "hangs"
    assert seen["guarded"] == seen["with_a_number_set"] == [product] * 2
    assert seen["alone"] == [seen["loader"]] == [product]
    assert seen["start"] == "fork"
    assert "torch" in seen["reasons"]
    assert seen["bare_draws"][0][1:] == seen["bare_draws"][1][1:]
    assert all(first != second for first, second in zip(*seen["draws"], strict=True))
    assert seen["changed"] == []


TOKENIZER = """
    from tokenizers import Tokenizer
    from forking import bare_fork, mapped
    tokenizer = Tokenizer.from_file(os.path.join(sys.argv[1], "tokenizer.json"))

    def encode():
        return sum(len(encoding.ids) for encoding in tokenizer.encode_batch(["one two three"] * 64))

    def threads_started():
        before = len(os.listdir("/proc/self/task"))
        encode()
        return len(os.listdir("/proc/self/task")) - before
"""


def test_a_tokenizer_that_ran_in_parallel_hangs_a_bare_fork_but_no_worker(observe, tokenizer_dir):
    script = """
    encode()
    seen.update(bare=bare_fork(encode), guarded=mapped(encode), alone=mapped(encode, 1))
    seen["parent"] = os.environ["TOKENIZERS_PARALLELISM"]
    """
    seen = observe(TOKENIZER + script, tokenizer_dir, env={"TOKENIZERS_PARALLELISM": "true"})
    assert seen == {"bare": "hangs", "guarded": [192, 192], "alone": [192], "parent": "true"}


def test_a_tokenizer_gets_its_share_of_the_cpus_until_its_pool_has_run(observe, tokenizer_dir, all_cpus):
    script = """
    from parmap.execution.guards import cpus
    cpus.count_cpus = lambda mask: 6
    seen.update(three_each=mapped(threads_started, 2), one_each=mapped(threads_started, 6))
    encode()
    seen["after_use"] = mapped(threads_started, 2)
    """
    seen = observe(TOKENIZER + script, tokenizer_dir)
    assert (max(seen["three_each"]), max(seen["one_each"]), max(seen["after_use"])) == (3, 0, 0)


POOLS = """
    import numpy, pyarrow
    from forking import bare_fork, mapped
    from parmap.execution.guards import usable_cpus

    def sizes():
        import numpy, pyarrow, threadpoolctl
        numpy.ones((300, 300)) @ numpy.ones((300, 300))
        (blas,) = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
        return [blas, pyarrow.cpu_count()]

    workers = usable_cpus()
    seen.update(bare=bare_fork(sizes), fork=mapped(sizes, workers)[0], alone=mapped(sizes, 1)[0])
    seen.update(spawn=mapped(sizes, workers, start_method="spawn")[0], parent=sizes())
"""


def test_blas_and_arrow_get_their_share_of_the_cpus(observe, all_cpus):
    seen = observe(POOLS)
    assert seen["bare"] == seen["parent"]
    assert min(seen["bare"]) > 1
    assert seen["fork"] == seen["spawn"] == [1, 1]
    assert seen["alone"] == [min(size, usable_cpus()) for size in seen["parent"]]


def test_a_pool_size_that_the_user_set_is_kept(observe, all_cpus):
    seen = observe(POOLS, env={"OMP_NUM_THREADS": "2"})
    assert seen["fork"] == seen["spawn"] == [2, 2]


def test_a_forked_worker_starts_no_blas_threads_as_it_would_with_threadpoolctls_setter(observe, all_cpus):
    script = """
    import numpy
    from forking import bare_fork, mapped
    from parmap.execution.guards import usable_cpus

    def native_threads():
        import threading
        numpy.ones((300, 300)) @ numpy.ones((300, 300))
        return len(os.listdir("/proc/self/task")) - threading.active_count()

    seen["threads"] = max(mapped(native_threads, usable_cpus()))
    seen["variable"] = os.environ.get("KMP_DUPLICATE_LIB_OK")
    import threadpoolctl
    seen["threadpoolctl"] = bare_fork(lambda: threadpoolctl.threadpool_limits(1) and native_threads() > 0)
    """
    assert observe(script) == {"threads": 0, "variable": None, "threadpoolctl": True}


@pytest.mark.parametrize("name", ["OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS", "TOKENIZERS_PARALLELISM"])
def test_the_plan_sets_no_variable_that_the_user_set(monkeypatch, name):
    for other in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS", "TOKENIZERS_PARALLELISM"):
        monkeypatch.delenv(other, raising=False)
    assert name in pool_environment(1)
    monkeypatch.setenv(name, "3")
    assert name not in pool_environment(1)

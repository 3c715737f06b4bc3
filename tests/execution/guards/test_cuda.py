import subprocess

import pytest

from tests.execution.guards.gpu import DRIVER


@pytest.fixture(autouse=True)
def driver(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)


def test_a_started_driver_rules_fork_out_and_a_loaded_one_does_not(observe):
    seen = observe(
        """
        import gpu
        from forking import bare_fork, mapped, plan
        seen["absent"] = plan().backend
        gpu.driver()
        seen["loaded"] = plan().backend
        gpu.compute(0)
        seen.update(started=plan().backend, reasons=" ".join(plan().reasons))
        seen.update(bare=bare_fork(lambda: gpu.compute(1)), rows=mapped(lambda: gpu.compute(1)))
        """
    )
    assert "CUDA" in seen.pop("reasons")
    assert "CUDA error 3" in seen.pop("bare")
    assert seen == {"absent": "multiprocessing", "loaded": "multiprocessing", "started": "loky", "rows": [1, 1]}


def test_workers_that_start_after_the_caller_has_started_cuda_do_not_fork(observe):
    seen = observe(
        """
        import gpu, parmap
        from forking import eventually

        def die_once(item):
            if item == 1 and not os.path.exists("died") and eventually(lambda: os.path.exists("started")):
                open("died", "w").close()
                os._exit(1)
            return gpu.compute(item)

        lazy = parmap.imap(gpu.compute, range(3), num_proc=2)
        results = parmap.imap(die_once, range(3), num_proc=1)
        seen.update(first=next(results), before=results.report.start_method)
        gpu.compute(0)
        open("started", "w").close()
        seen.update(rest=list(results), after=results.report.start_method, reasons=" ".join(results.report.reasons))
        seen["lazy"] = list(lazy)
        """
    )
    assert "later, no fork: CUDA" in seen.pop("reasons")
    assert seen == {"first": 0, "before": "fork", "rest": [1, 2], "after": "spawn", "lazy": [0, 1, 2]}


def test_a_function_that_only_a_fork_can_carry_is_still_forked_after_cuda_has_started(observe):
    seen = observe(
        """
        import gpu, parmap
        numbers = (number for number in [7])
        results = parmap.imap(lambda _: next(numbers), [0], num_proc=1)
        gpu.compute(0)
        seen.update(rows=list(results), method=results.report.start_method)
        """
    )
    assert seen == {"rows": [7], "method": "fork"}


def test_warm_workers_that_were_forked_before_cuda_started_are_kept(observe):
    seen = observe(
        """
        import gpu, parmap
        from forking import mapped
        with parmap.get_executor("auto") as executor:
            for when in ("before", "after"):
                seen[when] = mapped(lambda: gpu.compute(os.getpid()), backend=executor)
                gpu.compute(0)
            results = parmap.imap(abs, [0], backend=executor)
            seen.update(rows=list(results), reasons=" ".join(results.report.reasons))
        """
    )
    assert seen["before"] == seen["after"]
    assert "forked while that was safe" in seen["reasons"]


def test_a_map_stores_cupy_arrays(observe, tmp_path):
    (tmp_path / "cupy.py").write_text(
        "class ndarray:\n"
        "    def __init__(self, host): self.get, self.shape = lambda: host, host.shape\n"
        "    def __len__(self): return self.shape[0]\n"
        "    def __getitem__(self, key): return ndarray(self.get()[key])\n"
        "    def copy(self): return ndarray(self.get().copy())\n"
        "    def __array__(self, *args, **keywords): raise TypeError('Implicit conversion is not allowed')\n"
    )
    seen = observe(
        """
        import cupy, numpy, parmap
        rows = parmap.Dataset.from_dict({"n": [1, 2]})
        seen["rows"] = list(rows.map(lambda row: {"y": cupy.ndarray(numpy.arange(row["n"]))})["y"])
        seen["batch"] = list(rows.map(lambda batch: {"y": cupy.ndarray(numpy.array(batch["n"]))}, batched=True)["y"])

        def refill(row, buffer):
            buffer.get()[0] = row["n"]
            return {"y": buffer}

        rows = parmap.Dataset.from_dict({"n": list(range(9))})
        seen["refilled"] = list(rows.map(refill, setup=lambda: {"buffer": cupy.ndarray(numpy.zeros(1, int))})["y"])
        """
    )
    assert seen == {"rows": [[0], [0, 1]], "batch": [1, 2], "refilled": [[n] for n in range(9)]}


def test_an_error_that_leaves_cuda_unusable_costs_no_other_row_and_no_later_map(observe):
    seen = observe(
        """
        import gpu, parmap

        def look_up(item):
            if item == 3:
                raise KeyError(item)
            return gpu.compute(item, bad=item == 1)

        def run(**keywords):
            results = parmap.imap(look_up, range(5), **keywords)
            try:
                return list(results), {error.index: error.message for error in results.report.errors}
            except RuntimeError as error:
                return " ".join([str(error), *error.__notes__])

        seen["skipped"] = run(num_proc=1, on_error="skip")
        with parmap.get_executor("auto") as executor:
            seen["raised"] = run(num_proc=1, backend=executor)
            seen["later"] = list(parmap.imap(gpu.compute, [5], backend=executor))
        seen["here"] = run(on_error="skip")
        """
    )
    rows, errors = seen["skipped"]
    assert rows == [0, 2, 4]
    assert "leaves CUDA unusable" in errors["1"]
    assert errors["3"].startswith("KeyError")
    assert seen["raised"] == "CUDA error 710 The function failed at item 1."
    assert seen["later"] == [5]
    assert "item 1. It is not skipped" in seen["here"]


def test_a_call_that_starts_cuda_is_seeded_and_the_callers_own_seed_is_kept(observe):
    seen = observe(
        """
        import gpu, parmap, torch
        from forking import bare_fork, mapped

        def seeded(num_proc):
            return list(parmap.imap(lambda _: gpu.draw(), range(3), num_proc=num_proc, seed=1))

        torch.manual_seed(5)
        seen["own"] = [bare_fork(gpu.draw)]
        list(parmap.imap(abs, [0], seed=1))
        seen["own"].append(bare_fork(gpu.draw))
        seen["unseeded"] = mapped(gpu.draw)
        seen["seeded"] = [seeded(num_proc) for num_proc in (1, 3, None, None)]
        seen["own"].append(gpu.draw())
        """
    )
    assert len(set(seen["unseeded"])) == 2
    assert len(set(seen["seeded"][0])) == 3
    assert seen["seeded"] == seen["seeded"][:1] * 4
    assert seen["own"] == seen["own"][:1] * 3

import pickle

import pytest

from parmap.execution.guards import plan_repair


def test_a_plan_survives_plain_pickle(monkeypatch):
    monkeypatch.setenv("KMP_AFFINITY", "compact")
    monkeypatch.setenv("OMP_PROC_BIND", "false")
    repair = pickle.loads(pickle.dumps(plan_repair(2)))
    assert repair == plan_repair(2)
    assert repair.environment["KMP_AFFINITY"] is None
    assert "OMP_PROC_BIND" not in repair.environment


@pytest.mark.parametrize("handler", ["lambda *args: None", "signal.SIG_IGN"])
def test_the_parents_sigterm_handler_keeps_a_bare_fork_alive_but_no_worker(observe, handler):
    seen = observe(
        f"""
        import signal
        from forking import bare_fork, mapped
        from parmap.execution.guards import plan_repair

        def terminate():
            signal.raise_signal(signal.SIGTERM)
            return "survives"

        signal.signal(signal.SIGTERM, {handler})
        signal.signal(signal.SIGALRM, lambda *args: None)
        repair = plan_repair(2)
        seen.update(bare=bare_fork(terminate), guarded=bare_fork(lambda: repair.apply(True) or terminate()))
        is_default = lambda: signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        seen.update(fork=mapped(is_default, 1), spawn=mapped(is_default, 1, start_method="spawn"), parent=is_default())
        seen["alarm"] = mapped(lambda: callable(signal.getsignal(signal.SIGALRM)), 1)
        """
    )
    assert seen == {
        "bare": "survives",
        "guarded": "dies",
        "fork": [True],
        "spawn": [True],
        "parent": False,
        "alarm": [True],
    }


def test_workers_differ_even_if_the_users_module_seeds_at_import(observe, tmp_path):
    (tmp_path / "augment.py").write_text(
        "import random, numpy\nrandom.seed(0)\nnumpy.random.seed(0)\n"
        "def draw():\n    return [random.random(), numpy.random.rand()]\n"
    )
    seen = observe(
        """
        import augment
        from forking import mapped
        seen["draws"] = [mapped(augment.draw, 1, start_method=start)[0] for start in ["fork", "spawn"] * 2]
        """
    )
    assert len({number for draw in seen["draws"] for number in draw}) == 8


def test_the_guards_import_nothing_that_they_guard_against(observe):
    seen = observe(
        """
        from parmap.execution.guards import find_hazards, plan_repair
        before = set(sys.modules)
        seen["hazards"] = find_hazards()
        repair = plan_repair(2)
        repair.apply(True)
        repair.apply_after_load()
        seen["imported"] = sorted(set(sys.modules) - before)
        """
    )
    assert seen == {"hazards": [], "imported": []}

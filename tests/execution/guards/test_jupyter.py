import json
import os
import textwrap
from pathlib import Path

from jupyter_client.manager import KernelManager

CELL = """
    import json, os, sys, threading
    from forking import bare_fork, held, mapped, plan
    from parmap.execution.guards import plan_repair

    def speak():
        print("from a worker", flush=True)
        return "spoke"

    seen = dict(threads=threading.active_count(), start=plan().start_method, reasons=" ".join(plan().reasons))
    seen["rows"] = mapped(speak)
    parents = {parent for _ in range(2) for parent in mapped(os.getppid, backend="loky")}
    assert len(parents) == 1 and os.getpid() not in parents, "one template forks the workers of both maps"
    repair = plan_repair(2)
    with held(sys.stdout._buffer_lock, "writer"):
        seen.update(bare=bare_fork(speak), guarded=bare_fork(lambda: repair.apply(True) or speak()))
    with open("seen.json", "w") as file:
        json.dump(seen, file)
"""


def test_a_real_kernel_forks_and_its_workers_print_to_the_cell(tmp_path):
    # A kernel that sees pytest's variable starts fewer threads than a user's does.
    env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    env.update(PYTHONPATH=str(Path(__file__).parent), IPYTHONDIR=str(tmp_path / "ipython"))
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"), ip="127.0.0.1")
    manager.start_kernel(env=env, cwd=str(tmp_path))
    client = manager.client()
    printed = []
    try:
        client.start_channels()
        client.wait_for_ready(timeout=100)
        reply = client.execute_interactive(
            textwrap.dedent(CELL),
            timeout=150,
            output_hook=lambda message: printed.append(message["content"].get("text", "")),
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

    assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen.pop("threads") >= 6
    assert "Jupyter" in seen.pop("reasons"), seen
    assert seen == {"start": "fork", "rows": ["spoke"] * 2, "bare": "hangs", "guarded": "spoke"}
    assert "".join(printed).count("from a worker") == 3

import contextlib
import os
import sys
import tempfile
import textwrap


@contextlib.contextmanager
def notebook():
    """Start a real kernel. Yield a function that runs a cell and returns what it printed."""
    from jupyter_client import KernelManager

    with tempfile.TemporaryDirectory() as folder:
        manager = KernelManager(transport="ipc", ip=os.path.join(folder, "kernel"))
        manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        # A kernel that sees PYTEST_CURRENT_TEST starts fewer threads than a user's does.
        environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        manager.start_kernel(cwd=folder, env={**environment, "IPYTHONDIR": folder})
        client = manager.client()
        client.start_channels()

        def run(cell):
            messages = []
            reply = client.execute_interactive(textwrap.dedent(cell), output_hook=messages.append, timeout=120)
            assert reply["content"]["status"] == "ok", "\n".join(reply["content"].get("traceback", ()))
            return "".join(m["content"]["text"] for m in messages if m["content"].get("name") == "stdout")

        try:
            client.wait_for_ready(timeout=120)
            yield run
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)

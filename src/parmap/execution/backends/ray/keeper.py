"""A script: start a Ray on loopback, print its address, and end all of it when standard input closes.

Ray's own shutdown needs a living driver, and leaves agents behind after a SIGKILL. This process adopts every
process that Ray starts, so none can escape it. It imports no Ray, and has nothing else that could hang.
"""

import os
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

from parmap.system.processes import process_tree

# Ray puts sockets deep in its folder, and the path of a socket holds about 100 bytes.
_LONGEST_TEMP = 20


def main(cpus: int) -> None:
    folder = tempfile.mkdtemp(prefix="parmap-", dir="/tmp" if len(tempfile.gettempdir()) > _LONGEST_TEMP else None)
    try:
        with process_tree([sys.executable, "-P", __file__, str(cpus), folder]):
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            os.close(sys.stdout.fileno())
            sys.stdin.read()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _run_ray(folder: Path, cpus: int) -> None:
    parent = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    try:
        quiet = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):
            os.dup2(quiet, descriptor)
        # Without this file in HOME, Ray asks the cloud metadata addresses where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        os.environ["HOME"] = str(folder)
        import ray

        context = ray.init("local", num_cpus=cpus, include_dashboard=False, log_to_driver=False, _temp_dir=str(folder))
        print("address", context.address_info["gcs_address"], file=parent, flush=True)
        threading.Event().wait()
    except BaseException as error:
        print("error", repr(error), file=parent, flush=True)
    finally:
        os._exit(1)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(int(sys.argv[1]))
    else:  # The keeper's child is a new interpreter, since macOS's libraries, which Ray loads, crash in a forked one.
        _run_ray(Path(sys.argv[2]), int(sys.argv[1]))

"""A script: start a Ray on loopback, print its address, and end all of it when standard input closes.

Ray's own shutdown needs a living driver, and leaves agents behind after a SIGKILL. This process adopts every
process that Ray starts, so none can escape it. It imports no Ray, and has nothing else that could hang.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# Ray puts sockets deep in its folder, and the path of a socket holds about 100 bytes.
_LONGEST_TEMP = 20


def main(cpus: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    folder = tempfile.mkdtemp(prefix="parmap-", dir="/tmp" if len(tempfile.gettempdir()) > _LONGEST_TEMP else None)
    if os.fork() == 0:
        _run_ray(Path(folder), cpus)
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        os.close(sys.stdout.fileno())
        sys.stdin.read()
    finally:
        while processes := psutil.Process().children(recursive=True):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            with contextlib.suppress(ChildProcessError):
                os.wait()
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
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
        while True:
            signal.pause()
    except BaseException as error:
        print("error", repr(error), file=parent, flush=True)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))

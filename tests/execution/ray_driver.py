"""Runs tests in a process of their own that has a Ray. Ray's threads would stop pytest's process from forking."""

import contextlib
import importlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil
import pytest

from parmap.execution.backends.ray.embedded import LOOPBACK_ONLY

cluster = None


class RayDriver:
    def __init__(self, nodes):
        self.folder = home = Path(
            tempfile.mkdtemp(prefix="ray-", dir="/tmp")
        )  # The paths of its sockets must be short.
        (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        self.pipe, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as driver; driver.serve({theirs.fileno()}, {nodes})"],
                cwd=Path(__file__).parents[2],
                env={**os.environ, **LOOPBACK_ONLY, "HOME": str(home), "RAY_TMPDIR": str(home)},
                pass_fds=[theirs.fileno()],
            )

    def run(self, function, arguments):
        self.pipe.send((function.__module__, function.__name__, arguments))
        try:
            outcome, text = self.pipe.recv()
        except BaseException:
            self.close()
            raise
        if outcome != "passed":
            pytest.skip(text) if outcome == "skipped" else pytest.fail(text, pytrace=False)

    def close(self):
        if self.process.poll() is None:
            driver = psutil.Process(self.process.pid)
            family = [driver, *driver.children(recursive=True)]
            self.pipe.close()
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def serve(descriptor, nodes):
    global cluster
    pipe = Connection(descriptor)
    import ray
    from ray.cluster_utils import Cluster

    quick = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0, "health_check_timeout_ms": 5000}
    cluster = Cluster()
    for index, node in enumerate(nodes):
        head = {} if index else {"include_dashboard": False, "_system_config": quick}
        cluster.add_node(**node, **head)
    ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
    try:
        while True:
            module, name, arguments = pipe.recv()
            try:
                getattr(importlib.import_module(module), name)(**arguments)
                pipe.send(("passed", ""))
            except pytest.skip.Exception as skip:
                pipe.send(("skipped", str(skip)))
            except BaseException:
                pipe.send(("failed", traceback.format_exc()))
    except EOFError:
        ray.shutdown()
        cluster.shutdown()

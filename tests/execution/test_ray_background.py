"""A Ray that a script started with `&` ignores SIGINT, and so does not answer a gentle `ray.cancel`."""

import os
import signal

import pytest

from parmap import imap
from tests.execution import ray_driver, support

RAY_NODES = [{"num_cpus": 0}]
pytestmark = [pytest.mark.usefixtures("name"), pytest.mark.parametrize("name", ["ray"], indirect=True)]


def test_a_map_frees_its_cpu_and_leaves_the_pooled_process_as_it_was():
    import ray

    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        ray_driver.cluster.add_node(num_cpus=1)
    finally:
        signal.signal(signal.SIGINT, before)
    pooled = ray.remote(lambda: (os.getpid(), signal.getsignal(signal.SIGINT)))
    first = ray.get(pooled.remote())
    assert first[1] == signal.SIG_IGN

    for _ in range(2):
        assert list(imap(abs, [-1, -2], num_proc=1, backend="ray")) == [1, 2]
        support.wait_for(lambda: ray.available_resources().get("CPU") == 1, 20)

    assert ray.get(pooled.remote()) == first

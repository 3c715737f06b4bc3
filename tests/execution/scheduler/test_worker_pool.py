import time

import pytest

import parmap
from parmap.execution.backends.multiprocessing import MultiprocessingExecutor
from parmap.execution.protocol.status_file import StatusFile


class Distant(MultiprocessingExecutor):
    """Notes each look at a worker, for which Ray has to start a process."""

    looks = ()

    def beside(self, slot, function):
        self.looks += (getattr(function, "func", function),)
        return function()


def test_a_worker_is_asked_for_its_row_only_once_it_is_ready():
    def slow_setup():
        time.sleep(0.3)
        raise LookupError

    with Distant() as executor:
        with pytest.raises(LookupError):
            list(parmap.imap(abs, [1], setup=slow_setup, timeout=0.1, num_proc=1, backend=executor))
        assert StatusFile.position not in executor.looks
        with pytest.raises(parmap.TaskTimeoutError):
            list(parmap.imap(time.sleep, [60], timeout=0.1, num_proc=1, backend=executor))
        assert StatusFile.position in executor.looks

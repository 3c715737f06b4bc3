"""xdist runs nothing if its workers name the tests differently, as they may when an id shows a set or an address."""

import os
import subprocess
import sys


def test_the_tests_have_the_same_ids_in_every_process(pytestconfig):
    def ids(hash_seed):
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "--collect-only", "-q"],
            cwd=pytestconfig.rootpath,
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return [line for line in done.stdout.splitlines() if "::" in line]

    first = ids("1")
    assert len(first) > 1
    assert ids("2") == first

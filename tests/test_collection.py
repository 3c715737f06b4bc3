"""xdist runs nothing if its workers name the tests differently, as they may when an id shows a set or an address."""

import os
import subprocess
import sys


def test_the_tests_have_the_same_ids_in_every_process(request):
    ours = [item.nodeid for item in request.session.items]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--collect-only", "-q", *{name.partition("::")[0] for name in ours}],
        cwd=request.config.rootpath,
        env={**os.environ, "PYTHONHASHSEED": "random"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(ours) - set(done.stdout.splitlines()) == set()

import json
import os
import textwrap
from pathlib import Path

import pytest

POOL_VARIABLES = ("OMP_", "GOMP_", "KMP_", "OPENBLAS_", "MKL_", "BLIS_", "RAYON_", "POLARS_", "TOKENIZERS_")


@pytest.fixture
def observe(run_script, monkeypatch):
    """Run a script in a fresh interpreter, and return what it put in `seen`. It may import `forking`."""
    for name in list(os.environ):
        if name.startswith(POOL_VARIABLES):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)

    def run(source, *args, env=None):
        ending = "\nprint('\\n' + json.dumps(seen), flush=True)\nos._exit(0)\n"
        script = "import json, os, sys\nseen = {}\n" + textwrap.dedent(source) + ending
        return json.loads(run_script(script, *args, env=env).stdout.splitlines()[-1])

    return run


@pytest.fixture
def all_cpus():
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("pinning cannot be seen on one CPU")
    return cpus

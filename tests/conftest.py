import gc
import os
import re
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

# No test, and no process that a test starts, reports usage or asks a cloud where it runs.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    DO_NOT_TRACK="1",
    DAFT_ANALYTICS_ENABLED="0",
    AWS_EC2_METADATA_DISABLED="true",
)
for name in ("BACKEND", "START_METHOD", "SERIALIZER", "SHORTCUTS", "NUM_PROC", "INCREMENTAL"):
    os.environ.pop(f"PARMAP_{name}", None)
for name in ["RAY_ADDRESS", *(name for name in os.environ if name.startswith("SLURM_"))]:
    os.environ.pop(name, None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of each module that is loaded from outside site-packages. Its examples would then
# depend on the modules that earlier tests wrote, and on whether parmap is installed or a working copy.
providers.is_local_module_file = lambda path: False


def _then_ignoring_garbage(add_filter, simplefilter=warnings.simplefilter):
    def add(*arguments, **keywords):
        add_filter(*arguments, **keywords)
        simplefilter("ignore", ResourceWarning)

    return add


# HF leaves its event loops unclosed, and they warn in whichever test the collector finds them. Python hides such
# warnings by default, but `pytest.warns` and the mark "error" put their own filter first.
warnings.simplefilter = _then_ignoring_garbage(warnings.simplefilter)
warnings.filterwarnings = _then_ignoring_garbage(warnings.filterwarnings)


# What this system lacks, and why. A test needs one if it has the mark `needs`, or a parameter such as "pathos-fork".
LACKING = {
    "win32": {
        "fork": "Windows has no fork",
        "forkserver": "Windows has no fork",
        "signals": "Windows has no such signal",
        "changing mapped files": "Windows does not change, replace or delete a file that is open or mapped",
        "read-only folders": "chmod does not make a folder read-only on Windows",
        "XDG": "Windows keeps caches in AppData, whatever XDG_CACHE_HOME says",
        "ray": "parmap refuses Ray on Windows",
        "subprocess": "the manual's example of a backend uses pass_fds, which Windows lacks",
    },
    "darwin": dict.fromkeys(["fork", "forkserver"], "macOS system libraries crash in a forked child"),
}.get(sys.platform, {})


def pytest_addoption(parser):
    text = (
        "skip a test as it starts a worker or another Python, unless its id matches a regular expression in this file"
    )
    parser.addoption("--processes-only-in", metavar="FILE", help=text)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*features): skip the test on a system that lacks one, such as 'fork'")


def pytest_collection_modifyitems(items):
    for item in items if LACKING else ():
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        needs = [value.rpartition("-")[2] for value in values if isinstance(value, str)]
        needs += [need for mark in item.iter_markers("needs") for need in mark.args]
        if reason := next(filter(None, map(LACKING.get, needs)), None):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish():
    """A collection that visits all of torch takes so long that a map which times its first rows would misjudge them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    os.environ["PARMAP_CACHE_DIR"] = str(tmp_path_factory.mktemp("parmap-cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("hf-cache"))


@pytest.fixture(scope="session")
def _may_start_processes(pytestconfig):
    if (file := pytestconfig.getoption("--processes-only-in")) is None:
        return None
    lines = Path(file).read_text().splitlines()
    return re.compile("|".join(line for line in lines if line and not line.startswith("#")))


@pytest.fixture(autouse=True)
def _few_processes(request, _may_start_processes):
    """Where each new interpreter takes seconds, this keeps a run short however many tests are added."""
    if _may_start_processes is None or _may_start_processes.search(request.node.nodeid):
        return
    monkeypatch, start_program = request.getfixturevalue("monkeypatch"), subprocess.Popen.__init__

    def skip(*_):
        pytest.skip("to save time: it starts processes, and --processes-only-in does not list it")

    def start_unless_python(self, args, *more, **keywords):
        return skip() if args[0] == sys.executable else start_program(self, args, *more, **keywords)

    monkeypatch.setattr("parmap.execution.backends.local.LocalExecutor.start", skip)
    monkeypatch.setattr(subprocess.Popen, "__init__", start_unless_python)


@pytest.fixture(scope="session", autouse=True)
def _patient_with_a_busy_machine():
    """There, a worker can start seconds after another, which would then do its share of a small map.

    And a pause of the process would pass for state that takes too long to compare.
    """
    with (
        mock.patch("parmap.execution.scheduler.scheduler._LATE_SECONDS", 60),
        mock.patch("parmap.introspect.state._FREE_SECONDS", 60),
    ):
        yield


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache of this test's own."""
    monkeypatch.setenv("PARMAP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["formulas", "calls"])
def both_ways(request, monkeypatch):
    """Run a test again with a call for each row, since simple functions would otherwise never meet that path."""
    if request.param == "calls":
        monkeypatch.setenv("PARMAP_SHORTCUTS", "0")


@pytest.fixture
def run_script(tmp_path):
    """Run source code as a script in a fresh interpreter, in the test's folder."""

    def run(source, *args, name="script.py", env=None, check=True, timeout=150):
        path = tmp_path / name
        path.write_text(textwrap.dedent(source), encoding="utf-8")
        done = subprocess.run(
            [sys.executable, str(path), *map(str, args)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})},
            capture_output=True,
            encoding="utf-8",
            timeout=timeout,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def tokenizer_dir():
    """The folder of distilgpt2's tokenizer, downloaded on first use."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    model = "distilbert/distilgpt2"
    for file in ("config.json", "tokenizer_config.json", "vocab.json", "merges.txt", "tokenizer.json"):
        path = try_to_load_from_cache(model, file) or hf_hub_download(model, file)
    return os.path.dirname(path)

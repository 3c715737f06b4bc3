import json
import os
import subprocess
import sys

import pytest


@pytest.fixture
def doctor(tmp_path):
    def run(*args, **env):
        command = [sys.executable, "-m", "parmap", "doctor", *args]
        return subprocess.run(command, cwd=tmp_path, env={**os.environ, **env}, capture_output=True, text=True)

    return run


def test_it_runs_a_map_on_workers_and_says_why_they_start_as_they_do(doctor):
    done = doctor("--backend", "multiprocessing")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "multiprocessing  ok" in done.stdout
    assert ("Fork hazards: none" if sys.platform == "linux" else "Workers are never forked here") in done.stdout
    assert "No problems found." in done.stdout


@pytest.mark.needs("fork")
def test_every_backend_is_tried_and_no_other_variable_is_shown(doctor):
    done = doctor("--json", PARMAP_SERIALIZER="cloudpickle", MY_TOKEN="a-secret")
    findings = json.loads(done.stdout)
    statuses = {trial["name"]: trial["status"] for trial in findings["backends"]}
    names = ["serial", "threads", "multiprocessing", "multiprocess", "pathos", "loky", "ray"]
    assert statuses == dict.fromkeys(names, "ok")
    assert findings["settings"]["PARMAP_SERIALIZER"] == "cloudpickle"
    assert findings["default"]["start_method"] == "fork"
    assert findings["cpus"]["mask"] == sorted(os.sched_getaffinity(0))
    assert (findings["hazards"], findings["problems"], done.returncode) == ([], [], 0)
    assert "a-secret" not in done.stdout


@pytest.mark.needs("fork")
def test_it_looks_after_importing_a_module_whose_prints_stay_out_of_the_json(doctor, tmp_path):
    (tmp_path / "tracker.py").write_text(
        "import threading, time\nprint('tracking')\n"
        "threading.Thread(target=lambda: time.sleep(999), name='uploader', daemon=True).start()\n"
    )
    findings = json.loads(doctor("--import", "tracker", "--backend", "serial", "--json").stdout)
    (hazard,) = findings["hazards"]
    assert "uploader" in hazard["found"]
    assert (hazard["cure"], findings["default"]["backend"]) == (None, "loky")


@pytest.mark.needs("fork")
def test_it_tells_of_torchs_pinning_in_words(doctor):
    done = doctor("--import", "torch", "--backend", "multiprocessing", OMP_PROC_BIND="true")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "cured: workers run torch on one thread" in done.stdout
    assert "OMP_PROC_BIND=true" in done.stdout
    assert ("OpenMP pinned this process" in done.stdout) == (len(os.sched_getaffinity(0)) > 1)


def test_a_missing_extra_gets_its_install_line_and_is_no_problem(doctor, tmp_path):
    (tmp_path / "without_pathos.py").write_text("import sys\nsys.modules['pathos'] = None\n")
    done = doctor("--import", "without_pathos", "--backend", "pathos")
    assert "not installed  pip install pathos" in done.stdout
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("args", "env", "words"),
    [
        (["--import", "no_such_module"], {}, "import no_such_module failed: ModuleNotFoundError"),
        (["--import", "exits"], {}, "import exits failed: SystemExit: 2"),
        (["--backend", "lokey"], {}, "unknown backend 'lokey'"),
        ([], {"PARMAP_BACKEND": "lokey"}, "from the environment variable PARMAP_BACKEND"),
    ],
)
def test_a_problem_is_named_and_fails_the_command(doctor, args, env, words, tmp_path):
    (tmp_path / "exits.py").write_text("raise SystemExit(2)")
    done = doctor("--backend", "serial", *args, **env)
    assert words in done.stdout
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)


CLUSTER = """
import errno, fcntl, os, pathlib
from parmap.system import allocation, locks

def refuse(number):
    def refusing(*arguments, **keywords):
        raise OSError(number, os.strerror(number))
    return refusing

allocation._MEMBERSHIP, allocation._ROOT = os.path.abspath("membership"), os.getcwd()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it imitates the nodes of a Linux cluster")
@pytest.mark.parametrize(
    ("change", "words"),
    [
        pytest.param(
            "locks._mounts = lambda: [('/', 'lustre', 'rw,flock')]; os.environ['SLURM_CPUS_PER_TASK'] = '1'",
            ["CPUs: 1 usable", "SLURM gave this task 1", "limit is 2,048 MiB", "lustre; locks are seen by each"],
            id="a job",
        ),
        pytest.param(
            "locks._mounts = lambda: [('/', 'lustre', 'rw,localflock')]",
            ["lustre; locks are not known to reach other machines", "Cautions:", "may each compute the same map"],
            id="local locks",
        ),
        pytest.param("fcntl.flock = refuse(errno.ENOLCK)", ["it has no locks", "Mount with flock"], id="no locks"),
        pytest.param(
            "os.access = lambda path, mode: path != '/dev/shm'; pathlib.Path.touch = refuse(errno.EROFS)",
            ["Cautions:", "the cache is read-only", "/dev/shm is not writable"],
            id="read-only",
        ),
    ],
)
def test_it_tells_what_a_shared_cluster_gives_and_withholds(doctor, tmp_path, change, words):
    (tmp_path / "membership").write_text("0::/\n")
    (tmp_path / "memory.max").write_text(f"{2 << 30}\n")
    (tmp_path / "cluster.py").write_text(CLUSTER + change)
    done = doctor("--import", "cluster", "--backend", "serial", PARMAP_CACHE_DIR=str(tmp_path / "new/cache"))
    assert [text for text in words if text not in done.stdout] == [], done.stdout + done.stderr
    assert ("Cautions:" in done.stdout, done.returncode) == ("SLURM" not in change, 0)


def test_it_counts_the_folders_that_another_machine_may_use(doctor, cache_dir):
    owner = {
        "host": "node7",
        "boot": "b",
        "namespace": 1,
        "pid": 1,
        "device": 1,
        "reach": "machine",
        "file_system": "x",
    }
    (cache_dir / "tmp/1-0123456789abcdef").mkdir(parents=True)
    (cache_dir / "tmp/1-0123456789abcdef/owner.json").write_text(json.dumps(owner))
    assert "another machine may still use: 1." in doctor("--backend", "serial").stdout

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


def test_it_looks_after_importing_a_module_whose_prints_stay_out_of_the_json(doctor, tmp_path):
    (tmp_path / "tracker.py").write_text(
        "import threading, time\nprint('tracking')\n"
        "threading.Thread(target=lambda: time.sleep(999), name='uploader', daemon=True).start()\n"
    )
    findings = json.loads(doctor("--import", "tracker", "--backend", "serial", "--json").stdout)
    (hazard,) = findings["hazards"]
    assert "uploader" in hazard["found"]
    assert (hazard["cure"], findings["default"]["backend"]) == (None, "loky")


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

import json
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def parmap_run(tmp_path):
    def run(*arguments, **files):
        for name, source in files.items():
            (tmp_path / "code").mkdir(exist_ok=True)
            (tmp_path / "code" / f"{name}.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-B", "-m", "parmap", "run", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=150)

    return run


SHOW = """
    import json, os, sys
    print(json.dumps([__name__, sys.argv, sys.path[0], os.environ.get("PARMAP_NUM_PROC"), "numpy" in sys.modules]))
    assert vars(sys.modules["__main__"]) is globals()
    sys.exit(3)
"""


def test_a_script_sees_its_own_arguments_main_and_exit_code(parmap_run, tmp_path):
    own = ["--num-proc", "9", "-m", "--", "--help"]
    done = parmap_run("--num-proc", "auto", "code/show.py", *own, show=SHOW)
    assert json.loads(done.stdout) == ["__main__", ["code/show.py", *own], str(tmp_path / "code"), "auto", False]
    assert done.returncode == 3


def test_a_module_runs_as_under_python_m(parmap_run, tmp_path):
    (tmp_path / "show.py").write_text(textwrap.dedent(SHOW))
    done = parmap_run("-m", "show", "--lr", "3e-4")
    expected = ["__main__", [str(tmp_path / "show.py"), "--lr", "3e-4"], str(tmp_path), None, False]
    assert (json.loads(done.stdout), done.returncode) == (expected, 3)


@pytest.mark.parametrize(
    "program",
    [*(pytest.param([path], marks=pytest.mark.needs("fork")) for path in ("code/__main__.py", "code")), ["-m", "pool"]],
)
def test_a_program_prints_and_fails_just_as_under_python(parmap_run, tmp_path, program):
    source = """
        import atexit, multiprocessing, os, pickle, sys
        def double(n):
            return 2 * n
        if __name__ == "__main__":
            print(__file__, __package__, type(__builtins__), sys.argv, sys.path[0])
            atexit.register(lambda: print(pickle.loads(pickle.dumps(double))(4), sys.argv))
            with multiprocessing.get_context("spawn" if "pool" in __file__ else "fork").Pool(1) as pool:
                print(pool.map(double, [1, 2]))
            os.chdir("/")
            double(None)
    """
    (tmp_path / "pool.py").write_text(textwrap.dedent(source))
    ours = parmap_run(*program, __main__=source)
    plain = subprocess.run([sys.executable, "-B", *program], cwd=tmp_path, capture_output=True, text=True)
    assert (ours.stdout, ours.stderr, ours.returncode) == (plain.stdout, plain.stderr, 1)
    assert "[2, 4]\n8" in ours.stdout


def test_a_module_of_the_users_that_is_called_datasets_is_left_alone(parmap_run):
    done = parmap_run("code/main.py", datasets="NAME = 'mine'", main="import datasets; raise KeyError(datasets.NAME)")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "KeyError: 'mine'")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "no file 'absent.py'"),
        (["-m", "absent"], "no module 'absent'"),
        (["--num-proc", "-", "a.py"], "whole number"),
        (["--backend", "fast", "a.py"], "'fast'"),
    ],
)
def test_a_bad_command_is_refused_before_anything_runs(parmap_run, arguments, message):
    done = parmap_run(*arguments)
    assert done.returncode == 2 and message in done.stderr


def test_an_unedited_script_resumes_after_a_kill_and_notices_an_edited_helper(parmap_run, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(200)))
    script = """
        import datasets, helper
        ds = datasets.load_dataset("json", data_files="rows.jsonl", split="train").map(helper.scale)
        assert type(ds) is datasets.Dataset
        print(sum(ds["m"]))
    """
    helper = """
        import os, psutil
        def scale(row):
            if row["n"] == 150 and not os.path.exists("killed"):
                os.mkdir("killed")
                psutil.Process().kill()
            return {{"m": row["n"] * {}}}
    """
    killed = parmap_run("code/train.py", train=script, helper=helper.format(1))
    assert killed.returncode == (15 if sys.platform == "win32" else -9)
    resumed = parmap_run("--report", "code/train.py")
    assert resumed.stdout == "19900\n" and "rows were saved by an earlier run" in resumed.stderr
    edited = parmap_run("--report", "code/train.py", helper=helper.format(2))
    assert edited.stdout == "39800\n" and "helper.scale" in edited.stderr

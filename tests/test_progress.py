import os
import pty
import select
import subprocess
import sys
import termios

import pytest

JOB = """
import multiprocessing, sys, threading, time, parmap
if sys.argv[1:] == ["off"]:
    parmap.disable_progress_bars()
parmap.Dataset.from_dict({"n": range(100)}).map(lambda row: time.sleep(0.02), num_proc=2, desc="Napping")
assert multiprocessing.get_start_method(allow_none=True) is None and threading.active_count() == 1
"""
BARS_ON = {"HF_DATASETS_DISABLE_PROGRESS_BARS": "0"}


def test_a_log_gets_a_few_whole_lines_with_rate_and_time_left(tmp_path):
    log = subprocess.run([sys.executable, "-c", JOB], env=os.environ | BARS_ON, capture_output=True, check=True).stderr
    lines = log.decode().split("\n")[:-1]
    assert b"\r" not in log
    assert 1 <= len(lines) <= 4
    assert lines[-1].startswith("Napping (num_proc=2): 100% 100/100 [")
    assert "<" in lines[0]
    assert "rows" in lines[0]


def test_a_terminal_gets_one_bar_that_redraws_itself():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run([sys.executable, "-c", JOB], env=os.environ | BARS_ON, stderr=theirs, check=True)
    screen = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert screen.count("\n") == 1
    assert "100/100" in screen.strip().split("\r")[-1]


def test_the_switch_silences_it(run_script):
    assert run_script(JOB, "off", env=BARS_ON).stderr == ""


def test_a_notebook_gets_one_widget(tmp_path):
    from jupyter_client.manager import start_new_kernel

    kernel, client = start_new_kernel(env=os.environ | BARS_ON, cwd=str(tmp_path))
    messages = []
    try:
        reply = client.execute_interactive(JOB.rpartition("assert")[0], output_hook=messages.append, timeout=120)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    shown = [message["content"] for message in messages if message["msg_type"] in ("display_data", "stream")]
    assert reply["content"]["status"] == "ok"
    assert ["application/vnd.jupyter.widget-view+json" in content.get("data", ()) for content in shown] == [True]


@pytest.mark.parametrize("num_proc", [None, 1])
def test_the_bar_opens_before_the_first_result(tmp_path, num_proc):
    job = f"""
import os, time, parmap
def wait():
    while not os.path.exists("seen"):
        time.sleep(0.01)
parmap.Dataset.from_dict({{"n": [1]}}).map(lambda row: row, setup=wait, num_proc={num_proc})
"""
    command = [sys.executable, "-c", job]
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | BARS_ON, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert select.select([process.stderr], [], [], 120)[0]
            assert " 0/1 " in process.stderr.readline()
        finally:
            (tmp_path / "seen").touch()
        assert " 1/1 " in process.stderr.read()

"""Runs a trial in a fresh process, samples the memory of all its processes, and leaves none behind."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from bench.settings import Settings, Trial

_ROOT = Path(__file__).resolve().parent.parent
# With these, and the file that `_environment` puts in HOME, no system reports usage or asks a cloud where it runs.
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}
_NOT_INHERITED = ("PARMAP_", "RAY_ADDRESS", "DAFT_", "OMP_", "GOMP_", "KMP_", "TOKENIZERS_", "RAYON_", "HF_DATASETS_")
# The pause after a sample, as a multiple of what the sample cost. A timed run loses 1% of one CPU.
_PAUSE = {"sparse": 100, "dense": 0.5}


def _environment(scratch: Path, extra: dict[str, str]) -> dict[str, str]:
    (scratch / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    paths = [extra.get("PYTHONPATH"), str(_ROOT), os.environ.get("PYTHONPATH")]
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)},
        **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(scratch)),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        "HF_HOME": str(scratch / "hf"),
        "PARMAP_CACHE_DIR": str(scratch / "parmap"),
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "DAFT_PROGRESS_BAR": "0",
        **extra,
        **_OFFLINE,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


def own_memory(pid: int) -> int:
    """Return a process's bytes that no file backs. A page that several share counts in part for each."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))


class _Family:
    """A trial's process and all that it has started."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._known = {self._root}

    def members(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            members = [self._root, *self._root.children(recursive=True)]
            self._known.update(members)
            return members
        return []

    def memory(self) -> int:
        return sum(own_memory(member.pid) for member in self.members())

    def kill(self) -> None:
        self.members()
        with suppress(OSError):
            os.killpg(self._root.pid, signal.SIGKILL)
        for member in self._known:  # Ray's workers leave the process group. psutil notices a reused pid.
            with suppress(psutil.Error):
                member.kill()


def run_trial(trial: Trial, settings: Settings) -> Iterator[dict[str, Any]]:
    """Yield the trial's rows as they come, and a row with an error if it fails."""
    with (
        tempfile.TemporaryDirectory(prefix="b", ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as log,
    ):
        reader, writer = os.pipe()
        fields = {"case": trial.case, "system": trial.system, "scratch": scratch, "pipe": writer}
        fields |= {"workers": settings.workers, "repeats": settings.repeats, "budget": settings.budget}
        request = [trial.function.__module__, trial.function.__name__, trial.arguments, fields]
        process = subprocess.Popen(
            [sys.executable, "-m", "bench.trial", json.dumps(request)],
            cwd=scratch,
            env=_environment(Path(scratch), trial.environment),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[writer],
            start_new_session=True,
        )
        os.close(writer)
        family, ending = _Family(process.pid), None
        try:
            ending = yield from _listen(process, reader, family, time.monotonic() + settings.timeout)
        except TimeoutError:
            ending = {"outcome": f"stopped after {settings.timeout:g} s"}
        finally:
            family.kill()
            process.wait()
            os.close(reader)
        ending = ending or {"outcome": f"the process ended with code {process.returncode}"}
        if error := ending["outcome"]:
            log.seek(0)
            output = ending.get("log") or f"{log.read().decode(errors='replace')}\n{error}"
            yield {"case": trial.case, "system": trial.system, "seconds": [], "error": error, "log": output[-4000:]}


def _listen(
    process: subprocess.Popen[bytes], reader: int, family: _Family, deadline: float
) -> Generator[dict[str, Any], None, dict[str, Any] | None]:
    """Yield rows, and return the trial's last word, if it had one."""
    ending = None
    peaks: dict[str, int] = {}
    sampling, mode, pending = None, "", b""
    due = 0.0
    while (now := time.monotonic()) < deadline:
        ended = process.poll() is not None
        pause = 0 if ended else min(max(due - now, 0), 0.2) if sampling else 0.2
        data = os.read(reader, 65536) if select.select([reader], [], [], pause)[0] else None
        if data:
            *lines, pending = (pending + data).split(b"\n")
            for message in map(json.loads, lines):
                if row := message.get("row"):
                    yield {**row, "memory": peaks.get(row.get("mode", ""))}
                    peaks = {}
                elif "outcome" in message:
                    ending, sampling = message, None
                else:
                    sampling, mode = message["sampling"], message["mode"]
                    due = time.monotonic() + (0.2 if sampling == "sparse" else 0)
        elif ended:
            return ending
        elif data is not None:
            time.sleep(0.02)  # The pipe is closed, and the process is on its way out.
        if sampling and time.monotonic() >= due:
            began = time.thread_time()
            peaks[mode] = max(peaks.get(mode, 0), family.memory())
            due = time.monotonic() + (time.thread_time() - began) * _PAUSE[sampling]
    raise TimeoutError

import builtins
import os

import pytest

from parmap.system import cpus


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "400000 100000"}, 2),
        ("0::/the/host's/path", {"cpu.max": "50000 100000"}, 0.5),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "300000", "cpu/job/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("3:cpuset:/", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_the_tightest_quota_above_the_process_counts(tmp_path, membership, files, quota):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and text + "\n")
    assert cpus.cgroup_quota(str(tmp_path / "membership"), str(tmp_path)) == quota


def test_loky_misses_the_quota_of_a_job_which_is_why_we_read_it_ourselves(tmp_path, monkeypatch):
    from loky import cpu_count

    (tmp_path / "job").mkdir()
    (tmp_path / "job/cpu.max").write_text("200000 100000\n")
    (tmp_path / "membership").write_text("0::/job\n")
    assert cpus.cgroup_quota(str(tmp_path / "membership"), str(tmp_path)) == 2

    def redirected(function):
        def call(path, *arguments, **keywords):
            path = str(path).replace("/sys/fs/cgroup", str(tmp_path))
            return function(path.replace("/proc/self/cgroup", str(tmp_path / "membership")), *arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        patch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
        patch.setattr(os, "cpu_count", lambda: 8)
        patch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
        patch.setattr(os.path, "exists", redirected(os.path.exists))
        patch.setattr(builtins, "open", redirected(open))
        in_a_job = cpu_count()
        (tmp_path / "job/cpu.max").rename(tmp_path / "cpu.max")
        at_the_top = cpu_count()
    assert (in_a_job, at_the_top) == (8, 2)

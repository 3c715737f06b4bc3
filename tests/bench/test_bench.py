"""The benchmark at its smallest: that it runs and compares, not how fast anything is."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench import results
from bench.systems import SYSTEMS
from bench.workloads import DEFAULT_WORKLOADS

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bench-data")


@pytest.fixture
def bench(folder, tokenizer_dir):
    def run(*args, code=0):
        command = [
            sys.executable,
            "-m",
            "bench",
            *map(str, args),
            "--folder",
            folder,
            "--size",
            "1e-4",
            "--repeats",
            "1",
        ]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout)["rows"] if "--json" in args else done.stdout + done.stderr

    return run


def test_every_system_gives_the_same_rows_and_saved_results_become_a_table_and_a_chart(bench, tmp_path):
    output, svg = tmp_path / "results.json", tmp_path / "chart.svg"
    rows = bench("--workloads", "lower", "--json", "--output", output)
    assert {row["system"]: row["equal"] for row in rows} == {**dict.fromkeys(SYSTEMS, True), "limit": None}
    assert all(row["median"] > 0 and row["digest"][:3] == "20:" for row in rows if row["equal"])

    bench("--workloads", "tiny", "--systems", "loop", "--output", output)
    table = bench("show", "--output", output)
    assert all(words in table for words in ["| tiny ", "| ray-data ", "fastest peer"])

    bench("chart", "--output", output, "--svg", svg)
    labels = {element.text for element in ElementTree.parse(svg).iter()}
    assert {"parmap", "HF datasets", "Ray Data", "lower, 20 rows"} <= labels


def test_on_every_workload_parmap_agrees_with_a_loop_over_values(bench):
    rows = bench("--systems", "parmap,column-loop", "--json")
    assert [(row["case"], row["equal"]) for row in rows] == [(name, True) for name in DEFAULT_WORKLOADS for _ in "12"]


def test_a_whole_job_saves_the_same_rows_as_a_peer_and_reports_its_steps(bench):
    rows = bench("pipelines", "--workloads", "near-duplicates", "--systems", "parmap,hf,daft-threads", "--json")
    assert [row["equal"] for row in rows if row["case"] == "near-duplicates"] == [True] * 3
    assert rows[0]["digest"].startswith("16:")
    steps = [row["case"].partition(": ")[2] for row in rows if row["system"] == "hf"]
    assert steps == ["", "load", "hash", "drop repeats", "save"]


def test_rounds_pool_the_times_of_each_system(bench, tmp_path):
    output = tmp_path / "results.json"
    flags = ["--workloads", "tiny", "--systems", "parmap,loop", "--json", "--output", output]
    bench(*flags)
    rows = bench(*flags, "--rounds", "3")
    assert [(row["system"], len(row["seconds"]), row["equal"]) for row in rows] == [
        ("parmap", 3, True),
        ("loop", 3, True),
    ]
    assert results.load(output)["rows"] == rows


def test_a_good_round_does_not_hide_a_bad_one():
    good = {"case": "tiny", "system": "loop", "seconds": [1.0], "digest": "a"}
    for bad in ({**good, "seconds": [], "error": "it crashed"}, {**good, "digest": "b"}):
        assert results.failures([results.pooled(results.pooled(good, bad), good)])
        assert results.failures([results.pooled(bad, good)])
    assert not results.failures([results.pooled(good, good)])


@pytest.mark.parametrize(
    ("args", "count"),
    [
        (["matrix", "--backends", "multiprocessing.Pool,loky,serial"], 7),
        (["cache", "--systems", "parmap"], 9),
        (["access", "--systems", "parmap"], 7),
        (["streams", "--systems", "parmap"], 9),
        (["imap", "--systems", "parmap"], 3),
        (["paid"], 2),
        (["incremental", "--systems", "parmap"], 4),
        (["formulas"], 65),
        (["limit", "--workloads", "image"], 2),
        (["growth", "--workloads", "filter"], 4),
        (["simulation"], 3),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_suite_runs_and_reports_each_of_its_rows(bench, args, count):
    rows = bench(*args, "--json")
    assert [row["median"] > 0 for row in rows] == [True] * count


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--workloads", "lowr"], "unknown: lowr. Choose from: identity, lower"),
        (["--workers", "0"], "must be above 0"),
        (["chart"], "chart needs --output"),
    ],
)
def test_a_bad_flag_is_named(bench, args, words):
    assert words in bench(*args, code=2)

import os
import subprocess
import sys
import time

import pytest

from parmap.cli import main


def command(capsys, *arguments):
    capsys.readouterr()
    assert main(["cache", *arguments]) == 0
    return capsys.readouterr().out


def padded(source, size):
    return source.map(lambda row, size: {f"pad{size}": "x" * size}, fn_kwargs={"size": size})


def age(cache_dir, days):
    for path in cache_dir.rglob("about.json"):
        then = min(path.stat().st_mtime, time.time()) - days * 86_400
        os.utime(path, (then, then))


def test_the_list_shows_size_age_rows_name_and_wholeness(source, double, cache_dir, capsys):
    def fragile(row):
        return {"m": 1 / (199 - row["n"])}

    source.map(double)
    age(cache_dir, 3)
    with pytest.raises(ZeroDivisionError):
        source.map(fragile)
    _, newer, older, total = (line.split() for line in command(capsys, "list").splitlines())
    assert older[2:] == ["kB", "3.0", "d", "ago", "200", "whole", "map", "double"]
    assert newer[-3:] == ["partial", "map", "fragile"]
    assert total[:2] == ["2", "entries"]


def test_cleaning_by_age_keeps_what_was_used_lately(source, cache_dir, capsys):
    padded(source, 1), padded(source, 2)
    age(cache_dir, 10)
    padded(source, 2)
    assert "Would remove 1 entry" in command(capsys, "clean", "--older-than", "7d", "--dry-run")
    assert "Removed 1 entry" in command(capsys, "clean", "--older-than", "7d")
    assert [padded(source, size).report.cached for size in (1, 2)] == [False, True]


def test_cleaning_by_size_removes_the_oldest_first(source, cache_dir, capsys):
    for size in (1000, 1001, 1002):
        padded(source, size)
        age(cache_dir, 1)
    assert "Removed 2 entries" in command(capsys, "clean", "--max-size", "300kB")
    assert [padded(source, size).report.cached for size in (1000, 1001, 1002)] == [False, False, True]


def test_cleaning_keeps_the_entries_that_a_kept_one_was_built_on(source, cache_dir, capsys):
    first = padded(source, 1)
    age(cache_dir, 10)
    padded(first, 2)
    del first
    assert "Removed 0 entries" in command(capsys, "clean", "--older-than", "7d")
    assert "Removed 2 entries" in command(capsys, "clean", "--max-size", "0")
    assert not list((cache_dir / "entries").iterdir())


def test_another_process_cannot_clean_away_an_open_dataset_or_a_running_map(source, run_script, capsys):
    def clean_everything():
        run_script("from parmap.cli import main; main(['cache', 'clean', '--max-size', '0'])")

    opened = padded(padded(source, 1), 2).select(range(100))

    def clean_midway(row):
        if row["n"] == 50:
            clean_everything()
        return {"both": row["pad1"] + row["pad2"]}

    out = opened.map(clean_midway, new_fingerprint="midway")
    clean_everything()
    assert out.map(lambda row: {"all": row["both"] + row["pad1"]}, backend="loky", num_proc=1)[99]["all"] == "xxxx"
    assert "in use" in command(capsys, "list")


def test_cleanup_cache_files_removes_the_unused_results_of_the_same_source(source):
    padded(source, 1), padded(source, 2)
    kept = padded(source, 3)
    stranger = type(source).from_dict({"n": [1]})
    stranger.map(lambda row: {"m": 1}, load_from_cache_file=True)
    assert kept.cleanup_cache_files() == 2
    assert [padded(source, size).report.cached for size in (1, 3)] == [False, True]
    assert stranger.map(lambda row: {"m": 1}, load_from_cache_file=True).report.cached


def test_a_bad_quantity_shows_the_units(capsys):
    with pytest.raises(SystemExit):
        main(["cache", "clean", "--older-than", "7"])
    assert "w, d, h, m, s" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["cache", "list"], ["--help"]])
def test_a_command_ends_quietly_when_its_reader_has_left(cache_dir, arguments):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        done = subprocess.run([sys.executable, "-m", "parmap", *arguments], stdout=pipe, stderr=subprocess.PIPE)
    assert done.stderr == b""

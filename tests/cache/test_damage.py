import json
import os
import shutil
import warnings
from pathlib import Path

import pytest

from parmap import Dataset
from parmap.cache.assembly import BlobReader, assemble
from parmap.cache.entry import FORMAT, Entry
from parmap.cache.records import Commit
from parmap.cache.segments import Destination, Segment
from parmap.cache.unifying import SchemaUnifier, TypeOptions
from parmap.table.table import Lineage

ALL = list(range(200))
DOUBLED = [n * 2 for n in ALL]
FIXTURES = Path(__file__).parent / "fixtures"


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def alter(path):
    """Change a byte, and keep the size and the modification time."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    if path.suffix == ".segment":
        data[len(data) // 2 + 64] ^= 1  # The first may be padding, since the sizes of the chunks depend on timing.
    while path.stat().st_mtime_ns == before.st_mtime_ns:  # Until the clock has ticked, or no time would tell of it.
        path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("pattern", ["*.segment", "manifest.json"])
@pytest.mark.parametrize("harm", [truncate, alter, Path.unlink])
def test_a_damaged_entry_is_a_miss_with_a_warning(source, double, count, cache_dir, pattern, harm):
    source.map(double)
    count.take()
    harm(next(cache_dir.rglob(pattern)))
    with pytest.warns(UserWarning, match="is damaged") as caught:
        assert source.map(double)[:]["m"] == DOUBLED
    assert (len(caught), count.take()) == (1, ALL)
    assert source.map(double).report.cached


@pytest.mark.parametrize("pattern", ["stamp.json", "about.json", "steps/*.json"])
@pytest.mark.parametrize("harm", [truncate, alter, Path.unlink])
def test_damage_to_a_side_file_costs_nothing(source, double, cache_dir, pattern, harm):
    source.map(double)
    harm(next(cache_dir.rglob(pattern)))
    out = source.map(double)
    assert (out.report.cached, out[:]["m"]) == (True, DOUBLED)
    assert source.map(double, load_from_cache_file=False)[:]["m"] == DOUBLED


@pytest.mark.filterwarnings("ignore:The cache entry")
@pytest.mark.parametrize("pattern", ["*.segment", "journal.jsonl"])
@pytest.mark.parametrize("harm", [truncate, alter, Path.unlink])
def test_a_damaged_partial_entry_gives_no_wrong_row(source, cache_dir, tmp_path, pattern, harm):
    def fragile(row):
        return {"m": row["n"] * 2, "ok": 1 / (row["n"] < 199 or (tmp_path / "mended").exists())}

    with pytest.raises(ZeroDivisionError):
        source.map(fragile)
    harm(next(cache_dir.rglob(pattern)))
    (tmp_path / "mended").touch()
    assert source.map(fragile)[:]["m"] == DOUBLED


def test_a_copied_cache_still_hits(source, double, cache_dir, tmp_path, monkeypatch):
    source.map(double)
    shutil.copytree(cache_dir, tmp_path / "copy")
    monkeypatch.setenv("PARMAP_CACHE_DIR", str(tmp_path / "copy"))
    assert source.map(double).report.cached


def test_an_entry_of_a_newer_format_is_left_alone(source, double, count, cache_dir):
    from parmap.cli import main

    source.map(double)
    count.take()
    manifest = next(cache_dir.rglob("manifest.json"))
    manifest.write_text(json.dumps({"format": FORMAT + 1, "all else": "has changed"}))
    before = {path: path.read_bytes() for path in manifest.parent.iterdir()}
    with warnings.catch_warnings(action="error"):
        assert source.map(double)[:]["m"] == DOUBLED
    assert count.take() == ALL
    main(["cache", "clean", "--max-size", "0"])
    assert {path: path.read_bytes() for path in manifest.parent.iterdir()} == before


@pytest.mark.needs("read-only folders")
def test_a_read_only_cache_serves_hits_and_computes_misses(source, run_script, cache_dir):
    script = """
        import ctypes, os, sys, parmap
        if sys.argv[1] == "reader" and os.getuid() == 0:
            # Root ignores file modes until it gives up its capabilities.
            header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(header, none) == 0
        ds = parmap.Dataset.from_file("source.arrow")
        for by in map(int, sys.argv[2:]):
            out = ds.map(lambda row, by: {"m": row["n"] * by}, fn_kwargs={"by": by}, num_proc=2)
            print(out.report.cached, out[199]["m"])
    """
    run_script(script, "writer", 2)
    paths = [cache_dir, *cache_dir.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        done = run_script(script, "reader", 2, 3)
    finally:
        for path in paths:
            path.chmod(0o755)
    assert done.stdout.split() == ["True", "398", "False", "597"]
    assert done.stderr.count("is not writable, so this result is not cached") == 1


@pytest.mark.needs("fork")
def test_a_writer_killed_before_each_change_to_the_cache_leaves_a_right_next_run(source, run_script):
    done = run_script("""
        import itertools, os, signal, sys, warnings, filelock, parmap

        ds = parmap.Dataset.from_file("source.arrow").select(range(40))
        expected = [*range(39), 0.5]

        def run(**keywords):
            return ds.map(lambda row: {"m": expected[row["n"]]}, **keywords)

        def die_at(step):
            steps = itertools.count()

            def hook(event, arguments):
                writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
                if (writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")) and next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(hook)

        for replacing in (False, True):
            for step in itertools.count():
                os.environ["PARMAP_CACHE_DIR"] = f"cache-{replacing}-{step}"
                if replacing:
                    run()
                if (child := os.fork()) == 0:
                    die_at(step)
                    run(load_from_cache_file=not replacing)
                    os._exit(0)
                status = os.waitpid(child, 0)[1]
                with warnings.catch_warnings(action="ignore"):
                    assert run()[:]["m"] == expected, step
                assert run().report.cached and run()[:]["m"] == expected, step
                if status == 0:
                    print(step)
                    break
                assert os.WTERMSIG(status) == signal.SIGKILL
    """)
    assert all(int(steps) > 10 for steps in done.stdout.split())


FIXTURE_INPUT = {"n": [0, 1, 2, 3], "text": ["a", "b", "c", "d"]}
FIXTURE_RECORD = [{"variable": {"MODE": "unset"}}, {"media": {"a.png": "missing"}}]
VERSIONS = range(1, FORMAT + 1)
FIXTURE_ROWS = [
    {"n": 0, "text": "a", "x": 0.0, "any": {"k": 1}},
    {"n": 2, "text": "C", "x": 0.5, "any": "two"},
    {"n": 3, "text": "d", "x": 3.0, "any": None},
]


def fixture_rows(result, entry):
    table = assemble(result, Dataset.from_dict(FIXTURE_INPUT)._table, BlobReader(entry.id, entry.path), Lineage())
    return Dataset._from_table(table).to_list()


@pytest.mark.parametrize("version", VERSIONS)
def test_a_whole_entry_of_each_format_opens(tmp_path, version):
    entry = Entry(Path(shutil.copytree(FIXTURES / f"entry-{version}-whole", tmp_path / "entry")))
    result = entry.result()
    assert (entry.state, entry.about().name, entry.about().release) == ("whole", "example", "0.1.0")
    assert (result.revision, list(entry.used(result))) == ((0, []) if version == 1 else (1, FIXTURE_RECORD))
    assert fixture_rows(result, entry) == FIXTURE_ROWS
    assert result.errors == [(1, "ValueError: one")]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_partial_entry_of_each_format_opens(tmp_path, version):
    from parmap.cache.records import Result

    entry = Entry(Path(shutil.copytree(FIXTURES / f"entry-{version}-partial", tmp_path / "entry")))
    base, segment = Dataset.from_dict(FIXTURE_INPUT)._table, Segment(Destination(entry.path, is_entry=True))
    unifier = SchemaUnifier(
        base, TypeOptions(previous=base.features, input_order=("n", "text")), BlobReader("id", entry.path), segment
    )
    with pytest.warns(UserWarning, match="Json"):
        features, chunks = unifier.unify([chunk for commit in entry.commits() for chunk in commit.outputs])
    segment.close()
    assert fixture_rows(Result(features, chunks), entry) == FIXTURE_ROWS


def test_a_journal_line_of_format_2_may_name_runs_of_rows():
    line = {"units": [0, 6], "spans": [], "errors": [[4, "why"]], "state": None, "runs": [[0, 1], [3, 6]]}
    commit = Commit.from_json(line)
    assert commit.to_json().items() >= {"runs": line["runs"], "units": line["units"]}.items()
    assert commit.without_skipped(1).known() == [range(1), range(3, 4), range(5, 6)]


def test_a_cache_file_of_format_1_opens():
    assert Dataset.from_file(str(FIXTURES / "export-1.arrow")).to_list() == FIXTURE_ROWS

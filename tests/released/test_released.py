"""What the commit d2060b4 stored, with Python 3.11, still opens, and what it accepted is still accepted."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from tests.released import recipes

FOLDER = Path(__file__).with_name("d2060b4")
ROOT = Path(__file__).parents[2]


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


@pytest.fixture
def released_cache(cache_dir, tmp_path, monkeypatch):
    shutil.copytree(FOLDER / "cache", cache_dir)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", stored("pickled"))
def test_a_pickle_opens_whole_and_can_be_pickled_again(name):
    value = pickle.loads(pickle.loads((FOLDER / "pickles.pickle").read_bytes())[name])
    assert recipes.shown(pickle.loads(pickle.dumps(value))) == recipes.shown(value) == stored("pickled")[name]


def test_pickles_open_in_a_process_that_has_not_imported_parmap(run_script):
    done = run_script(
        f"""
        import pathlib, pickle
        pickles = pickle.loads(pathlib.Path({str(FOLDER / "pickles.pickle")!r}).read_bytes())
        print([pickle.loads(data) for data in pickles.values()][0]["tokens"][0])
        """,
        env={"PYTHONPATH": str(ROOT)},
    )
    assert done.stdout == "[1, 2]\n"


@pytest.mark.parametrize("name", stored("states"))
def test_a_stream_goes_on_from_its_state(name):
    stream, saved = recipes.STREAMS[name](), stored("states")[name]
    stream.load_state_dict(saved["state"])
    assert recipes.shown(stream) == saved["rest"]


@pytest.mark.usefixtures("released_cache")
@pytest.mark.parametrize("name", stored("cached"))
def test_a_cache_entry_is_a_hit(name):
    ds = recipes.CACHED[name]()
    assert ds.report.cached, ds.report.reasons
    assert recipes.shown(ds) == stored("cached")[name]


@pytest.mark.usefixtures("released_cache")
def test_an_unfinished_entry_ends_in_the_right_rows():
    ds = recipes.unfinished()
    assert list(ds["half"]) == [n / 2 for n in range(12)]


def test_each_call_that_was_valid_still_is():
    now = recipes.signatures()
    for path, before in stored("signatures").items():
        assert path in now
        if before is not None:
            positional = [parameter for parameter in before if parameter.startswith("POSITIONAL")]
            assert now[path][: len(positional)] == positional, path
            assert set(before) <= set(now[path]), path
            assert all("=" in added or added.startswith("VAR_") for added in set(now[path]) - set(before)), path

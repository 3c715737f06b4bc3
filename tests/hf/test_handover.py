import copy
import inspect
import json
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import datasets
import pytest

import parmap
from parmap import Dataset


def test_each_public_name_of_hf_s_gives_hf_s_result_or_is_listed_with_a_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    done = subprocess.run([sys.executable, "-m", "tests.hf.walk"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    walked = json.loads(done.stdout.splitlines()[-1])
    print({owner: {how: len(names) for how, names in found.items()} for owner, found in walked["found"].items()})
    assert not walked["failures"], "\n".join(f"{name}: {error}" for name, error in walked["failures"].items())
    assert all("push_to_hub" in found["handed over"] for name, found in walked["found"].items() if name[0].isupper())


def test_probing_copying_and_pickling_do_not_import_hf(run_script):
    run_script("""
        import copy, pickle, sys
        import parmap
        from parmap import config, errors
        from parmap.arrow_dataset import Dataset
        from parmap.features.features import ClassLabel

        ds = Dataset.from_dict({"n": [1]})
        stream = ds.to_iterable_dataset()
        values = [ds, stream, parmap.DatasetDict(a=ds), parmap.IterableDatasetDict(a=stream), ds.features, ds["n"]]
        probes = "columns shufle _repr_png_ _ipython_canary_method_should_not_exist_ _data __wrapped__"
        for value in (*values, Dataset, parmap, parmap.utils, config, ClassLabel(2)):
            assert [name for name in probes.split() if hasattr(value, name)] == [], value
        for value in values:
            pickle.loads(pickle.dumps(copy.deepcopy(copy.copy(value))))
        assert not hasattr(ds, "set_epoch") and not hasattr(stream, "select") and ds.description == ""
        assert "datasets" not in sys.modules
        assert hasattr(ds, "push_to_hub") and "datasets" in sys.modules
    """)


@pytest.mark.parametrize("hide", ["sys.modules['datasets'] = None", "open('datasets.py', 'w').write('DownloadMode')"])
def test_without_hf_the_error_says_to_install_it(run_script, hide):
    run_script(f"""
        import sys
        {hide}
        import parmap
        from parmap.dataset_dict import DatasetDict

        ds = parmap.Dataset.from_dict({{"n": [1]}})
        uses = ["ds.push_to_hub", "DatasetDict().push_to_hub", "parmap.Dataset.from_sql", "parmap.DownloadMode"]
        uses += ["from parmap import DownloadMode", "from parmap.features import Video"]
        for use in [*uses, "parmap.config.HF_ENDPOINT", "parmap.config.HF_DATASETS_OFFLINE = True"]:
            try:
                exec(use)
            except (AttributeError, ImportError) as error:
                assert "pip install datasets" in str(error), error
            else:
                raise AssertionError(use)
        assert not hasattr(ds, "push_to_hub")
    """)


def test_a_misspelt_name_gets_python_s_plain_error():
    with pytest.raises(AttributeError, match=r"^'Dataset' object has no attribute 'shufle'$"):
        Dataset.from_dict({"n": [1]}).shufle  # noqa: B018
    with pytest.raises(ModuleNotFoundError):
        import parmap.arow_dataset  # noqa: F401


def test_a_handed_over_method_sees_the_present_order_format_and_info():
    ds = Dataset.from_dict({"n": [0, 1, 2]}).select([2, 0])
    assert ds.repeat(2)["n"] == [2, 0, 2, 0]
    ds.set_format("numpy")
    ds.info.description = "Later"
    more = Dataset.add_item(ds, {"n": 5})
    assert (type(more), more["n"][:].tolist(), more.description, len(ds)) == (Dataset, [2, 0, 5], "Later", 2)
    assert pickle.loads(pickle.dumps(ds.repeat))(2).num_rows == 4
    assert list(inspect.signature(ds.repeat).parameters) == ["num_times"]
    assert b"datasets" not in pickle.dumps(ds)


def test_hf_s_own_functions_take_our_datasets(tmp_path):
    ds = Dataset.from_dict({"n": [0, 1, 2]}).select([2, 0])
    datasets.concatenate_datasets([ds, ds]).save_to_disk(tmp_path)
    assert datasets.load_from_disk(tmp_path)["n"] == [2, 0, 2, 0]
    beside = datasets.concatenate_datasets([ds, datasets.Dataset.from_dict({"m": [7, 8]})], axis=1)
    assert beside.to_dict() == {"n": [2, 0], "m": [7, 8]}
    ours, theirs = ds.to_iterable_dataset(), datasets.IterableDataset.from_generator(lambda: iter(ds.to_list()))
    for combine in (datasets.concatenate_datasets, datasets.interleave_datasets):
        assert list(combine([ours, ours])) == list(combine([theirs, theirs]))


def test_a_search_index_stays_with_its_dataset_and_counts_in_the_cache_s_key(run_script):
    # In a script, because the threads of faiss would keep later tests of this process from forking.
    script = """
        import pickle
        import numpy as np
        import parmap

        parmap.Dataset.from_dict({"n": [0, 1]}).save_to_disk("rows")
        ds, query = parmap.load_from_disk("rows"), np.float32([1, 0])

        def nearest(row):
            return {"near": ds.get_nearest_examples("e", query, 1).examples["n"][0]}

        before = ds.with_format(None)
        for vectors, expected in (([[1, 0], [0, 1]], 0), ([[0, 1], [1, 0]], 1)):
            ds.add_faiss_index_from_external_arrays(np.float32(vectors), "e")
            assert ds.map(nearest)["near"] == [expected] * 2
        assert before.list_indexes() == ds.select([0]).list_indexes() == []
        assert pickle.loads(pickle.dumps(ds)).search("e", query, 1).indices.tolist() == [1]
        shown = ds.with_format("numpy")
        assert type(shown.get_nearest_examples("e", query, 1).examples["n"]) is np.ndarray
        shown.drop_index("e")
        assert ds.list_indexes() == ["e"]
    """
    run_script(script, env={"USE_TORCH": "0"})


def test_submodules_give_our_names_and_hf_s_others():
    from parmap.builder import Dataset as FromBuilder
    from parmap.exceptions import DatasetNotFoundError
    from parmap.formatting.formatting import LazyBatch
    from parmap.utils.info_utils import VerificationMode

    from parmap.table import InMemoryTable

    assert FromBuilder is parmap.arrow_dataset.Dataset is Dataset
    assert parmap.fingerprint.disable_caching is parmap.disable_caching
    assert parmap.fingerprint.Hasher is datasets.fingerprint.Hasher
    assert DatasetNotFoundError is datasets.exceptions.DatasetNotFoundError
    assert LazyBatch is datasets.formatting.formatting.LazyBatch
    assert (InMemoryTable, VerificationMode) == (datasets.table.InMemoryTable, datasets.VerificationMode)
    assert parmap.utils.logging.NOTSET == 0


def test_config_is_hf_s_settings_and_still_our_module(monkeypatch, tmp_path):
    with mock.patch("parmap.config.DEFAULT_MAX_BATCH_SIZE", 7):
        assert datasets.config.DEFAULT_MAX_BATCH_SIZE == parmap.config.DEFAULT_MAX_BATCH_SIZE == 7
    assert datasets.config.DEFAULT_MAX_BATCH_SIZE == 1000
    with pytest.raises(AttributeError, match="IN_MEMORY_MAXSIZE"):
        parmap.config.IN_MEMORY_MAXSIZE = 1
    assert pickle.loads(pickle.dumps(parmap.config)) is copy.copy(parmap.config) is parmap.config

    monkeypatch.delenv("PARMAP_CACHE_DIR")
    before = parmap.config.cache_dir()
    with mock.patch("parmap.config.HF_DATASETS_CACHE", tmp_path):
        assert (datasets.config.HF_DATASETS_CACHE, parmap.config.cache_dir()) == (tmp_path, tmp_path / "parmap")
    assert parmap.config.cache_dir() == before


@pytest.mark.parametrize("how", [None, "fork", "spawn"])
@pytest.mark.parametrize("streams", [False, True])
def test_hf_s_limit_on_async_calls_holds_in_each_process(monkeypatch, how, streams):
    async def count(row, running):
        import asyncio

        running.append(None)
        await asyncio.sleep(0.001)
        most = len(running)
        running.pop()
        return {"running": most}

    monkeypatch.setattr(datasets.config, "MAX_NUM_RUNNING_ASYNC_MAP_FUNCTIONS_IN_PARALLEL", 3)
    ds = Dataset.from_dict({"n": range(60)})
    keywords = {"num_proc": 1, "start_method": how} if how else {}
    if streams:
        ds, keywords = ds.to_iterable_dataset().with_workers(**keywords) if how else ds.to_iterable_dataset(), {}
    rows = ds.map(count, setup=lambda: {"running": []}, **keywords)
    assert max(row["running"] for row in rows) == 3

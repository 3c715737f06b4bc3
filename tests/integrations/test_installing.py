import dataclasses
import gc
import inspect
import os
import pickle
import subprocess
import sys
import weakref

import datasets
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import parmap
from parmap.hf import mappings
from parmap.system import files

ROWS = 60
FEATURES = {
    "n": datasets.Value("int64"),
    "text": datasets.Value("string"),
    "score": datasets.Value("float32"),
    "label": datasets.ClassLabel(names=["no", "yes"]),
    "meta": {"a": datasets.Value("int32"), "b": datasets.Sequence(datasets.Value("string"))},
}
OLD = {"spans": datasets.Sequence({"start": datasets.Value("int8")}), "tags": [datasets.Value("string")]}
OLD_ROW = {"spans": {"start": [1]}, "tags": ["a"]}


@pytest.fixture(autouse=True)
def installed():
    parmap.install()
    yield
    parmap.uninstall()


def in_memory(rows=ROWS):
    listed = [
        {"n": n, "text": f"row {n}", "score": n / 4, "label": n % 2, "meta": {"a": n, "b": ["x"]}} for n in range(rows)
    ]
    info = datasets.DatasetInfo(description="rows", version="1.2.3", features=datasets.Features(FEATURES))
    return datasets.Dataset.from_list(listed, info=info, split=datasets.Split.TEST)


@pytest.fixture
def ds(tmp_path):
    in_memory().save_to_disk(tmp_path / "saved", num_shards=3)
    return datasets.load_from_disk(tmp_path / "saved")


def on_hf(step, ds):
    parmap.uninstall()
    try:
        return step(ds)
    finally:
        parmap.install()


def assert_same(ours, theirs):
    for copy in (ours, pickle.loads(pickle.dumps(ours)) if ours.format["type"] != "custom" else ours):
        assert type(copy) is datasets.Dataset
        assert (copy.info, copy.split, copy.format) == (theirs.info, theirs.split, theirs.format)
        assert (copy.column_names, copy.to_list()) == (theirs.column_names, theirs.to_list())
        assert copy.features.type == theirs.features.type  # It has the order of a dict's keys.
        assert bool(copy.cache_files) == bool(theirs.cache_files and len(theirs))


def upper(row):
    return {"upper": row["text"].upper().title()}


def doubled(batch):
    return {"twice": batch["n"] + batch["n"]}


STEPS = {
    "a new column": lambda ds: ds.map(upper),
    "by position": lambda ds: ds.map(lambda row, index: {"index": index}, True),
    "more rows": lambda ds: ds.map(doubled, batched=True, batch_size=7, remove_columns=ds.column_names),
    "a column in the middle": lambda ds: ds.map(lambda row: {"text": row["text"] * 2}),
    "keywords": lambda ds: ds.map(lambda n, by: {"m": n * by}, input_columns="n", fn_kwargs={"by": 3}),
    "token ids": lambda ds: ds.map(lambda row: {"input_ids": [row["n"]], "attention_mask": [1]}),
    "declared": lambda ds: ds.map(lambda _: {"k": 1}, features=datasets.Features(FEATURES, k=datasets.Value("int8"))),
    "floats over float32": lambda ds: ds.map(lambda row: {"score": row["score"] * 0.1}),
    "whole floats over ints": lambda ds: ds.map(lambda row: {"n": row["n"] * 2.0}),
    "fractions over ints": lambda ds: ds.map(lambda row: {"n": row["n"] + 0.5}),
    "names over labels": lambda ds: ds.map(lambda row: {"label": "yes"}),
    "numbers over text": lambda ds: ds.map(lambda row: {"text": row["n"]}),
    "fewer keys": lambda ds: ds.map(lambda row: {"meta": {"a": 1}}),
    "keys in another order": lambda ds: ds.map(lambda row: {"meta": {"b": [], "a": 1}, "new": {"z": 1, "y": 2}}),
    "varying keys": lambda ds: ds.map(lambda row: {"turns": [{"role": "user"}, {"role": "tool", "id": row["n"]}]}),
    "nested lists": lambda ds: ds.map(lambda row: {"grid": [[row["n"]]], "deep": [[{"a": [0.5]}]]}),
    "lists declared in the old words": lambda ds: ds.map(lambda _: OLD_ROW, features=datasets.Features(FEATURES | OLD)),
    "a new type": lambda ds: ds.map(lambda b: {"n": [1.0] * len(b["n"])}, batched=True, try_original_type=False),
    "no result": lambda ds: ds.map(lambda row: None),
    "in memory": lambda ds: ds.map(upper, keep_in_memory=True),
    "a filter": lambda ds: ds.filter(lambda row: row["n"] % 3),
    "a batched filter": lambda ds: ds.filter(lambda batch: [n > 9 for n in batch["n"]], batched=True),
    "a filter of nothing": lambda ds: ds.filter(lambda row: False),
    "a filter of all": lambda ds: ds.filter(lambda row: True),
    "after a shuffle": lambda ds: ds.shuffle(seed=0).filter(lambda row: row["n"] % 3).map(upper),
    "a chain": lambda ds: ds.map(upper).skip(5).rename_column("upper", "u").map(lambda row: {"k": len(row["u"])}),
    "reordered": lambda ds: ds.map(upper).select_columns(["upper", "n"]).map(lambda row: {"k": row["upper"]}),
    "after a cast": lambda ds: ds.cast_column("text", datasets.Image(decode=False)).map(lambda row: {"k": row["n"]}),
    "beside memory": lambda ds: ds.add_column("k", list(range(len(ds)))).map(upper),
    "numpy": lambda ds: ds.with_format("numpy", ["n"], dtype=np.int16).map(lambda row: {"m": row["n"] + 1}),
    "arrow": lambda ds: ds.with_format("arrow").map(lambda table: table.append_column("m", table["n"]), batched=True),
    "a transform": lambda ds: ds.with_transform(dict).filter(lambda row: row["n"] < 9),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("where", ["files", "memory"])
def test_the_result_is_what_hf_gives(name, where, ds):
    ds = ds if where == "files" else in_memory()
    ours = STEPS[name](ds)
    assert ours.report.backend == "serial"
    assert_same(ours, on_hf(STEPS[name], ds))
    assert ours._fingerprint == STEPS[name](ds)._fingerprint


def last(ds):
    return ds.column_names[-1]


LINKS = {
    "map": lambda ds: ds.map(lambda row, i: {f"c{len(row)}": str(i * len(row))}, with_indices=True),
    "overwrite": lambda ds: ds.map(lambda row, name: {name: None}, fn_kwargs={"name": ds.column_names[0]}),
    "same rows": lambda ds: ds.map(lambda row: row),
    "filter": lambda ds: ds.filter(lambda _, i: i % 5, with_indices=True),
    "shuffle": lambda ds: ds.shuffle(seed=1),
    "skip": lambda ds: ds.skip(3),
    "twice": lambda ds: datasets.concatenate_datasets([ds, ds.take(4)]),
    "flatten_indices": lambda ds: ds.flatten_indices(),
    "flatten": lambda ds: ds.flatten(),
    "reverse": lambda ds: ds.select_columns(ds.column_names[::-1]),
    "only the last": lambda ds: ds.remove_columns(ds.column_names[:-1]),
    "rename": lambda ds: ds.rename_column(last(ds), last(ds) + "x"),
    "pickle": lambda ds: pickle.loads(pickle.dumps(ds)),
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(list(LINKS)), min_size=2, max_size=6))
@example(["reverse", "twice"])
@example(["only the last", "rename", "skip", "twice"])
@example(["flatten", "map", "flatten", "map", "pickle", "map"])
@example(["filter", "same rows"])
def test_any_chain_with_hfs_other_methods_gives_hfs_rows(tmp_path_factory, names):
    def chain(ds):
        for name in ["map", *names]:
            ds = LINKS[name](ds)
        return ds

    in_memory().save_to_disk(folder := tmp_path_factory.mktemp("chain"), num_shards=2)
    ours, theirs = chain(datasets.load_from_disk(folder)), on_hf(chain, datasets.load_from_disk(folder))
    assert_same(ours, theirs)
    if names[-1] in ("map", "same rows"):
        assert ours.data.to_pylist() == theirs.data.to_pylist()


def test_saving_over_the_second_of_two_joined_datasets_loses_no_row(ds, tmp_path):
    datasets.Dataset.from_dict({"k": range(ROWS)}).save_to_disk(tmp_path / "other")
    joined = datasets.concatenate_datasets([ds, datasets.load_from_disk(tmp_path / "other")], axis=1).map(upper)
    rows = joined.to_list()
    joined.save_to_disk(tmp_path / "other")
    assert datasets.load_from_disk(tmp_path / "other").to_list() == rows
    with pytest.raises(PermissionError, match="overwrite itself"):
        joined.save_to_disk(tmp_path / "saved")


def test_a_program_can_still_give_a_dataset_a_report_of_its_own(ds):
    ds.report = "mine"
    assert ds.report == "mine"


def test_it_takes_our_keywords_shares_the_old_columns_and_hits_our_cache(ds):
    first = ds.map(upper, num_proc=2, backend="loky")
    assert (first.report.backend, first.report.num_proc, ds.report) == ("loky", 2, None)
    assert all(file in first.cache_files for file in ds.cache_files)
    second = ds.map(upper)
    assert (second.report.cached, second._fingerprint) == (True, first._fingerprint)
    assert second.map(upper).map(doubled, batched=True, remove_columns=second.column_names).report.cached is False
    assert first.map(upper).map(doubled, batched=True, remove_columns=second.column_names).report.cached is True
    assert len({ds._fingerprint, first._fingerprint, ds.map(lambda row: {"upper": ""})._fingerprint}) == 3


def test_a_file_whose_columns_were_all_dropped_is_no_reason_to_leave_a_call_to_hf(tmp_path):
    in_memory().save_to_disk(tmp_path)
    ds = datasets.load_from_disk(tmp_path).map(upper).select_columns("upper")
    gc.collect()
    result = ds.map(lambda row: {"k": row["upper"]})
    assert (result.report.backend, result[-1]["k"], bool(result.cache_files)) == ("serial", "Row 59", True)


def test_a_call_is_retried_and_its_frozen_exception_arrives_as_itself():
    @dataclasses.dataclass(frozen=True)
    class Refusal(Exception):
        code: int

    def refuse(row):
        raise Refusal(503)

    with pytest.raises(Refusal) as caught:
        in_memory(1).map(refuse, retry_on=Refusal, retries=1)
    assert "The call failed 2 times, with retries=1." in caught.value.__notes__


def test_the_file_of_a_result_opens_by_itself(ds):
    result = ds.map(doubled, batched=True, batch_size=2, remove_columns=ds.column_names, num_proc=2)
    opened = [datasets.Dataset.from_file(file["filename"]) for file in result.cache_files]
    assert datasets.concatenate_datasets(opened).to_list() == result.to_list()


def test_a_dict_passes_our_keywords_to_each_split_and_no_further(ds):
    def fail_once(row, split):
        assert in_memory(1).filter(bool).report.errors == []
        return {"split": split, "inverse": 1 / row["n"]}

    splits = datasets.DatasetDict(a=ds.take(3), b=ds.take(2))
    with pytest.warns(UserWarning, match="Skipped 1 row"):
        done = splits.map(fail_once, with_split=True, on_error="skip")
    assert type(done) is datasets.DatasetDict
    assert {name: list(part["split"]) for name, part in done.items()} == {"a": ["a", "a"], "b": ["b"]}
    assert splits.filter(lambda row: str(row).count("0"), backend="multiprocessing")["b"].report.num_proc > 0


def test_depends_on_reaches_each_split(ds, tmp_path):
    splits, hits = datasets.DatasetDict(a=ds), []
    for text in "aab":
        (tmp_path / "rules.txt").write_text(text)
        hits.append(splits.map(upper, depends_on=tmp_path / "rules.txt")["a"].report.cached)
    assert hits == [False, True, False]


def test_a_dict_of_our_own_datasets_drops_no_keyword_in_silence(ds):
    with pytest.raises(TypeError, match="seed"):
        datasets.DatasetDict(a=parmap.Dataset.from_hf(ds)).map(upper, seed=0)


def test_a_chain_of_maps_stores_each_new_column_once_and_reads_the_list_of_mappings_once(ds, cache_dir, monkeypatch):
    reads = []
    monkeypatch.setattr(mappings, "files_by_address", lambda: reads.append(1) or files.files_by_address())
    result = ds.cast_column("text", datasets.Image(decode=False)).map(doubled).map(lambda r: {"k": 1})
    assert (result.report.backend, result[-1]["twice"], len(reads)) == ("serial", 118, 2)
    assert not list(cache_dir.rglob("rows-*"))


def test_without_a_list_of_mappings_a_chain_of_maps_is_cached_and_compares_each_file_once(ds, monkeypatch):
    class Counting(weakref.WeakValueDictionary):
        def __contains__(self, key):
            known.append(super().__contains__(key))
            return known[-1]

    monkeypatch.setattr(files, "_mappings", list)
    monkeypatch.setattr(mappings, "_compared", Counting())
    known = []
    first = ds.map(upper)
    known.clear()
    second = first.map(lambda row: {"k": row["upper"]})
    assert (second.report.backend, second[-1]["k"]) == ("serial", "Row 59")
    assert sum(known) == 3 * 2  # For each shard: its own file, and the one of the new column.
    assert ds.map(upper).map(lambda row: {"k": row["upper"]}).report.cached


def test_cache_file_name_and_new_fingerprint_mean_what_they_mean_in_hf(ds, tmp_path):
    name = str(tmp_path / "out" / "rows.arrow")
    result = ds.map(upper, cache_file_name=name, new_fingerprint="mine")
    assert (result.cache_files, result._fingerprint, result.report.backend) == ([{"filename": name}], "mine", "serial")
    assert datasets.Dataset.from_file(name).to_list() == result.to_list()
    assert ds.map(lambda row: 1 / 0, cache_file_name=name).to_list() == result.to_list()
    assert ds.map(lambda row: {"k": 1}, cache_file_name=name, load_from_cache_file=False)[0]["k"] == 1
    sharded = ds.map(upper, cache_file_name=str(tmp_path / "parts.arrow"), num_proc=2)
    assert sharded.cache_files[1] == {"filename": str(tmp_path / "parts_00001_of_00002.arrow")}
    with pytest.raises(ValueError, match="Invalid fingerprint"):
        ds.map(upper, new_fingerprint="a/b")


def test_hfs_switch_turns_our_cache_off(ds, cache_dir):
    datasets.disable_caching()
    try:
        result = ds.map(upper)
    finally:
        datasets.enable_caching()
    assert "not cached: caching is disabled" in result.report.reasons
    assert not (cache_dir / "entries").exists()
    assert pickle.loads(pickle.dumps(result))[-1]["upper"] == "Row 59"


class Mine(datasets.Dataset):
    pass


def with_array(ds):
    return on_hf(lambda ds: ds.add_column("grid", [[[1, 2]]] * ROWS, feature=datasets.Array2D((1, 2), "int8")), ds)


LEFT_TO_HF = {
    "not HF's own class": lambda ds: Mine(ds.data).map(upper, backend="loky"),
    "disable_nullable": lambda ds: ds.map(upper, disable_nullable=True),
    "feature Array2D": lambda ds: with_array(ds).map(lambda row: {"first": row["grid"][0][0]}),
    "holds HF's indices": lambda ds: ds.filter(upper, cache_file_name=ds.cache_files[0]["filename"] + ".kept.arrow"),
    "parmap refused it": lambda ds: ds.filter(lambda batch: [True], batched=True),
}


@pytest.mark.parametrize("reason", LEFT_TO_HF)
def test_a_call_that_we_cannot_do_exactly_goes_to_hf_with_a_log_line(reason, ds, caplog):
    result = LEFT_TO_HF[reason](ds)
    assert (result.report.backend, result[0]["n"]) == ("datasets", 0)
    assert reason in result.report.reasons[0] and reason in caplog.text


def test_a_column_that_only_hf_can_read_is_carried_along_if_the_function_leaves_it_alone(ds):
    result = with_array(ds).map(upper)
    assert result.report.backend == "serial"
    assert_same(result, on_hf(lambda ds: ds.map(upper), with_array(ds)))


def test_hf_does_not_start_again_with_a_function_that_has_changed_its_state(ds):
    seen = []
    with pytest.raises(parmap.SchemaError):
        ds.filter(lambda batch: seen.append(1) or [True], batched=True)
    assert seen == [1]


def test_an_untested_version_gets_hfs_methods_and_no_keyword_is_dropped_in_silence(ds, monkeypatch, caplog):
    monkeypatch.setattr(datasets, "__version__", "9.0.0")
    assert ds.map(upper, backend="loky").report.backend == "datasets"
    assert "this is 9.0.0" in caplog.text
    with pytest.raises(parmap.ParmapError, match="no keyword seed"):
        ds.map(upper, seed=0)
    with pytest.raises(TypeError, match="sed"):
        ds.map(upper, sed=0)


def test_a_version_whose_map_has_a_new_keyword_gets_hfs_methods(ds, monkeypatch):
    parmap.uninstall()
    original = datasets.Dataset.map
    monkeypatch.setattr(datasets.Dataset, "map", lambda self, function, novel=True: original(self, function))
    parmap.install()
    assert "the keyword novel" in ds.map(upper).report.reasons[0]
    parmap.uninstall()


def test_one_process_is_the_callers_own_wherever_it_is_in_hf():
    def step(ds):
        return ds.map(lambda row: {"pid": os.getpid()}, num_proc=1)[0]["pid"] == os.getpid()

    assert step(in_memory(2)) == on_hf(step, in_memory(2))


def test_a_call_that_goes_to_hf_may_ask_for_no_workers(ds):
    assert ds.map(upper, disable_nullable=True, num_proc=0)[0]["upper"] == "Row 0"


def test_a_list_of_sounds_is_left_to_hfs_decoder_in_any_spelling():
    ds = datasets.Dataset.from_dict({"clips": [[]]}, datasets.Features(clips=[datasets.Audio()]))
    assert "feature Audio" in ds.map(lambda row: {"k": len(row["clips"])}).report.reasons[0]


def test_uninstall_restores_all_after_any_number_of_installs():
    signature = inspect.signature(datasets.Dataset.map)
    parmap.uninstall()
    before = [dict(vars(cls)) for cls in (datasets.Dataset, datasets.DatasetDict)]
    parmap.install()
    parmap.install()
    parmap.uninstall()
    assert [dict(vars(cls)) for cls in (datasets.Dataset, datasets.DatasetDict)] == before
    assert inspect.signature(datasets.Dataset.map) == signature


def test_results_outlive_their_process_and_work_where_parmap_is_not_installed(ds, run_script, tmp_path):
    run_script("""
        import parmap
        parmap.install()
        import datasets, pickle, warnings
        ds, unhashable = datasets.load_from_disk("saved"), (n for n in [1])
        warnings.simplefilter("ignore")
        cached = ds.map(lambda row: {"k": str(row["n"]).zfill(3)}, num_proc=2)
        uncached = ds.map(lambda row: {"k": str(row["n"]).zfill(3) if unhashable else ""})
        assert cached.report.num_proc == 2 and "cannot be hashed" in str(uncached.report)
        pickle.dump([cached, uncached, cached.filter(lambda row: row["n"])], open("results.pickle", "wb"))
    """)
    script = (
        "import pickle, sys; sys.modules['parmap'] = None; results = pickle.load(open('results.pickle', 'rb'));"
        "assert [ds.sort('k').map(lambda row: {'j': row['k']})[-1]['j'] for ds in results] == ['059'] * 3"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

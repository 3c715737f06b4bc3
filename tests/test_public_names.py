import ast
import dataclasses
import logging
import pickle
from pathlib import Path

import datasets
import pytest

import parmap

OUR_OWN = {
    "Dataset": {"from_hf", "from_indexable", "report", "to_hf"},
    "DatasetDict": {"batch", "from_hf", "select", "shard", "skip", "take", "to_hf"},
    "IterableDataset": {"from_hf", "report", "to_hf", "with_workers"},
    "IterableDatasetDict": {"from_hf", "to_hf", "with_workers"},
}


def public(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_each_name_resolves_and_is_listed():
    assert [name for name in parmap.__all__ if not callable(getattr(parmap, name))] == []
    assert set(parmap.__all__) == set(parmap._MODULE_OF)
    assert public(parmap) == {*parmap.__all__, "config", "distributed", "features", "logging", "utils"}


def test_type_checkers_are_shown_the_objects_that_a_program_gets():
    tree = ast.parse(Path(parmap.__file__).read_text())
    (block,) = [node for node in tree.body if isinstance(node, ast.If)]
    seen = {}
    exec(compile(ast.Module(block.body, []), "imports", "exec"), {}, seen)
    assert seen == {name: getattr(parmap, name) for name in public(parmap)}


def test_importing_changes_no_global_state_and_loads_no_large_package(run_script):
    run_script("""
        import logging, multiprocessing, os, signal, sys, threading, warnings

        # These set variables and filters of their own, as they would in any program.
        import numpy, pyarrow, urllib3

        def state():
            return {
                "environment": dict(os.environ),
                "start method": multiprocessing.get_start_method(allow_none=True),
                "threads": threading.enumerate(),
                "signals": [signal.getsignal(number) for number in signal.valid_signals()],
                "warnings": list(warnings.filters),
                "logging": (logging.root.level, list(logging.root.handlers)),
                "hooks": (sys.excepthook, list(sys.path), sys.getrecursionlimit()),
                # parmap's own finder answers only for modules under its name.
                "finders": [finder for finder in sys.meta_path if finder.__module__ != "parmap"],
            }

        before = state()
        import parmap

        assert [name for name in sys.modules if name.startswith("parmap.")] == []
        from parmap import *

        assert not {"torch", "ray", "pandas", "datasets"} & set(sys.modules)
        assert state() == before, [name for name, value in state().items() if value != before[name]]
    """)


@pytest.mark.parametrize("name", OUR_OWN)
def test_the_datasets_have_only_hf_s_names_and_the_intended_ones(name):
    ds = parmap.Dataset.from_dict({"n": [1]})
    instances = {"Dataset": ds.map(lambda row: row), "IterableDataset": ds.to_iterable_dataset()}
    ours = instances[name] if name in instances else getattr(parmap, name)()
    assert public(ours) - public(getattr(datasets, name)) == OUR_OWN[name]


@pytest.mark.parametrize("name", sorted({*parmap.features.__all__, "DatasetInfo", "Split"} - {"Sequence"}))
def test_the_other_classes_have_only_hf_s_names(name):
    ours, theirs = getattr(parmap, name), getattr(datasets, name)
    fields = {field.name for field in dataclasses.fields(theirs)} if dataclasses.is_dataclass(theirs) else set()
    # HF gives these three to some of its types, and we give them to all.
    assert public(ours) - public(str) <= public(theirs) | fields | {"encode_example", "decode_example", "decode"}


def test_splits_can_be_named_and_measured_as_in_hf(tmp_path):
    (tmp_path / "rows.txt").write_text("a\nb\n")
    files = {parmap.Split.VALIDATION: str(tmp_path / "rows.txt")}
    ds = parmap.load_dataset("text", data_files=files, split=parmap.Split.VALIDATION)
    assert ds.split == parmap.Split.VALIDATION == datasets.Split.VALIDATION
    ds.save_to_disk(tmp_path / "saved")
    theirs = ds.to_hf()
    copies = [parmap.load_from_disk(tmp_path / "saved"), pickle.loads(pickle.dumps(ds)), parmap.Dataset.from_hf(theirs)]
    assert [other.info.splits["validation"].num_examples for other in (ds, theirs, *copies)] == [2] * 5


def test_a_script_s_own_info_is_kept():
    info = parmap.DatasetInfo(description="Ones", features=parmap.Features(n=parmap.Value("int8")))
    ds = parmap.Dataset.from_dict({"n": [1]}, info=info)
    assert (ds.info.description, ds.features) == ("Ones", info.features)


def test_the_usual_preamble_of_a_training_script_sets_our_switches(run_script):
    run_script(f"""
        import logging
        import parmap as datasets

        datasets.utils.logging.set_verbosity_info()
        assert logging.getLogger("parmap.files").getEffectiveLevel() == {logging.INFO}
        datasets.logging.set_verbosity(datasets.logging.ERROR)
        assert datasets.utils.logging.get_verbosity() == {logging.ERROR}
        datasets.utils.logging.enable_progress_bar()
        assert datasets.is_progress_bar_enabled()
        datasets.disable_progress_bar()
        assert datasets.are_progress_bars_disabled()

        from parmap.distributed import split_dataset_by_node

        assert split_dataset_by_node is datasets.split_dataset_by_node and datasets.features.Audio is datasets.Audio
    """)

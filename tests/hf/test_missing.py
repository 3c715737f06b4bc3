import types

import datasets
import pytest

import parmap
from parmap import Dataset

CLASSES = ["Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"]


def an_instance(name):
    ds = Dataset.from_dict({"n": [1]})
    return {"Dataset": ds, "IterableDataset": ds.to_iterable_dataset()}.get(name) or getattr(parmap, name)()


@pytest.mark.parametrize("name", CLASSES)
def test_each_attribute_that_only_hf_has_points_to_to_hf(name):
    ours = getattr(parmap, name)
    lacking = [
        attribute for attribute in dir(getattr(datasets, name)) if attribute[0] != "_" and attribute not in dir(ours)
    ]
    assert "push_to_hub" in lacking
    for attribute in lacking:
        for owner in (ours, an_instance(name)):
            assert not hasattr(owner, attribute)
            with pytest.raises(AttributeError, match=r"\.to_hf\(\)"):
                getattr(owner, attribute)


def test_each_top_level_name_that_only_hf_has_points_to_to_hf():
    names = [
        name for name, value in vars(datasets).items() if name[0] != "_" and not isinstance(value, types.ModuleType)
    ]
    lacking = set(names) - set(parmap.__all__)
    assert "load_dataset_builder" in lacking
    for name in lacking:
        with pytest.raises(AttributeError, match=r"\.to_hf\(\)"):
            getattr(parmap, name)


def test_a_misspelt_name_gets_python_s_plain_error():
    with pytest.raises(AttributeError, match=r"^'Dataset' object has no attribute 'shufle'$"):
        Dataset.from_dict({"n": [1]}).shufle  # noqa: B018


def test_hf_s_own_functions_say_how_to_convert():
    with pytest.raises(AttributeError, match=r"to_hf\(\)"):
        datasets.concatenate_datasets([Dataset.from_dict({"n": [1]})] * 2)

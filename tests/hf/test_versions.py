"""Features cross to and from whichever `datasets` is installed. Version 3 has other words for lists."""

import json

import datasets
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parmap
from parmap import Dataset, Features, Json, LargeList, List, Value
from parmap.table.features import portable_dict

LEAVES = st.sampled_from([Value("int8"), Value("string"), parmap.ClassLabel(2), parmap.Image(decode=False)])
FEATURES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.builds(List, inner),
        st.builds(LargeList, inner),
        st.builds(List, inner.filter(lambda it: not isinstance(it, dict)), st.just(2)),
        st.dictionaries(st.sampled_from(["a", "feature"]), inner, min_size=1),
    ),
    max_leaves=4,
)


@settings(max_examples=60)
@given(FEATURES)
def test_a_feature_has_the_same_arrow_type_in_hf_and_comes_back_as_it_was(feature):
    ours = Features(column=feature)
    described = json.dumps(portable_dict(ours))
    theirs = datasets.Features.from_dict(json.loads(described))
    assert '"List"' not in described
    assert theirs.type == ours.type
    assert Features(theirs) == Features.from_dict(theirs.to_dict()) == ours
    assert datasets.Features.from_arrow_schema(ours.arrow_schema) == theirs


def sequence(feature):
    return {"feature": feature, "_type": "Sequence"}


INT = {"dtype": "int8", "_type": "Value"}


@pytest.mark.parametrize(
    ("described", "feature"),
    [
        (sequence({"a": INT}), {"a": List(Value("int8"))}),
        (sequence({"a": sequence(INT)}), {"a": List(List(Value("int8")))}),
        (sequence(sequence({"a": INT})), List({"a": List(Value("int8"))})),
        ([{"a": INT}], List({"a": Value("int8")})),
    ],
)
def test_the_lists_of_version_3_mean_what_they_meant_there(described, feature):
    assert Features.from_dict({"column": described}) == {"column": feature}


def test_hf_opens_a_saved_list_of_dicts_and_its_file_and_its_parquet(tmp_path):
    rows = [{"turns": [{"role": "user", "ids": [1, 2]}], "spans": {"start": [3]}}]
    ours, features = Dataset.from_list(rows), datasets.Dataset.from_list(rows).features
    ours.save_to_disk(tmp_path / "saved")
    ours.to_parquet(tmp_path / "rows.parquet")
    opened = [
        ours.to_hf(),
        datasets.load_from_disk(str(tmp_path / "saved")),
        datasets.Dataset.from_file(str(next((tmp_path / "saved").glob("*.arrow")))),
        datasets.Dataset.from_parquet(str(tmp_path / "rows.parquet"), cache_dir=str(tmp_path)),
        ours.to_iterable_dataset().to_hf(),
    ]
    assert [(list(ds), ds.features) for ds in opened] == [(rows, features)] * len(opened)


def test_json_reaches_an_hf_that_has_it_and_else_its_column_is_named():
    ours = Dataset.from_dict({"meta": [{"a": 1}, [2]]}, Features(meta=Json()))
    if hasattr(datasets, "Json"):
        assert list(ours.to_hf()["meta"]) == [{"a": 1}, [2]]
    else:
        with pytest.raises(parmap.SchemaError, match=f"'meta' is Json.*datasets {datasets.__version__} does not have"):
            ours.to_hf()


def test_json_is_stored_as_arrows_own_type_by_any_pyarrow():
    stored = Features(meta=List(Json())).arrow_schema.remove_metadata().serialize()
    assert b"arrow.json" in stored.to_pybytes()
    assert Features.from_arrow_schema(pa.ipc.read_schema(stored)) == {"meta": List(Json())}

import copy
import dataclasses
import pickle

import datasets
import numpy as np
import pytest

import parmap

ROW = {"n": 1, "label": "yes", "grid": [[1, 2]], "json": {"a": [1]}, "nested": {"ids": [1]}}


def features_of(lib):
    return lib.Features(
        n=lib.Value("int32"),
        label=lib.ClassLabel(names=["no", "yes"]),
        grid=lib.Array2D((1, 2), "int8"),
        json=lib.Json(),
        nested={"ids": lib.List(lib.Value("int8"))},
    )


MAKERS = [
    lambda lib: lib.Value("int8"),
    lambda lib: lib.ClassLabel(names=["no", "yes"]),
    lambda lib: lib.List(lib.Value("int8"), length=2),
    lambda lib: lib.LargeList(lib.Value("int8")),
    lambda lib: lib.Json(),
    lambda lib: lib.Audio(8000),
    lambda lib: lib.Image("L"),
    lambda lib: lib.Array3D((None, 2, 2), "float32"),
    lambda lib: lib.Translation(["de", "en"]),
]


@pytest.mark.parametrize("make", MAKERS)
def test_a_feature_passes_for_hf_s_and_is_still_copied_as_itself(make):
    ours, theirs = parmap.Features(c=make(parmap))["c"], make(datasets)
    classes = [getattr(datasets, name) for name in datasets.features.__all__]
    assert [cls for cls in classes if isinstance(ours, cls)] == [cls for cls in classes if isinstance(theirs, cls)]
    assert dataclasses.asdict(ours) == dataclasses.asdict(theirs)
    for other in (copy.copy(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert (type(other), other) == (type(ours), theirs)
    renamed = dataclasses.replace(ours, id="x")
    assert (renamed.id, isinstance(renamed, type(make(parmap)))) == ("x", True)


def test_hf_s_functions_give_the_same_with_our_features(tmp_path):
    def results(features):
        ds = datasets.Dataset.from_list([ROW], features=features)
        ds.save_to_disk(tmp_path / type(features).__module__)
        labels = datasets.Dataset.from_dict({"c": ["yes"]}).cast_column("c", features["label"])
        stream = ds.to_iterable_dataset().cast(features)
        made = [ds, ds.cast(features), ds.map(lambda row: row, features=features), ds.flatten(), labels, stream]
        made += [stream.decode(False), datasets.load_from_disk(tmp_path / type(features).__module__)]
        return [(list(one), one.features.to_dict(), one.features.arrow_schema) for one in made]

    assert results(features_of(parmap)) == results(features_of(datasets))


def test_translations_of_any_languages_are_written_as_in_hf():
    rows = {"c": [{"fr": ["chatte", "chat"], "de": "Katze"}, None, {"language": ["de"], "translation": ["ja"]}]}
    features = parmap.Features(c=parmap.TranslationVariableLanguages(["de", "fr"]))
    expected = datasets.Dataset.from_dict(rows, datasets.Features.from_dict(features.to_dict())).to_list()
    source = parmap.Dataset.from_dict({"i": range(3)})
    keywords = {"function": lambda row: {"c": rows["c"][row["i"]]}, "remove_columns": "i", "features": features}
    assert parmap.Dataset.from_dict(rows, features).to_list() == expected
    assert list(source.map(**keywords)) == list(source.to_iterable_dataset().map(**keywords)) == expected
    with pytest.raises(parmap.SchemaError, match=r"row 1.*\['es'\]"):
        parmap.Dataset.from_dict({"c": [{"de": "ja"}, {"es": "sí"}]}, features)


@pytest.mark.parametrize("shape", [(1, 2), (None, 2)])
def test_a_missing_array_is_nan_under_numpy_as_in_hf(shape):
    ours, theirs = (
        lib.Dataset.from_dict({"c": [[[1, 2]], None]}, lib.Features(c=lib.Array2D(shape, "int8"))).with_format("numpy")
        for lib in (parmap, datasets)
    )
    np.testing.assert_equal(list(ours[:]["c"]), list(theirs[:]["c"]))
    for row in (ours[1], list(ours)[1], list(ours.to_iterable_dataset())[1]):
        assert np.isnan(row["c"]).all() and row["c"].shape == theirs[1]["c"].shape
    assert ours.map(lambda batch: batch, batched=True).to_dict() == {"c": [[[1, 2]], None]}


def test_an_array_s_shape_must_fit_its_class():
    with pytest.raises(ValueError, match="Array2D needs 2 sizes"):
        parmap.Array2D((1, 2, 3), "int8")

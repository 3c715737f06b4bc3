from itertools import count, islice

import datasets
import numpy as np
import pandas
import PIL.Image
import pyarrow as pa
import pytest

import parmap
from parmap import Dataset, Features, Image, IterableDataset, Value, concatenate_datasets, interleave_datasets
from tests.dataset.comparing import described_features


def mapped(library, function, rows=8):
    return library.Dataset.from_dict({"n": list(range(rows))}).to_iterable_dataset().map(function)


@pytest.mark.parametrize("combine", ["interleave_datasets", "concatenate_datasets"])
def test_combined_maps_have_the_features_of_hf_and_their_columns_can_be_removed(combine):
    def combined(library):
        one = mapped(library, lambda row: {"text": f"row {row['n']}" if row["n"] else None, "share": row["n"] / 2 or 0})
        other = mapped(library, lambda row: {"ids": [1] * row["n"], "meta": {"is_odd": row["n"] % 2 == 1}})
        return getattr(library, combine)([one, other])

    ours, theirs = combined(parmap), combined(datasets)
    assert ours.features.to_dict() == described_features(theirs.features)
    assert list(ours) == list(theirs)
    assert list(ours.map(lambda row: {"new": 1}, remove_columns=ours.column_names)) == [{"new": 1}] * len(list(ours))


def test_features_are_inferred_side_by_side_and_through_a_second_combination():
    left, right = mapped(parmap, lambda row: {"a": "x"}), mapped(parmap, lambda row: {"b": 0.5}).remove_columns("n")
    both = concatenate_datasets([left, right], axis=1)
    assert both.features == Features(n=Value("int64"), a=Value("string"), b=Value("float64"))
    assert interleave_datasets([both, left]).shuffle(0).remove_columns("n").column_names == ["a", "b"]


def test_a_guess_changes_no_later_row():
    late = mapped(parmap, lambda row: {"n": 7.5, "extra": 1} if row["n"] == 7 else {})
    both = concatenate_datasets([concatenate_datasets([late, late]), late])
    assert both.features == Features(n=Value("int64"))
    assert list(both)[7] == list(both.to_hf())[7] == {"n": 7.5, "extra": 1}
    assert list(both.with_format("numpy"))[7]["n"] == 7.5


def test_media_keep_their_feature_and_any_object_may_pass(tmp_path):
    PIL.Image.new("L", (2, 2)).save(tmp_path / "a.png")
    images = Dataset.from_dict({"image": [str(tmp_path / "a.png")]}).cast_column("image", Image())
    stream = images.to_iterable_dataset().map(lambda row: {"thing": object()})
    assert concatenate_datasets([stream, stream]).features == Features(image=Image(), thing=Value("null"))


def test_looking_at_the_first_rows_neither_raises_nor_waits_early():
    failing = concatenate_datasets([mapped(parmap, lambda row: {"inverse": 1 / (row["n"] - 2)})] * 2)
    assert [row["n"] for row in islice(failing, 2)] == [0, 1]
    rare = IterableDataset.from_generator(lambda: ({"n": n} for n in count())).filter(lambda row: row["n"] == 0)
    assert concatenate_datasets([rare, rare]).column_names == ["n"]


class Arrayish:
    def __array__(self, dtype=None, copy=None):
        return np.array([1, 2])


@pytest.mark.parametrize("kind", ["numpy", "torch"])
@pytest.mark.parametrize(
    "value", [pandas.Series([1, 2]), pandas.Series([1, 2], dtype="Int64"), pa.array([1, 2]), Arrayish()]
)
def test_a_format_converts_all_that_is_like_an_array(kind, value):
    stream = mapped(parmap, lambda row: {"v": value, "inner": {"v": value}}, rows=2).with_format(kind)
    row, batch = next(iter(stream)), next(stream.iter(2))
    assert {type(shown).__module__ for shown in (row["v"], row["inner"]["v"], batch["v"])} == {kind}
    assert (row["v"].tolist(), batch["v"].tolist()) == ([1, 2], [[1, 2], [1, 2]])

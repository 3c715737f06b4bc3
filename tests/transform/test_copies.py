import collections

import numpy as np
import pandas as pd
import pytest

from parmap.transform.copies import copied


@pytest.mark.parametrize("keep_types", [False, True])
def test_a_copy_does_not_follow_later_changes(keep_types):
    items, array = [1], np.ones(2)
    twin = copied({"a": [items, {"b": array}], "c": (items,)}, keep_types=keep_types)
    items[0] = array[0] = 0
    assert twin["a"][0] == twin["c"][0] == [1]
    assert twin["a"][1]["b"].tolist() == [1, 1]


def test_types_are_kept_if_asked_and_made_plain_if_not():
    value = {"tuple": (1, [2]), "ordered": collections.OrderedDict(a=1)}
    assert [type(part) for part in copied(value, keep_types=True).values()] == [tuple, collections.OrderedDict]
    assert [type(part) for part in copied(value).values()] == [list, dict]


def test_a_tree_whose_nodes_know_their_parent_is_copied_once():
    root = {"children": []}
    root["children"] += [{"parent": root} for _ in range(50)]
    twin = copied(root)
    assert twin is not root
    assert all(child["parent"] is twin for child in twin["children"])


def test_a_tuple_that_occurs_twice_is_copied_both_times():
    items = [1]
    twin = copied([(items,)] * 2, keep_types=True)
    items[0] = 0
    assert twin == [([1],), ([1],)]


def test_an_array_of_objects_that_holds_itself_is_copied_once():
    objects = np.empty(20, dtype=object)
    objects.fill(objects)
    twin = copied(objects)
    assert twin is not objects
    assert all(item is twin for item in twin)


def test_a_copied_frame_has_the_same_index_columns_and_types():
    frame = pd.DataFrame([[[1], 2.5, None], [[2], 3.5, 4]], index=[7, 7], columns=["a", "a", "b"], dtype=object)
    frame["c"] = pd.Categorical(["x", "y"])
    twin = copied(frame, keep_types=True)
    pd.testing.assert_frame_equal(twin, frame)
    assert twin.iloc[0, 0] is not frame.iloc[0, 0]

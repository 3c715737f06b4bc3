import collections

import numpy as np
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

import json
import sys

import pytest

from parmap import Dataset, DatasetDict, load_from_disk


def splits(*names):
    return DatasetDict({name: Dataset.from_dict({"n": [index]}) for index, name in enumerate(names)})


def rows(loaded):
    return {name: split.to_list() for name, split in loaded.items()}


@pytest.mark.parametrize(
    "names",
    [
        ("a", "a/"),
        ("a", "./a"),
        ("a/b", "a//b/."),
        ("train", "Train"),
        ("caf\xe9", "cafe\u0301"),
        ("stra\xdfe", "STRASSE"),
        (1, "1"),
        ("a", "a-b", "A/b"),
        ("a/state.json", "a"),
        ("a", "a/../a"),
        ("../out",),
        ("/out",),
        ("",),
        (".",),
        ("a\0",),
        ("./dataset_dict.json",),
        ("Dataset_Dict.json/a",),
        ("state.json",),
    ],
    ids=ascii,
)
def test_names_without_a_folder_of_their_own_are_refused_before_anything_is_written(names, tmp_path):
    for target in (tmp_path / "new" / "saved", "memory://refused"):
        with pytest.raises(ValueError, match=r"cannot (both )?be saved"):
            splits(*names).save_to_disk(target)
    assert not (tmp_path / "new").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="a link needs a privilege on Windows, and Wine makes none")
def test_a_link_that_leads_two_names_to_one_folder_is_refused(tmp_path):
    splits("a").save_to_disk(tmp_path)
    (tmp_path / "b").symlink_to("a")
    with pytest.raises(ValueError, match="share a folder"):
        splits("b", "a").save_to_disk(tmp_path)
    assert rows(load_from_disk(tmp_path)) == rows(splits("a"))


def test_unusual_names_that_are_apart_are_saved_and_saved_again(tmp_path):
    saved = splits("en/train", "en/test", "a/", "./b", "ab", "a.b", "dev set", "caf\xe9", "cafe", "..c")
    for target in (tmp_path, tmp_path, f"memory://{tmp_path.name}"):
        saved.save_to_disk(target)
        assert rows(load_from_disk(target)) == rows(saved)


def test_an_older_save_of_two_splits_in_one_folder_opens_with_a_warning(tmp_path):
    splits("a").save_to_disk(tmp_path)
    (tmp_path / "dataset_dict.json").write_text(json.dumps({"splits": ["a", "a/"]}))
    with pytest.warns(UserWarning, match="saved in one folder"):
        assert list(load_from_disk(tmp_path)) == ["a", "a/"]

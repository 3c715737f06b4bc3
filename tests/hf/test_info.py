import parmap


def test_splits_of_any_shape_are_kept_through_a_save(tmp_path):
    info = parmap.DatasetInfo(splits={"train": 5, "test": {"num_examples": 2, "shard_lengths": None}})
    parmap.Dataset.from_dict({"n": [1]}, info=info).save_to_disk(tmp_path / "saved")
    assert parmap.load_from_disk(tmp_path / "saved").info.splits == {"train": 5, "test": {"num_examples": 2}}

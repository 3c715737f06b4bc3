import os
import pickle
import threading

import pytest
import torch

import parmap
from parmap import Dataset


class Squares:
    """Notes each read in a file, so that those in workers show too."""

    def __init__(self, log, size=20):
        self.log, self.size = log, size
        log.touch()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert type(index) is int
        with self.log.open("a") as file:
            file.write(f"{os.getpid()} {index}\n")
        return {"n": index, "square": index * index}

    def reads(self, pid=None):
        lines = [line.split() for line in self.log.read_text().splitlines()]
        return [int(index) for reader, index in lines if pid in (None, int(reader))]


@pytest.fixture
def squares(tmp_path):
    return Squares(tmp_path / "reads")


def plain(size=20):
    return Dataset.from_list([{"n": n, "square": n * n} for n in range(size)])


def chosen(ds):
    split = ds.shuffle(seed=1).select(range(2, 18)).train_test_split(0.25, seed=2)["train"]
    return parmap.split_dataset_by_node(split.skip(1).take(10).shard(2, 1, contiguous=False), 0, 1)


def test_choosing_rows_reads_nothing_and_each_row_is_read_when_asked_for(squares):
    ds, expected = chosen(Dataset.from_indexable(squares)), chosen(plain())
    assert (len(ds), squares.reads()) == (5, [])
    assert (ds[-1], ds[1:3], next(iter(ds))) == (expected[-1], expected[1:3], expected[0])
    assert squares.reads() == expected[[-1, 1, 2, 0]]["n"]


def test_a_huge_object_costs_nothing(tmp_path):
    ds = Dataset.from_indexable(Squares(tmp_path / "reads", 10**12))
    assert ds.shard(10, 9).skip(5)[0]["n"] == 9 * 10**11 + 5


def test_columns_are_known_from_one_item_and_change_lazily(squares):
    ds = Dataset.from_indexable(squares)
    assert (repr(ds), ds.features) == (repr(plain()), plain().features)
    assert ds.rename_column("square", "y").remove_columns("n").with_format("torch")[3] == {"y": torch.tensor(9)}
    assert ds["square"][4] == 16
    assert squares.reads() == [0, 3, 4]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_map_reads_each_item_once_and_only_in_the_workers(tmp_path, run_script, start_method):
    run_script(f"""
        import os, pathlib
        import parmap

        class Squares:
            def __len__(self):
                return 50

            def __getitem__(self, index):
                with open("reads", "a") as file:
                    file.write(f"{{index}}\\n")
                return {{"n": index, "reader": os.getpid()}}

        ds = parmap.Dataset.from_indexable(Squares()).shuffle(seed=0)
        out = ds.map(lambda row: {{"square": row["n"] ** 2}}, num_proc=2, start_method="{start_method}")
        assert out["square"] == [n * n for n in out["n"]]
        assert os.getpid() not in out["reader"]
        assert sorted(map(int, pathlib.Path("reads").read_text().split())) == list(range(50))
    """)


def change_in_place(row):
    row["n"] += 1
    return row


async def add_later(row, index, step):
    return {"sum": row["n"] + index + step}


@pytest.mark.parametrize(
    "step",
    [
        lambda ds: ds.map(),
        lambda ds: ds.map(change_in_place, remove_columns="square"),
        lambda ds: ds.map(add_later, with_indices=True, fn_kwargs={"step": 2}),
        lambda ds: ds.map(lambda n: {"twice": n * 2}, input_columns="n", batched=True, remove_columns=["n", "square"]),
        lambda ds: ds.map(lambda row: {"inverse": 1 / (row["n"] - 3)}, on_error="skip"),
        lambda ds: ds.with_format("numpy").map(lambda batch: {"m": batch["n"] + 1}, batched=True, batch_size=6),
        lambda ds: ds.with_format("arrow").map(lambda table: table.slice(1), batched=True, batch_size=6),
        lambda ds: ds.filter(lambda row: row["square"] % 3),
        lambda ds: ds.filter(lambda batch: [n > 9 for n in batch["n"]], batched=True),
        lambda ds: ds.filter(lambda row: False).map(lambda row: row),
        lambda ds: ds.sort("square", reverse=True),
        lambda ds: ds.add_column("m", range(20)).cast_column("n", parmap.Value("int8")),
        lambda ds: parmap.concatenate_datasets([ds, plain()]),
        lambda ds: pickle.loads(pickle.dumps(ds.take(4))),
    ],
)
@pytest.mark.filterwarnings("ignore:Skipped")
def test_an_operation_gives_what_it_gives_on_stored_rows(step, squares):
    assert step(Dataset.from_indexable(squares).shuffle(seed=4)).to_list() == step(plain().shuffle(seed=4)).to_list()


def test_a_filter_s_result_stays_lazy(squares):
    kept = Dataset.from_indexable(squares).filter(lambda row: row["n"] % 7 == 0)
    assert (kept[2]["n"], squares.reads()) == (14, [*range(20), 14])


def test_an_item_s_error_names_its_row():
    with pytest.raises(KeyError, match="row 1"):
        Dataset.from_indexable({0: {"n": 1}, 5: {"n": 2}}).map()


def test_a_torch_dataset_s_tuples_become_columns_and_reach_a_loader():
    ds = Dataset.from_indexable(torch.utils.data.TensorDataset(torch.eye(3), torch.arange(3)))
    ds = ds.rename_columns({"0": "x", "1": "y"}).select([2, 0])
    batch = next(iter(torch.utils.data.DataLoader(ds, batch_size=2)))
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[0, 0, 1], [1, 0, 0]], [2, 0])
    assert ds.to_dict() == {"x": [[0, 0, 1], [1, 0, 0]], "y": [2, 0]}


def test_items_may_hold_what_no_column_can():
    lock = threading.Lock()
    ds = Dataset.from_indexable([lock])
    assert ds[0] == {"item": lock}
    assert "lock" in ds._repr_html_()
    assert ds.map(lambda row: {"held": row["item"].locked()}, remove_columns="item").to_list() == [{"held": False}]


def test_what_cannot_be_indexed_is_refused():
    with pytest.raises(TypeError, match="from_generator"):
        Dataset.from_indexable(iter([1]))


def test_a_key_that_the_first_item_lacks_outlives_dropping_and_renaming():
    ds = Dataset.from_indexable([{"a": 0, "b": 0}, {"a": 1, "b": 1, "late": "x"}])
    assert ds.remove_columns("b").rename_column("a", "z").to_dict() == {"z": [0, 1], "late": [None, "x"]}
    assert ds.rename_column("a", "z").remove_columns("b")[1] == {"z": 1, "late": "x"}
    assert ds.select_columns(["a", "b"]).remove_columns("b").to_dict() == {"a": [0, 1]}
    with pytest.raises(ValueError, match="Item 1 has the key 'late'"):
        ds.rename_column("a", "late")[1]


def edit_and_return_nothing(row):
    row["n"] = row["tags"].pop()
    row["new"] = row["n"]


def edit_and_return_a_dict(row):
    edit_and_return_nothing(row)
    return {}


@pytest.mark.parametrize(
    "step",
    [
        lambda ds: ds.map(edit_and_return_nothing),
        lambda ds: ds.map(lambda batch: batch["tags"][0].clear(), batched=True),
        lambda ds: ds.map(edit_and_return_a_dict),
        lambda ds: ds.map(lambda tags: {"last": tags.pop()}, input_columns="tags"),
        lambda ds: ds.filter(lambda row: row["tags"].pop()),
        lambda ds: ds.with_format(None, columns=["tags"]).map(lambda row: {"m": row.get("n")}),
    ],
)
def test_edits_to_a_row_count_as_on_stored_rows_and_never_reach_the_object(step):
    items = [{"n": 1, "tags": [2, 3]}]
    assert step(Dataset.from_indexable(items)).to_list() == step(Dataset.from_list(items)).to_list()
    assert items == [{"n": 1, "tags": [2, 3]}]


def test_input_columns_may_name_a_column_that_the_format_hides():
    ds = Dataset.from_indexable([{"a": 1, "b": 2}]).with_format("numpy", columns=["a"])
    assert ds.map(lambda b: {"c": b + 1}, input_columns="b").to_list() == [{"a": 1, "b": 2, "c": 3}]

import json
import os
import shutil
import zipfile
from functools import wraps
from itertools import islice
from pathlib import Path

import pytest

from parmap import (
    DataFileError,
    IterableDataset,
    Value,
    concatenate_datasets,
    interleave_datasets,
    split_dataset_by_node,
)
from tests.http_server import serve
from tests.stream.helpers import (
    assert_resumes_everywhere,
    from_files,
    generated,
    ns,
    numbers,
    state_after,
    through_json,
    write_files,
)

FIXTURE = Path(__file__).with_name("state-v1.json")
LIMIT = 5


def resumed(stream, state):
    stream.load_state_dict(state)
    return stream


def everything():
    """The plan of the stored state, with each kind of step that has a position."""
    left = generated(9, 4, 12).filter(lambda row: row["n"] % 5).shuffle(1, buffer_size=6, max_buffer_input_shards=2)
    right = concatenate_datasets([numbers(8, 2, start=100), numbers(5, start=200).skip(1).repeat(2)])
    mixed = interleave_datasets([left, right], [0.6, 0.4], seed=2, stopping_strategy="all_exhausted")
    doubled = mixed.shuffle(3, buffer_size=5).map(lambda b: {"n": b["n"] + b["n"][:1]}, batched=True, batch_size=3)
    both = concatenate_datasets([doubled.take(60), numbers(70).rename_column("n", "m")], axis=1)
    return split_dataset_by_node(both, 1, 2).cast_column("m", Value("int32"))


def test_a_stored_state_of_version_1_gives_the_stored_rows():
    stored = json.loads(FIXTURE.read_text())
    assert ns(everything()) == stored["rows"]
    assert ns(resumed(everything(), stored["state"])) == stored["rows"][stored["position"] :]
    assert state_after(everything(), stored["position"])["position"] == stored["state"]["position"]


def test_a_stored_position_in_files_gives_the_stored_rows(tmp_path):
    def build():
        return from_files(write_files(tmp_path, [5000, 3000], width=500)).shuffle(0, buffer_size=50)

    stored, stream = json.loads(FIXTURE.read_text())["files"], build()
    assert ns(islice(resumed(stream, stored["state"]), 60)) == stored["rows"]


def test_a_seed_gives_the_same_order_for_ever():
    stream = numbers(12, 3).shuffle(42, buffer_size=4, max_buffer_input_shards=2)
    assert ns(stream) == [5, 4, 8, 9, 11, 6, 7, 10, 2, 0, 3, 1]
    stream.set_epoch(1)
    assert ns(stream) == [0, 8, 1, 9, 11, 2, 3, 10, 5, 4, 6, 7]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_files_resume_at_every_position_through_shuffle_interleave_filter_and_batched_map(tmp_path, kind):
    paths = write_files(tmp_path, [7, 2, 9, 5], kind)

    def build():
        mixed = interleave_datasets(
            [from_files(paths[:3]).shuffle(0, buffer_size=4), from_files(paths[3:])], [0.7, 0.3], 1
        )
        return mixed.filter(lambda row: row["n"] % 4).map(
            lambda b: {k: v * 2 for k, v in b.items()}, batched=True, batch_size=3
        )

    assert len(assert_resumes_everywhere(build, epoch=3)) > 10


def test_a_state_is_small_and_the_same_with_any_number_of_workers(tmp_path):
    stream = from_files(write_files(tmp_path, [40] * 200, width=100)).shuffle(0, buffer_size=2000).map(lambda row: row)
    state = state_after(stream, 3333)
    assert len(json.dumps(state)) < 2000
    assert state_after(stream.with_workers(3), 3333) == state


def test_a_row_wise_map_after_the_last_deciding_step_runs_once_for_each_row():
    calls = []

    def build():
        stream = numbers(3000, 5).filter(lambda row: row["n"] % 3).shuffle(0, buffer_size=400)
        return stream.map(lambda row: calls.append(row["n"])).remove_columns([])

    list(resumed(build(), state_after(build(), 1234)))
    assert sorted(calls) == [n for n in range(3000) if n % 3]


@pytest.mark.parametrize("position", [305, 2705])
def test_a_resume_redoes_one_batch_and_one_window_wherever_it_lands(position):
    calls = []

    def note(batch):
        calls.extend(batch["n"])

    def build():
        return numbers(3000, 5).map(note, batched=True, batch_size=10).shuffle(0, buffer_size=100)

    rest = list(resumed(build(), state_after(build(), position)))
    assert len(rest) == 3000 - position
    assert 3000 < len(calls) <= 3000 + 100 + 10


def test_a_state_brings_its_epoch_and_holds_until_that_epoch_is_finished():
    stream = numbers(10, 2).shuffle(0)
    stream.set_epoch(2)
    whole = ns(stream)
    stream = resumed(numbers(10, 2).shuffle(0), state_after(stream, 4))
    assert stream.epoch == 2
    assert next(iter(stream))["n"] == whole[4]
    stream.set_epoch(2)
    assert ns(stream.with_workers(1)) == ns(stream) == whole[4:]
    assert ns(stream) == whole


def test_another_epoch_starts_at_its_beginning():
    stream = resumed(numbers(10), state_after(numbers(10), 4))
    stream.set_epoch(1)
    assert stream.state_dict()["position"] is None
    assert ns(stream) == list(range(10))


def test_the_state_at_the_end_resumes_to_nothing_once():
    stream = numbers(3)
    list(stream)
    stream = resumed(numbers(3), through_json(stream.state_dict()))
    assert (ns(stream), ns(stream)) == ([], [0, 1, 2])


def test_after_an_exception_the_state_is_that_of_the_last_row():
    broken = {7}
    stream, rows = numbers(10).map(lambda row: {"m": 1 / (row["n"] not in broken)}), []
    with pytest.raises(ZeroDivisionError):
        rows.extend(stream)
    broken.clear()
    assert ns(rows) + ns(resumed(stream, stream.state_dict())) == list(range(10))


def test_a_shuffle_without_a_seed_resumes_in_a_stream_that_drew_another():
    def build():
        return interleave_datasets([numbers(20, 4).shuffle(buffer_size=6), numbers(20, start=50)], [0.5, 0.5])

    assert len(assert_resumes_everywhere(build, every=5)) > 20


def test_ranks_resume_with_another_world_size():
    def share(rank, world_size):
        return split_dataset_by_node(numbers(60, 4).shuffle(0, buffer_size=9), rank, world_size).map(lambda row: row)

    before = [n for rank in range(2) for n in ns(islice(share(rank, 2), 6))]
    state = state_after(share(0, 2), 6)
    after = [ns(resumed(share(rank, 3), state)) for rank in range(3)]
    assert list(map(len, after)) == [16, 16, 16]
    assert sorted(before + after[0] + after[1] + after[2]) == list(range(60))


@pytest.mark.filterwarnings("ignore:.*after split_dataset_by_node")
def test_a_later_step_with_a_position_of_its_own_rules_out_another_world_size_or_rank():
    def share(rank, world_size):
        return split_dataset_by_node(numbers(60), rank, world_size)

    with pytest.raises(ValueError, match=r"world size of 2, not 3, and shuffle\("):
        share(0, 3).shuffle(0).load_state_dict(state_after(share(0, 2).shuffle(0), 3))
    with pytest.raises(ValueError, match=r"from rank 0, not 1, and filter\(bool\)"):
        share(1, 2).filter(bool).load_state_dict(state_after(share(0, 2).filter(bool), 3))
    with pytest.raises(ValueError, match=r"from rank 0, not 1, and batch\(by_column"):
        share(1, 2).batch(by_column="n").load_state_dict(state_after(share(0, 2).batch(by_column="n"), 3))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda s: s.shuffle(1).filter(lambda row: row["n"] % 2), r"step 2 was shuffle\(seed=0.*it is shuffle\(seed=1"),
        (lambda s: s.shuffle(0), r"step 3 was filter\(<lambda>\), and in this stream it is nothing"),
        (lambda s: s.shuffle(0).filter(lambda row: row["n"] % 3), "the code of the function in step 3"),
        (lambda s: numbers(10, start=1).shuffle(0).filter(lambda row: row["n"] % 2), "the dataset's rows changed"),
    ],
)
def test_a_state_from_another_plan_is_refused_with_the_cause(other, cause):
    state = state_after(numbers(10).shuffle(0).filter(lambda row: row["n"] % 2), 2)
    with pytest.raises(ValueError, match=cause):
        other(numbers(10)).load_state_dict(state)


def test_a_change_to_a_decorated_function_is_refused():
    def build(function):
        return numbers(10).filter(wraps(function)(lambda row: function(row)))

    with pytest.raises(ValueError, match="the code of the function in step 2"):
        build(lambda row: row["n"] % 3).load_state_dict(state_after(build(lambda row: row["n"] % 2), 1))


def test_a_changed_number_in_a_closure_is_warned_of():
    def above(limit):
        return numbers(10).filter(lambda row: row["n"] > limit)

    with pytest.warns(RuntimeWarning, match="closure of step 2"):
        above(3).load_state_dict(state_after(above(2), 1))


def test_a_changed_text_or_global_is_warned_of(monkeypatch):
    def build(column):
        return numbers(10).filter(lambda row, column: row.get(column, 0) < LIMIT, fn_kwargs={"column": column})

    state = state_after(build("n"), 1)
    with pytest.warns(RuntimeWarning, match="of step 2"):
        build("m").load_state_dict(state)
    monkeypatch.setitem(globals(), "LIMIT", 6)
    with pytest.warns(RuntimeWarning, match="of step 2"):
        build("n").load_state_dict(state)


def test_a_state_from_files_that_changed_is_refused_with_the_files_name(tmp_path):
    paths = write_files(tmp_path, [4, 4])
    state = state_after(from_files(paths), 2)
    with pytest.raises(DataFileError, match="the list of files changed"):
        from_files(paths[::-1]).load_state_dict(state)
    before = os.stat(paths[1])
    Path(paths[1]).write_text(Path(paths[1]).read_text().replace("row", "ROW"))
    os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns + 1))
    with pytest.raises(DataFileError, match=r"the file part-01\.jsonl changed"):
        from_files(paths).load_state_dict(state)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_copy_of_the_files_resumes(tmp_path, kind):
    (tmp_path / "old").mkdir()
    state = state_after(from_files(write_files(tmp_path / "old", [4], kind)), 2)
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "old")
    assert ns(resumed(from_files([str(tmp_path / "new" / f"part-00.{kind}")]), state)) == [2, 3]


@pytest.mark.parametrize("rows", [[0], [1999], range(1000, 1040)])
def test_a_large_file_that_changed_and_kept_its_size_is_refused(tmp_path, rows):
    (path,) = write_files(tmp_path, [2000], width=500)
    state, text = state_after(from_files([path]), 2), Path(path).read_text()
    for n in rows:
        text = text.replace(f"row {n} ", f"ROW {n} ")
    Path(path).write_text(text)
    with pytest.raises(DataFileError, match=r"the file part-00\.jsonl changed"):
        from_files([path]).load_state_dict(state)


def test_a_state_is_refused_for_another_member_of_the_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in write_files(tmp_path, [4, 4]):
            archive.write(path, Path(path).name)
    first, second = (from_files([f"zip://part-0{n}.jsonl::{tmp_path}/all.zip"]) for n in range(2))
    with pytest.raises(DataFileError, match="the list of files changed"):
        second.load_state_dict(state_after(first, 2))


def test_a_state_is_refused_once_the_server_ignores_range(tmp_path):
    write_files(tmp_path, [3000], width=500)
    with serve(tmp_path) as server:
        state = state_after(from_files([server.url("part-00.jsonl")]), 2500)
        server.set(ignore_range=True)
        with pytest.raises(DataFileError, match="the number of blocks"):
            from_files([server.url("part-00.jsonl")]).load_state_dict(state)


def test_a_generators_files_may_be_in_another_folder_but_not_have_other_names():
    def build(*paths):
        return IterableDataset.from_generator(lambda paths: iter([{"n": 0}, {"n": 1}]), None, {"paths": list(paths)})

    state = state_after(build("/old/a.txt", "/old/b.txt"), 3)
    with pytest.warns(RuntimeWarning, match="text or path"):
        assert ns(resumed(build("/new/a.txt", "/new/b.txt"), state)) == [1]
    with pytest.raises(DataFileError, match=r"gen_kwargs\['paths'\] changed"):
        build("/old/a.txt", "/old/c.txt").load_state_dict(state)


def test_a_state_is_refused_for_another_split_of_a_hugging_face_stream():
    import datasets

    train, test = (
        IterableDataset.from_hf(datasets.IterableDataset.from_generator(lambda: iter([{"n": 0}]), split=split))
        for split in ("train", "test")
    )
    with pytest.raises(DataFileError, match="configuration or split changed"):
        test.load_state_dict(state_after(train, 1))


def test_a_generator_that_now_ends_before_the_position_is_an_error():
    rows = [{"n": n} for n in range(10)]
    stream = IterableDataset.from_generator(lambda: iter(rows))
    state = state_after(stream, 8)
    del rows[5:]
    with pytest.raises(DataFileError, match="fewer rows than before"):
        list(resumed(stream, state))


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"examples_iterable": {}, "epoch": 0}, "from Hugging Face datasets"),
        ("{}", "not a stream's state"),
        ({"version": 3}, "format version 3"),
        ({"version": 1}, "incomplete"),
    ],
)
def test_what_is_no_state_of_this_version_is_refused(state, cause):
    with pytest.raises(ValueError, match=cause):
        numbers(3).load_state_dict(state)

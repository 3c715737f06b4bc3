"""Streams in torch's own loaders, with real worker processes."""

import copy
import gzip
import json
import os
import time
from itertools import islice
from unittest import mock

import pytest

import parmap
from tests.http_server import serve
from tests.stream.helpers import Log, from_files, generated, ns, numbers, state_after, write_files

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning")


def loader(stream, workers, batch_size=4, *, stateful=False, **keywords):
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    if workers:
        keywords = {"multiprocessing_context": "fork", "timeout": 120, **keywords}
    return (StatefulDataLoader if stateful else DataLoader)(stream, batch_size, num_workers=workers, **keywords)


def values(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_lambdas_reach_persistent_workers_which_see_each_epoch(method, run_script):
    run_script(
        """
        import random, sys
        from torch.utils.data import DataLoader
        import parmap

        if __name__ == "__main__":
            factor = 1000
            stream = parmap.Dataset.from_dict({"n": list(range(40))}).to_iterable_dataset(5).shuffle(0, buffer_size=8)
            stream = stream.map(lambda row: {"n": row["n"] * factor + random.randrange(factor)}, seed=1)
            workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": sys.argv[1]}
            loader = DataLoader(stream, None, **workers)
            epochs = []
            for epoch in (0, 1, 1, 2):
                stream.set_epoch(epoch)
                epochs.append(list(loader))
                assert epochs[-1] == list(stream)
            assert epochs[0] != epochs[1] == epochs[2] != epochs[3]
        """,
        method,
    )


def test_a_stream_made_before_torch_is_imported_counts_as_its_iterable_dataset(run_script):
    run_script(
        """
        import sys
        import parmap

        stream = parmap.Dataset.from_dict({"n": [1, 2, 3]}).to_iterable_dataset().map(lambda row: row)
        assert len(list(stream)) == 3 and not {"torch", "pandas", "datasets"} & set(sys.modules)
        from torch.utils.data import DataLoader, IterableDataset

        assert isinstance(stream, IterableDataset) and not hasattr(stream, "__len__")
        assert [batch["n"].tolist() for batch in DataLoader(stream, batch_size=2)] == [[1, 2], [3]]
        """
    )


@pytest.mark.parametrize("workers", [0, 1, 2, 5])
def test_each_row_comes_once_and_is_mapped_once_with_more_workers_than_files_or_fewer(tmp_path, workers):
    log = Log(tmp_path / "log")
    stream = from_files(write_files(tmp_path, [30, 1, 12])).map(lambda row: log.add(row["n"])).shuffle(0)
    assert sorted(values(loader(stream, workers))) == sorted(log.items()) == list(range(43))


def test_workers_split_the_batches_of_a_batched_map_and_do_not_repeat_them(tmp_path):
    log = Log(tmp_path / "log")
    stream = (
        generated(30, 20)
        .map(lambda row: log.add(row["n"]))
        .map(lambda b: {"n": [sum(b["n"])]}, batched=True, batch_size=7)
    )
    sums = sorted(values(loader(stream, 3)))
    assert sorted(log.items()) == list(range(50))
    assert sums == sorted(ns(stream))


def test_rows_held_out_by_take_never_appear_after_skip():
    shuffled = numbers(90, 6).shuffle(0, buffer_size=10)
    train = shuffled.skip(20).shuffle(1)
    train.set_epoch(4)
    held_out = values(loader(shuffled.take(20), 3))
    assert sorted(held_out) == sorted(ns(shuffled.take(20)))
    assert sorted(held_out + values(loader(train, 4))) == list(range(90))


def test_work_that_each_worker_must_repeat_is_warned_of(tmp_path):
    log = Log(tmp_path / "log")

    def record_warnings(worker):
        import warnings

        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: log.add(str(message))

    stream = numbers(20).filter(lambda row: row["n"] % 2).take(7)
    assert sorted(values(loader(stream, 2, worker_init_fn=record_warnings))) == ns(stream)
    (message,) = log.items()
    assert "runs filter(<lambda>) on all rows" in message
    assert "with_workers(2)" in message


def test_a_streams_own_workers_are_shared_out_among_the_loaders():
    stream = numbers(40, 4).map(lambda row: {"parent": os.getppid()}).with_workers(2)
    batches = list(loader(stream, 2))
    assert sorted(values(batches)) == list(range(40))
    assert os.getpid() not in {pid for batch in batches for pid in batch["parent"].tolist()}


@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"])
def test_four_interleaved_remote_streams_that_the_parent_has_open_reach_four_workers(tmp_path, strategy):
    for index, size in enumerate([300, 40, 170, 90]):
        lines = "".join(json.dumps({"n": 1000 * index + n}) + "\n" for n in range(size))
        (tmp_path / f"{index}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    with serve(tmp_path) as server:
        streams = [from_files([server.url(f"{index}.jsonl.gz")]) for index in range(4)]
        stream = parmap.interleave_datasets(streams, [0.4, 0.1, 0.3, 0.2], seed=0, stopping_strategy=strategy)
        in_parent = iter(stream)
        first = ns(islice(in_parent, 10))
        assert sorted(values(loader(stream, 4, batch_size=8))) == sorted(first + ns(in_parent))


def test_a_loader_goes_on_from_a_state_of_the_whole_stream():
    def build():
        return numbers(50, 5).shuffle(0, buffer_size=9).map(lambda row, i: {"n": 100 * i + row["n"]}, with_indices=True)

    stream = build()
    stream.load_state_dict(state_after(build(), 17))
    assert sorted(values(loader(stream, 3))) == ns(build())[17:]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (3, False), (2, True)])
@pytest.mark.parametrize("shape", [lambda s: s, lambda s: s.skip(3).map(lambda b: b, batched=True, batch_size=5)])
def test_a_stateful_loader_resumes_within_an_epoch_and_at_its_end(shape, workers, persistent):
    def build(epoch):
        stream = shape(generated(11, 4, 13, 6).filter(lambda row: row["n"] % 9)).shuffle(0, buffer_size=6)
        stream.set_epoch(epoch)
        return stream, loader(stream, workers, stateful=True, persistent_workers=persistent)

    _, first = build(1)
    batches, states = [], []
    for batch in first:
        batches.append(batch)
        states.append(copy.deepcopy(first.state_dict()))
    next_epoch = values(build(2)[1])
    for index in (0, 3, len(batches) - 1):
        stream, second = build(1)
        second.load_state_dict(states[index])
        assert values(second) == values(batches[index + 1 :])
        stream.set_epoch(2)
        assert values(second) == next_epoch
    _, third = build(2)
    third.load_state_dict(first.state_dict())
    assert values(third) == next_epoch


def test_one_workers_state_is_refused_for_the_whole_stream():
    first = loader(numbers(20, 2), 2, stateful=True)
    next(iter(first))
    state = first.state_dict()["_snapshot"]["_worker_snapshots"]["worker_0"]["dataset_state"]
    stream = numbers(20, 2)
    stream.load_state_dict(state)
    with pytest.raises(ValueError, match="worker 0 of a DataLoader with 2 workers"):
        iter(stream)


@pytest.mark.parametrize("inner", ["parmap", "hf", "by hand"])
def test_a_generator_that_would_take_its_workers_share_is_not_split_twice(inner):
    from torch.utils.data import get_worker_info

    def by_hand():
        info = get_worker_info()
        return ({"n": n} for n in (range(info.id, 24, info.num_workers) if info else range(24)))

    source = numbers(24, 4)
    if inner == "hf":
        source = parmap.Dataset.from_dict({"n": list(range(24))}).to_hf().to_iterable_dataset(4)
    stream = parmap.IterableDataset.from_generator(by_hand if inner == "by hand" else lambda: iter(source))
    assert sorted(values(loader(stream, 2))) == list(range(24))


def test_a_generator_that_each_worker_runs_in_full_is_warned_of():
    with (
        mock.patch("parmap.stream.base.loader_share", return_value=(0, 2)),
        pytest.warns(RuntimeWarning, match=r"runs generator\(count_up, 1 shards\) on all rows"),
    ):
        assert ns(generated(4)) == [0, 2]


def test_a_loaders_workers_divide_a_functions_rate_limit():
    stream = parmap.Dataset.from_dict({"n": range(24)}).to_iterable_dataset(4)
    batches = list(loader(stream.map(lambda row: {"start": time.time_ns()}, rate_limit=20), 2))
    starts = sorted(start for batch in batches for start in batch["start"].tolist())
    assert sorted(values(batches)) == list(range(24)) and starts[-1] - starts[0] > 1e9

"""Real Trainers on a tiny model. Weights are compared exactly."""

import importlib
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from parmap import Dataset
from tests.http_server import serve
from tests.stream.helpers import Log

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning"),
]


@pytest.fixture(scope="module")
def t():
    """Imported late, so that collecting the tests does not import torch."""
    return importlib.import_module("tests.integrations.training")


@pytest.fixture
def data(t, tmp_path):
    """45 rows pass the filter: 11 batches of 4 and one of 1."""
    return t.write_data(tmp_path / "data.jsonl", 50)


def start(folder, runs, **variables):
    command = [sys.executable, "-m", "tests.integrations.training", str(folder), json.dumps(runs)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment)


def logged(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_stock_trainer_trains_on_a_remote_stream_with_lambdas_and_four_loader_workers(t, tmp_path, data):
    log = Log(tmp_path / "log")
    with serve(tmp_path) as server:
        stream = t.make_stream(server.url("data.jsonl"), log)
        keywords = {"dataloader_num_workers": 4, "max_steps": 30, "save_strategy": "no"}
        trainer = t.train(tmp_path, stream, kind=t.transformers.Trainer, **keywords)
    assert trainer.state.global_step == 30
    assert sorted(log.items()[:45]) == [n for n in range(50) if n % 10 != 9]


def test_without_workers_the_weights_are_those_of_the_stock_trainer(t, tmp_path, data):
    keywords = {"max_steps": 15, "save_strategy": "no"}
    stock = t.train(tmp_path, t.make_stream(data), kind=t.transformers.Trainer, **keywords)
    assert t.weights(t.train(tmp_path, t.make_stream(data), **keywords)) == t.weights(stock)
    assert t.weights(stock) != t.weights(t.train(tmp_path, t.make_stream(data).skip(1), **keywords))


@pytest.mark.parametrize(
    ("keywords", "steps"),
    [
        ({"max_steps": 27}, [1, 11, 12, 13, 25]),
        ({"max_steps": 7, "gradient_accumulation_steps": 5}, [1, 2, 3, 4, 6]),
        ({"max_steps": 7, "gradient_accumulation_steps": 4}, [3, 4]),
    ],
)
def test_a_resume_ends_with_equal_weights_within_an_epoch_and_across_its_end(t, tmp_path, data, keywords, steps):
    keywords = {**keywords, "collator": t.masking_collator}
    whole = t.train(tmp_path / "whole", t.make_stream(data), **keywords)
    for step in steps:
        checkpoint = tmp_path / "whole" / f"checkpoint-{step}"
        rest = t.train(tmp_path / "rest", t.make_stream(data), checkpoint, save_strategy="no", **keywords)
        assert t.weights(rest) == t.weights(whole), f"resumed at step {step}"
        assert rest.state.epoch == whole.state.epoch


@pytest.mark.parametrize("saving", ["epoch", "steps"])
@pytest.mark.parametrize("per_step", [4, 5], ids=["whole", "short_last_step"])
def test_a_checkpoint_at_an_epochs_end_resumes_before_or_after_its_evaluation(t, tmp_path, data, saving, per_step):
    keywords = {"gradient_accumulation_steps": per_step, "save_strategy": saving, "eval_strategy": "epoch"}
    keywords |= {"max_steps": 5, "evaluate": t.make_stream(data).take(4)}
    whole = t.train(tmp_path / "whole", t.make_stream(data), **keywords)
    rest = t.train(tmp_path / "rest", t.make_stream(data), tmp_path / "whole" / "checkpoint-3", **keywords)
    assert t.weights(rest) == t.weights(whole)


def test_a_resume_trains_on_the_next_rows(t, tmp_path):
    def rows_trained_on(name, resume=None):
        seen = []
        stream = Dataset.from_list([{"input_ids": [n, n], "labels": [n, n]} for n in range(20)]).to_iterable_dataset()
        model = t.make_model()
        model.register_forward_pre_hook(lambda _, __, given: seen.append(given["input_ids"][0, 0]), with_kwargs=True)
        arguments = t.make_arguments(tmp_path / name, per_device_train_batch_size=1)
        t.Trainer(model, arguments, train_dataset=stream).train(resume_from_checkpoint=resume)
        return list(map(int, seen))

    assert rows_trained_on("whole") == list(range(8))
    assert rows_trained_on("rest", str(tmp_path / "whole" / "checkpoint-3")) == [3, 4, 5, 6, 7]


def test_the_number_of_loader_workers_changes_no_weight_and_may_differ_at_a_resume(t, tmp_path, data):
    def run(name, workers, resume=None):
        keywords = {"collator": t.masking_collator, "dataloader_num_workers": workers, "max_steps": 14, "save_steps": 5}
        return t.weights(t.train(tmp_path / name, t.make_stream(data), resume, **keywords))

    assert run("two", 2) == run("none", 0) == run("three", 3, tmp_path / "two" / "checkpoint-5")


def test_a_resume_downloads_and_maps_nothing_of_the_earlier_steps(t, tmp_path):
    names = [Path(t.write_data(tmp_path / f"{index}.jsonl", 10)).name for index in range(12)]
    log = Log(tmp_path / "log")
    with serve(tmp_path) as server:

        def stream():
            rows = t.parmap.load_dataset("json", data_files=list(map(server.url, names)), split="train", streaming=True)
            return rows.map(lambda row: log.add(row["n"]) or {"input_ids": row["text"], "labels": row["text"]})

        whole = t.train(tmp_path / "whole", stream(), max_steps=30, save_steps=27)
        resumed = stream()
        server.reset()
        log.clear()
        rest = t.train(tmp_path / "rest", resumed, tmp_path / "whole" / "checkpoint-27", max_steps=30)
        assert {request["name"] for request in server.requests} == {"10.jsonl", "11.jsonl"}
    assert len(log.items()) == 3 * 4
    assert t.weights(rest) == t.weights(whole)


def test_a_run_killed_with_sigkill_ends_with_equal_weights_and_redoes_only_the_unsaved_steps(t, tmp_path):
    keywords = {"data": t.write_data(tmp_path / "data.jsonl", 500), "max_steps": 20, "save_steps": 5}
    assert start(tmp_path, {"whole": keywords, "killed": {**keywords, "kill_at": 12}}).wait() == -signal.SIGKILL
    log = Log(tmp_path / "rest.rows")
    rest = t.train(
        tmp_path, t.make_stream(keywords.pop("data"), log), tmp_path / "killed" / "checkpoint-10", **keywords
    )
    assert t.weights(rest) == json.loads((tmp_path / "whole-0.weights").read_text())
    times = Counter(logged(tmp_path / "killed-0.rows") + log.items())
    assert Counter(times.values()) == {1: 18 * 4, 2: 2 * 4}


def test_two_ranks_share_the_rows_once_and_resume_with_equal_weights(t, tmp_path, data):
    keywords = {"data": data, "max_steps": 5, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
    runs = {
        "whole": keywords,
        "rest": {**keywords, "resume": str(tmp_path / "whole" / "checkpoint-2"), "dataloader_num_workers": 1},
        "split": {**keywords, "split": True},
    }
    meeting = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start(tmp_path, runs, RANK=str(rank), LOCAL_RANK=str(rank), **meeting) for rank in range(2)]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert len({(tmp_path / f"{name}-{rank}.weights").read_text() for name in runs for rank in range(2)}) == 1
    first_epoch = [n for rank in range(2) for n in logged(tmp_path / f"whole-{rank}.rows")[:22]]
    assert len(set(first_epoch)) == 44

    log = Log(tmp_path / "alone.rows")
    t.train(tmp_path / "alone", t.make_stream(data, log), tmp_path / "whole" / "checkpoint-2", max_steps=5)
    used = [n for rank in range(2) for n in logged(tmp_path / f"whole-{rank}.rows")[:16]]
    assert sorted(used + log.items()[:12]) == sorted(first_epoch)


def test_seq2seq_trainer_resumes_too(t, tmp_path, data):
    from parmap.integrations.transformers import Seq2SeqTrainer

    def run(name, resume=None):
        t.transformers.set_seed(0)
        shape = {"vocab_size": t.VOCABULARY, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        model = t.transformers.T5ForConditionalGeneration(t.transformers.T5Config(**shape, decoder_start_token_id=0))
        arguments = t.make_arguments(tmp_path / name, t.transformers.Seq2SeqTrainingArguments, max_steps=4)
        log = Log(tmp_path / f"{name}.rows")
        trainer = Seq2SeqTrainer(model=model, args=arguments, train_dataset=t.make_stream(data, log))
        assert isinstance(trainer, t.transformers.Seq2SeqTrainer)
        trainer.train(resume_from_checkpoint=resume)
        return t.weights(trainer), len(log.items())

    whole, _ = run("whole")
    assert run("rest", str(tmp_path / "whole" / "checkpoint-3")) == (whole, 4)


def test_a_checkpoint_holds_version_1_and_one_without_a_position_is_replayed(t, tmp_path, data):
    whole = t.train(tmp_path / "whole", t.make_stream(data), max_steps=4)
    path = tmp_path / "whole" / "checkpoint-2" / "stream_state_0.json"
    saved = json.loads(path.read_text())
    assert saved | {"stream": saved["stream"]["version"]} == {
        "version": 1,
        "steps": 2,
        "epoch_over": False,
        "stream": 2,
    }
    with pytest.raises(ValueError, match="another plan") as caught:
        t.train(tmp_path / "other", t.make_stream(data).skip(1), path.parent, max_steps=4)
    assert "ignore_data_skip=True" in caught.value.__notes__[0]
    path.unlink()
    with pytest.warns(RuntimeWarning, match="first 2 batches are read again"):
        assert t.weights(t.train(tmp_path / "rest", t.make_stream(data), path.parent, max_steps=4)) == t.weights(whole)


def test_with_a_dataset_it_is_the_stock_trainer(t, tmp_path, data):
    dataset = Dataset.from_list(list(t.make_stream(data)))
    stock = t.train(tmp_path / "stock", dataset, kind=t.transformers.Trainer, max_steps=4)
    assert t.weights(t.train(tmp_path, dataset, tmp_path / "stock" / "checkpoint-2", max_steps=4)) == t.weights(stock)


@pytest.mark.parametrize("version", ["4.56.2", "6.0.0.dev0"])
def test_a_version_that_may_resume_wrongly_is_refused_by_name(t, tmp_path, data, monkeypatch, version):
    monkeypatch.setattr("parmap.integrations.transformers.transformers.__version__", version)
    with pytest.raises(ImportError, match=f"4.57 and 5, but {version} is installed"):
        t.train(tmp_path, t.make_stream(data))

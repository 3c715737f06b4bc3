"""TRL and sentence-transformers on parmap. Importing them is slow, so one process runs all the set-ups."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import parmap
from tests.stream.helpers import Log

pytestmark = pytest.mark.timeout(600)

SCRIPT = str(Path(__file__).with_name("trainers.py"))


def row(n):
    answers = {"completion": f" It is {n * n}.", "chosen": f" Surely {n + 1}.", "rejected": " No" * (n + 1)}
    return {"prompt": f"What of {n % 3}?", "label": n % 3 > 0, **answers}


@pytest.fixture(scope="module")
def train(tmp_path_factory, tokenizer_dir):
    def run(launcher, packages):
        folder = tmp_path_factory.mktemp("trainers")
        (folder / "rows.jsonl").write_text("".join(json.dumps(row(n)) + "\n" for n in range(12)))
        command = [sys.executable, *launcher, SCRIPT, tokenizer_dir, *packages]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return {name: json.loads((folder / f"{name}.json").read_text()) for name in packages}, done.stderr

    return run


@pytest.fixture(scope="module")
def by_import(train):
    """HF goes first, before parmap is imported."""
    losses, _ = train([], ["datasets", "parmap"])
    assert len({loss for steps in losses["datasets"].values() for loss in steps}) == 18
    return losses


def test_with_the_import_changed_each_loss_is_hfs(by_import):
    assert by_import["parmap"] == by_import["datasets"]


def test_under_parmap_run_each_loss_is_hfs_and_no_call_is_left_to_hf(train, by_import):
    losses, log = train(["-m", "parmap", "run", "--report", "--num-proc", "2"], ["datasets"])
    assert losses["datasets"] == by_import["datasets"]
    assert "map(tokenize_fn): backend='serial'" in log and "backend='datasets'" not in log


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("SFT", ["completion"]),
        ("DPO", ["chosen", "rejected"]),
        ("KTO", ["completion", "label"]),
        ("Reward", ["chosen", "rejected"]),
    ],
)
def test_with_the_mixin_a_trl_trainer_seeks_to_its_checkpoint_and_ends_alike(name, columns, tmp_path):
    import transformers
    import trl

    from parmap.integrations.transformers import StreamResumeMixin
    from tests.integrations.training import make_arguments, weights

    class Trainer(StreamResumeMixin, getattr(trl, f"{name}Trainer")):
        pass

    tokenizer = transformers.ByT5Tokenizer()
    shape = {"vocab_size": len(tokenizer), "n_positions": 64, "n_embd": 4, "n_layer": 1, "n_head": 1, "num_labels": 1}
    config = transformers.GPT2Config(**shape, pad_token_id=tokenizer.pad_token_id)
    model = transformers.GPT2ForSequenceClassification if name == "Reward" else transformers.GPT2LMHeadModel

    def run(folder, checkpoint=None):
        log = Log(tmp_path / f"{folder}.rows")
        rows = parmap.Dataset.from_list([row(n) | {"n": n} for n in range(12)])
        stream = rows.to_iterable_dataset(12).map(lambda row: log.add(row["n"])).select_columns(["prompt", *columns])
        transformers.set_seed(0)
        models = [model(config) for _ in range(2 if name in ("DPO", "KTO") else 1)]
        arguments = make_arguments(tmp_path / folder, getattr(trl, f"{name}Config"), max_steps=3, bf16=False)
        trainer = Trainer(*models, args=arguments, train_dataset=stream, processing_class=tokenizer)
        looked_at = len(log.items())
        trainer.train(resume_from_checkpoint=checkpoint)
        return weights(trainer), log.items()[looked_at:]

    whole, _ = run("whole")
    resumed, read = run("resumed", str(tmp_path / "whole" / "checkpoint-2"))
    assert resumed == whole
    assert read == [8, 9, 10, 11]


def test_the_mixin_leaves_a_trainers_own_loader_in_place(tmp_path):
    import transformers

    from parmap.integrations.transformers import StreamResumeMixin
    from tests.integrations.training import make_arguments, make_model

    class Grouping(transformers.Trainer):
        def get_train_dataloader(self):
            return "its own"

    class Trainer(StreamResumeMixin, Grouping):
        pass

    stream = parmap.Dataset.from_dict({"input_ids": [[1]]}).to_iterable_dataset()
    with pytest.warns(RuntimeWarning, match="Grouping has its own loader"):
        assert Trainer(make_model(), make_arguments(tmp_path), None, stream).get_train_dataloader() == "its own"

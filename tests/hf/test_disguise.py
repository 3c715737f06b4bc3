import copy
import pickle

import cloudpickle
import datasets
import dill
import numpy as np
import pytest
import soundfile
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import parmap
from parmap import Dataset
from tests.http_server import serve

QUIET = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 2, "seed": 0}


def tiny_model(vocab_size=32):
    torch.manual_seed(0)
    sizes = {"vocab_size": vocab_size, "n_positions": 32, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.parameters(), other.parameters(), strict=True))


@pytest.mark.parametrize("name", ["Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"])
def test_each_class_passes_for_hf_s_and_is_still_copied_as_itself(name):
    ds = Dataset.from_dict({"n": [1]})
    value = ds.to_iterable_dataset() if name.startswith("Iterable") else ds
    value = getattr(parmap, name)(train=value) if name.endswith("Dict") else value
    classes = (datasets.Dataset, datasets.DatasetDict, datasets.IterableDataset, datasets.IterableDatasetDict)
    assert [cls.__name__ for cls in classes if isinstance(value, cls)] == [name]
    pickled = [module.loads(module.dumps(value)) for module in (pickle, cloudpickle, dill)]
    for other in (copy.copy(value), copy.deepcopy(value), *pickled):
        assert type(other) is getattr(parmap, name)
        assert list(other["train"] if name.endswith("Dict") else other) == [{"n": 1}]


def test_the_disguise_starts_when_datasets_is_imported_and_never_imports_it(run_script):
    run_script("""
        import sys
        import parmap

        ds = parmap.Dataset.from_dict({"n": [1]})
        assert ds.__class__ is parmap.Dataset and "datasets" not in sys.modules
        import datasets

        assert isinstance(ds, datasets.Dataset) and isinstance(ds, parmap.Dataset)
    """)


def test_accelerate_gives_each_of_two_processes_its_own_rows(run_script):
    # The ranks meet in a file, since torch's TCP store would listen on all interfaces.
    script = """
        import os
        from pathlib import Path

        import datasets
        import torch.distributed
        from accelerate import PartialState
        from accelerate.utils import gather_object

        import parmap

        rank = 0 if os.fork() else 1
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        torch.distributed.init_process_group("gloo", Path("ranks").absolute().as_uri(), rank=rank, world_size=2)
        state = PartialState(cpu=True)
        with state.split_between_processes(parmap.Dataset.from_dict({"n": range(5)}), apply_padding=True) as part:
            parts = gather_object([list(part["n"])])
        torch.distributed.destroy_process_group()
        if rank == 0:
            assert os.wait()[1] == 0
            print(parts)
    """
    env = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    assert run_script(script, env=env).stdout.splitlines()[-1] == "[[0, 1, 2], [3, 4, 4]]"


def test_trainer_drops_unused_columns_and_groups_by_the_length_column_as_with_hf(tmp_path):
    ids = [[n, n + 1, n + 2] for n in range(12)]
    columns = {"input_ids": ids, "labels": ids, "length": [n * 5 % 12 for n in range(12)], "note": ["unused"] * 12}
    models = []
    for library in (parmap, datasets):
        arguments = TrainingArguments(
            tmp_path, max_steps=3, save_strategy="no", train_sampling_strategy="group_by_length", **QUIET
        )
        trainer = Trainer(tiny_model(), arguments, train_dataset=library.Dataset.from_dict(columns))
        assert list(trainer._get_train_sampler().lengths) == columns["length"]
        trainer.train()
        models.append(trainer.model)
    assert same_weights(*models)
    assert not same_weights(models[0], tiny_model())


@pytest.mark.parametrize("packing", [False, True])
def test_sft_trainer_prepares_and_trains_as_with_hf(tmp_path, tokenizer_dir, packing):
    from trl import SFTConfig, SFTTrainer

    trainers = []
    for library in (parmap, datasets):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_dir)
        ds = library.Dataset.from_dict({"text": [f"Row {n} says " + "more " * n for n in range(8)]})
        arguments = SFTConfig(
            tmp_path, max_steps=2, max_length=16, packing=packing, bf16=False, save_strategy="no", **QUIET
        )
        trainers.append(SFTTrainer(tiny_model(len(tokenizer)), arguments, train_dataset=ds, processing_class=tokenizer))
        trainers[-1].train()
    ours, theirs = trainers
    assert type(ours.train_dataset) is Dataset
    assert ours.train_dataset.to_list() == theirs.train_dataset.to_list()
    assert same_weights(ours.model, theirs.model)


def test_a_trainer_resume_fetches_and_transforms_no_skipped_batch(tmp_path):
    for index in range(12):
        soundfile.write(tmp_path / f"{index}.wav", np.zeros(index + 1), 8000)
    calls = []

    def encode(batch):
        ids = [[len(audio["array"]), 0] for audio in batch["audio"]]
        calls.append(ids)
        return {"input_ids": ids, "labels": ids}

    def train(ds, checkpoint=None):
        arguments = TrainingArguments(
            tmp_path / "run", num_train_epochs=1, save_steps=4, remove_unused_columns=False, **QUIET
        )
        trainer = Trainer(tiny_model(), arguments, train_dataset=ds)
        trainer.train(checkpoint)
        return trainer.model

    with serve(tmp_path) as server:
        ds = Dataset.from_dict({"audio": [server.url(f"{index}.wav") for index in range(12)]})
        ds = ds.cast_column("audio", parmap.Audio()).with_transform(encode)
        whole = train(ds)
        last_two = calls[4:]
        calls.clear()
        server.reset()
        resumed = train(ds, str(tmp_path / "run" / "checkpoint-4"))
        assert (len(calls), calls, server.request_count) == (2, last_two, 4)
    assert same_weights(whole, resumed)

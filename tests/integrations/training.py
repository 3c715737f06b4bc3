"""Trains a tiny GPT-2 on a stream. As a script, it is one run or one rank: training.py FOLDER JSON_KEYWORDS."""

import json
import os
import random
import signal
import sys
from pathlib import Path

import torch
import transformers

import parmap
from parmap.integrations.transformers import Trainer
from tests.stream.helpers import Log

VOCABULARY = 64


def write_data(path, rows):
    generator = random.Random(0)
    lines = (json.dumps({"n": n, "text": [generator.randrange(VOCABULARY) for _ in range(8)]}) for n in range(rows))
    Path(path).write_text("\n".join(lines) + "\n")
    return str(path)


def make_stream(data, log=None):
    stream = parmap.load_dataset("json", data_files=data, split="train", streaming=True)
    stream = stream.filter(lambda row: row["n"] % 10 != 9).shuffle(seed=1, buffer_size=16)
    return stream.map(lambda row: (log and log.add(row["n"])) or {"input_ids": row["text"], "labels": row["text"]})


def masking_collator(rows):
    """Random, as a collator for masked language modelling is."""
    batch = transformers.default_data_collator(rows)
    batch["input_ids"][torch.rand(batch["input_ids"].shape) < 0.2] = 0
    return batch


def make_model():
    transformers.set_seed(0)
    shape = {"vocab_size": VOCABULARY, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0))


def make_arguments(folder, kind=transformers.TrainingArguments, **keywords):
    defaults = {"max_steps": 8, "save_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    return kind(str(folder), **defaults | quiet | keywords)


def train(folder, stream, resume=None, *, kind=Trainer, collator=None, callbacks=None, evaluate=None, **keywords):
    """Return the trainer after its run. The model has dropout, so its weights show any other draw too."""
    torch.set_num_threads(1)
    arguments = make_arguments(folder, **keywords)
    trainer = kind(make_model(), arguments, collator, stream, evaluate, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()]).tolist()


class Killer(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def main(folder, runs):
    """Do each run in turn, and write each one's weights and mapped rows for this rank."""
    rank = int(os.environ.get("RANK", 0))
    if "WORLD_SIZE" in os.environ:
        # The ranks meet in a file, because torch's TCP store would listen on all interfaces.
        meeting, ranks = (folder / "meeting").as_uri(), int(os.environ["WORLD_SIZE"])
        torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=ranks)
    for name, keywords in runs.items():
        stream = make_stream(keywords.pop("data"), Log(folder / f"{name}-{rank}.rows"))
        if keywords.pop("split", False):
            stream = parmap.split_dataset_by_node(stream, rank, int(os.environ["WORLD_SIZE"]))
        trainer = train(folder / name, stream, callbacks=[Killer(keywords.pop("kill_at", None))], **keywords)
        (folder / f"{name}-{rank}.weights").write_text(json.dumps(weights(trainer)))
        trainer.accelerator.wait_for_everyone()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))

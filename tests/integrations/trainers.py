"""Trains a tiny model for two steps in each set-up, and writes the losses: trainers.py TOKENIZER PACKAGE...

It is a script for Hugging Face `datasets`, and imports each package in turn under that name.
"""

import importlib
import json
import sys
from pathlib import Path

import sentence_transformers as st
import torch
import transformers
import trl
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], pad_token="<|endoftext|>")
COMMON = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01, "logging_steps": 1}
COMMON |= {"output_dir": "out", "use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
FOR_TRL = COMMON | {"bf16": False, "gradient_checkpointing": False}


def load(*columns, **keywords):
    rows = datasets.load_dataset("json", data_files="rows.jsonl", split="train", **keywords)
    return rows.select_columns(list(columns))


def gpt2(kind=transformers.GPT2LMHeadModel):
    transformers.set_seed(0)
    shape = {"n_positions": 32, "n_embd": 8, "n_layer": 1, "n_head": 2, "num_labels": 1}
    return kind(transformers.GPT2Config(**shape, pad_token_id=tokenizer.pad_token_id))


def with_reference(trainer, config, ds):
    arguments = config(**FOR_TRL, precompute_ref_log_probs=True)
    return trainer(gpt2(), gpt2(), args=arguments, train_dataset=ds, processing_class=tokenizer)


def sft(ds):
    return trl.SFTTrainer(gpt2(), trl.SFTConfig(**FOR_TRL), train_dataset=ds, processing_class=tokenizer)


def reward(ds):
    model = gpt2(transformers.GPT2ForSequenceClassification)
    return trl.RewardTrainer(model, trl.RewardConfig(**FOR_TRL), train_dataset=ds, processing_class=tokenizer)


def embedding(ds, **keywords):
    transformers.set_seed(0)
    model = st.SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=8)], device="cpu")
    arguments = st.SentenceTransformerTrainingArguments(**COMMON, **keywords)
    return st.SentenceTransformerTrainer(model, arguments, ds, loss=MultipleNegativesRankingLoss(model))


def pairs(**keywords):
    return load("prompt", "chosen", **keywords).map(lambda row: {"chosen": row["chosen"].strip()})


def streamed_pairs():
    features = datasets.Features({"prompt": datasets.Value("string"), "chosen": datasets.Value("string")})
    return pairs(streaming=True).cast(features)


SET_UPS = {
    "sft": lambda: sft(load("prompt", "completion")),
    "sft on a stream": lambda: sft(load("prompt", "completion", streaming=True)),
    "dpo": lambda: with_reference(trl.DPOTrainer, trl.DPOConfig, load("prompt", "chosen", "rejected")),
    "kto": lambda: with_reference(trl.KTOTrainer, trl.KTOConfig, load("prompt", "completion", "label")),
    "reward": lambda: reward(load("prompt", "chosen", "rejected")),
    "embedding": lambda: embedding(pairs()),
    "embedding without duplicates": lambda: embedding(pairs(), batch_sampler="no_duplicates"),
    "embedding of a dict with prompts": lambda: embedding(
        {"one": pairs(), "two": load("prompt", "rejected")}, prompts={"one": "query: ", "two": "passage: "}
    ),
    "embedding of a stream": lambda: embedding(streamed_pairs()),
}


def losses(trainer):
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for package in sys.argv[2:]:
        datasets = importlib.import_module(package)
        Path(f"{package}.json").write_text(json.dumps({name: losses(make()) for name, make in SET_UPS.items()}))

"""Pack documents into blocks of equal length for a language model, and save them.

    python examples/pack_text.py "corpus/*.jsonl" packed --tokenizer distilbert/distilgpt2 --num-proc 4

Each line of the input is `{"text": ...}`. With `import datasets` in place of the import below, this runs on Hugging
Face datasets and saves the same rows. Needs `pip install transformers`.
"""

import argparse
from itertools import chain

from transformers import AutoTokenizer

import parmap as datasets


def prepare(files, tokenizer, block_size, num_proc):
    def tokenize(batch):
        return {"input_ids": [[*ids, tokenizer.eos_token_id] for ids in tokenizer(batch["text"])["input_ids"]]}

    def pack(batch):
        """Lay a batch's documents end to end, and cut. What is left after the last whole block is dropped."""
        ids = list(chain.from_iterable(batch["input_ids"]))
        blocks = [ids[end - block_size : end] for end in range(block_size, len(ids) + 1, block_size)]
        return {"input_ids": blocks, "labels": blocks}

    documents = datasets.load_dataset("json", data_files=files, split="train").select_columns("text")
    documents = documents.filter(lambda row: bool(row["text"] and row["text"].strip()), num_proc=num_proc)
    # Splitting before packing keeps each document on one side.
    splits = documents.train_test_split(test_size=0.1, seed=0)
    splits = splits.map(tokenize, batched=True, remove_columns="text", num_proc=num_proc, desc="Tokenizing")
    return splits.map(pack, batched=True, num_proc=num_proc, desc="Packing")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", help="a JSON Lines file, or a glob of them")
    parser.add_argument("output", help="the folder to save in")
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--block-size", type=int, default=1024)
    parser.add_argument("--num-proc", type=int)
    args = parser.parse_args()

    blocks = prepare(args.files, AutoTokenizer.from_pretrained(args.tokenizer), args.block_size, args.num_proc)
    blocks.save_to_disk(args.output)
    print(blocks)


if __name__ == "__main__":
    main()

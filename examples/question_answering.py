"""Cut long contexts into overlapping windows for extractive question answering, and mark each answer's tokens.

    python examples/question_answering.py squad.jsonl windows.parquet --tokenizer distilbert/distilgpt2 --num-proc 4

Each line of the input is in SQuAD's layout: `{"id", "question", "context", "answers": {"text", "answer_start"}}`.
With `import datasets` in place of the import below, this runs on Hugging Face datasets and writes the same rows.
Needs `pip install transformers`.
"""

import argparse

from transformers import AutoTokenizer

import parmap as datasets

CONTEXT = 1
NO_ANSWER = (0, 0)


def answer_tokens(offsets, parts, start, end):
    """Return the first and last token of the characters [start, end), if this window holds them all."""
    context = [token for token, part in enumerate(parts) if part == CONTEXT]
    if not context or offsets[context[0]][0] > start or offsets[context[-1]][1] < end:
        return NO_ANSWER
    inside = [token for token in context if offsets[token][0] < end and offsets[token][1] > start]
    return (inside[0], inside[-1]) if inside else NO_ANSWER


def to_windows(batch, tokenizer, length, stride):
    """Give one row for each window, so more rows than the batch has."""
    encoded = tokenizer(
        batch["question"],
        batch["context"],
        truncation="only_second",
        max_length=length,
        stride=stride,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    sources = encoded["overflow_to_sample_mapping"]
    spans = []
    for window, source in enumerate(sources):
        texts, starts = batch["answers.text"][source], batch["answers.answer_start"][source]
        offsets, parts = encoded["offset_mapping"][window], encoded.sequence_ids(window)
        spans.append(answer_tokens(offsets, parts, starts[0], starts[0] + len(texts[0])) if texts else NO_ANSWER)
    return {
        "id": [batch["id"][source] for source in sources],
        "input_ids": encoded["input_ids"],
        "attention_mask": encoded["attention_mask"],
        "start_positions": [first for first, _ in spans],
        "end_positions": [last for _, last in spans],
    }


def prepare(files, tokenizer, length, stride, num_proc):
    questions = datasets.load_dataset("json", data_files=files, split="train").flatten()
    windows = questions.map(
        to_windows,
        batched=True,
        fn_kwargs={"tokenizer": tokenizer, "length": length, "stride": stride},
        remove_columns=questions.column_names,
        num_proc=num_proc,
    )
    return windows.shuffle(seed=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", help="a JSON Lines file, or a glob of them")
    parser.add_argument("output", help="the Parquet file to write")
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--length", type=int, default=384, help="the most tokens in a window")
    parser.add_argument("--stride", type=int, default=128, help="the tokens that one window shares with the next")
    parser.add_argument("--num-proc", type=int)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    windows = prepare(args.files, tokenizer, args.length, args.stride, args.num_proc)
    windows.to_parquet(args.output)
    print(windows)


if __name__ == "__main__":
    main()

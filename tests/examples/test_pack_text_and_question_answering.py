"""Each example gives equal rows on parmap with two workers, and on HF with only its import changed."""

import json
import random
import sys
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

import parmap
from tests.dataset.comparing import assert_same

EXAMPLES = Path(__file__).parents[2] / "examples"
IMPORT = "import parmap as datasets\n"
WORDS = ["river", "stone", "green", "window", "seven", "quiet", "market", "north"]


@pytest.fixture
def run_on_both(tmp_path, tokenizer_dir, monkeypatch):
    def run(example, rows, *flags):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        source = (EXAMPLES / example).read_text()
        assert source.count(IMPORT) == 1
        for name, line, workers in (("ours", IMPORT, ["--num-proc", "2"]), ("theirs", "import datasets\n", [])):
            paths = [str(tmp_path / "in.jsonl"), str(tmp_path / name)]
            monkeypatch.setattr(sys, "argv", [example, *paths, "--tokenizer", tokenizer_dir, *flags, *workers])
            exec(compile(source.replace(IMPORT, line), str(EXAMPLES / example), "exec"), {"__name__": "__main__"})
        return tmp_path / "ours", tmp_path / "theirs"

    return run


def test_packed_blocks_are_hf_s(run_on_both):
    draw = random.Random(0)
    rows = [{"text": " ".join(draw.choices(WORDS, k=draw.randrange(12))), "url": n} for n in range(2600)]
    ours, theirs = run_on_both("pack_text.py", rows, "--block-size", "64")
    blocks = parmap.load_from_disk(ours)
    assert_same(blocks, datasets.load_from_disk(theirs))
    assert len(blocks["train"]) > 200
    assert blocks["train"].with_format("numpy")[:]["labels"].shape[1:] == (64,)


def test_windows_are_hf_s_and_their_positions_spell_the_answer(run_on_both, tokenizer_dir):
    draw, rows = random.Random(0), []
    for n in range(1100):
        before, after = (" ".join(draw.choices(WORDS, k=draw.randrange(1, 30))) for _ in range(2))
        answers = {"text": [f"year {n}"], "answer_start": [len(before) + 1]}
        answers = answers if n % 10 else {"text": [], "answer_start": []}
        rows.append({"id": f"q{n}", "question": "When?", "context": f"{before} year {n} {after}", "answers": answers})
    ours, theirs = map(pq.read_table, run_on_both("question_answering.py", rows, "--length", "24", "--stride", "6"))
    assert ours.equals(theirs)
    assert len(ours) > len(rows)
    decode = Tokenizer.from_file(f"{tokenizer_dir}/tokenizer.json").decode
    found = {
        (row["id"], decode(row["input_ids"][row["start_positions"] : row["end_positions"] + 1]).strip())
        for row in ours.to_pylist()
        if row["end_positions"]
    }
    assert found == {(f"q{n}", f"year {n}") for n in range(1100) if n % 10}

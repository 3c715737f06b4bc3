"""Runs each Python example of the manual, after a prelude that makes what the example takes as given."""

import re
import textwrap
from pathlib import Path

import pytest

import parmap
from tests.http_server import serve

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]

FILES = """
    import gzip, json, pathlib
    import pyarrow as pa, pyarrow.parquet as pq
    rows = [{"text": f"This is the text of row {n}"} for n in range(40)]
    lines = "".join(json.dumps(row) + "\\n" for row in rows)
    pathlib.Path("train-0.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    pathlib.Path("test.jsonl").write_text(lines)
    pathlib.Path("sales.csv").write_text("item,price\\n" + "pen,2\\n" * 20)
    pq.write_table(pa.Table.from_pylist(rows), "train.parquet")
    import parmap as datasets
    from parmap import *
    ds, paths, urls = Dataset.from_list(rows), ["test.jsonl"], [SERVER + "test.jsonl"]
    stream = ds.to_iterable_dataset()
    fn = tokenize = lambda row: {"length": len(row["text"])}
    is_english = lambda row: True
"""
# What else an example needs, by a word that it holds.
GIVEN = {
    "theirs": """
        import datasets, duckdb, polars
        theirs = datasets.Dataset.from_list(rows)
    """,
    "org/name": f"""
        import atexit, contextlib, sys
        sys.path.append({str(ROOT)!r})
        from tests.hub_server import as_the_hub, serve_hub
        stack = contextlib.ExitStack()
        hub = stack.enter_context(serve_hub("repositories"))
        stack.enter_context(as_the_hub(hub, "home"))
        atexit.register(stack.close)
        card = "---\\nconfigs: [{{config_name: en, data_dir: data}}]\\n---\\n"
        files = {{"README.md": card, "data/train.parquet": pathlib.Path("train.parquet").read_bytes()}}
        for branch in ("main", "v1.0"):
            hub.commit("org/name", files, branch)
    """,
    "Audio(": """
        import numpy, soundfile
        soundfile.write("clip.wav", numpy.zeros(800), 8000)
        urls, texts = [SERVER + "clip.wav"] * 6, ["words"] * 6
    """,
    "Trainer(": """
        import transformers
        from parmap.integrations.transformers import Trainer
        config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
        model = transformers.GPT2LMHeadModel(config)
        stream = Dataset.from_list([{"input_ids": [1, 2], "labels": [1, 2]}] * 40).to_iterable_dataset()
        Trainer(model, transformers.TrainingArguments("out", max_steps=1), train_dataset=stream).train()
        args = transformers.TrainingArguments("out", max_steps=2)
    """,
}
EXAMPLES = {
    f"{page.stem}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, run_script, tmp_path):
    block = EXAMPLES[name]
    prelude = [FILES, *(given for word, given in GIVEN.items() if word in block)]
    with serve(tmp_path) as server:
        address = server.url("")
        source = "".join(map(textwrap.dedent, prelude)) + block.replace("https://example.org/", address)
        assert "https://" not in source
        done = run_script(f"SERVER = {address!r}\n{source}")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_page_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall(r"^#+(.*)", text, re.MULTILINE)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings]


def test_the_quickstart_runs_and_then_hits_the_cache(run_script, tmp_path):
    source = (ROOT / "examples" / "quickstart.py").read_text()
    first, second = (run_script(source, env={"TMPDIR": str(tmp_path)}).stdout for _ in range(2))
    assert "'words': [" in first
    assert ("cached=False" in first, "cached=True" in second) == (True, True)


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: parmap\.(\w+)$", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(parmap.__all__)

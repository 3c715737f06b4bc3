"""What hits the cache and what misses it, counted in calls across separate interpreter runs.

Each case is a small project, in which `<<old|new>>` marks an edit. All cases run three times, each time in a new
interpreter with another hash seed: as they are, again as they are, and edited.
"""

import json
import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.introspect.notebook import notebook

ROWS = 4
SHIPPED = """
    # file: site/shipped/__init__.py
    def add(x): return x + 1
    # file: site/shipped-{version}.dist-info/METADATA
    Name: shipped
"""
TOKENIZER = """
    import os, transformers
    tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["TOKENIZER"], pad_token="<|endoftext|>")
"""
MODEL = """
    import torch, transformers
    torch.manual_seed(0)
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1)).eval()
    def fn(row): return {"y": model(torch.tensor([[row["x"]]])).last_hidden_state[0, 0, 0].item()}
"""
CALLS_HELPER = """
    import helpers
    def fn(row): return {"y": helpers.add(row["x"])}
    # file: helpers.py
"""
PLAIN = """
    def fn(row): return {"y": row["x"] + 1}
"""

MUST_HIT = {
    "sets of strings, tuples, enums and dataclasses under another hash seed": """
        import dataclasses, enum
        class Tone(enum.Enum):
            LOW, MID, HIGH, TOP = "lmht"
        @dataclasses.dataclass(frozen=True)
        class Word:
            text: str
        SETS = [set("abcdefgh"), {("a", 1), ("b", 2), None, "c"}, set(Tone), {Word(c) for c in "abcdef"}]
        def fn(row): return {"y": len(SETS) + (row["text"] in {"a", "b", "c", "d", "e"})}
    """,
    "comments, blank lines and line numbers": """
        <<|# A comment.\n\n\n        >>import helpers
        def fn(row):<<|  # Another.\n>>
            class Local:
                step = 1
            return {"y": helpers.add(row["x"]) + Local.step}
        # file: helpers.py
        <<|# A comment.\n\n        >>def add(x): return x + 1
    """,
    "a renamed script": """
        # file: <<main|renamed>>.py
        def fn(row): return {"y": row["x"] + 1}
    """,
    "another num_proc": PLAIN + "    options = dict(num_proc=<<None|2>>)",
    "another backend": PLAIN + "    options = dict(num_proc=2, backend=<<'auto'|'loky'>>)",
    "another start method": PLAIN + "    options = dict(num_proc=2, start_method=<<'fork'|'spawn'>>)",
    "another serializer": PLAIN + "    options = dict(num_proc=2, serializer=<<'auto'|'dill'>>)",
    "an edit to code in the script that is not reached": PLAIN + "    def unused(): return <<1|2>>",
    "an edit to code in a helper module that is not reached": CALLS_HELPER
    + """
    UNUSED = <<1|2>>
    def add(x): return x + 1
    def unused(): return <<1|2>>
    """,
    "an edit that is not reached, in a module imported inside the function": """
        def fn(row):
            import helpers
            return {"y": helpers.add(row["x"])}
        # file: helpers.py
        def add(x): return x + 1
        def unused(): return <<1|2>>
    """,
    "an lru_cache that has been filled": """
        import functools
        @functools.cache
        def add(x): return x + 1
        <<|add(9)>>
        def fn(row): return {"y": add(row["x"])}
    """,
    "a logger and a lock": """
        import logging, threading
        log, lock = logging.getLogger("job"), threading.Lock()
        <<|log.debug("fills its cache of levels")>>
        def fn(row):
            with lock:
                log.debug("row")
            return {"y": 1}
    """,
    "a tokenizer that has been called in between": TOKENIZER
    + """
    <<|tokenizer(["a", "b c"], padding=True, truncation=True, max_length=3)>>
    def fn(row): return {"y": len(tokenizer(row["text"])["input_ids"])}
    """,
    "a model that has been called in between": MODEL + "    <<|model(torch.tensor([[1]]), output_hidden_states=True)>>",
    "the same source files, loaded again": PLAIN + "    source = <<load()|load() and load()>>",
}

MUST_MISS = {
    "the function's code": "def fn(row): return {'y': row['x'] <<+|->> 1}",
    "a constant": "def fn(row): return {'y': row['x'] + <<1|2>>}",
    "a default": "def fn(row, step=<<1|2>>): return {'y': row['x'] + step}",
    "a keyword-only default": "def fn(row, *, step=<<1|2>>): return {'y': row['x'] + step}",
    "a global": "STEP = <<1|2>>\ndef fn(row): return {'y': row['x'] + STEP}",
    "a helper in the script": "def add(x): return x + <<1|2>>\ndef fn(row): return {'y': add(row['x'])}",
    "a helper used by attribute": CALLS_HELPER + "    def add(x): return x + <<1|2>>",
    "a helper imported by name": """
        from helpers import add
        def fn(row): return {"y": add(row["x"])}
        # file: helpers.py
        def add(x): return x + <<1|2>>
    """,
    "a global three modules deep": CALLS_HELPER
    + """
    import lib.middle
    def add(x): return lib.middle.add(x)
    # file: lib/middle.py
    from . import deep
    def add(x): return x + deep.STEP
    # file: lib/deep.py
    STEP = <<1|2>>
    """,
    "a helper imported inside the function": """
        def fn(row):
            from helpers import add
            return {"y": add(row["x"])}
        # file: helpers.py
        def add(x):
            import lib.deep as deep
            return x + deep.STEP
        # file: lib/deep.py
        STEP = <<1|2>>
    """,
    "a module passed whole": """
        import helpers
        def use(module, x): return module.add(x)
        def fn(row): return {"y": use(helpers, row["x"])}
        # file: helpers.py
        def add(x): return x + <<1|2>>
    """,
    "a helper found by getattr": """
        import helpers
        def fn(row): return {"y": getattr(helpers, "a" + "d" * len("xx"))(row["x"])}
        # file: helpers.py
        def add(x): return x + <<1|2>>
    """,
    "a helper found by import_module": """
        import importlib
        def fn(row): return {"y": importlib.import_module("helpers").add(row["x"])}
        # file: helpers.py
        def add(x): return x + <<1|2>>
    """,
    "a helper found through globals()": """
        def add(x): return x + <<1|2>>
        def fn(row): return {"y": globals()["add"](row["x"])}
    """,
    "a module's setting, changed after import": """
        import helpers
        helpers.STEP = <<1|2>>
        def fn(row): return {"y": helpers.add(row["x"])}
        # file: helpers.py
        STEP = 0
        def add(x): return x + STEP
    """,
    "a method": """
        from helpers import Adder
        adder = Adder()
        def fn(row): return {"y": adder.add(row["x"])}
        # file: helpers.py
        class Adder:
            def add(self, x): return x + <<1|2>>
    """,
    "a property of a base class": """
        from helpers import Base
        class Adder(Base):
            def __call__(self, row): return {"y": row["x"] + self.step}
        fn = Adder()
        # file: helpers.py
        class Base:
            @property
            def step(self): return <<1|2>>
    """,
    "a decorator": CALLS_HELPER
    + """
    import functools
    def bumped(inner):
        @functools.wraps(inner)
        def outer(x): return inner(x) + <<1|2>>
        return outer
    @bumped
    def add(x): return x
    """,
    "a function under lru_cache": CALLS_HELPER
    + """
    import functools
    @functools.lru_cache
    def add(x): return x + <<1|2>>
    """,
    "an enum's value": CALLS_HELPER
    + """
    import enum
    class Step(enum.Enum):
        SMALL = <<1|2>>
    def add(x): return x + Step.SMALL.value
    """,
    "a dataclass's default": CALLS_HELPER
    + """
    import dataclasses
    @dataclasses.dataclass
    class Settings:
        step: int = <<1|2>>
    def add(x): return x + Settings().step
    """,
    "a value in a closure": "def make(k): return lambda row: {'y': row['x'] + k}\nfn = make(<<1|2>>)",
    "an argument of a partial": "import functools\nfn = functools.partial(lambda row, k: {'y': k}, k=<<1|2>>)",
    "a member of a set": "WORDS = {'a', <<'b'|'z'>>}\ndef fn(row): return {'y': row['text'] in WORDS}",
    "a compiled regex's flags": """
        import re
        WORD = re.compile("A", <<0|re.IGNORECASE>>)
        def fn(row): return {"y": bool(WORD.match(row["text"]))}
    """,
    "one item of a NumPy array": """
        import numpy
        WEIGHTS = numpy.zeros(100_000)
        WEIGHTS[50_000] = <<1|2>>
        def fn(row): return {"y": float(WEIGHTS.sum())}
    """,
    "an environment variable that it reads": """
        import os
        os.environ["STEP"] = "<<1|2>>"
        def fn(row): return {"y": os.environ["STEP"]}
    """,
    "fn_kwargs": "def fn(row, k): return {'y': k}\noptions = dict(fn_kwargs={'k': <<1|2>>})",
    "setup": "def fn(row, k): return {'y': k}\noptions = dict(setup=lambda: {'k': <<1|2>>})",
    "seed": "import random\ndef fn(row): return {'y': random.random()}\noptions = dict(seed=<<1|2>>)",
    "the keyword remove_columns": PLAIN + "    options = dict(remove_columns=<<None|['text']>>)",
    "the keyword with_indices": "def fn(row, i=-1): return {'y': i}\noptions = dict(with_indices=<<False|True>>)",
    "the keyword batch_size": """
        def fn(batch): return {"y": [len(batch["x"])] * len(batch["x"])}
        options = dict(batched=True, batch_size=<<1|2>>)
    """,
    "a package's version": """
        import shipped
        def fn(row): return {"y": shipped.add(row["x"])}
    """
    + textwrap.indent(SHIPPED.format(version="<<1.0|1.1>>"), "    "),
    "the version of a package imported inside the function": """
        def fn(row):
            from shipped import add
            return {"y": add(row["x"])}
    """
    + textwrap.indent(SHIPPED.format(version="<<1.0|1.1>>"), "    "),
    "the code of an editable install": """
        import developed
        def fn(row): return {"y": developed.add(row["x"])}
        # file: site/developed.pth
        ../checkout
        # file: site/developed-1.0.dist-info/direct_url.json
        {"dir_info": {"editable": true}}
        # file: checkout/developed/__init__.py
        def add(x): return x + <<1|2>>
    """,
    "a tokenizer's vocabulary": TOKENIZER
    + """
    tokenizer.add_tokens([<<"aaaaaaa"|"bbbbbbb">>])
    def fn(row): return {"y": tokenizer(row["text"] * 7)["input_ids"]}
    """,
    "a model's weights": MODEL + "    model.ln_f.bias.data[0] = <<1|2>>",
    "a source file's content, at the same size and time": PLAIN + "    source = load(first_text=<<'a'|'z'>>)",
    "an earlier step that was computed again": PLAIN
    + "    source = load().map(lambda row: {'z': 1}, load_from_cache_file=<<True|False>>)",
}

# It runs each case's script as `__main__`, then the map. Calls are counted in a file, so that workers count too.
DRIVER = """
    import json, os, pathlib, site, sys, types, warnings
    import parmap as library

    def load(first_text="a"):
        path = pathlib.Path("../data.jsonl").resolve()
        text = "".join(json.dumps({"x": x, "text": text}) + "\\n" for x, text in enumerate(first_text + "bcd"))
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
            os.utime(path, (1e9, 1e9))
        return library.load_dataset("json", data_files=str(path), split="train")

    def counting(fn):
        def counted(*arguments, **keywords):
            with open("../calls", "a") as file:
                file.write(".")
            return fn(*arguments, **keywords)
        return counted

    results, path = {}, list(sys.path)
    for case in sorted(pathlib.Path("cases").resolve().iterdir()):
        os.chdir(case / "code")
        sys.path[:] = [os.getcwd(), *path]
        site.addsitedir("site")
        (case / "calls").write_text("")
        script = sys.modules["__main__"] = types.ModuleType("__main__")
        script.load, script.__file__ = load, str(next(p for p in map(pathlib.Path, NAMES) if p.exists()).resolve())
        try:
            exec(compile(pathlib.Path(script.__file__).read_text(), script.__file__, "exec"), vars(script))
            source = script.source if hasattr(script, "source") else load()
            rows = source.map(counting(script.fn), **getattr(script, "options", {})).to_list()
            results[case.name] = {"calls": len((case / "calls").read_text()), "rows": rows}
        except Exception as error:
            results[case.name] = {"error": repr(error)}
        for name in [name for name in sys.modules if name.partition(".")[0] in CASE_MODULES]:
            del sys.modules[name]
    print(json.dumps(results))
""".replace("NAMES", '("main.py", "renamed.py")').replace("CASE_MODULES", '("helpers", "lib", "shipped", "developed")')


def write_case(folder, source, edited):
    for path in sorted(folder.rglob("*"), reverse=True):
        path.rmdir() if path.is_dir() else path.unlink()
    source = re.sub(r"<<([^|]*)\|(.*?)>>", lambda edit: edit[2 if edited else 1], source, flags=re.DOTALL)
    script, *rest = re.split(r"^# file: (.*)$", textwrap.dedent(source), flags=re.MULTILINE)
    for name, text in [("main.py", script), *zip(rest[::2], rest[1::2], strict=True)]:
        if text.strip():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text.lstrip("\n"))


def run_three_times(root, cases, environment, driver=DRIVER):
    """Return each case's three outcomes."""
    (root / "driver.py").write_text(textwrap.dedent(driver))
    runs = []
    for seed, edited in enumerate((False, False, True), start=1):
        for number, source in enumerate(cases.values()):
            write_case(root / "cases" / f"{number:02}" / "code", source, edited)
        # Python itself would miss an edit that keeps a module's size within one second.
        variables = {**os.environ, **environment, "PYTHONHASHSEED": str(seed), "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run([sys.executable, "driver.py"], cwd=root, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        runs.append(list(json.loads(done.stdout).values()))
    return dict(zip(cases, zip(*runs, strict=True), strict=True))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, tokenizer_dir):
    """Run the cases that load torch apart, and only when one is asked for."""
    done = {}

    def outcomes_of(name):
        if name not in done:
            cases = MUST_HIT | MUST_MISS
            is_heavy = "transformers" in cases[name]
            group = {other: source for other, source in cases.items() if ("transformers" in source) == is_heavy}
            root = tmp_path_factory.mktemp("fingerprints")
            done.update(
                run_three_times(root, group, {"PARMAP_CACHE_DIR": str(root / "cache"), "TOKENIZER": tokenizer_dir})
            )
        assert [run["error"] for run in done[name] if "error" in run] == []
        return done[name]

    return outcomes_of


@pytest.mark.parametrize("case", MUST_HIT)
def test_the_cache_is_hit_despite(case, outcomes):
    first, again, edited = outcomes(case)
    assert [first["calls"], again["calls"], edited["calls"]] == [ROWS, 0, 0]
    assert first["rows"] == again["rows"] == edited["rows"]


@pytest.mark.parametrize("case", MUST_MISS)
def test_the_cache_is_missed_after_a_change_to(case, outcomes):
    first, again, edited = outcomes(case)
    assert [first["calls"], again["calls"], edited["calls"]] == [ROWS, 0, 2 if "batch_size" in case else ROWS]
    assert first["rows"] == again["rows"]
    if "version" not in case and "earlier step" not in case:
        assert edited["rows"] != first["rows"]


def test_a_notebook_cell_run_again_hits_and_an_edited_one_misses(source, tmp_path):
    load = f"import parmap; ds = parmap.Dataset.from_file({str(tmp_path / 'source.arrow')!r})"
    cell = """
        class Scale:
            factor = {}
        def scale(row):
            print(end=".")
            return {{"m": row["n"] * Scale.factor}}
        out = ds.select(range(3)).map(scale)
    """
    with notebook() as run:
        run(load)
        assert [run(cell.format(factor)) for factor in (2, 2, 3, 2)] == ["...", "", "...", ""]
    with notebook() as run:
        run("unrelated = 1")
        run(load)
        assert run(cell.format(3)) == ""
        assert run("print(list(out['m']))") == "[0, 3, 6]\n"


def test_the_report_names_what_changed(source):
    def scaled(factor):
        def scale(row):
            return {"m": row["n"] * factor}

        return source.map(scale).report

    assert not scaled(2).cached
    assert scaled(2).cached
    assert any(reason.endswith("last ran: captured value factor of scale") for reason in scaled(3).reasons)


def test_what_cannot_be_hashed_gives_one_warning_that_names_it_and_no_caching(source, count):
    numbers = (number for number in range(3))

    def tag(row):
        count(row["n"])
        return {"m": numbers is None}

    for _ in range(2):
        with pytest.warns(UserWarning, match="tag → closure 'numbers': a generator") as caught:
            source.map(tag)
        assert len(caught) == 1
        assert len(count.take()) == len(source)
    assert list(numbers) == [0, 1, 2]

import copy
import os

import numpy as np

from parmap.introspect import StateWatch, walk
from tests.introspect.test_walker import digest


def test_arrays_count_by_values_type_and_shape_and_not_by_layout():
    grid = np.arange(12, dtype="int32").reshape(3, 4)
    assert digest(grid) == digest(np.asfortranarray(grid)) == digest(np.repeat(grid, 2, axis=1)[:, ::2])
    others = [
        *(grid, grid.T, grid.reshape(4, 3), grid.view("uint32"), grid + 1, grid[:0], grid[0, 0], grid[0, 1]),
        *(np.array(0, "int32"), np.ma.array(grid, mask=grid > 1), np.ma.array(grid, mask=grid > 2)),
        *(np.array(["a"]), np.array(["b"]), np.array(["a"], "T"), np.array(["b" * 40], "T"), np.array(["c" * 40], "T")),
        *(np.array([{"a": 1}]), np.array([{"a": 2}]), np.array([1], "M8[s]"), np.array([1], "M8[ms]")),
        *(np.zeros(1, [("a", "i4")]), np.zeros(1, [("b", "i4")]), np.random.default_rng(1), np.random.default_rng(2)),
    ]
    assert len(set(map(digest, others))) == len(others)


def test_a_function_wrapped_by_numpy_is_seen_or_cannot_be_hashed():
    vectorized = np.vectorize(lambda x: x + 1, otypes=[int])
    before = digest(vectorized)
    vectorized([1])
    assert digest(vectorized) == before != digest(np.vectorize(lambda x: x + 2, otypes=[int]))
    assert walk({"function": np.frompyfunc(lambda x: x, 1, 1)}, digest=True).digest is None
    assert digest(np.sqrt) != digest(np.exp)


def test_tables_and_frames_count_by_their_values():
    import pandas as pd
    import pyarrow as pa

    for build in (pa.table, pd.DataFrame):
        assert digest(build({"a": ["x", "y"]})) == digest(build({"a": ["x", "y"]})) != digest(build({"a": ["x", "z"]}))


def test_tensors_count_by_their_values_and_are_left_as_they_were():
    import torch

    grid = torch.arange(6.0).reshape(2, 3)
    others = [
        grid,
        grid.T,
        grid + 1,
        grid.bfloat16(),
        grid[:0],
        grid.to_sparse(),
        (grid * 2).to_sparse(),
        grid.to("meta"),
    ]
    assert len(set(map(digest, others))) == len(others)
    assert digest(grid.T) == digest(grid.T.clone(memory_format=torch.contiguous_format))
    assert grid.resize_(100).numel() == 100


def test_a_model_counts_by_its_weights_mode_hooks_and_code():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def forward(self, x):
            return self.layer(x)

    model = Net()
    watch, digests = StateWatch({"function": model}), [digest(model)]
    model(torch.ones(2))
    assert digest(model) == digest(copy.deepcopy(model)) == digests[0]
    assert watch.changed() is None
    for change in (
        model.eval,
        lambda: model.layer.bias.data.add_(1),
        lambda: model.layer.register_forward_hook(lambda module, inputs, output: -output),
        lambda: model.register_forward_pre_hook(lambda module, inputs: None),
        lambda: setattr(Net, "forward", lambda self, x: x),
    ):
        change()
        digests.append(digest(model))
    assert len(set(digests)) == len(digests)


def test_a_tokenizer_counts_by_its_settings_and_not_by_its_last_call(tokenizer_dir):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_dir, pad_token="<|endoftext|>")

    def through_the_backend(text):
        return tokenizer.backend_tokenizer.encode(text)

    watch, before, backend_before = StateWatch({"function": tokenizer}), digest(tokenizer), digest(through_the_backend)
    tokenizer("long " * 2000)
    tokenizer(["a", "b c"], padding="max_length", truncation=True, max_length=4, split_special_tokens=True)
    assert digest(tokenizer) == before
    assert watch.changed() is None
    assert digest(through_the_backend) != backend_before
    tokenizer.padding_side = "left"
    assert digest(tokenizer) != before

    def learn(word):
        return tokenizer.add_tokens([word])

    watch = StateWatch({"function": learn})
    learn("a new word")
    assert "add_tokens" in watch.changed()


def test_a_model_has_state_only_while_it_learns_or_keeps_something():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(2)
            self.register_buffer("last", torch.zeros(2))

        def forward(self, x):
            return self.norm(x) + self.last

    class Keeper(Net):
        def forward(self, x):
            self.last = x[0]

    def answer(fn):
        watch = StateWatch({"function": fn})
        fn(torch.ones(3, 2))
        return watch.changed(failed=True)

    model, generator, large = Net().eval(), torch.Generator(), torch.zeros(1 << 16)
    assert answer(torch.no_grad()(lambda x: model(x).numpy())) is None
    assert ".norm" in answer(Net().train())
    assert answer(Keeper().eval()) == "Keeper → .last"
    assert "random generator" in answer(lambda x: torch.rand(1, generator=generator))
    assert "'large'" in answer(lambda x: large.data[-1].add_(1))


def test_a_bare_tokenizer_counts_with_its_truncation(tokenizer_dir):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(os.path.join(tokenizer_dir, "tokenizer.json"))
    before = digest(tokenizer.encode)
    tokenizer.enable_truncation(3)
    assert digest(tokenizer.encode) != before


def test_generated_classes_and_patterns_hash_the_same_in_every_process(run_script):
    script = """
        import sys, attrs, pydantic, regex
        from parmap.introspect import walk
        class Row(pydantic.BaseModel):
            x: int = pydantic.Field(1, gt=int(sys.argv[1]))
            @pydantic.field_validator("x")
            @classmethod
            def check(cls, x): return x
        @attrs.frozen
        class Settings:
            x: int = int(sys.argv[1])
        for value in (Row, Settings, regex.compile("[abc]+|foo|bar" + sys.argv[1])):
            print(walk({"value": value}, digest=True).digest)
    """
    first, again, edited = (
        run_script(script, n, env={"PYTHONHASHSEED": s}).stdout.split() for n, s in ("01", "02", "13")
    )
    assert first == again
    assert not set(first) & {"None", *edited}

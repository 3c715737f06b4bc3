import pickle
import random
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parmap.execution.guards import Seeder, preserved_generators


def draw(seeder, position):
    with preserved_generators():
        seeder(position)
        return random.random(), np.random.rand(), np.random.randn()


keys = st.tuples(st.integers(-(2**70), 2**70), st.integers(0, 5), st.integers(0, 2**63))


@given(keys, keys)
def test_the_numbers_depend_on_seed_epoch_and_position_and_nothing_else(one, other):
    first, second, again = (draw(Seeder(seed, epoch), position) for seed, epoch, position in (one, other, one))
    assert first == again
    assert [a == b for a, b in zip(first, second, strict=True)] == [one == other] * 3
    assert first[0] != first[1]


def test_no_two_rows_of_a_large_dataset_share_numpys_seed(monkeypatch):
    seeds = []
    with preserved_generators():
        monkeypatch.setattr(np.random, "seed", seeds.append)
        monkeypatch.setattr(random, "seed", int)
        seeder = Seeder(0)
        for position in range(300_000):
            seeder(position)
    assert len(set(seeds)) == 300_000


def test_first_draws_of_neighbouring_rows_are_uniform_and_unrelated():
    seeder, rows = Seeder(3), []
    with preserved_generators():
        for position in range(4000):
            seeder(position)
            rows.append((random.random(), np.random.rand()))
    draws = np.array(rows)
    assert np.abs(draws.mean(axis=0) - 0.5).max() < 0.02
    correlations = np.corrcoef(np.hstack([draws[:-1], draws[1:]]).T)
    assert np.abs(correlations - np.eye(4)).max() < 0.06


def test_a_seed_gives_the_same_numbers_in_every_release():
    assert draw(pickle.loads(pickle.dumps(Seeder(np.int64(42), 1))), 7)[:2] == (0.41826278275931483, 0.6525687103288331)


def test_generators_are_put_back_after_an_error():
    np.random.randn()  # Leaves the second number of a pair waiting, which is state too.
    before = random.getstate(), pickle.dumps(np.random.get_state()), list(sys.meta_path)
    with pytest.raises(KeyError), preserved_generators():
        Seeder(1)(0)
        raise KeyError
    assert (random.getstate(), pickle.dumps(np.random.get_state()), sys.meta_path) == before


def test_a_seed_must_be_an_integer():
    with pytest.raises(TypeError, match=r"must be integers, not 1\.5"):
        Seeder(1.5)


def test_torch_is_seeded_even_when_the_function_itself_imports_it(observe):
    seen = observe(
        """
        import parmap

        def draw(row):
            torch = __import__("tor" + "ch")
            return {"x": torch.rand(1).item()}

        rows = parmap.Dataset.from_dict({"n": [0, 1, 2]})
        seen["imported_before"] = "torch" in sys.modules
        seen["first"] = list(rows.map(draw, seed=5)["x"])
        import torch
        state = torch.get_rng_state()
        seen.update(again=list(rows.map(draw, seed=5)["x"]), workers=list(rows.map(draw, seed=5, num_proc=2)["x"]))
        seen["kept"] = torch.equal(state, torch.get_rng_state())
        """
    )
    assert not seen["imported_before"]
    assert seen["first"] == seen["again"] == seen["workers"]
    assert len(set(seen["first"])) == 3
    assert seen["kept"]

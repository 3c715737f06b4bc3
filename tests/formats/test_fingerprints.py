from parmap import load_dataset
from parmap.formats import get_format

# Saved by release 0.1 after the first row of the files below.
RELEASED_STATE = {
    "version": 1,
    "epoch": 0,
    "position": {"open": [[1, 1]], "next": 2, "lane": 0, "used": 1, "types": '{"a":{"dtype":"int64","_type":"Value"}}'},
    "finished": False,
    "loader": None,
    "plan": [{"step": "files(json)", "data": ["4b2c76c060", "38c0636acc", "8a06654e20", "b16b05ba24", "fb95a7322f"]}],
    "python": "cpython-311",
    "seeds": [],
    "nodes": [],
}


def test_a_released_state_resumes_though_it_counted_sparks_marker_as_a_block(tmp_path):
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n{"a": 2}\n')
    stream = load_dataset("json", data_dir=tmp_path, split="train", streaming=True)
    stream.load_state_dict(RELEASED_STATE)
    assert list(stream) == [{"a": 2}]


def test_fingerprints_are_those_that_released_keys_and_states_hold():
    assert [get_format(name).fingerprint for name in ("json", "parquet", "arrow")] == [
        "4b2c76c060c7a4f13bb9fbc39cf464ce",
        "500696890c8be909ea4b93a5ea03888d",
        "f520720b853d5ffe99ec0fa27d155556",
    ]


def test_sets_among_the_options_give_one_fingerprint_under_any_hash_seed(run_script):
    script = """
        from parmap.formats import get_format
        words = set("abcdefgh")
        print(get_format("csv", true_values=words).fingerprint)
        print(get_format("parquet", filters=[("name", "in", words)]).fingerprint)
    """
    first, second = (run_script(script, env={"PYTHONHASHSEED": seed}).stdout for seed in "12")
    assert first == second

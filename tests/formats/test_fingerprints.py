def test_sets_among_the_options_give_one_fingerprint_under_any_hash_seed(run_script):
    script = """
        from parmap.formats import get_format
        words = set("abcdefgh")
        print(get_format("csv", true_values=words).fingerprint)
        print(get_format("parquet", filters=[("name", "in", words)]).fingerprint)
    """
    first, second = (run_script(script, env={"PYTHONHASHSEED": seed}).stdout for seed in "12")
    assert first == second

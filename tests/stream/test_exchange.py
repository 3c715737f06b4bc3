import pytest

from parmap import Audio, ClassLabel, Dataset, Features, IterableDataset, Json, Value

FEATURES = Features(label=ClassLabel(names=["no", "yes"]), json=Json(), audio=Audio(), n=Value("int8"))
COLUMNS = {"label": [1, 0, -1], "json": ['"1"', "1", None], "audio": ["a.wav", "b.wav", None], "n": [1, 2, 3]}


@pytest.mark.parametrize("step", [lambda rows: rows, lambda rows: rows.filter(lambda row: row["n"])])
def test_a_stream_is_written_with_its_features_and_its_position_stays(tmp_path, step):
    ds = Dataset.from_dict(COLUMNS, FEATURES)
    stream = step(ds.to_iterable_dataset()).with_format("numpy")
    before = stream.state_dict()
    stream.to_parquet(tmp_path / "rows.parquet")
    written = Dataset.from_parquet(tmp_path / "rows.parquet")
    assert (written.features, written.to_list(), stream.to_list()) == (FEATURES, ds.to_list(), ds.to_list())
    assert stream.state_dict() == before
    assert stream.take(0).to_dict() == {name: [] for name in FEATURES}


def test_types_and_columns_that_appear_late_are_kept():
    rows = [{"a": None, "b": 1}] * 1500 + [{"a": "x", "b": 1.5, "c": True}]
    assert IterableDataset.from_generator(lambda: iter(rows)).to_dict() == Dataset.from_list(rows).to_dict()


def test_values_of_mixed_types_read_back_as_they_were_and_the_warning_names_their_rows():
    values = [1, 2.5] * 600 + ["a"]
    with pytest.warns(UserWarning, match=r"int \(row 0\) and float \(row 1\) and str \(row 1,200\)"):
        written = IterableDataset.from_generator(lambda: ({"x": value} for value in values)).to_dict()
    assert repr(written["x"]) == repr(values)


@pytest.mark.parametrize("batched", [False, True])
def test_workers_do_not_fetch_or_encode_the_media_that_are_written(batched):
    sounds = Dataset.from_dict(COLUMNS, FEATURES).select_columns("audio")
    stream = sounds.to_iterable_dataset().map(lambda row: {"n": 0})
    written = stream.with_workers(2, backend="threads").to_dict(batched=batched)
    paths = [{"bytes": None, "path": "a.wav"}, {"bytes": None, "path": "b.wav"}, None]
    assert (next(written) if batched else written)["audio"] == paths


def test_hf_gets_the_rows_that_a_transform_gives():
    ds = Dataset.from_dict({"n": [1, 2]}).with_transform(lambda batch: {"text": list(map(str, batch["n"]))})
    assert list(ds.to_iterable_dataset().to_hf()) == [{"text": "1"}, {"text": "2"}]


def test_batches_of_an_endless_stream_come_one_by_one():
    batches = IterableDataset.from_dict({"n": [1, 2]}).repeat(None).to_dict(batch_size=3, batched=True)
    assert [next(batches), next(batches)] == [{"n": [1, 2, 1]}, {"n": [2, 1, 2]}]


def test_polars_as_a_format_gives_hf_s_rows(run_script):
    # In a script, because the threads of polars would keep later tests of this process from forking.
    script = """
        import datasets, parmap, polars as pl

        def results(lib, **keywords):
            ds = lib.Dataset.from_dict({"n": [1, 2, 3], "text": ["a", "b", None], "ids": [[1], [], [2, 3]]})
            ds = ds.with_format("polars")
            made = []
            for rows, more in ((ds, keywords), (ds.to_iterable_dataset().with_format("polars"), {})):
                rows = rows.map(lambda frame: frame.with_columns(m=pl.col("n") * 2), batched=True, batch_size=2, **more)
                made.append(list(rows.filter(lambda frame: frame["m"] > 2, batched=True).with_format(None)))
            return made, ds["n"].to_list(), ds[1].to_dicts(), [frame.shape for frame in ds.to_polars(2, batched=True)]

        assert results(parmap, num_proc=1) == results(datasets)
    """
    run_script(script, env={"USE_TORCH": "0"})

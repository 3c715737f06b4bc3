"""The installed `datasets` is the reference."""

import json

import datasets
import pytest

import parmap

TABLE = 'id,name,score,ok,gap\n1,Ann,0.5,True,\n2,"Roe, B",,False,7.5\n3,,2,True,8\n'


def both(*arguments, **keywords):
    return parmap.load_dataset(*arguments, **keywords), datasets.load_dataset(*arguments, **keywords)


def assert_same(ours, theirs):
    assert repr(ours.to_list()) == repr(theirs.to_list())
    # With pandas 3, HF's text from CSV has 64-bit offsets.
    assert repr(ours.features) == repr(theirs.features).replace("large_string", "string")


@pytest.mark.parametrize(
    ("format", "content", "keywords"),
    [
        ("csv", TABLE, {}),
        ("csv", TABLE, {"usecols": ["score", "id"], "nrows": 2}),
        ("csv", TABLE, {"usecols": [0, 1], "skiprows": [2]}),
        ("csv", TABLE, {"header": None, "skiprows": 1}),
        ("csv", TABLE, {"header": 0, "names": list("vwxyz")}),
        ("csv", TABLE, {"keep_default_na": False}),
        ("csv", TABLE, {"na_values": {"name": ["Ann"], "gap": [8]}}),
        ("csv", "x,y\nu,v\n", {"column_names": ["a", "b"], "delimiter": ","}),
        ("csv", "junk\n\na,b\n1,2\n", {"header": 1}),
        ("csv", ",a,a,,b\n0,1,2,3,\n", {}),
        ("csv", "name,2019,2020\nx,1,2\n", {}),
        ("csv", ",0\n0,5\n1,6\n", {}),
        ("csv", "junk,\n,\na,b\n1,2\n", {"header": 2}),
        ("csv", "a,b\n1.5,x\n-9.0,y\n-9,z\n", {"na_values": [-9]}),
        ("json", '{"m": {"a": 1}}\n{"m": null}\n', {"features": datasets.Features(m=datasets.Value("string"))}),
        ("csv", "0,1\n5,6\n", {}),
        ("csv", 'a\nx\n""\n\ny\n', {}),
        ("csv", "a,b\n1.5,x\n\n,\n2,y\n", {"skip_blank_lines": False}),
        ("csv", "a,b\nyes,1\nno,2\n", {"true_values": ["yes"], "false_values": ["no"]}),
        ("csv", "a;b\n1.234,5;2.000\n", {"sep": ";", "decimal": ",", "thousands": "."}),
        ("csv", "a;b\n1.234;x\n", {"sep": ";"}),
        ("csv", "#top\na,b\n1,x#rest\n#line\n2,y\n", {"comment": "#"}),
        ("csv", "a,b\n'x,y',5\" disk\n", {"quotechar": "'"}),
        ("csv", 'a,b\n 1 ,5" disk\n', {}),
        ("csv", "a,b~1,x~2,y", {"lineterminator": "~"}),
        ("csv", "a,b\n1,x\ry\n", {"lineterminator": "\n"}),
        ("csv", "a  b\n 1 \t x \n", {"sep": r"\s+"}),
        ("csv", "a::b\n1::x:y\n", {"sep": "::", "engine": "python"}),
        ("json", '{"input_ids": [1], "m": {"a": 1, "b": [0.5]}}\n{"input_ids": [], "m": null, "x": true}\n', {}),
        ("json", '{"m": [{"a": 1}, {"b": "x"}]}\n', {}),
        ("json", '["a", "b"]', {}),
        ("json", '{\n "v": 1,\n "data": [{"a": 1}]\n}', {}),
        ("json", '{"v": 1, "data": [{"a": 1}, {"a": 2}]}', {"field": "data"}),
        ("text", "a\r\n\nb\rc", {}),
        ("text", "a\r\n\nb\rc", {"keep_linebreaks": True}),
        ("text", "a\nb\n\n\nc\n\n\n\nd\n", {"sample_by": "paragraph"}),
        ("text", "a\r\nb\n", {"sample_by": "document"}),
    ],
)
def test_rows_and_features_are_those_of_hf(tmp_path, format, content, keywords):
    (tmp_path / "data").write_bytes(content.encode())
    assert_same(*both(format, data_files=str(tmp_path / "data"), split="train", **keywords))


def test_features_that_hf_wrote_to_parquet_or_that_are_hfs_are_understood(tmp_path):
    features = datasets.Features(
        {"label": datasets.ClassLabel(names=["a", "b"]), "x": datasets.List(datasets.Value("int8"))}
    )
    source = datasets.Dataset.from_dict({"label": [1, 0], "x": [[1], []]}, features=features)
    source.to_parquet(tmp_path / "a.parquet")
    source.to_json(tmp_path / "a.jsonl")
    assert_same(*both("parquet", data_files=str(tmp_path / "a.parquet"), split="train"))
    assert_same(*both("parquet", data_files=str(tmp_path / "a.parquet"), split="train", columns=["x", "label"]))
    assert_same(*both("json", data_files=str(tmp_path / "a.jsonl"), split="train", features=features))


def test_slices_and_sums_of_splits_select_hfs_rows(tmp_path):
    files = {}
    for split, count in (("train", 205), ("test", 7)):
        (tmp_path / split).write_text("".join(f"{split} {number}\n" for number in range(count)))
        files[split] = str(tmp_path / split)
    specs = ["train[:10%]", "train[-33%:]", "train[50%:52%](pct1_dropremainder)", "test[:50%]", "train[1_0:-190]"]
    specs += ["test[-100:100]", "test[2:]+train[:1]+test", "all", datasets.Split.TEST]
    specs += [datasets.ReadInstruction("train", from_=5, to=7, unit="%")]
    for ours, theirs in zip(*both("text", data_files=files, split=specs), strict=True):
        assert ours.to_list() == theirs.to_list()


@pytest.mark.parametrize(
    "names",
    [
        ["a.txt", "in/b.txt", ".hidden.txt"],
        ["my_train.txt", "train-1.txt", "dev.txt", "test0.txt", "contest.txt"],
        ["train/a.txt", "x/training/b.txt", "eval_set/c.txt", "test.txt"],
        ["data/extra-00000-of-00001.txt", "data/train-00000-of-00001.txt", "test.txt"],
    ],
)
def test_a_data_dir_has_the_splits_that_hf_finds(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("folder")
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    ours, theirs = both("text", data_dir=str(folder))
    assert [(name, ours[name].to_list()) for name in ours] == [(name, theirs[name].to_list()) for name in theirs]


def test_a_folder_in_the_hubs_layout_goes_through_hf_and_comes_back_as_ours(tmp_path):
    card = "---\nconfigs:\n- config_name: small\n  data_files:\n  - split: dev\n    path: small/*.jsonl\n---\n"
    (tmp_path / "README.md").write_text(card)
    (tmp_path / "small").mkdir()
    (tmp_path / "small" / "a.jsonl").write_text(json.dumps({"n": 1}))
    splits = parmap.load_dataset(tmp_path, "small")
    assert (type(splits), type(splits["dev"])) == (parmap.DatasetDict, parmap.Dataset)
    features = parmap.Features({"n": parmap.Value("float32")})
    dataset = parmap.load_dataset(tmp_path, "small", split="dev", features=features)
    assert (dataset.features, dataset.to_list()) == (features, [{"n": 1.0}])
    stream = parmap.load_dataset(tmp_path, "small", streaming=True)["dev"]
    assert (type(stream), list(stream)) == (parmap.IterableDataset, [{"n": 1}])

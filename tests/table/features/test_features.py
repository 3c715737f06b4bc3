import copy
import json
import pickle

import datasets
import pyarrow as pa
import pytest

import parmap
from parmap import ClassLabel, Features, List, SchemaError, Sequence, Value, load_dataset
from parmap.table.codecs.media import decode_media
from parmap.table.convert.encode import encode, encode_column
from parmap.table.features import arrow_type, as_features

SHARED = [
    "Value('double')",
    "Value('large_string', id='body')",
    "Value('timestamp[ms, tz=Europe/Paris]')",
    "Value('decimal128(10, 2)')",
    "Value('time32[s]')",
    "List(Value('int8'), length=3)",
    "LargeList({'a': List(Json())})",
    "Sequence(Value('string'))",
    "Sequence({'text': Value('string'), 'start': Value('int32')})",
    "[Value('bool')]",
    "ClassLabel(names=['neg', 'pos'])",
    "ClassLabel(3)",
    "Json(decode=False)",
    "Audio(sampling_rate=16000, num_channels=1)",
    "{'_type': Value('string'), 'pictures': List(Image(mode='RGB', decode=False))}",
]
ONLY_HF = {
    "grid": datasets.Array2D((None, 2), "int32"),
    "grids": datasets.List(datasets.Array3D((1, 1, 1), "float32")),
    "pair": datasets.Translation(["fr", "en"]),
    "many": datasets.TranslationVariableLanguages(["fr", "en"]),
    "clip": datasets.Video(decode=False),
}


def build(source, library):
    names = ("Value", "List", "LargeList", "Sequence", "ClassLabel", "Json", "Audio", "Image")
    return library.Features({"x": eval(source, {name: getattr(library, name) for name in names})})


def reread(schema):
    return pa.ipc.read_schema(schema.serialize())


@pytest.mark.parametrize("source", SHARED)
def test_features_look_and_compare_like_those_of_hf(source):
    ours, theirs = build(source, parmap), build(source, datasets)
    assert repr(ours) == repr(theirs)
    assert ours == theirs
    assert theirs == ours
    assert ours != build("Value('int16')", datasets)
    assert ours.to_dict() == theirs.to_dict()
    assert ours.arrow_schema.equals(theirs.arrow_schema)
    assert datasets.Features.from_arrow_schema(ours.arrow_schema) == theirs
    if "Audio" not in source:  # which HF refuses to flatten
        assert repr(ours.flatten()) == repr(theirs.flatten())


@pytest.mark.parametrize("source", SHARED)
def test_each_library_reads_the_schema_of_the_other(source):
    ours, theirs = build(source, parmap), build(source, datasets)
    assert datasets.Features.from_arrow_schema(reread(ours.arrow_schema)) == theirs
    copies = [Features.from_arrow_schema(reread(theirs.arrow_schema)), as_features(theirs), copy.deepcopy(ours)]
    copies += [pickle.loads(pickle.dumps(ours)), Features.from_dict(json.loads(json.dumps(ours.to_dict())))]
    assert all(type(other) is Features and other == ours and repr(other) == repr(ours) for other in copies)


def test_features_that_only_hf_has_survive_a_round_trip():
    theirs = datasets.Features(ONLY_HF)
    ours = Features.from_arrow_schema(reread(theirs.arrow_schema))
    assert ours == theirs == pickle.loads(pickle.dumps(ours))
    assert repr(ours["grid"]) == repr(theirs["grid"])
    assert datasets.Features.from_arrow_schema(reread(ours.arrow_schema)) == theirs
    assert arrow_type(ours["grid"]) == pa.list_(pa.list_(pa.int32()))
    assert Features.from_arrow_schema(theirs.arrow_schema.remove_metadata())["grid"] == theirs["grid"]


def test_columns_that_only_hf_has_survive_a_map_and_a_save(tmp_path):
    features = datasets.Features({name: ONLY_HF[name] for name in ("grid", "grids", "pair")})
    row = {"grid": [[1, 2]], "grids": [[[[0.5]]]], "pair": {"en": "cat", "fr": "chat"}}
    ours = parmap.Dataset.from_hf(datasets.Dataset.from_list([row], features)).map(lambda _: {"grid": [[3, 4]] * 2})
    ours.save_to_disk(tmp_path / "saved")
    for theirs in (ours.to_hf(), datasets.load_from_disk(tmp_path / "saved")):
        assert (theirs.features, theirs[0]) == (features, {**row, "grid": [[3, 4]] * 2})


def test_an_array_feature_holds_only_its_shape():
    grid = ONLY_HF["grid"]
    assert encode_column([[[1, 2]], []], column="x", feature=grid)[0].to_pylist() == [[[1, 2]], []]
    with pytest.raises(SchemaError, match="row 1: a list of length 3"):
        encode([[[1, 2]], [[1, 2], [1, 2, 3]]], as_features({"x": grid})["x"], column="x")


def test_media_that_only_hf_decodes_is_refused_not_misread():
    video = as_features({"x": datasets.Video()})["x"]
    with pytest.raises(NotImplementedError, match=r"Video.*to_hf"):
        decode_media([{"bytes": b"", "path": None}], video)


def test_an_unknown_feature_in_a_file_names_its_column():
    metadata = {"huggingface": json.dumps({"info": {"features": {"x": {"_type": "Hologram"}}}})}
    with pytest.raises(SchemaError, match=r"Column 'x'.*Hologram"):
        Features.from_arrow_schema(pa.schema({"x": pa.int8()}, metadata))


def test_metadata_that_disagrees_with_the_type_is_ignored():
    stale = Features(x=ClassLabel(2), gone=Value("int8")).arrow_schema.metadata
    assert Features.from_arrow_schema(pa.schema({"x": pa.string()}, stale)) == {"x": Value("string")}


def test_the_form_of_older_hf_versions_is_read():
    text = {"dtype": "string", "id": None, "_type": "Value"}
    old = {
        "answers": {"feature": {"text": text}, "length": -1, "id": None, "_type": "Sequence"},
        "turns": [{"role": text}],
        "label": {"num_classes": 2, "names": ["a", "b"], "names_file": None, "id": None, "_type": "ClassLabel"},
        "audio": {"sampling_rate": 8000, "mono": True, "_type": "Audio"},
    }
    assert Features.from_dict(old) == datasets.Features.from_dict(old)


def test_a_list_is_a_sequence():
    assert isinstance(List(Value("int8")), Sequence)
    assert type(Sequence(Value("int8"), length=2)) is List


def test_class_labels_convert_as_in_hf(tmp_path):
    (tmp_path / "names").write_text("neg\n pos \n\n")
    ours, theirs = (library.ClassLabel(names_file=str(tmp_path / "names")) for library in (parmap, datasets))
    assert (ours.names, ours.num_classes) == (theirs.names, theirs.num_classes)
    for names in ("pos", " neg", "1", "-1", ["pos", "neg"]):
        assert ours.str2int(names) == theirs.str2int(names)
    for numbers in (1, [1, 0]):
        assert ours.int2str(numbers) == theirs.int2str(numbers)
    ours.names = ["pos", "neg", "other"]
    assert (ours.str2int("pos"), ours.num_classes) == (0, 3)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Value("integer"), "not a type that Value knows"),
        (lambda: Value(int), "name of a type"),
        (lambda: Features(x="int64"), r"Column 'x'.*Value\('int64'\)"),
        (lambda: Features(x=parmap.Image), r"Image\(\)"),
        (lambda: ClassLabel(), "needs one of"),
        (lambda: ClassLabel(names=["a", "a"]), "'a' more than once"),
        (lambda: ClassLabel(3, ["a"]), "num_classes=3"),
        (lambda: ClassLabel(2).str2int("2"), "not one of the labels"),
        (lambda: ClassLabel(2).int2str(-1), "from 0 to 1"),
        (lambda: parmap.Audio(sampling_rate=0), "positive"),
    ],
)
def test_a_bad_feature_says_what_is_wrong(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_a_later_change_to_the_given_features_leaves_a_loaded_dataset_alone(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"label": 0}')
    features = Features(label=ClassLabel(names=["no", "yes"]))
    loaded = load_dataset("json", data_files=str(tmp_path / "rows.jsonl"), features=features, split="train")
    features["label"].names = ["yes", "no"]
    assert loaded.features["label"].names == ["no", "yes"]

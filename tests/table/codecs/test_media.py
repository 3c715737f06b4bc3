import io
import pickle
import sys
import threading

import datasets
import numpy as np
import PIL.Image
import pytest
import soundfile

from parmap import Audio, DataFileError, Dataset, Features, Image, List, SchemaError, Value
from parmap.table.codecs.media import decode_media, has_media
from parmap.table.convert.decode import to_python
from parmap.table.convert.encode import embed_media, encode
from tests.http_server import serve

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def tone(rate, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)).astype(np.float32)


def read(values, feature):
    return decode_media(to_python(encode(values, feature, column="x"), feature), feature)


def column(values, feature):
    return Dataset.from_dict({"x": values}, Features(x=feature))


@pytest.fixture
def stereo(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([tone(8000), np.zeros(8000)], 1), 8000, "FLOAT")
    return str(tmp_path / "a.wav")


@pytest.fixture
def jpeg(tmp_path):
    PIL.Image.fromarray(PIXELS).save(tmp_path / "a.jpg")
    return str(tmp_path / "a.jpg")


def test_audio_is_mono_float32_and_its_samples_keep_the_channels(stereo):
    audio, missing = read([stereo, None], Audio())
    assert missing is None
    assert (audio["sampling_rate"], audio["array"].dtype, audio["path"]) == (8000, np.float32, stereo)
    np.testing.assert_array_equal(audio["array"], tone(8000) / 2)
    samples = audio.get_all_samples()
    assert (tuple(samples.data.shape), samples.sample_rate, samples.duration_seconds) == ((2, 8000), 8000, 1.0)
    np.testing.assert_array_equal(audio.get_samples_played_in_range(0.25, 0.5).data[0], tone(8000)[2000:4000])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(audio))["array"], audio["array"])


def test_resampling_keeps_the_sound(stereo):
    (audio,) = read([stereo], Audio(sampling_rate=16000, num_channels=1))
    assert (audio["sampling_rate"], audio.metadata.sample_rate) == (16000, 8000)
    np.testing.assert_allclose(audio["array"][500:-500], tone(16000)[500:-500] / 2, atol=1e-3)


@pytest.mark.parametrize("suffix", ["flac", "mp3", "ogg"])
def test_compressed_audio_is_read_from_bytes(tmp_path, suffix):
    soundfile.write(tmp_path / f"a.{suffix}", tone(16000), 16000)
    (audio,) = read([(tmp_path / f"a.{suffix}").read_bytes()], Audio())
    assert np.abs(np.fft.rfft(audio["array"][:16000], 16000)).argmax() == 440


def test_samples_that_a_map_returns_are_read_back_exactly(stereo):
    louder = column([stereo], Audio()).map(lambda row: {"x": {"array": row["x"]["array"] * 9, "sampling_rate": 8000}})
    assert louder.features["x"] == Audio()
    np.testing.assert_array_equal(louder[0]["x"]["array"], tone(8000) / 2 * 9)


def test_audio_copied_to_a_new_column_sounds_the_same(stereo):
    plain = column([stereo], Audio()).map(lambda row: {"copy": row["x"]})
    assert plain.cast_column("copy", Audio(decode=False))[0]["copy"] == {"bytes": None, "path": stereo}
    row = column([stereo], Audio(sampling_rate=4000)).map(lambda row: {"copy": row["x"]})[0]
    assert row["copy"]["sampling_rate"] == 4000
    np.testing.assert_array_equal(row["copy"]["array"], row["x"]["array"])


def test_a_record_that_replaces_audio_loses_no_key(stereo):
    record = {"array": [0.5], "sampling_rate": 8000, "speaker": "a"}
    assert column([stereo], Audio()).map(lambda _: {"x": record})[0]["x"] == record


@pytest.mark.parametrize("mode", [None, "L"])
def test_images_are_those_of_hf_and_stand_upright(tmp_path, mode):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.fromarray(PIXELS).save(tmp_path / "turned.jpg", exif=exif)
    stored = {"bytes": None, "path": str(tmp_path / "turned.jpg")}
    (ours,), theirs = read([tmp_path / "turned.jpg"], Image(mode)), datasets.Image(mode).decode_example(stored)
    assert (ours.size, ours.mode, ours.tobytes()) == ((6, 8), theirs.mode, theirs.tobytes())


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGBA", "CMYK", "I", "F"])
def test_a_new_image_is_stored_without_loss(mode):
    image = PIL.Image.fromarray(PIXELS).convert(mode)
    ds = Dataset.from_dict({"x": [None, image], "nested": [None, {"all": [image]}]})
    assert ds.features == {"x": Image(), "nested": {"all": List(Image())}}
    for back in (ds[1]["x"], ds[1]["nested"]["all"][0]):
        assert (back.mode, back.tobytes(), back.getpalette()) == (mode, image.tobytes(), image.getpalette())


def test_an_unchanged_image_stays_a_reference_and_a_changed_one_does_not(jpeg):
    def stored(image):
        return encode([image], Image(), column="x").to_pylist()[0]

    with PIL.Image.open(jpeg) as unread:
        pass
    assert stored(unread) == {"bytes": None, "path": jpeg}
    with PIL.Image.open(jpeg) as opened:
        for image in (opened, read([jpeg], Image())[0]):
            assert stored(image) == {"bytes": None, "path": jpeg}
            image.putpixel((0, 0), (1, 2, 3))
            assert PIL.Image.open(io.BytesIO(stored(image)["bytes"])).tobytes() == image.tobytes()


@pytest.mark.parametrize("batched", [False, True])
def test_an_image_changed_in_place_by_a_map_is_kept(jpeg, batched):
    def shrink(row):
        for image in row["x"] if batched else [row["x"]]:
            image.thumbnail((4, 4))
        return row

    assert column([jpeg], Image()).map(shrink, batched=batched)[0]["x"].size == (4, 3)


def test_an_image_column_stays_one_only_for_pixels(jpeg):
    images = column([jpeg], Image())
    np.testing.assert_array_equal(images.map(lambda _: {"x": PIXELS})[0]["x"], PIXELS)
    assert images.map(lambda _: {"x": PIXELS / 255}).features["x"] == List(List(List(Value("float64"))))
    with pytest.raises(SchemaError, match=r"row 1.*uint8"):
        encode([None, PIXELS / 255], Image(), column="x")


def test_media_keeps_its_settings_when_a_field_beside_it_changes(stereo):
    ds = column([{"audio": stereo, "n": 1}], {"audio": Audio(sampling_rate=4000), "n": Value("int64")})
    changed = ds.map(lambda row: {"x": {**row["x"], "n": "one"}})
    assert changed.features["x"] == {"audio": Audio(sampling_rate=4000), "n": Value("string")}


def test_a_setting_that_would_convert_what_a_map_returned_is_dropped(stereo, jpeg):
    grey = column([jpeg], Image(mode="RGB")).map(lambda row: {"x": row["x"].convert("L")})
    assert (grey.features["x"], grey[0]["x"].mode) == (Image(), "L")
    slow = column([stereo], Audio(16000)).map(lambda _: {"x": {"array": tone(4000), "sampling_rate": 4000}})
    np.testing.assert_array_equal(slow[0]["x"]["array"], tone(4000))


def test_a_setting_that_kept_rows_rely_on_stays_with_a_warning(jpeg):
    images = column([jpeg, jpeg], Image(mode="RGBA"))
    with pytest.warns(UserWarning, match="converts some of its values"):
        mixed = images.map(lambda row, index: {"x": row["x"].convert("L") if index else row["x"]}, with_indices=True)
    assert [image.mode for image in mixed["x"]] == ["RGBA", "RGBA"]


def test_nested_media_is_fetched_in_one_concurrent_round(tmp_path, stereo, jpeg):
    feature = {"sounds": List(Audio()), "cover": Image(), "raw": Image(decode=False)}
    with serve(tmp_path, together=2) as server:
        raw = {"bytes": None, "path": server.url("never.jpg")}
        row = {"sounds": [server.url("a.wav"), None], "cover": server.url("a.jpg"), "raw": raw}
        stored = to_python(encode([row, None], feature, column="x"), feature)
        threads = threading.active_count()
        decoded, missing = decode_media(stored, feature)
        assert (server.request_count, server.most_at_once) == (2, 2)
    assert (decoded["sounds"][0]["sampling_rate"], decoded["cover"].size) == (8000, (8, 6))
    assert (decoded["sounds"][1], decoded["raw"], missing) == (None, raw, None)
    assert isinstance(stored[0]["cover"], dict)
    assert threading.active_count() <= threads
    assert has_media(feature)
    assert not has_media(List(Audio(decode=False)))


def test_only_the_rows_and_columns_that_are_touched_are_fetched(tmp_path):
    for row in range(8):
        soundfile.write(tmp_path / f"{row}.wav", np.zeros(row + 1), 8000)
    with serve(tmp_path) as server:
        ds = Dataset.from_dict({"audio": [server.url(f"{row}.wav") for row in range(8)], "n": list(range(8))})
        ds = ds.cast_column("audio", Audio()).map(lambda row: {"m": row["n"]}).filter(lambda row: row["n"] < 7)
        assert server.request_count == 0
        server.set(together=3)
        assert [len(audio["array"]) for audio in ds[2:5]["audio"]] == [3, 4, 5]
        assert (server.request_count, server.most_at_once) == (3, 3)


def test_large_images_decoded_on_threads_keep_their_order():
    noise = np.random.default_rng(0).integers(0, 256, (4, 200, 200, 3), np.uint8)
    np.testing.assert_array_equal(read(noise, Image()), noise)


def test_embedding_puts_in_the_bytes_and_keeps_the_name(tmp_path, jpeg):
    feature = {"all": List(Image(decode=False)), "n": Value("int8")}
    url = "http://127.0.0.1:1/a.jpg"
    array = encode([None, {"all": [jpeg, None, b"own", url], "n": 1}] * 40, feature, column="x")
    files = [{"bytes": (tmp_path / "a.jpg").read_bytes(), "path": "a.jpg"}, None, {"bytes": b"own", "path": None}]
    files.append({"bytes": None, "path": url})
    assert embed_media(array, feature).to_pylist() == [None, {"all": files, "n": 1}] * 40


@pytest.mark.parametrize("feature", [Audio(), Image()])
def test_a_broken_or_missing_file_is_named(tmp_path, feature):
    (tmp_path / "broken").write_text("<html>")
    with pytest.raises(DataFileError, match=r"broken cannot be read as .*decode=False"):
        read([tmp_path / "broken"], feature)
    with pytest.raises(FileNotFoundError, match="gone"):
        read([tmp_path / "gone"], feature)


@pytest.mark.parametrize(("module", "package"), [("soundfile", "soundfile"), ("soxr", "soxr"), ("PIL.Image", "pillow")])
def test_a_missing_package_gives_the_install_line(monkeypatch, stereo, jpeg, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {package}$"):
        read([jpeg], Image()) if package == "pillow" else read([stereo], Audio(4000))[0]["array"]

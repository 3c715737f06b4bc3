import wave
from itertools import islice

import pytest
from PIL import Image as Pillow

from parmap import Audio, Dataset, Features, Image, IterableDataset, Value
from tests.http_server import serve
from tests.stream.helpers import state_after

COUNT = 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for n in range(COUNT):
        Pillow.new("L", (n + 1, 1)).save(folder / f"{n}.png")
    return folder


@pytest.fixture(scope="module")
def running_server(folder):
    with serve(folder) as server:
        yield server


@pytest.fixture
def server(running_server):
    running_server.reset()
    return running_server


def images(server, names=range(COUNT)):
    columns = {"n": list(range(len(names))), "image": [server.url(f"{name}.png") for name in names]}
    return Dataset.from_dict(columns).to_iterable_dataset(3).cast_column("image", Image())


def fetched(server):
    return sorted(int(request["name"].removesuffix(".png")) for request in server.requests)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batched", [False, True])
def test_only_the_media_of_rows_that_are_handed_out_are_downloaded(server, batched, workers):
    odd = (lambda batch: [n % 2 for n in batch["n"]]) if batched else (lambda row: row["n"] % 2)
    stream = images(server).map(lambda row: row, batched=batched).filter(odd, batched=batched).shuffle(0).skip(2)
    rows = list(stream.rename_column("image", "picture").with_workers(workers))
    assert [row["picture"].width for row in rows] == [row["n"] + 1 for row in rows]
    assert fetched(server) == sorted(row["n"] for row in rows)
    assert len(rows) == 4


def test_a_column_that_is_removed_unread_is_never_downloaded(server):
    assert len(list(images(server).map(lambda row: {"m": row["n"]}, remove_columns="image"))) == COUNT
    assert fetched(server) == []


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "read",
    [
        lambda row: row["image"],
        lambda row: row.get("image"),
        lambda row: row.pop("image"),
        lambda row: {**row}["image"],
        lambda row: row.copy()["image"],
        lambda row: dict(row.items())["image"],
        lambda row: list(row.values())[1],
    ],
)
def test_a_function_sees_decoded_media_however_it_reads_them_and_they_are_fetched_once(server, read, workers):
    rows = list(images(server).map(lambda row: {"width": read(row).width}).with_workers(workers))
    assert [(row["width"], row["image"].width) for row in rows] == [(n + 1, n + 1) for n in range(COUNT)]
    assert fetched(server) == list(range(COUNT))


def test_no_download_is_done_again_after_a_resume(server):
    def build():
        return images(server).shuffle(0, buffer_size=8).map(lambda row: {"width": row["image"].width})

    state, stream = state_after(build(), 5), build()
    stream.load_state_dict(state)
    assert len(list(stream)) == COUNT - 5
    assert fetched(server) == list(range(COUNT))


@pytest.mark.parametrize("batches", [lambda stream: stream.iter(4), lambda stream: stream.batch(4)])
def test_the_media_of_a_batch_are_downloaded_together(server, batches):
    server.set(together=4)
    (batch,) = islice(batches(images(server)), 1)
    server.set(together=0)
    assert [image.width for image in batch["image"]] == [1, 2, 3, 4]
    assert server.most_at_once == 4


@pytest.mark.parametrize("workers", [0, 1])
def test_a_missing_file_fails_at_its_own_row(server, workers):
    rows = []
    with pytest.raises(FileNotFoundError, match=r"absent\.png") as caught:
        rows.extend(images(server, [0, 1, 2, 3, "absent", 5]).with_workers(workers))
    assert len(rows) == 4
    assert "Decoding the media of row 4 failed." in caught.value.__notes__


def test_a_generators_media_are_decoded_as_its_features_and_later_casts_say(tmp_path):
    path = str(tmp_path / "a.wav")
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(b"\0\0" * 800)
    features = Features(audio=Audio(), n=Value("int8"))
    stream = IterableDataset.from_generator(lambda: iter([{"audio": path, "n": 1}]), features)
    assert len(next(iter(stream))["audio"]["array"]) == 800
    assert len(next(iter(stream.cast_column("audio", Audio(sampling_rate=16_000))))["audio"]["array"]) == 1600
    assert next(iter(stream.cast_column("audio", Audio(decode=False))))["audio"] == {"bytes": None, "path": path}


def test_media_survive_the_way_to_hf_and_back(folder):
    stream = Dataset.from_dict({"image": [str(folder / "2.png")]}).to_iterable_dataset().cast_column("image", Image())
    assert next(iter(stream.to_hf()))["image"].width == 3
    assert next(iter(IterableDataset.from_hf(stream.to_hf()).with_format("numpy")))["image"].shape == (1, 3)

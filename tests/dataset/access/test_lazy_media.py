import numpy as np
import pytest
import soundfile
from accelerate import skip_first_batches
from torch.utils.data import DataLoader

from parmap import Audio, Dataset
from tests.http_server import serve

CLIPS = 12


@pytest.fixture
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for index in range(CLIPS):
        soundfile.write(folder / f"{index}.wav", np.zeros(100 + index), 8000)
    with serve(folder) as server:
        yield server


@pytest.fixture
def ds(server):
    urls = [server.url(f"{index}.wav") for index in range(CLIPS)]
    return Dataset.from_dict({"id": range(CLIPS), "audio": urls}).cast_column("audio", Audio())


def clip_number(audio):
    return len(audio["array"]) - 100


@pytest.mark.usefixtures("both_ways")
def test_work_on_other_columns_and_on_the_order_fetches_nothing(ds, server, tmp_path):
    out = ds.shuffle(seed=0).filter(lambda row: row["id"] > 1).map(lambda row: {"twice": row["id"] * 2}).sort("id")
    out = out.cast_column("audio", Audio(sampling_rate=16000)).flatten_indices()
    assert list(out["id"]) == [row["id"] for row in out.with_format("torch", ["id"])] == list(range(2, CLIPS))
    assert out.with_transform(lambda batch: batch, columns="id")[0] == {"id": 2}
    assert out.to_list()[0]["audio"]["path"] in out._repr_html_()
    out.save_to_disk(tmp_path)
    assert server.request_count == 0


def test_a_slice_fetches_its_files_at_once(ds, server):
    server.set(together=3)
    assert [clip_number(audio) for audio in ds[2:5]["audio"]] == [2, 3, 4]
    assert (server.request_count, server.most_at_once) == (3, 3)


@pytest.mark.parametrize("format", [None, "numpy", "torch"])
def test_iteration_fetches_no_row_ahead(ds, server, format):
    rows, column = iter(ds.with_format(format)), iter(ds.with_format(format)["audio"])
    assert [clip_number(next(rows)["audio"]), clip_number(next(rows)["audio"]), clip_number(next(column))] == [0, 1, 0]
    assert clip_number(ds.with_format(format)[7]["audio"]) == 7
    assert server.request_count == 4


def test_skipped_batches_cost_no_request_and_no_call(ds, server):
    calls = []

    def measure(batch):
        calls.append(batch["id"])
        return {"clip": [clip_number(audio) for audio in batch["audio"]]}

    ds.set_transform(measure)
    batches = skip_first_batches(DataLoader(ds, batch_size=2), 4)
    assert [batch["clip"].tolist() for batch in batches] == calls == [[8, 9], [10, 11]]
    assert server.request_count == 4

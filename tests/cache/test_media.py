"""A map over paths or URLs is a hit only while the files that it decoded are the same."""

import os

import numpy as np
import PIL.Image
import pytest
import soundfile

from parmap import Audio, Dataset, Features, Image, List
from tests.http_server import serve

KEEP = {"load_from_cache_file": True}


def draw(path, width):
    PIL.Image.new("L", (width, 1)).save(path)
    return str(path)


def images(locations):
    return Dataset.from_dict({"image": locations}, Features(image=Image()))


def width(row):
    return {"width": row["image"].width}


@pytest.fixture
def paths(tmp_path, cache_dir):
    return [draw(tmp_path / f"{n}.png", n + 1) for n in range(4)]


@pytest.mark.parametrize("num_proc", [None, 2])
@pytest.mark.parametrize("keywords", [KEEP, {**KEEP, "new_fingerprint": "v1"}])
def test_a_replaced_image_is_a_miss_for_its_step_and_the_later_ones(paths, cache_dir, num_proc, keywords):
    def run():
        first = images(paths).map(width, num_proc=num_proc, **keywords)
        return first.report, first.map(lambda row: {"area": row["width"] * 1})[:]["area"]

    run()
    report, areas = run()
    assert (report.cached, areas) == (True, [1, 2, 3, 4])
    draw(paths[2], 9)
    report, areas = run()
    assert areas == [1, 2, 9, 4]
    assert report.reasons[-1].endswith(f"changed since the cached result was computed: media file {paths[2]}")
    assert len(list(cache_dir.rglob("used.jsonl"))) == 1


def test_an_image_that_is_only_touched_or_written_again_is_a_hit(paths):
    images(paths).map(width, **KEEP)
    os.utime(paths[0], (1, 1))
    os.unlink(paths[1])
    draw(paths[1], 2)
    assert images(paths).map(width, **KEEP).report.cached


def test_a_filter_of_nested_sounds_notices_a_replaced_one(tmp_path, cache_dir):
    def run(frames):
        soundfile.write(tmp_path / "a.wav", np.zeros(frames), 8000)
        ds = Dataset.from_dict({"clips": [[str(tmp_path / "a.wav")]]}, Features(clips=List(Audio())))
        return len(ds.filter(lambda batch: [len(c[0]["array"]) > 15 for c in batch["clips"]], batched=True, **KEEP))

    assert [run(10), run(20)] == [0, 1]


def test_files_that_were_not_decoded_do_not_count(paths):
    ds = images(paths).add_column("n", range(4))
    ds.map(lambda row: {"m": repr(row["n"])}, **KEEP)
    draw(paths[0], 9)
    assert ds.map(lambda row: {"m": repr(row["n"])}, **KEEP).report.cached


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_file_that_was_missing_counts_once_it_is_there(paths, tmp_path):
    ds = images([*paths, str(tmp_path / "late.png")])
    assert [ds.map(width, on_error="skip", **KEEP).report.cached for _ in range(2)] == [False, True]
    draw(tmp_path / "late.png", 7)
    assert ds.map(width, on_error="skip", **KEEP)[:]["width"] == [1, 2, 3, 4, 7]


def test_a_resume_computes_only_the_tasks_whose_files_changed(tmp_path, cache_dir, count):
    paths = [draw(tmp_path / f"{n}.png", 1) for n in range(300)]
    ds = images(paths).add_column("n", range(300))

    def counted(row):
        count(row["n"])
        return width(row)

    (tmp_path / "299.png").write_bytes(b"no image")
    with pytest.raises(Exception, match="rows are saved"):
        ds.map(counted, **KEEP)
    count.take()
    draw(paths[0], 2)
    draw(paths[299], 3)
    assert ds.map(counted, **KEEP)[:]["width"] == [2, *[1] * 298, 3]
    assert len(count.take()) < 300
    assert ds.map(counted, **KEEP).report.cached


@pytest.mark.parametrize("etag", [True, False])
def test_remote_files_are_asked_for_their_versions_and_no_signature_is_stored(paths, tmp_path, cache_dir, etag):
    with serve(tmp_path, etag=etag) as server:
        ds = images([server.url("0.png"), server.url("1.png") + "?Signature=secret"])
        ds.map(width, **KEEP)
        assert server.request_count == 2
        assert ds.map(width, **KEEP).report.cached
        draw(paths[1], 900)
        out = ds.map(width, **KEEP)
        assert out.select_columns("width")[:] == {"width": [1, 900]}
        assert out.report.reasons[-1].endswith(f"media file {server.url('1.png')}")
        assert not any(b"secret" in path.read_bytes() for path in cache_dir.rglob("*.json*"))

        server.fail(times=99, status=403)
        with pytest.warns(UserWarning, match="not known whether its remote media files have changed"):
            assert ds.map(width, **KEEP).report.cached


@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_record_that_is_cut_short_is_damage(paths, cache_dir, keep):
    images(paths).map(width, **KEEP)
    record = next(cache_dir.rglob("used.jsonl"))
    record.write_bytes(record.read_bytes()[: int(record.stat().st_size * keep)])
    with pytest.warns(UserWarning, match="used.jsonl is cut short"):
        assert not images(paths).map(width, **KEEP).report.cached

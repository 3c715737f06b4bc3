import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from parmap.dataset.io import replacing as module
from parmap.dataset.io.replacing import replacing


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_file())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux swaps two folders in one step")
@pytest.mark.parametrize("moment", [1, 2])
def test_a_folder_is_swapped_whole_even_if_another_save_lands_while_it_is_listed(tmp_path, moment):
    folder, looks = tmp_path / "saved", []

    def save(name, files_of=names):
        with replacing(folder, files_of) as new:
            (new / name).touch()
            return new.stat().st_ino

    def interrupted(place):
        looks.append(names(place))
        if len(looks) == moment:
            save("other")
        return looks[-1]

    save("first")
    written_in = save("last", interrupted)

    assert (names(folder), folder.stat().st_ino) == (["last"], written_in)


def test_two_saves_that_cannot_swap_the_folder_take_turns_and_mix_no_files(tmp_path, monkeypatch):
    folder, waits_or_ended, second = tmp_path / "saved", threading.Event(), []

    def save(text):
        with replacing(folder, names) as new:
            for name in "ab":
                (new / name).write_text(text)

    def replace(source, target, real=module.replace):
        real(source, target)
        if target == folder / "a" and not second:
            second.append(None)
            second[0] = pool.submit(save, "second")
            second[0].add_done_callback(lambda _: waits_or_ended.set())
            waits_or_ended.wait()

    save("old")
    clock = SimpleNamespace(time=module.time.time, sleep=lambda _: waits_or_ended.set())
    monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(module, "_FRESH_SECONDS", 3600)
    monkeypatch.setattr(module, "exchange", lambda one, other: False)
    monkeypatch.setattr(module, "replace", replace)
    with ThreadPoolExecutor(1) as pool:
        save("first")
        second[0].result()
    assert [path.read_text() for path in folder.iterdir()] == ["second", "second"]

import sys

import pytest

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

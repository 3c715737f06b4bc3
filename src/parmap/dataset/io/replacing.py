"""Replaces a set of files in a folder all at once, and leaves the folder's other files alone."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from parmap.contexts import contextmanager
from parmap.files.owners import Life, OwnedFolder, Owner, life_of, remove_owned
from parmap.files.scratch import naming_use, unique_name
from parmap.system.files import exchange, flush_to_disk
from parmap.system.identity import file_identity
from parmap.system.paths import resolved, roomy
from parmap.system.removing import replace

_PREFIX = ".parmap-saving-"
# A work folder with this file in it may hold the only copy of some files. While it is fresh, other saves wait.
_MOVING = "moving"
_FRESH_SECONDS, _PAUSE_SECONDS = 60, 0.01
_LOOKS = 50


@contextmanager
def replacing(folder: Path, files_of: Callable[[Path], list[str]]) -> Iterator[Path]:
    """Yield an empty folder to write in. If the block ends well, its files take the place of `files_of(folder)`.

    `files_of` lists a set by relative path, each file before the one that names it. Old files are unlinked and never
    written to, so their mappings stay good.
    """
    folder = roomy(resolved(folder))
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"Cannot save a dataset in {folder}, which is a file.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    _sweep(folder)
    is_replacing = folder.exists() and any(folder.iterdir())
    beside = not folder.exists() or _can_be_swapped(folder, files_of)
    work = OwnedFolder((folder.parent if beside else folder) / f"{_PREFIX}{unique_name()}")
    new = work.path / "new"
    new.mkdir()
    try:
        yield new
        if is_replacing:
            # A power cut must not find the old files gone while the new ones are only in memory.
            for name in files_of(new):
                flush_to_disk(new / name)
        if not (beside and _swap(new, folder, files_of)):
            _move_files(new, folder, work, files_of)
    finally:
        work.keep() if (work.path / _MOVING).exists() else work.remove()


def _can_be_swapped(folder: Path, files_of: Callable[[Path], list[str]]) -> bool:
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder) or not os.access(folder.parent, os.W_OK):
        return False
    # If another save lands between the two listings, its files look like the user's.
    for _ in range(_LOOKS):
        before = file_identity(folder)
        with contextlib.suppress(FileNotFoundError):
            if _holds_only_ours(folder, files_of):
                return True
        if file_identity(folder) == before:
            break
    return False


def _holds_only_ours(folder: Path, files_of: Callable[[Path], list[str]]) -> bool:
    ours = {folder / name for name in files_of(folder)}
    ours |= {parent for path in ours for parent in path.parents}
    return all(path in ours and not path.is_symlink() for path in folder.rglob("*"))


def _swap(new: Path, folder: Path, files_of: Callable[[Path], list[str]]) -> bool:
    """Put `new` in the folder's place in one step, if the system can."""
    if not folder.exists():
        # This fails if another process, such as another rank, has just saved there.
        with contextlib.suppress(OSError):
            new.rename(folder)
            return True
    # The user may have put files there while we wrote.
    if not folder.exists() or not _can_be_swapped(folder, files_of):
        return False
    shutil.copymode(folder, new)
    return exchange(new, folder)


def _move_files(new: Path, folder: Path, work: OwnedFolder, files_of: Callable[[Path], list[str]]) -> None:
    """Move the old files out and the new ones in. A reader in between finds no dataset, never a mixed one."""
    arriving, old, mark, done = files_of(new), work.path / "replaced", work.path / _MOVING, []
    try:
        _take_turn(work, folder)
        leaving = [it for it in dict.fromkeys([*reversed(files_of(folder)), *arriving]) if (folder / it).is_file()]
        moves = [(folder / name, old / name) for name in leaving] + [(new / name, folder / name) for name in arriving]
        for source, target in moves:
            os.utime(mark)
            target.parent.mkdir(parents=True, exist_ok=True)
            with naming_use(folder):
                replace(source, target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            replace(target, source)
        mark.unlink(missing_ok=True)
        raise
    for emptied in {(folder / name).parent for name in leaving} - {folder}:
        with contextlib.suppress(OSError):
            emptied.rmdir()
    mark.unlink()


def _take_turn(work: OwnedFolder, folder: Path) -> None:
    """Return with our mark set, and no other save's. Two ranks would else mix their shards, and locks may not reach.

    Of two that set their marks at once, at least one sees the other's. The one with the later name gives way.
    """
    mark, is_first = work.path / _MOVING, True
    while True:
        mark.touch() if is_first else mark.unlink(missing_ok=True)
        others = [it.name for it in _work_folders(folder) if it != work.path and _is_moving(it, work.owner)]
        if is_first and not others:
            return
        is_first = all(work.path.name < name for name in others)
        time.sleep(_PAUSE_SECONDS)


def _is_moving(work: Path, viewer: Owner) -> bool:
    with contextlib.suppress(OSError):
        is_fresh = abs(time.time() - (work / _MOVING).stat().st_mtime) < _FRESH_SECONDS
        return is_fresh and life_of(work, viewer) is not Life.ENDED
    return False


def _work_folders(folder: Path) -> list[Path]:
    return [work for place in (folder, folder.parent) if place.is_dir() for work in place.glob(f"{_PREFIX}*")]


def _sweep(folder: Path) -> None:
    """Remove the half-written files of saves that are known to have been killed."""
    for work in _work_folders(folder):
        with contextlib.suppress(OSError):
            is_over = life_of(work, Owner.here(work.parent)) is Life.ENDED
            # Release 0.1 set no mark, and moved the files to "old".
            if is_over and not any((work / name).exists() for name in (_MOVING, "old")):
                remove_owned(work)

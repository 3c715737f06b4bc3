"""Replaces a set of files in a folder all at once, and leaves the folder's other files alone."""

import contextlib
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from parmap.contexts import contextmanager
from parmap.system.files import exchange
from parmap.system.processes import pid_namespace
from parmap.table.arrow.mapped import file_identity

_PREFIX = ".parmap-saving-"
_LOOKS = 50


@contextmanager
def replacing(folder: Path, files_of: Callable[[Path], list[str]]) -> Iterator[Path]:
    """Yield an empty folder to write in. If the block ends well, its files take the place of `files_of(folder)`.

    `files_of` lists a set by relative path, each file before the one that names it. Old files are unlinked and never
    written to, so their mappings stay good.
    """
    folder = folder.expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"Cannot save a dataset in {folder}, which is a file.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    for place in (folder, folder.parent):
        _sweep(place)
    is_replacing = folder.exists() and any(folder.iterdir())
    beside = not folder.exists() or _can_be_swapped(folder, files_of)
    work = (folder.parent if beside else folder) / f"{_owner()}{os.getpid()}-{os.urandom(4).hex()}"
    new = work / "new"
    new.mkdir(parents=True)
    try:
        yield new
        if is_replacing:
            # A power cut must not find the old files gone while the new ones are only in memory.
            for name in files_of(new):
                with (new / name).open("r+b") as file:
                    os.fsync(file.fileno())
        if not (beside and _swap(new, folder, files_of)):
            _move_files(new, folder, work / "old", files_of)
    finally:
        shutil.rmtree(work, ignore_errors=True)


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
    if not _can_be_swapped(folder, files_of):
        return False
    shutil.copymode(folder, new)
    return exchange(new, folder)


def _move_files(new: Path, folder: Path, old: Path, files_of: Callable[[Path], list[str]]) -> None:
    """Move the old files out and the new ones in. A reader in between finds no dataset, never a mixed one."""
    arriving = files_of(new)
    leaving = [name for name in dict.fromkeys([*reversed(files_of(folder)), *arriving]) if (folder / name).is_file()]
    moves = [(folder / name, old / name) for name in leaving] + [(new / name, folder / name) for name in arriving]
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        raise
    for emptied in {(folder / name).parent for name in leaving} - {folder}:
        with contextlib.suppress(OSError):
            emptied.rmdir()


def _owner() -> str:
    # A process id means something only on its own host, and in its own container.
    return f"{_PREFIX}{socket.gethostname()[:64]}-{pid_namespace()}-"


def _sweep(place: Path) -> None:
    """Remove the half-written files of saves that were killed."""
    owner = _owner()
    for work in place.glob(f"{_PREFIX}*") if place.is_dir() else ():
        import psutil

        pid = work.name.removeprefix(owner).partition("-")[0]
        # One that was killed while it moved files holds the only copy of some.
        if pid.isdigit() and not psutil.pid_exists(int(pid)) and not (work / "old").exists():
            shutil.rmtree(work, ignore_errors=True)

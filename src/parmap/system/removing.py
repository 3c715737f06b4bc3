"""Replacing and deleting files, which Windows refuses while any process has them open or mapped."""

import contextlib
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

# "Access is denied" for a mapped file or the target of a rename, and "used by another process" for the others.
_IN_USE = (5, 32)
_PAUSES = (0.005, 0.02, 0.075, 0.2, 0.7)


def may_be_in_use(error: BaseException) -> bool:
    """Tell whether Windows refused a change as it does when the file is open. It says the same of a read-only one."""
    return getattr(error, "winerror", None) in _IN_USE


def replace(source: Path, target: Path) -> None:
    """Like `os.replace`. On Windows it waits a second for a short reader, such as a virus scanner, to let go."""
    for pause in _PAUSES:
        try:
            return os.replace(source, target)
        except PermissionError as error:
            if not may_be_in_use(error):
                raise
        time.sleep(pause)
    os.replace(source, target)


def remove_folder(folder: Path, last: Sequence[str] = ()) -> bool:
    """Delete what can be deleted, and tell whether that was all. The files `last` go only if all else has gone.

    Those say what the folder is. NFS too keeps a file that is open, under another name.
    """
    with contextlib.suppress(OSError):
        for path in [path for path in folder.iterdir() if path.name not in last]:
            with contextlib.suppress(OSError):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
        if set(os.listdir(folder)) <= set(last):
            for name in last:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()
    return not os.path.lexists(folder)

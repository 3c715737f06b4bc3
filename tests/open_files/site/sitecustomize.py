"""Windows' rule on Linux: a file that a process has open or mapped is not replaced, renamed, deleted or cut short, nor
is a folder that holds one renamed. Wine is laxer.

With this folder on PYTHONPATH, the rule holds for each Python. It covers the files under pytest's temporary folders.
"""

import contextlib
import errno
import os

import psutil

_FIRST_PROCESS = "OPEN_FILES_FIRST_PROCESS"


def _in_use():
    """Yield each file that the first process or one below it has, with the error that Windows gives for it."""
    first = psutil.Process(int(os.environ[_FIRST_PROCESS]))
    for process in {first, psutil.Process(), *first.children(recursive=True)}:
        with contextlib.suppress(psutil.Error, OSError):
            yield from ((file.path, 32) for file in process.open_files())
            with open(f"/proc/{process.pid}/maps", "rb") as maps:
                yield from ((os.fsdecode(b"/" + line.partition(b"/")[2][:-1]), 5) for line in maps if b"pytest" in line)


def _refuse(path, folder=None):
    if isinstance(path, int):
        path, only_mapped = os.readlink(f"/proc/self/fd/{path}"), True
    else:
        above, name = os.path.split(os.path.join(f"/proc/self/fd/{folder}" if folder else "", os.fsdecode(path)))
        path, only_mapped = os.path.join(os.path.realpath(above), name), False
    # Linux renames a lock's file while it is open. On Windows parmap takes another way.
    if "pytest" not in path or path.endswith(".lock.new") or not os.path.exists(path):
        return
    for used, code in _in_use():
        if (used == path or used.startswith(path + "/")) and (code == 5 or not only_mapped):
            error = PermissionError(errno.EACCES, f"[WinError {code}] The file is in use", path)
            error.winerror = code if used == path else 5
            raise error


def _guarded(call, paths):
    def guarded(*arguments, **keywords):
        for path in arguments[:paths]:
            _refuse(path, keywords.get("dir_fd"))
        return call(*arguments, **keywords)

    return guarded


def enforce(set_attribute=setattr, set_variable=os.environ.setdefault):
    set_variable(_FIRST_PROCESS, str(os.getpid()))
    for name in ("unlink", "remove", "rmdir", "truncate", "ftruncate", "rename", "replace"):
        set_attribute(os, name, _guarded(getattr(os, name), 2 if name in ("rename", "replace") else 1))
    import parmap.dataset.io.replacing

    set_attribute(parmap.dataset.io.replacing, "exchange", lambda one, other: False)


if __name__ == "sitecustomize":
    enforce()

"""Where the system keeps its own files, and how paths are spelt. Outside Windows, most functions change nothing."""

import glob
import os
import re
import sys
from pathlib import Path

_ON_WINDOWS = sys.platform == "win32"
# Unless an administrator has lifted the limit, Windows takes a longer path only with this prefix.
_LONGEST, _PREFIX, _SHARE_PREFIX = 247, "\\\\?\\", "\\\\?\\UNC\\"
_DEEPEST = 140
_DEVICE = r"(con|prn|aux|nul|conin\$|conout\$|com[1-9¹²³]|lpt[1-9¹²³]) *(\..*)?"
_UNFIT = re.compile(rf'{_DEVICE}|.*[<>:"|?*\0-\x1f].*|.*[. ]' if _ON_WINDOWS else r".*\0.*", re.IGNORECASE | re.DOTALL)
_TWO_SLASHES = re.compile(r"[\\/]{2}")
_SHARE = re.compile(r"(\\\\[\w$.-]+|//[\w-]+)[\\/]\w[\w$ .-]*([\\/].*)?")

if sys.platform == "win32":
    SYSTEM_FOLDERS = [os.environ[name] for name in ("SYSTEMROOT", "PROGRAMFILES") if name in os.environ]
else:
    SYSTEM_FOLDERS = [
        *("/proc", "/sys", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/dev/fd", "/dev/stdin", "/dev/null"),
        *("/run/secrets", "/run/user", "/run/systemd", "/var/run", "/var/cache", "/usr/local/cuda"),
        *(f"/usr/{local}{name}" for local in ("", "local/") for name in ("bin", "sbin", "lib", "lib64", "share")),
        *(("/System/Library", "/Library", "/private/etc", "/opt/homebrew") if sys.platform == "darwin" else ()),
    ]


def with_slashes(path: str) -> str:
    """Spell a local path with "/", so that it is split, matched and sorted alike on every system."""
    return _unprefixed(path).replace("\\", "/") if _ON_WINDOWS else path


def reachable(path: str | os.PathLike[str], room: int = 0) -> str:
    """Return a spelling that works however long the path is, with `room` more characters below it."""
    if not _ON_WINDOWS:
        return os.fspath(path)
    plain = os.path.abspath(_unprefixed(os.fspath(path)))
    if len(plain) + room <= _LONGEST or plain.startswith(_PREFIX):
        return plain
    return _SHARE_PREFIX + plain[2:] if plain.startswith("\\\\") else _PREFIX + plain


def resolved(path: str | os.PathLike[str]) -> Path:
    """Follow the links in a path. Some drives of Windows cannot tell, and then it stays as it is."""
    try:
        return Path(reachable(os.path.realpath(reachable(path))))
    except OSError:
        return Path(reachable(path)).absolute()


def roomy(folder: str | os.PathLike[str]) -> Path:
    """Return a folder's absolute path, in a spelling that also reaches the deepest files that parmap makes in it."""
    return Path(reachable(Path(os.path.expanduser(folder)).absolute(), room=_DEEPEST))


def _unprefixed(path: str) -> str:
    if path.startswith(_SHARE_PREFIX):
        return "\\\\" + path.removeprefix(_SHARE_PREFIX)
    return path.removeprefix(_PREFIX) if re.match(r"....[A-Za-z]:", path) else path


def for_glob(folder: str, pattern: str) -> tuple[str, str]:
    """Return a folder and a pattern that match the same files. On Windows `glob` would pass over deep ones."""
    if not _ON_WINDOWS:
        return folder, pattern
    drive, inside = os.path.splitdrive(_unprefixed(folder))
    drive, inside = os.path.splitdrive(os.path.abspath(os.path.join(drive + glob.escape(inside), _unprefixed(pattern))))
    return reachable(drive + os.sep, room=_LONGEST), inside.lstrip(os.sep)


def from_file_url(location: str) -> str:
    """Return the path in a `file://` URL, with its escapes as they are. Any other text is left alone."""
    path = re.sub(r"^file://(localhost(?=/))?", "", location)
    if path == location or not _ON_WINDOWS:
        return path
    if drive := re.match(r"/?([A-Za-z]:.*)", path, re.DOTALL):
        return drive[1]
    return path if path.startswith(("/", "\\", ".", "~")) else f"//{path}"


def is_fit_name(name: str) -> bool:
    """Tell whether a file can have this name. Windows takes `aux` for a device, and `a.` for `a`."""
    return not _UNFIT.fullmatch(name)


def is_worth_a_look(text: str) -> bool:
    r"""Tell whether any text may be tried as a path. For `\\cite\{` or `//cdn.org/a`, Windows would call a server."""
    return not (_ON_WINDOWS and _TWO_SLASHES.match(path := _unprefixed(text))) or bool(_SHARE.fullmatch(path))

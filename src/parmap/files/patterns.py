"""From paths, globs, folders and URLs to the files that they name."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from parmap.files import local
from parmap.files.datafile import DataFile
from parmap.files.hub_urls import authorization, hub_path, is_resolve_url
from parmap.files.opening import open_zip
from parmap.files.threads import concurrently
from parmap.files.urls import is_http, is_url, public_name
from parmap.system.paths import for_glob, from_file_url, reachable, resolved, with_slashes

if TYPE_CHECKING:
    from parmap.files.hub import Listing

# What a dataset's folder holds beside its data. A wildcard passes over these, as in HF.
_COMPANIONS = {"README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_MARKER = re.compile(r"_SUCCESS(\.\w+)?|_(common_)?metadata|_(started|committed)_(vacuum)?\d+|.*_\$folder\$")
# Where Spark and Hadoop keep the output of unfinished tasks, and their own records.
_WORK_FOLDERS = {"_temporary", "_spark_metadata"}


class Finder:
    """Finds the files of one load. `token` is for the Hub, and no other host gets it."""

    def __init__(self, storage_options: Mapping[str, Any] | None = None, token: object = None) -> None:
        self._options = options = storage_options or {}
        plain = {name: options[name] for name in ("endpoint", "token") if name in options}
        self._hub = {"hf": plain | ({} if token is None else {"token": token}) | options.get("hf", {})}
        # A "token" among the plain options may be meant for another file system.
        self._for_http = {"hf": {"token": token, **options.get("hf", {})}}

    @cached_property
    def listing(self) -> "Listing":
        from parmap.files.hub import Listing

        return Listing(self._hub)

    def resolve(self, patterns: Iterable[str | os.PathLike[str]], base: str = "") -> list[DataFile]:
        """Return the files of each pattern in turn, sorted by name within it. A relative pattern starts at `base`."""
        located = [_locate(os.fspath(pattern), base) for pattern in patterns]
        schemes = {pattern.partition(":")[0] for _, pattern in located if is_http(pattern)}
        for scheme in schemes if self._options else ():
            from parmap.files.http_client import warn_of_unused

            warn_of_unused(_options_for(scheme, self._options))
        found = concurrently(lambda pair: self._matches(*pair), located, when=bool(schemes))
        return [member for files in found for file in files for member in _members(file)]

    def _matches(self, folder: str, pattern: str) -> list[DataFile]:
        if is_http(pattern):
            from parmap.files import http

            options = _options_for(pattern.partition(":")[0], self._options)
            for_hub = self._for_http if is_resolve_url(pattern, self._for_http) else {}
            return [http.describe(pattern, {**options, **for_hub})]
        if is_url(pattern):
            from parmap.files import filesystems

            path = hub_path(pattern)
            found = self.listing.find(path) if path else filesystems.find(pattern, self._for_fsspec(pattern))
            files = [file for name, file in found if _is_wanted(name, pattern.partition("::")[0].partition("://")[2])]
        else:
            files = [local.describe(path) for path in _local_paths(folder, pattern)]
        if not files:
            raise FileNotFoundError(f"Unable to find {public_name(os.path.join(folder, pattern))!r}")
        return files

    def _for_fsspec(self, pattern: str) -> Mapping[str, Any]:
        last = pattern.rpartition("::")[2]
        if last.startswith("hf://"):
            return {**self._options, **self._hub}
        if header := authorization(last, self._for_http):
            own = self._options.get(scheme := last.partition(":")[0], {})
            return {**self._options, scheme: {**own, "headers": header | own.get("headers", {})}}
        return self._options


def is_marker(file: DataFile) -> bool:
    """Tell whether Spark, Hadoop or Dask left this file beside its output. Other names with "_" may hold data."""
    return bool(_MARKER.fullmatch(os.path.basename(file.member or file.name)))


def _options_for(scheme: str, storage_options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Options may stand under the name of their protocol. Beside such an entry, only ours counts."""
    ours = {"check_version": storage_options.get("check_version", True)}
    return {**ours, **storage_options.get(scheme, storage_options)}


def local_path(location: str) -> str:
    """Turn a `file://` URL into a path. `Path.as_uri` escapes a space, but fsspec and HF take "%20" as it stands."""
    path = from_file_url(location)
    if path == location or "%" not in path or os.path.exists(path) or glob.glob(path, recursive=True):
        return path
    return unquote(path, errors="surrogateescape")


def _locate(pattern: str, base: str) -> tuple[str, str]:
    """Return the folder in which a pattern applies, whose own name holds no wildcards, and the pattern."""
    pattern = local_path(pattern)
    if is_url(pattern):
        return "", pattern
    if re.match(r"(\w+:/.*::)?(https?|s3|gs|hf):/", with_slashes(pattern)) and not os.path.exists(pattern):
        raise FileNotFoundError('A URL has one "/" after its scheme, as when it is made a Path. Pass it as a string.')
    pattern = os.path.expanduser(pattern)
    if is_url(base) and not os.path.isabs(pattern):
        return "", f"{base.rstrip('/')}/{with_slashes(pattern)}"
    return os.path.abspath(os.path.expanduser(base)), pattern


def _local_paths(folder: str, pattern: str) -> list[str]:
    path = reachable(os.path.join(folder, pattern))
    if os.path.isdir(path):
        folder, pattern = path, "**"
    elif os.path.exists(path):
        return [_absolute(path)]
    folder, pattern = for_glob(folder, pattern)
    names = glob.glob(pattern, root_dir=folder, recursive=True)
    wanted = (name for name in names if _is_wanted(with_slashes(name), with_slashes(pattern)))
    paths = {_absolute(os.path.join(folder, name)) for name in wanted}
    return sorted((path for path in paths if not os.path.isdir(path)), key=with_slashes)


def _absolute(path: str) -> str:
    # After a link, ".." is not the folder that the name suggests.
    return str(resolved(path)) if ".." in path.split(os.sep) else reachable(os.path.abspath(path))


def _is_wanted(path: str, pattern: str) -> bool:
    """Hidden files, folders such as __pycache__ and a dataset's companions count only if the pattern names them."""

    def special(name: str) -> int:
        *folders, _ = parts = name.split("/")
        hidden = sum(part.startswith(".") and part not in (".", "..") for part in parts)
        return hidden + sum(part.startswith("__") or part in _WORK_FOLDERS for part in folders)

    name = path.rpartition("/")[2]
    if name in _COMPANIONS and name != pattern.rpartition("/")[2]:
        return False
    return special(path) <= special(pattern + "/")


def _members(file: DataFile) -> list[DataFile]:
    if not file.name.lower().endswith(".zip") or file.url.startswith("zip://"):
        return [file]
    with open_zip(file) as archive:
        # An archive that was appended to can list a name twice. Only its last content can be opened.
        names = sorted({name for name in archive.namelist() if not name.endswith("/") and _is_wanted(name, "")})
    if not names:
        raise FileNotFoundError(f"The archive {file.name} holds no data files")
    return [replace(file, member=name) for name in names]

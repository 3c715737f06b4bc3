"""Each other kind of URL (s3://, gs://, hf://, memory://, chains with ::), through fsspec."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from fsspec.core import url_to_fs

from parmap.files.datafile import DataFile
from parmap.files.remote import Body, TransientError, with_retries
from parmap.files.urls import keeping_secrets, public_name

_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "sha", "CRC", "LastModified", "last_modified", "mtime")
_LASTING = (PermissionError, IsADirectoryError, NotADirectoryError, ImportError, ValueError)
_MISTAKES = (TypeError, LookupError, AttributeError, NotImplementedError)


def find(pattern: str, storage_options: Mapping[str, Any]) -> list[tuple[str, DataFile]]:
    """List the files that a pattern matches, or that are in a folder, each with its path in the file system."""
    first, *hops = pattern.split("::")
    protocol = first.partition("://")[0]

    def attempt() -> dict[str, Any]:
        with _opened(pattern, storage_options) as (filesystem, path):
            filesystem.invalidate_cache()
            found: dict[str, Any] = filesystem.glob(path, detail=True)
            if [info["type"] for info in found.values()] == ["directory"] and "*" not in path:
                found = filesystem.find(path, detail=True)
            return found

    files = []
    for path, info in sorted(with_retries(attempt, public_name(pattern)).items()):
        if info["type"] == "file":
            url = "::".join([path if "://" in path else f"{protocol}://{path}", *hops])
            version = _version(info) if storage_options.get("check_version", True) else ""
            files.append((path, DataFile(url, info["size"], version, storage_options=storage_options)))
    return files


def describe(url: str) -> DataFile:
    def attempt() -> DataFile:
        with _opened(url, {}) as (filesystem, path):
            info = _fresh_info(filesystem, path)
        return DataFile(url, info["size"], _version(info))

    return with_retries(attempt, public_name(url))


def request(file: DataFile, start: int, stop: int | None) -> Body:
    """Fetch a range. The file is looked at afterwards, so bytes of a newer version cannot pass."""
    with _opened(file.url, file.storage_options) as (filesystem, path):
        # For the Hub's buckets `cat_file` opens a file, which would read megabytes ahead.
        exact = {"cache_type": "none"} if file.url.startswith("hf://") else {}
        data = memoryview(filesystem.cat_file(path, start=start, end=stop, **exact))
        info = _fresh_info(filesystem, path)
    file.check(info["size"], _version(info))
    if stop is not None and len(data) > stop - start:
        if len(data) != file.size:
            raise TransientError(f"{len(data):,} bytes came when {stop - start:,} were asked for", tries=2)
        start = 0
    if not data and stop is not None:
        raise TransientError(f"no bytes came from offset {start:,}")
    last = start + len(data)

    def read(size: int) -> bytes:
        nonlocal data
        part, data = data[:size], data[size:]
        return bytes(part)

    return Body(read, lambda: None, start, None if stop is None else last, file.size)


def download(url: str) -> bytes:
    def attempt() -> bytes:
        with _opened(url, {}) as (filesystem, path):
            return bytes(filesystem.cat_file(path))

    return with_retries(attempt, public_name(url))


def _fresh_info(filesystem: Any, path: str) -> Any:
    with suppress(NotImplementedError):
        filesystem.invalidate_cache(path)
    return filesystem.info(path)


def _version(info: Mapping[str, Any]) -> str:
    key = next((key for key in (*_VERSION_KEYS, "created") if info.get(key)), None)
    if key is None:
        return ""
    # A listing and a look at one file may spell the same time differently.
    value = info[key].timestamp() if isinstance(info[key], datetime) else info[key]
    return f"{key} {value:.6f}" if isinstance(value, float) else f"{key} {value}"


@contextmanager
def _opened(url: str, storage_options: Mapping[str, Any]) -> Iterator[tuple[Any, str]]:
    """Give the file system and the path. fsspec keeps one instance for each process, so none is a parent's."""
    options = storage_options if "::" in url else storage_options.get(url.partition("://")[0], storage_options)
    try:
        with keeping_secrets(url, storage_options):
            yield url_to_fs(url, **{name: value for name, value in options.items() if name != "check_version"})
    except FileNotFoundError:
        raise FileNotFoundError(f"Unable to find {public_name(url)!r}") from None
    except (*_LASTING, *_MISTAKES) as error:
        error.add_note(f"This happened while reading {public_name(url)}.")
        raise
    except Exception as error:
        # Each file system has errors of its own, and only some derive from OSError.
        tries = None if isinstance(error, OSError) else 4
        raise TransientError(f"{type(error).__name__}: {error}", tries=tries) from None

"""Each other kind of URL (s3://, gs://, hf://, memory://, chains with ::), through fsspec."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from fsspec.core import url_to_fs

from parmap.files.datafile import DataFile, public_name
from parmap.files.remote import Body
from parmap.files.retry import TransientError, with_retries

_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "sha", "CRC", "LastModified", "last_modified", "mtime")
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ImportError, ValueError)
_MISTAKES = (TypeError, LookupError, AttributeError, NotImplementedError)


def find(pattern: str, storage_options: Mapping[str, Any]) -> list[tuple[str, DataFile]]:
    """List the files that a pattern matches, or that are in a folder, each with its path in the file system."""
    first, *hops = pattern.split("::")
    protocol = first.partition("://")[0]

    def attempt() -> dict[str, Any]:
        with _transient():
            filesystem, path = _filesystem(pattern, storage_options)
            filesystem.invalidate_cache()
            found: dict[str, Any] = filesystem.glob(path, detail=True)
            if [info["type"] for info in found.values()] == ["directory"] and "*" not in path:
                found = filesystem.find(path, detail=True)
            return found

    files = []
    for path, info in sorted(with_retries(attempt, public_name(pattern)).items()):
        if info["type"] == "file":
            url = "::".join([path if "://" in path else f"{protocol}://{path}", *hops])
            files.append((path, DataFile(url, info["size"], _version(info), storage_options=storage_options)))
    return files


def request(file: DataFile, start: int, stop: int | None) -> Body:
    """Fetch a range. The file is looked at afterwards, so bytes of a newer version cannot pass."""
    with _transient():
        filesystem, path = _filesystem(file.url, file.storage_options)
        data = memoryview(filesystem.cat_file(path, start=start, end=stop))
        with suppress(NotImplementedError):
            filesystem.invalidate_cache(path)
        info = filesystem.info(path)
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
        with _transient():
            filesystem, path = _filesystem(url, {})
            return bytes(filesystem.cat_file(path))

    return with_retries(attempt, public_name(url))


def _filesystem(url: str, storage_options: Mapping[str, Any]) -> tuple[Any, str]:
    """fsspec keeps one instance for each process, so a file is never opened through a parent's."""
    protocol = url.partition("://")[0]
    options = storage_options if "::" in url else storage_options.get(protocol, storage_options)
    filesystem, path = url_to_fs(url, **options)
    return filesystem, path


def _version(info: Mapping[str, Any]) -> str:
    key = next((key for key in (*_VERSION_KEYS, "created") if info.get(key)), None)
    if key is None:
        return ""
    # A listing and a look at one file may spell the same time differently.
    value = info[key].timestamp() if isinstance(info[key], datetime) else info[key]
    return f"{key} {value:.6f}" if isinstance(value, float) else f"{key} {value}"


@contextmanager
def _transient() -> Iterator[None]:
    try:
        yield
    except (*_LASTING, *_MISTAKES):
        raise
    except Exception as error:
        # Each file system has errors of its own, and only some derive from OSError.
        tries = None if isinstance(error, OSError) else 4
        raise TransientError(f"{type(error).__name__}: {error}", tries=tries) from error

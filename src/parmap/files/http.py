"""Files over HTTP and HTTPS: what an answer says about a file, and which of its bytes it holds."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import urllib3
import xxhash
from urllib3.exceptions import DecodeError, HTTPError

from parmap.files.datafile import DataFile
from parmap.files.http_client import COMMIT_HEADER, close, get
from parmap.files.hub_urls import at_commit
from parmap.files.remote import Body, RemoteReader, TransientError, with_retries
from parmap.files.urls import has_token, public_name

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+|\*)")
# Buckets also send values such as "UTF-8" and "aws-chunked", which mean nothing.
_CODINGS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "deflate", "br": "br", "zstd": "zstd"}
_SAMPLE_BYTES = 1024


def describe(url: str, storage_options: Mapping[str, Any]) -> DataFile:
    """Ask for the first byte. That tells more than HEAD, which signed URLs refuse: whether Range is honoured."""
    count = _SAMPLE_BYTES if has_token(url) else 1

    def attempt() -> DataFile:
        response = get(url, storage_options, f"bytes=0-{count - 1}")
        try:
            _, stop, size = _extent(response)
            codings, honoured = _codings(response), size is not None and stop is not None and stop <= count
            start = b""
            if (honoured or count > 1) and size != 0:
                with _breaks_are_transient():
                    start = response.read(count + 1 if honoured else count)
        finally:
            close(response)
        # A server that compresses each answer on its own still counts the bytes of the plain file.
        codings = () if honoured and len(start) != stop else codings
        return DataFile(
            url,
            size,
            _version(response) if storage_options.get("check_version", True) else "",
            seekable=honoured and not codings,
            storage_options=storage_options,
            codings=codings,
            sample=xxhash.xxh3_64_hexdigest(start) if count > 1 else "",
            pinned_url=at_commit(url, response.headers.get(COMMIT_HEADER, ""), storage_options),
        )

    return with_retries(attempt, public_name(url))


def request(file: DataFile, start: int, stop: int | None) -> Body:
    """Ask for a range of the file, and check that the answer is of the same version."""
    wanted = f"bytes={start}-{'' if stop is None else stop - 1}" if start or stop != file.size else None
    response = get(file.url, file.storage_options, wanted)
    if wanted and file.codings and (_codings(response), _extent(response)[2]) != (file.codings, file.size):
        # The server compresses on the way, so its ranges are of other bytes than those read so far.
        close(response)
        response = get(file.url, file.storage_options, None)
    try:
        first, last, size = _extent(response)
        decode = response.status != 416 and _codings(response) != file.codings
        if decode and (file.codings or not set(_codings(response)) <= set(response.CONTENT_DECODERS)):
            raise TransientError("the server's answers differ in their Content-Encoding", tries=2)
        if decode and response.status == 200:
            last = size = None
        file.check(size, _version(response))
        if first > start or (last is not None and last <= start < (size or 0)):
            raise TransientError(f"the server sent {response.headers.get('Content-Range')} when asked for {wanted}")
    except BaseException:
        close(response)
        raise
    return _body(response, first, file.size if last is None else last, size, decode)


def download(url: str) -> tuple[DataFile, bytes]:
    """Return a whole file as it is sent, with one request if nothing breaks."""
    response = get(url, {}, None)
    size = _extent(response)[2]
    file = DataFile(url, size, _version(response), codings=_codings(response))
    opened = [_body(response, 0, size, size, decode=False)]

    def first_or_next(file: DataFile, start: int, stop: int | None) -> Body:
        return opened.pop() if opened else request(file, start, stop)

    try:
        with RemoteReader(file, first_or_next) as reader:
            return file, reader.read()
    finally:
        close(response)


@contextmanager
def _breaks_are_transient() -> Iterator[None]:
    try:
        yield
    except (HTTPError, OSError) as error:
        # Bytes that cannot be decoded will hardly be others the next time.
        tries = 2 if isinstance(error, DecodeError) else None
        raise TransientError(f"{type(error).__name__}: {error}", tries=tries) from None


def _extent(response: urllib3.BaseHTTPResponse) -> tuple[int, int | None, int | None]:
    """Return where the body starts and stops in the file, and the file's size."""
    stated = response.headers.get("Content-Length", "")
    length = int(stated) if stated.isdigit() else None
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "").strip())
    if response.status == 200 and match is None:
        return 0, length, length
    size = int(match[3]) if match and match[3] != "*" else None
    if response.status == 416:
        return 0, 0, size or 0
    if length is not None and length == size:
        return 0, size, size
    length = None if _codings(response) else length
    if match is None or match[1] is None or length not in (None, int(match[2]) + 1 - int(match[1])):
        close(response)
        raise TransientError("the server sent a part of the file and did not say which", tries=2)
    return int(match[1]), int(match[2]) + 1, size


def _codings(response: urllib3.BaseHTTPResponse) -> tuple[str, ...]:
    names = (name.strip() for name in response.headers.get("Content-Encoding", "").lower().split(","))
    return tuple(_CODINGS[name] for name in names if name in _CODINGS)


def _version(response: urllib3.BaseHTTPResponse) -> str:
    for header in ("ETag", "Last-Modified"):
        if value := response.headers.get(header):
            return f"{header} {value.removeprefix('W/')}"
    return ""


def _body(response: urllib3.BaseHTTPResponse, start: int, stop: int | None, size: int | None, decode: bool) -> Body:
    def read(most: int) -> bytes:
        # read1 hands over what has come, where read would lose it when the connection breaks.
        with _breaks_are_transient():
            return response.read1(min(most, 1 << 20), decode_content=decode)

    return Body(read, lambda: close(response), start, stop, size, marks_end=bool(getattr(response, "chunked", False)))

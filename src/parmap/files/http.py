"""HTTP and HTTPS, through urllib3: unlike fsspec's client it needs no event loop and no thread, so forking is safe."""

import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import exceptions

from parmap.files.datafile import DataFile, public_name
from parmap.files.remote import Body, RemoteReader
from parmap.files.retry import TransientError, UnreachableError, with_retries

TIMEOUT = urllib3.Timeout(connect=15, read=60)
_PASSING_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_REDIRECTS_ONLY = urllib3.Retry(total=None, connect=0, read=0, other=0, redirect=10, respect_retry_after_header=False)
_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+|\*)")


def describe(url: str, storage_options: Mapping[str, Any]) -> DataFile:
    """Ask for the first byte. That tells more than HEAD, which signed URLs refuse: whether Range is honoured."""

    def attempt() -> DataFile:
        response = _get(url, storage_options, "bytes=0-0")
        _, stop, size = _extent(response)
        if stop == 1:
            response.drain_conn()
        _close(response)
        seekable = size is not None and stop is not None and stop <= 1
        return DataFile(url, size, _version(response), seekable=seekable, storage_options=storage_options)

    return with_retries(attempt, public_name(url))


def request(file: DataFile, start: int, stop: int | None) -> Body:
    """Ask for a range of the file, and check that the answer is of the same version."""
    wanted = f"bytes={start}-{'' if stop is None else stop - 1}" if start or stop != file.size else None
    response = _get(file.url, file.storage_options, wanted)
    try:
        first, last, size = _extent(response)
        file.check(size, _version(response))
        if first > start or (last is not None and last <= start < (size or 0)):
            raise TransientError(f"the server sent {response.headers.get('Content-Range')} when asked for {wanted}")
    except BaseException:
        _close(response)
        raise
    return _body(response, first, file.size if last is None else last, size)


def download(url: str) -> bytes:
    """Return a whole file, with one request if nothing breaks."""
    response = with_retries(lambda: _get(url, {}, None), public_name(url))
    size = _extent(response)[2]
    opened = [_body(response, 0, size, size)]

    def first_or_next(file: DataFile, start: int, stop: int | None) -> Body:
        return opened.pop() if opened else request(file, start, stop)

    try:
        with RemoteReader(DataFile(url, size, _version(response)), first_or_next) as reader:
            return reader.read()
    finally:
        _close(response)


def _get(url: str, storage_options: Mapping[str, Any], byte_range: str | None) -> urllib3.BaseHTTPResponse:
    # Offsets count the bytes of the file itself, so the server must not compress it on the way.
    headers = {"Accept-Encoding": "identity", "User-Agent": "parmap", **_credentials(url, "basic_auth")}
    headers.update(storage_options.get("client_kwargs", {}).get("headers", {}))
    headers.update(storage_options.get("headers", {}))
    if byte_range:
        headers["Range"] = byte_range
    parts = urlsplit(url)
    proxy = _proxy(parts.scheme, parts.hostname or "")
    with _transient(url):
        response = _pool(os.getpid(), proxy).request(
            "GET", url, headers=headers, preload_content=False, decode_content=False, retries=_REDIRECTS_ONLY
        )
    if response.status in (200, 206, 416):
        return response
    _close(response)
    answer = f"the server answered {response.status} {response.reason}"
    if response.status in _PASSING_STATUSES:
        retry_after = response.headers.get("Retry-After", "")
        raise TransientError(answer, retry_after=float(retry_after) if retry_after.isdigit() else 0.0)
    if response.status in (404, 410):
        raise FileNotFoundError(f"Unable to find {public_name(url)!r}: {answer}")
    if response.status in (401, 403):
        raise PermissionError(
            f"{public_name(url)} needs credentials: {answer}. "
            'load_dataset takes them as storage_options={"headers": {"Authorization": ...}}.'
        )
    raise UnreachableError(f"{public_name(url)} could not be read: {answer}")


def _credentials(url: str, header: str) -> dict[str, str]:
    parts = urlsplit(url)
    if parts.username is None:
        return {}
    secret: dict[str, Any] = {header: f"{unquote(parts.username)}:{unquote(parts.password or '')}"}
    return urllib3.make_headers(**secret)


def _proxy(scheme: str, host: str) -> str | None:
    proxy = getproxies().get(scheme)
    if not proxy or host in ("localhost", "127.0.0.1", "::1") or proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@cache
def _pool(pid: int, proxy: str | None) -> urllib3.PoolManager:
    """One pool for each process, because a forked child must not talk on its parent's connections."""
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    settings: dict[str, Any] = {"maxsize": 16, "timeout": TIMEOUT, "ca_certs": bundle}
    if proxy is None:
        return urllib3.PoolManager(**settings)
    return urllib3.ProxyManager(proxy, proxy_headers=_credentials(proxy, "proxy_basic_auth"), **settings)


@contextmanager
def _transient(url: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.HTTPError, OSError) as error:
        cause = error.reason if isinstance(error, exceptions.MaxRetryError) and error.reason else error
        if isinstance(cause, exceptions.LocationValueError | exceptions.ResponseError):
            raise UnreachableError(f"{public_name(url)} could not be read: {cause}") from None
        # A wrong host name or certificate is far more often a mistake than an outage.
        mistake = isinstance(cause.__cause__, socket.gaierror) or "CERTIFICATE_VERIFY_FAILED" in str(cause)
        raise TransientError(f"{type(cause).__name__}: {cause}", tries=4 if mistake else None) from None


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
    if match is None or match[1] is None or length not in (None, int(match[2]) + 1 - int(match[1])):
        _close(response)
        raise TransientError("the server sent a part of the file and did not say which", tries=2)
    return int(match[1]), int(match[2]) + 1, size


def _version(response: urllib3.BaseHTTPResponse) -> str:
    for header in ("ETag", "Last-Modified"):
        if value := response.headers.get(header):
            return f"{header} {value.removeprefix('W/')}"
    return ""


def _body(response: urllib3.BaseHTTPResponse, start: int, stop: int | None, size: int | None) -> Body:
    def read(most: int) -> bytes:
        # read1 hands over what has come, where read would lose it when the connection breaks.
        with _transient(response.url or ""):
            return response.read1(min(most, 1 << 20), decode_content=False)

    return Body(read, lambda: _close(response), start, stop, size, marks_end=bool(getattr(response, "chunked", False)))


def _close(response: urllib3.BaseHTTPResponse) -> None:
    """Keep the connection for the next request if the body was read to its end."""
    if getattr(response, "length_remaining", None) == 0:
        response.drain_conn()
    response.close()
    response.release_conn()

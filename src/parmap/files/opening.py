"""Opening a `DataFile`: its bytes as they are stored, or its content, decompressed."""

import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from parmap.errors import DataFileError
from parmap.files.datafile import DataFile, PositionedReader
from parmap.files.local import LocalReader
from parmap.files.remote import RemoteReader
from parmap.files.urls import is_http
from parmap.system.files import read_at

FIRST_READ = 64 << 10

# Names lie: browsers unpack .gz files and keep the suffix, and a .parquet.gz is seldom gzip on the outside.
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00|\x5d\x00\x00",
    "lz4": rb"\x04\x22\x4d\x18",
}


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def open_stored(file: DataFile, start: int = 0, until: int | None = None) -> PositionedReader:
    """Open the bytes at the file's URL. `until` says how far the caller expects to read, and limits read-ahead."""
    reader: PositionedReader
    if file.is_local:
        reader = LocalReader(file)
    elif file.pinned_url:
        from parmap.files import hub

        reader = RemoteReader(file, hub.request, until)
    elif is_http(file.url):
        from parmap.files import http

        reader = RemoteReader(file, http.request, until)
    else:
        from parmap.files import filesystems

        reader = RemoteReader(file, filesystems.request, until)
    reader.seek(start)
    return reader


def compression_of(head: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, head)), None)


class Content:
    """A file's content from its start, with a look ahead. `is_plain` says that offsets in it are those stored."""

    def __init__(self, stream: Readable, is_plain: bool) -> None:
        self._stream = stream
        self._ahead = b""
        self.is_plain = is_plain
        self.closed = False
        self.ran_out = False
        """Whether a read has asked for more than was left."""

    def peek(self, size: int) -> bytes:
        """Return the next `size` bytes, or all that are left, and leave them to be read."""
        while len(self._ahead) < size and (more := self._stream.read(size - len(self._ahead))):
            self._ahead += more
        return self._ahead[:size]

    def read(self, size: int) -> bytes:
        data = self.peek(size)
        self._ahead = self._ahead[size:]
        self.ran_out |= len(data) < size
        return data

    def close(self) -> None:
        """Arrow closes what it has wrapped. The stream is closed by whoever opened it."""


@contextmanager
def open_content(file: DataFile, until: int | None = None) -> Iterator[Content]:
    with ExitStack() as stack:
        if file.member is None:
            content = decoded(stack.enter_context(open_stored(file, until=until)), file)
        else:
            archive = stack.enter_context(open_zip(file))
            try:
                member = stack.enter_context(archive.open(file.member))
            except (RuntimeError, NotImplementedError) as error:
                raise DataFileError(f"{file.name} cannot be unpacked: {error}") from None
            content = Content(_Unpacked(member.read, file, "zip"), is_plain=False)
        # A file can be compressed twice: by its author, and by a server that does not say so.
        for _ in range(2):
            if compression := compression_of(content.peek(FIRST_READ)):
                content = _unpacked(content, file, compression)
        yield content


def decoded(stored: Readable, file: DataFile) -> Content:
    """Undo the server's Content-Encoding."""
    content = Content(stored, is_plain=True)
    for coding in reversed(file.codings):
        # Buckets often label a plain file as gzip.
        if content.peek(16) and (coding not in _SIGNATURES or compression_of(content.peek(16)) == coding):
            content = _unpacked(content, file, coding)
    return content


@contextmanager
def open_zip(file: DataFile) -> Iterator[Any]:
    import zipfile

    with ExitStack() as stack:
        stored: Any = stack.enter_context(open_stored(file))
        if not file.seekable:
            stored = stack.enter_context(spooled(decoded(stored, file)))
        try:
            archive = stack.enter_context(zipfile.ZipFile(stored))
        except zipfile.BadZipFile as error:
            raise DataFileError(f"{file.name} is not a whole zip archive: {error}") from None
        yield archive


@contextmanager
def spooled(stream: Readable) -> Iterator[PositionedReader]:
    """Copy a stream to a file without a name, for a format that must be read from its end."""
    with tempfile.TemporaryFile() as copy:
        while data := stream.read(1 << 20):
            copy.write(data)
        copy.flush()
        yield _Copy(copy.fileno(), copy.tell())


class _Copy(PositionedReader):
    def __init__(self, descriptor: int, size: int) -> None:
        super().__init__(DataFile("a temporary copy", size))
        self._descriptor = descriptor

    def _read_some(self, size: int) -> bytes:
        return read_at(self._descriptor, size, self._position)


def _unpacked(content: Content, file: DataFile, compression: str) -> Content:
    return Content(_Unpacked(_decompressor(compression, content), file, compression), is_plain=False)


def _inflater(content: Content) -> Callable[[int], bytes]:
    # Servers mean either of two formats by "deflate". One has a header, which is a multiple of 31.
    head = content.peek(2)
    has_header = head[0] % 16 == 8 and int.from_bytes(head) % 31 == 0
    inflater = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)

    def read(size: int) -> bytes:
        while not inflater.eof:
            packed = inflater.unconsumed_tail or content.read(FIRST_READ)
            if data := inflater.decompress(packed, size):
                return data
            if not packed and not inflater.eof:
                raise EOFError("it ends before its end mark")
        return b""

    return read


def _decompressor(compression: str, content: Any) -> Callable[[int], bytes]:
    """urllib3's decoders would take data that is cut short for whole."""
    if compression == "deflate":
        return _inflater(content)
    if compression == "gzip":
        import gzip

        return gzip.GzipFile(fileobj=content, mode="rb").read
    if compression == "xz":
        import lzma

        return lzma.LZMAFile(content).read
    # Arrow refuses a damaged second stream of bz2, where Python's module takes it for the end.
    import pyarrow as pa

    codec = "brotli" if compression == "br" else compression
    read: Callable[[int], bytes] = pa.CompressedInputStream(pa.PythonFile(content, mode="r"), codec).read
    return read


class _Unpacked:
    """Names the file when its compressed data is damaged."""

    def __init__(self, read: Callable[[int], bytes], file: DataFile, compression: str) -> None:
        self._read, self._file, self._compression = read, file, compression

    def read(self, size: int) -> bytes:
        try:
            return self._read(size)
        except (DataFileError, FileNotFoundError, PermissionError, MemoryError):
            raise
        except Exception as error:
            raise DataFileError(
                f"{self._file.name} is damaged or cut short: its {self._compression} data cannot be unpacked "
                f"({error}). Fetch or write the file again."
            ) from None

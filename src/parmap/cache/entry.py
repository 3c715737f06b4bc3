"""One computation's folder in the cache. `docs/caching.md` gives the format.

An entry is partial while it has a journal, and whole once it has a manifest, which appears by one rename. A whole
entry that skipped rows keeps its journal, so that a later run can compute just those. So does one with an index of its
rows, from which later entries *borrow*: they name its segments, which then stay for as long as a borrower does.
"""

import contextlib
import errno
import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from parmap.cache.records import Blob, Commit, Result
from parmap.cache.segments import SUFFIX, naming_folder
from parmap.files.scratch import unique_name, write_atomically
from parmap.system.files import boot_id
from parmap.system.identity import file_identity
from parmap.system.paths import reachable
from parmap.system.removing import remove_folder
from parmap.system.removing import replace as replace_file
from parmap.table.features import Features
from parmap.usage import Used, settled

FORMAT = 2
_ABOUT, _JOURNAL, _MANIFEST, _STAMP, _RETIRED = "about.json", "journal.jsonl", "manifest.json", "stamp.json", "retired"
_USED, _BORROWED, _INDEXED, _LENT = "used.jsonl", "borrowed.jsonl", "rows.json", "lent-"
INDEX, _PARTS = "rows.index", "parts.json"
# Bytes this old have reached the disk, so a power cut cannot have changed them unseen.
_WRITTEN_BACK_SECONDS = 120
_READ_BYTES = 1 << 20


class DamagedEntryError(Exception):
    """An entry is not as it was written. The message says how."""


class NewerFormatError(Exception):
    """A later release wrote this entry."""


@dataclass(frozen=True)
class About:
    """What `parmap cache list` and cleaning need to know."""

    name: str = "unknown"
    operation: str = "unknown"
    parents: list[str] = field(default_factory=list)
    """The ids of the entries that its input came from."""
    origins: list[str] = field(default_factory=list)
    release: str = "0.1.0"
    """The version of parmap that wrote it. Format 1 does not say, and only this one wrote that."""


@dataclass(frozen=True)
class Indexed:
    """The input of an entry that lends its rows."""

    index: Blob
    rows: int
    features: Features
    draws: frozenset[str] = frozenset()
    """Names each global generator that the calls drew from, with the state in which their run found it."""


def _seal(content: object) -> str:
    return json.dumps({"format": FORMAT, "checksum": _checksum(content), "content": content}) + "\n"


def _checksum(content: object) -> str:
    return str(xxhash.xxh3_64_hexdigest(json.dumps(content).encode()))


def _unseal(text: bytes, name: str) -> Any:
    try:
        sealed = json.loads(text)
        if sealed["format"] > FORMAT:
            raise NewerFormatError
        if sealed["format"] >= 1 and sealed["checksum"] == _checksum(sealed["content"]):
            return sealed["content"]
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise DamagedEntryError(f"{name} is cut short or altered")


def _discard_file(path: Path) -> None:
    # On Windows a file that is open or mapped stays until its entry goes. It costs only room.
    with contextlib.suppress(PermissionError, FileNotFoundError):
        path.unlink()


@dataclass(frozen=True)
class Entry:
    path: Path

    @classmethod
    def create(cls, key_folder: Path, entry_id: str, about: About) -> "Entry":
        entry = cls(key_folder / entry_id)
        # Another machine, which our lock does not reach, may remove the key's folder while that is empty.
        with contextlib.suppress(FileNotFoundError):
            entry.path.mkdir(parents=True)
        entry.path.mkdir(parents=True, exist_ok=True)
        (entry.path / _JOURNAL).touch()
        write_atomically(entry.path / _ABOUT, _seal(asdict(replace(about, release=sys.modules["parmap"].__version__))))
        return entry

    @staticmethod
    def new_id() -> str:
        """Ids sort by age."""
        return f"{time.time_ns():016x}{unique_name()}"

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def state(self) -> str:
        """One of `whole`, `partial`, `retired` (replaced, but maybe still open), `newer` and `damaged`."""
        try:
            names = os.listdir(self.path)
            for name in {_ABOUT, _MANIFEST}.intersection(names):
                with contextlib.suppress(DamagedEntryError):
                    self._read(name)
        except NewerFormatError:
            return "newer"
        except OSError:
            return "retired"
        marks = {_MANIFEST: "whole", _RETIRED: "retired", _JOURNAL: "partial"}
        return next((state for name, state in marks.items() if name in names), "damaged" if names else "retired")

    def about(self) -> About:
        try:
            return About(**self._read(_ABOUT))
        except (DamagedEntryError, NewerFormatError):
            return About()

    def result(self) -> Result:
        """Read a whole entry, and check that its files are as they were written."""
        result = Result.from_json(self._read(_MANIFEST))
        blobs = result.blobs()
        files = {blob.file for blob in blobs}
        before = self._stamp(files)
        if not self._is_stamped(before):
            self._verify(blobs)
            with contextlib.suppress(OSError):
                write_atomically(self.path / _STAMP, _seal(before))
        return result

    def commits(self, *, verify: bool = True) -> list[Commit]:
        """Read a partial entry. A last line that a crash cut short was never committed."""
        commits = [Commit.from_json(line) for line in self._lines(_JOURNAL)]
        blobs = [blob for commit in commits for blob in commit.blobs()]
        self._stamp({blob.file for blob in blobs})
        self._verify(blobs if verify else ())
        return commits

    def used(self, result: Result) -> Iterator[Used]:
        """Yield the record of what the calls used, in parts that keep memory small: the cheapest to check is first."""
        count = 0
        for used in self._lines(_USED) if result.used_lines else ():
            count += 1
            yield used
        if count != result.used_lines:
            raise DamagedEntryError(f"{_USED} is cut short or altered")

    @property
    def is_indexed(self) -> bool:
        return (self.path / _INDEXED).exists()

    def set_indexed(self, indexed: Indexed | None) -> None:
        if indexed is None:
            _discard_file(self.path / _INDEXED)
            _discard_file(self.path / INDEX)
        else:
            content = {"index": indexed.index.to_json(), "rows": indexed.rows, "features": indexed.features.to_dict()}
            write_atomically(self.path / _INDEXED, _seal(content | {"draws": sorted(indexed.draws)}))

    def lendable(self) -> tuple[Indexed, list[Commit]]:
        """Read all that an entry with an index has computed or borrowed, in the form before its types were unified."""
        content, commits = self._read(_INDEXED), [Commit.from_json(line) for line in self._journals()]
        features, draws = Features.from_dict(content["features"]), frozenset(content["draws"])
        indexed = Indexed(Blob(*content["index"]), content["rows"], features, draws)
        blobs = [indexed.index, *(blob for commit in commits for blob in commit.blobs())]
        if not self._is_stamped(self._stamp({blob.file for blob in blobs})):
            self._verify(blobs)
        return indexed, commits

    def share(self, blob: Blob) -> Blob:
        """Return a blob of this entry as any other entry names it. Hold a lease until that one is finished."""
        return blob if "/" in blob.file else replace(blob, file=f"../../{self.path.parent.name}/{self.id}/{blob.file}")

    def lenders(self, blobs: Iterable[Blob]) -> dict["Entry", list[str]]:
        """Return the other entries in which these blobs lie, each with the names of its files."""
        lenders: dict[Entry, list[str]] = {}
        for *_, key, entry_id, name in (file.split("/") for file in {blob.file for blob in blobs} if "/" in file):
            lenders.setdefault(Entry(self.path.parent.parent / key / entry_id), []).append(name)
        return lenders

    def borrowers(self) -> dict[str, list[str]]:
        """Return the ids of the entries that need files of this one, each with the names of those."""
        borrowers = {}
        for mark in self.path.glob(f"{_LENT}*"):
            _, key, entry_id = mark.name.split("-")
            # An entry that is kept only for its own borrowers has no stamp.
            if (self.path.parent.parent / key / entry_id / _STAMP).exists():
                try:
                    borrowers[entry_id] = [_ABOUT, mark.name, *self._read(mark.name)]
                except (DamagedEntryError, NewerFormatError):
                    borrowers[entry_id] = os.listdir(self.path)
        return borrowers

    def record_borrowed(self, commits: Iterable[Commit]) -> None:
        with naming_folder(self.path):
            write_atomically(self.path / _BORROWED, "".join(_seal(commit.to_json()) for commit in commits))

    def write_parts(self, parts: object) -> None:
        """For a load: keep what a later one needs to know in order to take some files' rows from here."""
        write_atomically(self.path / _PARTS, _seal(parts))

    def parts(self) -> Any:
        return self._read(_PARTS)

    def restart(self, commits: Iterable[Commit]) -> None:
        """Leave just these commits in the journal. Those that follow may not be fit to lend."""
        self.set_indexed(None)
        _discard_file(self.path / _BORROWED)
        write_atomically(self.path / _JOURNAL, "".join(_seal(commit.to_json()) for commit in commits))

    def take_from(self, other: "Entry", commits: list[Commit]) -> None:
        """Start with another entry's commits. Segments are copied: a link would look like a change to their readers."""
        for name in {blob.file for commit in commits for blob in commit.blobs()}:
            shutil.copyfile(other.path / name, self.path / name)
        self.restart(commits)

    def abandon(self, state: str) -> None:
        """Remove all rows, and leave the reason for the next run to report."""
        self.restart([Commit(0, 0, [], state=state)])
        self._remove_segments(but=set())

    def record(self, commit: Commit) -> None:
        # Not mode "a", which would put a new journal in place of one that was deleted.
        with naming_folder(self.path), (self.path / _JOURNAL).open("r+b") as journal:
            journal.seek(0, os.SEEK_END)
            journal.write(_seal(commit.to_json()).encode())

    def finish(self, result: Result, *, has_record: bool) -> None:
        files, lends = {blob.file for blob in result.blobs()}, self.is_indexed
        if lends:
            files |= {INDEX, *(path.name for path in self.path.glob(f"*{SUFFIX}"))}
        with naming_folder(self.path):
            for lender, names in self.lenders(result.blobs()).items():
                write_atomically(lender.path / f"{_LENT}{self.path.parent.name}-{self.id}", _seal(names))
            try:
                result.used_lines = self._write_used() if has_record else 0
                write_atomically(self.path / _STAMP, _seal(self._stamp(files)))
            except DamagedEntryError as error:
                raise FileNotFoundError(errno.ENOENT, str(error)) from None
            write_atomically(self.path / _MANIFEST, _seal(result.to_json()))
        if not result.errors and not lends:
            _discard_file(self.path / _JOURNAL)
        self._remove_segments(but=files)

    def retire(self) -> None:
        """Stop serving this entry. Its segments stay, for the datasets that have them open."""
        if (self.path / _MANIFEST).exists():
            replace_file(self.path / _MANIFEST, self.path / _RETIRED)
        else:
            (self.path / _RETIRED).touch()

    def reinstate(self) -> None:
        """Undo `retire`."""
        if (self.path / _RETIRED).stat().st_size:
            replace_file(self.path / _RETIRED, self.path / _MANIFEST)
        else:
            (self.path / _RETIRED).unlink()

    def remove(self) -> bool:
        """Delete a retired entry, and tell whether it is gone. If a file of it is open, it may stay retired.

        So it does if other entries have borrowed from it, with just the files that they need.
        """
        if lent := self._lent():
            for path in self.path.iterdir():
                if path.name not in {_RETIRED, *lent}:
                    _discard_file(path)
            (self.path / _RETIRED).write_bytes(b"")
            return False
        return remove_folder(self.path, last=(_ABOUT, _RETIRED))

    def touch(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path / _ABOUT)

    def last_used(self) -> float:
        names = [self.path / _ABOUT, self.path / _JOURNAL]
        return max(path.stat().st_mtime for path in [path for path in names if path.exists()] or [self.path])

    def sizes(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in self.path.iterdir()}

    def _lent(self) -> set[str]:
        return set().union(*self.borrowers().values())

    def _journals(self) -> Iterator[Any]:
        yield from self._lines(_JOURNAL)
        if (self.path / _BORROWED).exists():
            yield from self._lines(_BORROWED)

    def _write_used(self) -> int:
        """Copy the record out of the journal."""
        count = 0
        with (self.path / _USED).open("wb") as file:
            for used in settled(lambda: (line["used"] for line in self._journals())):
                file.write(_seal(used).encode())
                count += 1
        return count

    def _remove_segments(self, but: set[str]) -> None:
        but = but | self._lent()
        for path in self.path.glob(f"*{SUFFIX}"):
            if path.name not in but:
                _discard_file(path)

    def _lines(self, name: str) -> Iterator[Any]:
        try:
            with (self.path / name).open("rb") as file:
                yield from (_unseal(line, name) for line in file if line.endswith(b"\n"))
        except OSError as error:
            raise DamagedEntryError(f"{name} cannot be read: {error.strerror}") from None

    def _read(self, name: str) -> Any:
        try:
            return _unseal((self.path / name).read_bytes(), name)
        except OSError as error:
            raise DamagedEntryError(f"{name} cannot be read: {error.strerror}") from None

    def _place(self, name: str) -> Path:
        # The name of a borrowed file has "..", which Windows does not follow in a long path.
        return Path(reachable(self.path / name))

    def _stamp(self, files: Iterable[str]) -> dict[str, Any]:
        try:
            identities = {name: list(file_identity(self._place(name))) for name in sorted(files)}
        except FileNotFoundError as error:
            raise DamagedEntryError(f"{Path(error.filename).name} is missing") from None
        youngest = max((identity[2] for identity in identities.values()), default=0) / 1e9
        on_disk = time.time() - youngest > _WRITTEN_BACK_SECONDS
        return {"files": identities, "boot": None if on_disk else boot_id()}

    def _is_stamped(self, now: dict[str, Any]) -> bool:
        """Tell whether the files are untouched since they were written or checked, so that none need be read."""
        try:
            stamp = self._read(_STAMP)
        except (DamagedEntryError, NewerFormatError):
            return False
        return bool(now["files"].items() <= stamp["files"].items() and stamp["boot"] in (None, boot_id()))

    def _verify(self, blobs: Iterable[Blob]) -> None:
        for blob in blobs:
            hasher, left = xxhash.xxh3_64(), blob.length
            try:
                with self._place(blob.file).open("rb") as file:
                    file.seek(blob.offset)
                    while left and (data := file.read(min(left, _READ_BYTES))):
                        hasher.update(data)
                        left -= len(data)
            except OSError as error:
                raise DamagedEntryError(f"{blob.file} cannot be read: {error.strerror}") from None
            if left or hasher.hexdigest() != blob.checksum:
                raise DamagedEntryError(f"{blob.file} is {'cut short' if left else 'altered'}")

"""Files in the Hugging Face Hub's repositories. `huggingface_hub` lists them at one commit, and our client reads them.

A commit cannot change, so no read needs a call of the Hub's API, which limits their number.
"""

import io
import posixpath
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from glob import has_magic
from typing import Any, TypeVar

from parmap.files import http, remote
from parmap.files.datafile import DataFile
from parmap.files.http_client import asked_wait
from parmap.files.hub_urls import HubPath, hub_path
from parmap.files.remote import Body, RemoteReader, UnreachableError

T = TypeVar("T")

_held: dict[str, bytes] = {}
"""The beginning of one file, by its pinned URL."""


def file_system(storage_options: Mapping[str, Any]) -> Any:
    try:
        from huggingface_hub import HfFileSystem
    except ImportError as error:
        raise ImportError("hf:// URLs need the Hub's client: pip install huggingface_hub") from error
    return HfFileSystem(**storage_options.get("hf", {}))


def within_rate_limit(call: Callable[[], T], name: str) -> T:
    """Make a call of `huggingface_hub`, which waits by itself only in some, again when the Hub's limit allows."""
    failures = 0
    while True:
        try:
            return call()
        except Exception as error:
            cause: BaseException | None = error
            while cause is not None and getattr(getattr(cause, "response", None), "status_code", None) != 429:
                cause = cause.__cause__
            if cause is None:
                raise
            asked = asked_wait(cause.response.headers)  # type: ignore[attr-defined]
        failures += 1
        remote.wait_to_retry(name, "the Hub's rate limit is reached", failures, asked=asked)


class Listing:
    """The Hub as one load sees it: each branch is at one commit for all patterns and splits."""

    def __init__(self, storage_options: Mapping[str, Any]) -> None:
        self._system = file_system(storage_options)
        self._options = {"hf": {"endpoint": self._system.endpoint, "token": self._system.token}}
        self._commits: dict[str, str] = {}
        self._folders: dict[str, dict[str, Any]] = {}

    def find(self, pattern: HubPath) -> list[tuple[str, DataFile]]:
        """List the files that a pattern matches, or that are in a folder, each with its path."""

        def attempt() -> list[tuple[str, DataFile]]:
            pinned = pattern.at(self._commit(pattern))
            # A glob of a plain name would take a refusal for a missing file.
            if has_magic(pattern.path):
                found = self._system.glob(pinned.location, detail=True)
            elif pattern.path and self._info(pinned)["type"] == "file":
                found = {pinned.location: self._info(pinned)}
            else:
                found = self._system.find(pinned.location, detail=True)
            start = len(pinned.root) + 1
            paths = [(replace(pattern, path=name[start:]), info) for name, info in sorted(found.items())]
            return [(path.location, self._file(path, info)) for path, info in paths if info["type"] == "file"]

        return within_rate_limit(attempt, f"hf://{pattern.location}")

    def describe(self, pinned: HubPath) -> DataFile:
        """Return a file of a commit. It is named without that, so that a commit to other files keeps it cached."""
        info = within_rate_limit(lambda: self._info(pinned), f"hf://{pinned.location}")
        return replace(self._file(pinned, info), url=f"hf://{pinned.at('').location}")

    def _commit(self, path: HubPath) -> str:
        if path.is_pinned:
            return path.revision
        if path.root not in self._commits:
            from huggingface_hub import HfApi, errors

            try:
                api = HfApi(**self._options["hf"])
                info = api.repo_info(path.repository, revision=path.branch, repo_type=path.kind, expand=["sha"])
            except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
                raise FileNotFoundError(
                    f"Unable to find 'hf://{path.root}'. Check its name and revision. If it is private or gated, pass "
                    "token=, or run `hf auth login`."
                ) from None
            self._commits[path.root] = info.sha
        return self._commits[path.root]

    def _info(self, pinned: HubPath) -> Any:
        """The file system's own `info` searches its folder's list for each file."""
        folder = posixpath.dirname(pinned.location)
        if folder not in self._folders:
            with suppress(FileNotFoundError):
                self._folders[folder] = {info["name"]: info for info in self._system.ls(folder)}
        if pinned.location not in self._folders.get(folder, ()):
            raise FileNotFoundError(f"Unable to find 'hf://{pinned.location}'")
        return self._folders[folder][pinned.location]

    def _file(self, path: HubPath, info: Mapping[str, Any]) -> DataFile:
        return DataFile(
            f"hf://{path.location}",
            info["size"],
            f"blob_id {info['blob_id']}",
            storage_options=self._options,
            pinned_url=path.at(self._commit(path)).resolve_url(self._system.endpoint),
        )


def request(file: DataFile, start: int, stop: int | None) -> Body:
    """Ask for a range of the file at its commit."""
    if start < len(head := _held.get(file.pinned_url, b"")):
        held = io.BytesIO(head)
        held.seek(start)
        return Body(held.read, held.close, start, len(head), file.size)
    if hub_path(file.url):
        refuse_if_offline(file.name)
    return http.request(replace(file, url=file.pinned_url), start, stop)


def hold_beginning(file: DataFile, size: int) -> None:
    """Fetch bytes that will be read twice, first for the features and then for the rows."""
    with RemoteReader(file, request) as reader:
        head = reader.read(size)
    _held.clear()
    _held[file.pinned_url] = head


def refuse_if_offline(name: str) -> None:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise UnreachableError(f"{name} cannot be read while HF_HUB_OFFLINE is set.")

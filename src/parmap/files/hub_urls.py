"""The two ways to name a file on the Hugging Face Hub, `hf://` and `/resolve/`, and the token that opens it."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Self
from urllib.parse import quote, unquote

_COMMIT = re.compile(r"[0-9a-f]{40}")
_HF_URL = re.compile(
    r"hf://(?!buckets/)(?:(dataset|space|model)s/)?+([\w.-]+/[\w.-]+)"
    r"(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(.*))?"
)
_RESOLVE_PATH = re.compile(r"/(?:[\w.-]+/){1,3}?resolve/(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+)/.+")


@dataclass(frozen=True)
class HubPath:
    kind: str
    repository: str
    revision: str
    """As the URL spells it. Empty for the main branch."""
    path: str

    @property
    def branch(self) -> str:
        return unquote(self.revision) or "main"

    @property
    def is_pinned(self) -> bool:
        return bool(_COMMIT.fullmatch(self.revision))

    @property
    def root(self) -> str:
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        return f"{prefix}{self.repository}@{self.revision}".removesuffix("@")

    @property
    def location(self) -> str:
        return f"{self.root}/{self.path}".rstrip("/")

    def at(self, revision: str) -> Self:
        return replace(self, revision=revision)

    def resolve_url(self, endpoint: str) -> str:
        return f"{endpoint.rstrip('/')}/{self.at('').root}/resolve/{quote(self.branch, safe='')}/{quote(self.path)}"


def hub_path(url: str) -> HubPath | None:
    """Take apart an `hf://` URL of a repository. A bucket has no commits, and a chain is fsspec's."""
    match = "::" not in url and _HF_URL.fullmatch(url)
    return HubPath(match[1] or "model", match[2], match[3] or "", (match[4] or "").strip("/")) if match else None


def endpoint(storage_options: Mapping[str, Any]) -> str:
    loaded = getattr(sys.modules.get("huggingface_hub.constants"), "ENDPOINT", None)
    given = storage_options.get("hf", {}).get("endpoint")
    return str(given or loaded or os.environ.get("HF_ENDPOINT", "https://huggingface.co")).rstrip("/")


def is_resolve_url(url: str, storage_options: Mapping[str, Any]) -> bool:
    return _resolve_match(url, storage_options) is not None


def at_commit(url: str, commit: str, storage_options: Mapping[str, Any]) -> str:
    """Return a `/resolve/` URL with this commit in place of its branch. Any other URL gives ""."""
    match = _resolve_match(url, storage_options)
    return f"{url[: match.start(1)]}{commit}{url[match.end(1) :]}" if match and _COMMIT.fullmatch(commit) else ""


def _resolve_match(url: str, storage_options: Mapping[str, Any]) -> re.Match[str] | None:
    start = endpoint(storage_options)
    return _RESOLVE_PATH.fullmatch(url, len(start)) if url.startswith(start) else None


def authorization(url: str, storage_options: Mapping[str, Any]) -> dict[str, str]:
    """Return the header with the given token, or else the login's, if this is one of the Hub's `/resolve/` URLs."""
    if not is_resolve_url(url, storage_options):
        return {}
    token = storage_options.get("hf", {}).get("token")
    if token in (None, True) and find_spec("huggingface_hub"):
        from huggingface_hub.utils import get_token_to_send

        token = get_token_to_send(token)
    return {"Authorization": f"Bearer {token.strip()}"} if token and isinstance(token, str) else {}

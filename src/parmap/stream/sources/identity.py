"""What a state remembers of data files. It survives a copy to another machine. States hold it, so it cannot change."""

import posixpath
import re
from collections.abc import Sequence

import xxhash

from parmap.files import DataFile
from parmap.files.local import check_unchanged
from parmap.files.urls import is_url, public_name, without_signature
from parmap.stream.core.signature import digest
from parmap.system.files import read_at
from parmap.system.paths import with_slashes

_MOST_GROUPS = 16
_SAMPLE_BYTES = 4096
_MOST_SAMPLES = 64
_SAMPLES_IN_ALL = 4096


def identify(files: Sequence[DataFile]) -> dict[str, str]:
    """Return digests, by names that a message can use. Many files share one, so that the state stays small."""
    names = [_short_name(file) for file in files]
    samples = max(2, min(_SAMPLES_IN_ALL // max(1, len(files)), _MOST_SAMPLES))
    versions = [(file.size, _sampled(file, samples) if file.is_local else file.version) for file in files]
    identity = {"the list of files": digest(names)}
    size = max(1, -(-len(names) // _MOST_GROUPS))
    for start in range(0, len(names), size):
        group = names[start : start + size]
        label = f"the file {group[0]}" if len(group) == 1 else f"one of the files from {group[0]} to {group[-1]}"
        identity[label] = digest([identity.get(label), versions[start : start + size]])
    return identity


def identify_queries(files: Sequence[DataFile]) -> dict[str, str]:
    """Return a digest of what the URLs' queries select. A renewed signature leaves it as it is."""
    queries = [(without_signature(file.url).partition("?")[2], file.sample) for file in files if not file.is_local]
    return {"the query of a URL": digest(queries)} if queries else {}


def commit_of(files: Sequence[DataFile]) -> str | None:
    """Return the commit on the Hub that all these files are read from."""
    found = {match and match[1] for match in (re.search(r"/resolve/(\w{40})/", file.pinned_url) for file in files)}
    return found.pop() if len(found) == 1 else None


def last_name(location: str) -> str:
    """Return a path or URL without its folders and its query, which may be a signature that expires."""
    hops = (public_name(location) if is_url(location) else with_slashes(location)).split("::")
    return "::".join(posixpath.basename(hop.rstrip("/")) for hop in hops)


def _short_name(file: DataFile) -> str:
    return last_name(file.url) if file.member is None else f"{file.member} in {last_name(file.url)}"


def _sampled(file: DataFile, samples: int) -> str:
    """Digest evenly spread pieces. The last holds Parquet's footer, or the checksums of gzip and zip."""
    size, hasher = file.size or 0, xxhash.xxh3_64()
    starts: Sequence[int] = range(0, size, _SAMPLE_BYTES)
    if len(starts) > samples:
        starts = [index * (size - _SAMPLE_BYTES) // (samples - 1) for index in range(samples)]
    with open(file.url, "rb", buffering=0) as opened:
        for start in starts:
            hasher.update(read_at(opened.fileno(), _SAMPLE_BYTES, start))
        check_unchanged(file, opened.fileno())
    return hasher.hexdigest()

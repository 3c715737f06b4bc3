"""Joins the records of a job's commits into one, and tells what has changed in a record."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator

from parmap import config
from parmap.usage import modules, paths, variables
from parmap.usage.kinds import (
    DECLARED,
    FAILED,
    LISTING,
    MEDIA,
    NAMED,
    OUTDATED,
    OUTPUT,
    WRITTEN,
    Used,
    of_code,
    of_files,
)
from parmap.usage.recorder import working_folder

_CHECKS = variables.CHECKS | modules.CHECKS
# Past this many files, one that several commits name may be kept more than once.
_REPEATS_KNOWN = 1 << 18


def changes(used: Used) -> Iterator[str]:
    """Name each thing that is no longer as recorded, apart from media and what only failed calls used."""
    for kind, check in _CHECKS.items():
        yield from filter(None, (check(name, stamp) for name, stamp in used.get(kind, {}).items()))
    if kinds := [kind for kind in paths.CHECKS if kind in used]:
        cache, here = config.cache_dir(), f" {working_folder()}{os.sep}"
        found = (paths.CHECKS[kind](path, stamp, cache) for kind in kinds for path, stamp in used[kind].items())
        # One file may be there under several kinds and names.
        yield from dict.fromkeys(change.replace(here, " ", 1) for change in found if change)


def still_holds(used: Used) -> bool:
    return not any(change for part in settled(lambda: [used]) for change in changes(part))


def settled(records: Callable[[], Iterable[Used]]) -> Iterator[Used]:
    """Join records, leaving out repeats and the job's own outputs. The result is in parts, to keep memory small.

    The first part has the variables and modules. One that two records saw differently is outdated.
    """
    code: Used = {}
    outputs = _Outputs()
    for used in records():
        for kind, stamps in of_code(used).items():
            known = code.setdefault(kind, {})
            known |= {name: stamp if known.get(name, stamp) == stamp else OUTDATED for name, stamp in stamps.items()}
        outputs.add(used)
    if code:
        yield code
    seen: set[int] = set()
    for used in records():
        part: Used = {}
        for kind, stamps in of_files(used).items():
            for path, stamp in stamps.items() if kind not in (WRITTEN, OUTPUT) else ():
                if (item := hash((kind, path, stamp))) not in seen and not outputs.cancel(kind, path):
                    part.setdefault(kind, {})[path] = stamp
                    seen.add(item)
        if len(seen) > _REPEATS_KNOWN:
            seen.clear()
        if part:
            yield part


class _Outputs:
    """What a job wrote. There may be millions of files, so only the hashes of their paths are kept."""

    def __init__(self) -> None:
        self._folder = working_folder()
        self._written: set[int] = set()
        self._parents: set[int] = set()
        self._ancestors: set[int] = set()
        self._compiled: set[str] = set()
        self._is_within = functools.lru_cache(1024)(self._is_written)

    def add(self, used: Used) -> None:
        self._compiled.update(map(self._absolute, used.get(OUTPUT, ())))
        for path in map(self._absolute, used.get(WRITTEN, ())):
            self._written.add(hash(path))
            self._parents.add(hash(path := os.path.dirname(path)))
            while hash(path) not in self._ancestors:
                self._ancestors.add(hash(path))
                path = os.path.dirname(path)

    def cancel(self, kind: str, path: str) -> bool:
        """Tell whether this use was of the job's own files."""
        if not (self._written or self._compiled) or (kind := kind.removeprefix(FAILED)) == DECLARED:
            return False
        path = self._absolute(path)
        if kind == NAMED and (path in self._compiled or hash(path) in self._ancestors):
            return True
        return (kind == LISTING and hash(path) in self._parents) or (kind != MEDIA and self._is_written(path))

    def _is_written(self, path: str) -> bool:
        """All in a folder that the job made is its own, whichever code put it there."""
        parent = os.path.dirname(path)
        return hash(path) in self._written or (parent != path and self._is_within(parent))

    def _absolute(self, path: str) -> str:
        return os.path.normcase(os.path.normpath(os.path.join(self._folder, path)))

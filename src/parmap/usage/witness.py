"""The caller's part of a record: it adds the named and declared files, and puts the workers' notes in its own terms."""

import os
from time import monotonic

from parmap.files.content.stamps import MISSING, Stamper, holds, lacks_digest
from parmap.usage import paths
from parmap.usage.kinds import DECLARED, ELSEWHERE, FAILED, FILE, NAMED, OUTPUT, WRITTEN, Used
from parmap.usage.modules import source_stamp
from parmap.usage.named import may_write, named_paths
from parmap.usage.recorder import Recorder
from parmap.usage.variables import as_seen_from

# The bytes to hash: of the files that the job is known or likely to read, and of those in folders that it may.
_ALLOWANCE, _FOLDER_ALLOWANCE = 16 << 30, 1 << 30
_MOST_WATCHED = 1000
# The pause between two looks at the named files, in times the cost of a look.
_REST = 50


class Witness:
    """Make it before the job's first call, so that a file that changes while the job runs is a miss the next time."""

    def __init__(self, recorder: Recorder) -> None:
        self._environment = dict(os.environ) if recorder.code else {}
        self._first: Used = {}
        self._watched: dict[str, str] = {}
        self._rests_until = 0.0
        if not recorder.files:
            return
        findings, self._stamper = recorder.findings, Stamper(_ALLOWANCE)
        self._findings = findings
        for path in recorder.depends_on:
            self._stamp_first(DECLARED, path, self._stamper)
        in_folders = Stamper(_FOLDER_ALLOWANCE, cache=self._stamper.cache)
        for path in () if findings is None else named_paths(findings, recorder.columns, recorder.places):
            if path.endswith(".py") and os.path.isfile(path):
                self._first.setdefault("source", {})[path] = source_stamp(path)
            else:
                self._stamp_first(NAMED, path, in_folders if os.path.isdir(path) else self._stamper)

    def complete(self, used: Used, *, is_last: bool = False) -> Used:
        """Return a worker's notes as they are to be stored."""
        used, is_elsewhere = as_seen_from(used, self._environment), ELSEWHERE in used
        used = {kind: self._restamped(kind, stamps, is_elsewhere) for kind, stamps in used.items()}
        for kind, stamps in self._first.items():
            used[kind] = used.get(kind, {}) | stamps
        self._first = {}
        for path, stamp in (used.get(NAMED, {}) | used.get(FAILED + NAMED, {})).items():
            if len(self._watched) < _MOST_WATCHED:
                self._watched.setdefault(path, stamp)
        # A look at what a worker writes tells nothing new, and on Windows makes its `os.replace` fail.
        self._watched |= {path: "" for path in used.get(WRITTEN, ()) if path in self._watched}
        if self._watched and (is_last or monotonic() > self._rests_until):
            used[OUTPUT] = used.get(OUTPUT, {}) | self._outputs()
        return {kind: stamps for kind, stamps in used.items() if stamps}

    def _stamp_first(self, kind: str, path: str, stamper: Stamper) -> None:
        if (stamp := paths.tree_stamp(path, kind, stamper)) is not None:
            self._first.setdefault(kind, {})[path] = stamp

    def _restamped(self, kind: str, stamps: dict[str, str], is_elsewhere: bool) -> dict[str, str]:
        kind, stamps = kind.removeprefix(FAILED), dict(stamps)
        for path, stamp in stamps.items() if kind in paths.CHECKS else ():
            if is_elsewhere and not os.path.lexists(path):
                stamps[path] = "{}" if kind == NAMED else MISSING  # No caller could check the worker's.
            elif kind == FILE and lacks_digest(stamp) and (is_elsewhere or holds(path, stamp)):
                stamps[path] = self._stamper(path) or stamp
            elif kind == NAMED and '-"' in stamp and (is_elsewhere or not self._has_changed(path, stamp)):
                stamps[path] = paths.tree_stamp(path, NAMED, self._stamper) or stamp
        return stamps

    def _outputs(self) -> dict[str, str]:
        """Nothing shows that compiled code writes a file, but that the file changes while the job runs."""
        if self._findings is not None and not may_write(self._findings):
            self._rests_until = float("inf")
            return {}
        began = monotonic()
        changed = [path for path, stamp in self._watched.items() if stamp and self._has_changed(path, stamp)]
        self._watched |= (outputs := dict.fromkeys(changed, ""))
        self._rests_until = monotonic() + _REST * (monotonic() - began)
        return outputs

    def _has_changed(self, path: str, stamp: str) -> bool:
        return paths.CHECKS[NAMED](path, stamp, self._stamper.cache) is not None

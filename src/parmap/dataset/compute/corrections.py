"""The cached maps and filters that earlier releases may have got wrong, and that are therefore computed again.

When a fix changes rows that may be in someone's cache, raise `REVISION` in `cache/records.py`, and add a line to
`_CORRECTIONS` with the new number. Make its test narrow: a result that is computed again takes all later steps with it.
"""

import dis
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType

from parmap.cache.media import media_paths
from parmap.cache.records import Result
from parmap.dataset.compute.map_work import MapWork
from parmap.introspect.bytecode import blocks
from parmap.introspect.origins import Origin, origin_in, origin_of
from parmap.introspect.walker import reached
from parmap.table.convert.decode import holds_json
from parmap.table.features import Value, contains
from parmap.transform.access import row_access
from parmap.usage.named import may_read

_LOADERS = frozenset({"import_module", "__import__", "spec_from_file_location", "SourceFileLoader"})
_REBINDERS = frozenset({"setattr", "__setattr__", "__dict__", "vars", "globals", "exec", "eval"})
_CODE = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, partial)
_CONSTANTS = (*_CODE, re.Pattern, tuple, frozenset, PurePath)
_ITEMS_WATCHED = 64
# For each format, the types whose values it could round while their feature stayed the same.
_LOSSY: dict[object, list[str]] = {"numpy": ["float64"], "torch": ["float64"], "pandas": ["int64", "uint64"]}


@dataclass(frozen=True)
class _OldResult:
    result: Result
    work: MapWork
    workers: int

    def has_other_workers(self) -> bool:
        # The first release noted only whether there was more than one.
        return (self.result.conditions.workers == 1) != (self.workers == 1) and self._may_have_state()

    def was_resumed(self) -> bool:
        writers = {blobs[0].file for chunk in self.result.chunks if (blobs := chunk.all_blobs())}
        return self.result.conditions.workers == 1 and len(writers) > 1 and self._may_have_state()

    def decoded_paths(self) -> bool:
        spec, table = self.work.config.spec, self.work.table
        access = row_access(spec.function) if self.work.config.format.transform is None else None
        names = spec.input_columns or (table.features if access is None else access.reads & table.features.keys())
        return any(media_paths(table.project(names)))

    def rounded_columns(self) -> bool:
        before, after = self.work.table.features, self.result.features
        lossy = _LOSSY.get(self.work.config.format.type)
        return lossy is not None and any(
            after.get(name) != before[name]
            or contains(before[name], lambda it: any(it == Value(dtype) for dtype in lossy))
            for name in self._overwritten()
        )

    def lost_assignments(self) -> bool:
        spec = self.work.config.spec
        access = row_access(spec.function)
        is_back = any(name in self.result.features for name in spec.remove_columns)
        return is_back and (access is None or (access.writes and access.returns and access.returns_other))

    def parsed_strings(self) -> bool:
        before = self.work.table.features
        return self.work.config.spec.features is not None and any(holds_json(before[n]) for n in self._overwritten())

    def kept_edits(self) -> bool:
        # A map over `from_indexable` has positions for its input, and holds the user's function in one of ours.
        if "parmap:position" not in self.work.table.features or self.work.config.spec.is_filter:
            return False
        access = row_access(getattr(self.work.config.spec.function, "function", None))
        return access is not None and access.writes and not (access.returns or access.returns_other)

    def read_unseen_variables(self) -> bool:
        if (findings := self.work.findings) is None or findings.digest is None:
            return False
        is_in_key = any(part.startswith("environment variable") for part in findings.parts)
        if "expandvars" in findings.names or (findings.names & {"environ", "getenv"} and not is_in_key):
            return True
        aliases = {id(os.environ), id(os.getenv), id(os.path.expandvars)}
        return not is_in_key and not aliases.isdisjoint(reached(self.work.roots()))

    def loaded_unseen_modules(self) -> bool:
        if (findings := self.work.findings) is None or findings.digest is None:
            return False
        return bool(findings.names & _LOADERS) or {"sys", "path"} <= findings.names

    def read_unseen_files(self) -> bool:
        findings = self.work.findings
        return findings is not None and findings.digest is not None and may_read(findings, self.work.table.features)

    def _overwritten(self) -> set[str]:
        written = {name for chunk in self.result.chunks for blob in chunk.blobs for name in blob.columns}
        return written.intersection(self.work.table.features)

    def _may_have_state(self) -> bool:
        """Tell whether the function reaches anything whose change the first release would not have noticed."""
        if self.result.state is not None or self.work.config.spec.setup is not None:
            return True
        return not all(_was_watched(value) for value, _ in reached(self.work.roots()).values())


def _was_watched(value: object) -> bool:
    if isinstance(value, FunctionType) and origin_in(value.__globals__) is Origin.USER:
        return value.__name__ == "__init__" or not any(map(_rebinds, blocks(value.__code__)))
    if isinstance(value, dict | list | set):
        return len(value) <= _ITEMS_WATCHED
    is_users_object = all(origin_of(base.__module__) is Origin.USER for base in type(value).__mro__[:-1])
    return is_users_object or isinstance(value, _CONSTANTS)


def _rebinds(code: CodeType) -> bool:
    return not _REBINDERS.isdisjoint(code.co_names) or any(
        step.opname in ("STORE_GLOBAL", "STORE_ATTR")
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in dis.get_instructions(code)
    )


# The revision that brought the fix, the test for the results that it affects, and the end of "parmap 0.1.0, which ...".
_CORRECTIONS: list[tuple[int, Callable[[_OldResult], bool], str]] = [
    (1, _OldResult.has_other_workers, "could overlook a function's state, and had another number of workers"),
    (1, _OldResult.was_resumed, "could overlook a function's state when it resumed"),
    (1, _OldResult.decoded_paths, "did not note the media files that it decoded"),
    (1, _OldResult.rounded_columns, "could round a column that the function did not change"),
    (1, _OldResult.lost_assignments, "could lose a value assigned to a column in remove_columns"),
    (1, _OldResult.parsed_strings, 'could turn the string "1" in a Json column into a number'),
    (1, _OldResult.kept_edits, "kept the edits to an item when the function returned None"),
    (1, _OldResult.read_unseen_variables, "did not note the environment variables that the calls read"),
    (1, _OldResult.loaded_unseen_modules, "did not note the modules that the calls loaded"),
    (1, _OldResult.read_unseen_files, "did not note the files that the calls read"),
]


def correction_of(work: MapWork, workers: int, result: Result) -> str | None:
    """Say what the release that wrote a result may have got wrong in it."""
    old = _OldResult(result, work, workers)
    return next(
        (fault for revision, affects, fault in _CORRECTIONS if result.revision < revision and affects(old)), None
    )

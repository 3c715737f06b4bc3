"""The probe: finds the cheapest way to carry a function to a worker with its meaning.

    pickle ─▶ cloudpickle ─▶ dill          when serializing or loading fails
    by name ─▶ with the globals that differ ─▶ by value      when a worker's copy of a module is not the parent's

The parent learns of a failure to load from its first worker, and asks `Probe.fall_back` for the next way.
"""

import contextlib
import io
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from parmap.errors import SerializationError
from parmap.execution.serialization import identity, replicas
from parmap.execution.serialization.imports import Imports, predict_imports
from parmap.execution.serialization.picklers import CACHED_FUNCTION, SERIALIZERS, Packing, Refused, dump
from parmap.execution.serialization.replicas import Expectation, ModulesDiffer
from parmap.introspect import Findings, walk
from parmap.introspect.definitions import own_globals
from parmap.introspect.findings import Global, render, type_name
from parmap.introspect.origins import namespace_of
from parmap.introspect.plain import ATOMS, CONTAINERS, is_plain
from parmap.introspect.walker import reached

_USE_SETUP = "Create it in setup=, which runs once in each worker; the dict that setup returns is passed as keywords."
_DEFINITIONS = (type, FunctionType, CACHED_FUNCTION, ModuleType)
_MODULE_FACTS = ("__package__", "__file__", "__path__")


def probe(
    roots: Mapping[str, object], *, requested: str, prefer_dill: bool, inherited: bool, findings: Findings | None = None
) -> "Probe":
    """Choose a serializer for the roots, or raise `SerializationError` with the path to what cannot travel."""
    if findings is None or (findings.is_partial and not inherited):
        findings = walk(roots, imports=not inherited)
    if findings.resources:
        raise SerializationError(f"{'; '.join(findings.resources[:5])}, which workers cannot share.\n{_USE_SETUP}")
    reasons = []
    if requested != "auto":
        candidates: tuple[str, ...] = (requested,)
        reasons.append(f"{requested} was asked for")
    elif prefer_dill:
        candidates = ("dill", "cloudpickle")
        reasons.append("this backend prefers dill")
    else:
        candidates = SERIALIZERS
    found = Probe(roots, findings, candidates, reasons, is_chosen=requested != "auto")
    if inherited:
        identity.before_fork(findings.classes)
        if candidates == SERIALIZERS and any(map(_is_beyond_pickle, roots.values())):
            found.candidates = candidates[1:]
        found.reasons = ["forked workers inherit the function, so it is not serialized"]
        return found
    found.try_out()
    if not found.reasons:
        found.reasons.append("pickle is enough: a worker can import all of the function by name")
    return found


def _is_beyond_pickle(fn: Any) -> bool:
    """Tell at a glance that pickle cannot send a callable, for the report of a run that serializes nothing."""
    while type(fn) is partial or type(fn) is MethodType:
        fn = fn.func if isinstance(fn, partial) else fn.__self__
    definition = fn if issubclass(type(fn), (type, FunctionType, CACHED_FUNCTION)) else type(fn)
    return bool(definition.__module__ == "__main__" or "<" in getattr(definition, "__qualname__", ""))


@dataclass
class Probe:
    """One way to carry a job to the workers."""

    roots: Mapping[str, object]
    findings: Findings
    candidates: tuple[str, ...]
    """The serializers that are not ruled out, the one in use first."""
    reasons: list[str]
    is_chosen: bool
    """Whether the user named the serializer."""
    assigned: tuple[Global, ...] = ()
    """The globals that the worker must take from this process."""
    by_value: tuple[str, ...] = ()
    """The modules that the worker must not import."""
    _expectation: Expectation | None = field(default=None, init=False)
    _modules: dict[str, None] = field(default_factory=dict, init=False)

    @property
    def serializer(self) -> str:
        return self.candidates[0]

    def try_out(self) -> None:
        """Move on to the first serializer that takes the roots."""
        self._write(dict(self.roots), _NullFile)

    def dumps(self, job: object) -> bytes:
        """Serialize an object that holds the roots, for `loads`."""
        if self._expectation is None:
            self._expectation = Expectation.of(
                (name for name in self.findings.modules if name not in self.by_value),
                (name for name in self.findings.globals if name.module not in self.by_value),
                self.assigned,
            )
        data: bytes = self._write(job, io.BytesIO).getvalue()
        return data

    def imports(self) -> Imports:
        """Return what a worker will import for the last object that was serialized."""
        assert self._expectation is not None
        return predict_imports(self._modules, self._expectation.modules, self.findings)

    def warning(self) -> str | None:
        """Return a warning if workers use their own import of a library's object that is compared only in part."""
        if self._expectation is None or not self._expectation.blind:
            return None
        part, blind = next(iter(self._expectation.blind.items()))
        return (
            f"each worker imports its own {part}, which cannot be compared in full with this process's: "
            f"{blind.cause}. If you changed it after the import, the workers may not see that. {_USE_SETUP}"
        )

    def fall_back(self, error: BaseException) -> "Probe":
        """Return the next way, given what `loads` raised in a worker. Raise `SerializationError` if there is none."""
        if isinstance(error, ModulesDiffer):
            following = self._with_modules_sent(error)
        elif len(self.candidates) > 1:
            reason = f"a worker could not load what {self.serializer} wrote ({type(error).__name__}: {error})"
            following = replace(self, candidates=self.candidates[1:], reasons=[*self.reasons, reason])
        else:
            raise SerializationError(self._explain_load_failure(error)) from error
        try:
            following.try_out()
        except SerializationError as failure:
            if not isinstance(error, ModulesDiffer):
                raise SerializationError(self._explain_load_failure(error)) from error
            raise SerializationError(f"{_sentence(error)}, and it cannot be sent instead.\n{failure}") from error
        return following

    def _with_modules_sent(self, error: ModulesDiffer) -> "Probe":
        if new := [name for name in error.differing if name not in self.assigned]:
            listed = ", ".join(".".join(name) for name in new)
            reason = f"the value of {listed} travels with the function: a worker's own import may have another"
            return replace(self, assigned=(*self.assigned, *new), reasons=[*self.reasons, reason])
        modules = [name for name in self.findings.modules if name not in self.by_value]
        if error.missing:
            tops = {name.partition(".")[0] for name in error.missing}
            modules = [name for name in modules if name.partition(".")[0] in tops]
        candidates = tuple(name for name in self.candidates if name != "pickle")
        if not modules:
            raise SerializationError(f"{_sentence(error)}.\nInstall the same code where the workers run.") from error
        if not candidates:
            advice = 'pickle sends only names. With serializer="auto" the module travels by value.'
            raise SerializationError(f"{_sentence(error)}.\n{advice}") from error
        # A package must be there for its submodule to be imported.
        parents = [name.rsplit(".", depth)[0] for name in modules for depth in range(1, name.count(".") + 1)]
        by_value = tuple(name for name in dict.fromkeys([*self.by_value, *modules, *parents]) if name in sys.modules)
        reasons = [*self.reasons, f"the code of {', '.join(modules)} travels by value: {error}"]
        return replace(self, candidates=candidates, by_value=by_value, reasons=reasons)

    def _write(self, job: object, make_file: Any) -> Any:
        while True:
            file = make_file()
            packing, content = self._pack(job)
            pickle.dump((self._expectation, self.by_value), file, pickle.HIGHEST_PROTOCOL)
            try:
                dump(self.serializer, content, file, packing)
            except Exception as error:
                culprit = self._blame(packing, error)
                if len(self.candidates) == 1:
                    raise SerializationError(self._explain_dump_failure(culprit)) from error
                self.reasons.append(f"{self.serializer} cannot carry {culprit}")
                self.candidates = self.candidates[1:]
            else:
                self._modules = packing.modules
                return file

    def _pack(self, job: object) -> tuple[Packing, object]:
        values: dict[Global, object] = {}
        by_name: dict[int, Global] = {}
        facts = [Global(module, name) for module in self.by_value for name in _MODULE_FACTS]
        for name in [*self.findings.globals, *facts]:
            namespace = namespace_of(sys.modules.get(name.module))
            if name.name not in namespace:
                continue
            value = namespace[name.name]
            if name.module in self.by_value or name in self.assigned:
                values[name] = list(value) if name.name == "__path__" else value
            elif type(value) not in ATOMS | CONTAINERS and not issubclass(type(value), _DEFINITIONS):
                by_name[id(value)] = name  # A sentinel must stay the object that its module compares with.
        for value in values.values():
            by_name.pop(id(value), None)
        namespaces = [space for space in self.findings.open_namespaces if space.get("__name__") == "__main__"]
        stand_ins: list[dict[str, Any]] = [{"__name__": "__main__"} for _ in namespaces]
        extras = [] if self.serializer == "pickle" else [self._portable_globals(space) for space in namespaces]
        packing = Packing(self.by_value, by_name, tuple(zip(namespaces, stand_ins, strict=True)), is_job=True)
        return packing, (values, list(zip(stand_ins, extras, strict=False)), job)

    def _portable_globals(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """Return the code and plain data of a script, for a function that looks up its globals by a string."""
        portable = {}
        for name in own_globals(namespace):
            value = namespace[name]
            if issubclass(type(value), _DEFINITIONS) or is_plain(value):
                with contextlib.suppress(Exception):
                    dump(self.serializer, value, _NullFile(), Packing(self.by_value, is_job=True))
                    portable[name] = value
        return portable

    def _blame(self, packing: Packing, error: Exception) -> str:
        """Return the path to the object at which a serializer failed, with the cause."""
        cause = str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
        suspects = [value for value in reversed(packing.recent) if type(value) not in ATOMS]
        # Classes and functions are begun as the first step of building the object that holds the culprit.
        holders = [value for value in suspects[1:] if not issubclass(type(value), type | FunctionType)]
        known = reached(self.roots)
        paths = (render(known[id(value)][1]) for value in suspects[:1] + holders if id(value) in known)
        return f"{next(paths, 'the function')} ({cause})"

    def _explain_dump_failure(self, culprit: str) -> str:
        if self.is_chosen:
            advice = 'With serializer="auto" the others are tried. What none can carry belongs in setup=.'
            return f"{self.serializer} cannot carry {culprit}.\n{advice}"
        return f"No serializer can carry {culprit}.\n{_USE_SETUP}"

    def _explain_load_failure(self, error: BaseException) -> str:
        names = getattr(error, "parmap_loading", ())
        paths = (render(trail) for value, trail in reached(self.roots).values() if type_name(type(value)) in names)
        culprit = next(paths, "the function")
        return f"A worker cannot load {culprit} ({type(error).__name__}: {error}).\n{_USE_SETUP}"


def loads(data: bytes) -> object:
    """Load what `Probe.dumps` wrote, and check the user's modules against the parent's."""
    file = io.BytesIO(data)
    expectation, by_value = pickle.load(file)
    replicas.forget_replicas()
    expectation.import_modules()
    for name in by_value:
        replicas.module(name)
    start = file.tell()
    try:
        values, namespaces, job = pickle.load(file)
    except Exception as error:
        expectation.check()  # A name that this process's module lacks is a difference of modules.
        file.seek(start)
        error.parmap_loading = _class_being_loaded(file)  # type: ignore[attr-defined]
        raise
    replicas.assign(values)
    for namespace, extras in namespaces:
        namespace.update(extras)
    expectation.check()
    return job


def _class_being_loaded(file: io.BytesIO) -> tuple[str, ...]:
    """Load a pickle that fails again, with the unpickler whose stack can be read, to see what it was building."""
    unpickler: Any = pickle._Unpickler(file)
    try:
        unpickler.load()
    except Exception:
        top = getattr(unpickler, "stack", [])[-1:]
        return tuple(type_name(value if isinstance(value, type) else type(value)) for value in top)
    return ()


class _NullFile:
    """A file that keeps nothing, so that trying out a large model takes no second copy of it."""

    def write(self, data: object) -> None:
        pass


def _sentence(clause: object) -> str:
    text = str(clause)
    return text[:1].upper() + text[1:]

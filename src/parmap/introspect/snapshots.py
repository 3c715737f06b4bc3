"""Finds all that a function could change, and how to take a snapshot of each such thing."""

import enum
import functools
import gc
import os
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal

from parmap.introspect import objects, rules
from parmap.introspect.bytecode import unwrap, uses_of
from parmap.introspect.definitions import CLASS_NOISE, is_single_dispatch, own_globals
from parmap.introspect.effects import ALL_LEVELS, Effects, names_of
from parmap.introspect.findings import Edge, Trail
from parmap.introspect.origins import Origin, namespace_of, origin_in, origin_of
from parmap.introspect.plain import ATOMS
from parmap.introspect.walker import Walker, walk

# Past these sizes, a thing is compared only if the code may change it. Reading it all would cost time after each
# task, and would copy its pages in a forked worker.
_SMALL_ITEMS, _SMALL_BYTES, _SMALL_OBJECTS = 64, 1 << 16, 2_000
_MOST_SCANNED_ITEMS = 10_000
# Past these, it is not compared even then.
_MOST_ITEMS, _MOST_NESTED_ITEMS, _MOST_BYTES = 2_000_000, 50_000, 1 << 28

_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, list, set, deque, tuple, frozenset)
_GENERATORS = {"Random", "Generator", "RandomState", "BitGenerator", "SeedSequence"}
_METHODS = (MethodType, BuiltinMethodType)
# Where each global generator is kept, and the names by which code draws from it.
_GLOBAL_GENERATORS = [
    ("random", "_inst", {"random"}),
    ("numpy.random.mtrand", "_rand", {"random"}),
    ("torch", "default_generator", {"rand", "randn", "randint", "randperm", "bernoulli", "multinomial"}),
]
# Packages whose objects fill caches and pools as they are used, and answer the same whatever they were asked before:
# tokenizers, models that cannot learn, immutable tables, and clients of what lies outside the process.
_REPEATABLE = frozenset(
    {
        *("tokenizers", "sentencepiece", "tiktoken", "spacy", "sacremoses", "jieba", "fastokens", "re", "regex"),
        *("onnxruntime", "fasttext", "fasttext_pybind", "kenlm", "ctranslate2", "pyarrow", "datasets", "jinja2"),
        *("requests", "urllib3", "httpx", "httpx2", "aiohttp", "botocore", "boto3", "fsspec", "openai", "anthropic"),
        *("asyncio", "concurrent", "_csv", "pathlib", "pydantic_core", "tenacity", "parmap"),
        *("transformers.pipelines.base", "torch.autograd.grad_mode"),
    }
)


@dataclass(eq=False)
class Watched:
    """One thing that could change. `read` gives a dict of variables, a list of items, or None if it cannot tell."""

    value: Any
    trail: Trail
    read: Callable[[], Any]
    role: Literal["variables", "contents", "generator", "iterator", "cache", "counter"]
    """A "counter" does not return to an earlier value, and a "cache" is the size of an `lru_cache`."""
    is_users: bool
    """False for the inner state of a library's object, which may be a mere cache."""
    template: str = ".{}"
    """How one of its variables is shown in a path."""
    key: str = ""
    """The variable's name, if it is only one."""
    is_deep: bool = False
    """Whether it is a large container whose snapshot covers all that lies in its items."""
    before: Any = None


class StateFinder(Walker):
    """A walk that lists what to watch."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        super().__init__(digest=False, sample=_SMALL_ITEMS)
        self.watched: list[Watched] = []
        self._roots = roots
        self._edges: list[tuple[Any, Any, bool]] = []
        self._large: list[Watched] = []
        self._libraries: dict[int, tuple[dict[str, Any], Trail]] = {}
        """The attributes of each module and repeatable object of a library that was reached."""
        self.run(roots)
        self._watch_writes_to_libraries()
        self._watch_environment()
        self.watched += [large for large in self._large if self._must_compare(large)]

    def _watch_writes_to_libraries(self) -> None:
        """Enter what the user's code writes into, as in `session.headers[key] = ...` or `sys.last = row`."""
        if not self._libraries:
            return
        written = {name[1:] for name in self.effects.written if name[0] == "."}
        kept = {name for name in self._assigned_attributes if f".{name}" in self.effects.from_rows}
        for attributes, trail in list(self._libraries.values()):
            self.trail, self.owned, self.guessed = trail, False, True
            is_module = "__spec__" in attributes
            for name in kept if is_module else ():
                self.found_variable(attributes, name, ".{}")
            if not is_module and (edges := [(".{}", name, attributes[name]) for name in written & attributes.keys()]):
                self.refer(("written", id(attributes)), attributes, "attributes", edges.copy)
        self.run({})

    def _watch_environment(self) -> None:
        """To set a variable for a library is no state. To keep something of a row, or to read it back, is."""
        names = {name for trail, value, _ in self._edges if value is os.environ for name in names_of(trail)}
        if names or "environ" in self.findings.names:
            names |= {"environ", ".environ", "getenv", ".getenv"}
            is_kept = not self.effects.from_rows.isdisjoint(names)
            if is_kept or self.effects.fills_and_reads(names):
                trail = None, "os.environ", None
                self.watched.append(Watched(os.environ, trail, os.environ.copy, "variables", is_kept, "{}"))

    def watch_global_generators(self) -> None:
        """Watch those that the code draws from by name, unless it seeds them itself."""
        methods = (getattr(value, "__self__", None) for _, value, _ in self._edges if type(value) in _METHODS)
        owners, names = set(map(id, methods)), self.findings.names
        for home, name, drawn_by in _GLOBAL_GENERATORS if names.isdisjoint(("seed", "manual_seed")) else ():
            generator = namespace_of(sys.modules.get(home)).get(name)
            if generator is not None and (id(generator) in owners or not names.isdisjoint(drawn_by)):
                trail = None, f"of {home.removesuffix('.mtrand')}, which seed= would set for each row", None
                self.watched.append(Watched(generator, trail, functools.partial(_digest, generator), "generator", True))

    def origin_in(self, namespace: dict[str, Any]) -> Origin:
        if (origin := super().origin_in(namespace)) is not Origin.USER:
            self._libraries[id(namespace)] = namespace, self.trail
        return origin

    @functools.cached_property
    def effects(self) -> Effects:
        entries = [bound.function.__code__ for root in self._roots.values() if (bound := unwrap(root))]
        fixed = {name[1:] for trail, _, _ in self._edges for name in names_of(trail) if name[0] == "="}
        return Effects([fn.__code__ for fn in self.functions.values()], entries, fixed | {"rank"})

    @functools.cached_property
    def exposed(self) -> dict[int, int]:
        """The levels at which each object may change, by its id."""
        return self._levels(self.effects.exposed, ALL_LEVELS)

    @functools.cached_property
    def written(self) -> dict[int, int]:
        """The levels at which a statement writes into each object."""
        return self._levels(self.effects.written, 0)

    @functools.cached_property
    def _assigned_attributes(self) -> set[str]:
        return {name[1:] for name in self.effects.assigned if name[0] == "."}

    def _levels(self, by_name: dict[str, int], called: int) -> dict[int, int]:
        levels: dict[int, int] = {}
        at = {id(trail): value for trail, value, _ in self._edges}
        # The second round hands on what an object got from a second path to it.
        for trail, value, is_users in self._edges * 2:
            parent, template, _ = trail
            holder = at.get(id(parent))
            above, names = levels.get(id(holder), 0), names_of(trail)
            found = by_name.get("=self", 0) if isinstance(value, _CONTAINERS) and type(value) not in _CONTAINERS else 0
            for name in names:
                found |= by_name.get(name, 0) | (ALL_LEVELS if "*" in by_name else 0)
            if parent is None:
                found |= 0 if type(value) is dict else called
            elif not names:
                found |= above if template in ("", ".{}") else above >> 1
            elif above and not (is_users and self.is_named(trail)) and not _is_left_alone(holder):
                found |= called
            levels[id(value)] = levels.get(id(value), 0) | found
        return levels

    def is_named(self, trail: Trail) -> bool:
        """Rule out an attribute that the user's code never names: it belongs to a base class from a library."""
        while trail is not None and trail[1] in ("", "[{}]", "[{!r}]"):
            trail = trail[0]
        return trail is None or trail[1] != ".{}" or trail[2] in self.findings.names or trail[2] == "__self__"

    def reach(self, value: object) -> None:
        self._edges.append((self.trail, value, self.owned))

    def found_variable(self, holder: Any, name: str, template: str) -> None:
        def read() -> dict[str, object]:
            try:
                return {name: holder.cell_contents if type(holder) is CellType else holder[name]}
            except (KeyError, ValueError):
                return {}

        self.watched.append(
            Watched(holder, self.trail, read, "variables", self.owned and not self.guessed, template, name)
        )

    def found_function(self, fn: FunctionType) -> None:
        super().found_function(fn)
        self.findings.names.update(uses_of(fn.__code__).strings)  # `getattr` and `setattr` name attributes so.
        self._watch(fn, lambda: {**vars(fn), **(fn.__kwdefaults__ or {}), "__defaults__": fn.__defaults__}, "variables")

    def _watch(self, value: Any, read: Callable[[], Any], role: Any = "contents", *, is_large: bool = False) -> None:
        watched = Watched(value, self.trail, read, role, self.owned and not self.guessed)
        (self._large if is_large else self.watched).append(watched)

    def found_namespace(self, namespace: dict[str, Any]) -> None:
        def read() -> dict[str, object]:
            return {name: namespace[name] for name in own_globals(namespace) if type(namespace[name]) is not ModuleType}

        self.watched.append(Watched(namespace, self.trail, read, "variables", False, "global {!r}"))

    def _apply_rule(self, value: Any, depth: int) -> Sequence[Edge]:
        if len(self.seen) > _SMALL_OBJECTS:
            self.sample = 2
        try:
            edges = self._inspect(value)
        except Exception:
            self._watch(value, lambda: None)
            return ()
        return super()._apply_rule(value, depth) if edges is None else edges

    def _inspect(self, value: Any) -> Sequence[Edge] | None:
        """Watch an object. Return the edges to its parts, or None for those that its rule gives."""
        kind: Any = type(value)
        rule = rules.rule_for(kind)
        if issubclass(kind, type):
            if self.origin(value.__module__) is Origin.USER:
                self._watch(value, lambda: {k: v for k, v in vars(value).items() if k not in CLASS_NOISE}, "variables")
        elif rule is objects.stateless_rule or rule is objects.fingerprint_rule or value is sys.modules:
            return ()
        elif kind is CellType:
            self._watch(value, lambda: dict(zip(["cell_contents"], gc.get_referents(value), strict=False)), "variables")
        elif kind is FunctionType:
            if value.__closure__ and origin_in(value.__globals__) is not Origin.USER and not is_single_dispatch(value):
                read = functools.partial(gc.get_referents, *value.__closure__)
                self.watched.append(Watched(value, self.trail, read, "counter", False))
        elif issubclass(kind, enum.Enum | functools.partial):
            self._watch(value, lambda: _attributes(value) | getattr(value, "keywords", {}), "variables")
        elif issubclass(kind, _CONTAINERS):
            return self._container(value)
        elif rule is objects.resource_rule:
            self._watch(value, lambda: _position(value), "counter")
        elif rule is objects.cached_function_rule:
            return self._cached_function(value)
        elif rule is rules.tensor_rule:
            self._watch(value, lambda: [0 if value.is_inference() else value._version], "counter")
            self._watch(value, lambda: _digest(value), is_large=True)
        elif rule is rules.array_rule or rule is objects.buffer_rule:
            size = value.nbytes if hasattr(value, "nbytes") else len(value)
            self._watch(value, lambda: _digest(value), is_large=size > _SMALL_BYTES)
            if hasattr(kind, "tell"):
                self._watch(value, lambda: [value.tell()], "counter")
        elif rule in (rules.tokenizer_rule, rules.torch_module_rule) or _is_repeatable(kind):
            return self._repeatable(value)
        elif rule is objects.instance_rule or kind.__name__ in ("_local", "HASH") or _is_view(kind):
            return self._instance(value)
        return None

    def _container(self, container: Any) -> Sequence[Edge]:
        base = next(base for base in _CONTAINERS if issubclass(type(container), base))
        is_large = base.__len__(container) > (self.sample or 0)
        if is_large:
            self._watch(container, lambda: [base.__len__(container)])
        if is_large or base not in (tuple, frozenset):
            self._watch(container, lambda: _items(container, base), is_large=is_large)
        if type(container) is not base and type(container).__dictoffset__:
            self._watch(container, lambda: _attributes(container), "variables")
        edges = super()._apply_rule(container, 0)
        if not is_large or base.__len__(container) > _MOST_SCANNED_ITEMS:
            return edges
        # The first items stand for those of their own class. A table of settings may hold one generator at its end.
        items = list(base.values(container) if issubclass(base, dict) else base.__iter__(container))
        examples = dict(zip(map(type, items), items, strict=True))
        return [*edges, *(("an item", None, item) for item in examples.values())]

    def _cached_function(self, wrapper: Any) -> Sequence[Edge]:
        """What an `lru_cache` hands out is shared between calls, like a model that is loaded at its first use."""
        edges = objects.cached_function_rule(self, wrapper)
        if not edges:
            return ()
        self._watch(wrapper, lambda: [min(wrapper.cache_info().currsize, _SMALL_ITEMS).bit_length()], "cache")
        held = [part for part in gc.get_referents(wrapper) if part is not vars(wrapper)]
        results = [it for part in held[: 4 * _SMALL_ITEMS] for it in (part.values() if type(part) is dict else [part])]
        results = [it for it in results[: 4 * _SMALL_ITEMS] if type(it).__name__ not in ("_lru_list_elem", "type")]
        return [*edges, *(("{}()", getattr(wrapper, "__name__", ""), result) for result in results)]

    def _repeatable(self, value: Any) -> Sequence[Edge]:
        """Watch only the attributes that the user's code may change, once all of that code is known."""
        trail, names = self.trail, self.findings.names
        is_users = self.origin(type(value).__module__) is Origin.USER
        parts = _torch_parts(value) if _has_rule(value, rules.torch_module_rule) else {}

        def named() -> dict[str, object]:
            found = {}
            # A model has hundreds of modules, and most functions assign to none of them.
            if wanted := names if is_users else self._assigned_attributes:
                found = _attributes(value) | (_torch_parts(value) if parts else {})
                found = {name: found[name] for name in found.keys() & wanted if name != "_tokenizer"}
            if not names.isdisjoint(("add_tokens", "add_special_tokens")) and hasattr(value, "add_tokens"):
                found["add_tokens"] = len(value) if hasattr(value, "__len__") else value.get_vocab_size()
            return found

        def later() -> None:
            self.trail = trail
            self.watched.append(Watched(value, trail, named, "variables", True))
            if is_users:
                edges = [(".{}", name, it) for name, it in named().items()]
                self.refer(("named", id(value)), value, "attributes", lambda: edges)

        self.last.append(later)
        if type(value).__dictoffset__ and not is_users:
            self._libraries[id(value)] = namespace_of(value), trail
        return [("", None, type(value)), *((".{}", name, part) for name, part in parts.items())]

    def _instance(self, value: Any) -> Sequence[Edge] | None:
        kind: type = type(value)
        package, hidden = str(kind.__module__).partition(".")[0], _compiled_bases(kind)
        is_users = self.origin(kind.__module__) is Origin.USER
        if objects.is_process_wide(value) or _is_global_generator(value):
            return ()
        if any(base.__name__ in _GENERATORS for base in hidden):
            self._watch(value, lambda: _digest(value), "generator")
            return [("", None, kind)]
        if hasattr(kind, "__next__") and hidden:
            self._watch(value, lambda: _iterator_state(value), "iterator")
            return None
        if not is_users and package in objects.COSTLY_PACKAGES:
            self._watch(value, lambda: _digest(value), is_large=True)
            return ()
        if not all(_is_hashed_by_value(value, base) for base in hidden) or _is_view(kind):
            is_large = self.origin(kind.__module__) is Origin.INSTALLED or sys.getsizeof(value) > _SMALL_BYTES
            self._watch(value, lambda: _digest(value), is_large=is_large)
        if is_users or package not in (*objects.HOLDERS, "_thread"):
            self.owned = is_users
        if hidden and not is_users:
            return None
        self._watch(value, lambda: _attributes(value) | {"__class__": type(value)}, "variables")
        return [("", None, kind), *((".{}", name, part) for name, part in _attributes(value).items())]

    @functools.cached_property
    def _paths_to_changing_items(self) -> set[int]:
        """The ids of the paths that lead on to something that merely using can change."""
        found = set()
        for watched in self.watched:
            is_object = watched.role == "variables" and not isinstance(
                watched.value, type | FunctionType | dict | CellType
            )
            if watched.role in ("generator", "iterator") or (
                is_object and any(f".{name}" in self.effects.assigned for name in dir(watched.value))
            ):
                trail = watched.trail
                while trail is not None:
                    trail = trail[0]
                    found.add(id(trail))
        return found

    def _must_compare(self, large: Watched) -> bool:
        """Tell whether the code may change something large, and choose how to compare it."""
        value, levels = large.value, self.exposed.get(id(large.value), 0)
        if id(large.trail) in self._paths_to_changing_items:
            levels |= ALL_LEVELS << 1
        if not levels:
            return False
        if _has_rule(value, rules.tensor_rule):
            # torch counts each write, but for those that go around it.
            return value.is_inference() or not self.findings.names.isdisjoint(("data", "numpy"))
        if isinstance(value, _CONTAINERS):
            if len(value) > _MOST_ITEMS and levels & 1:
                large.read = lambda: None
            elif set(map(type, dict.values(value) if isinstance(value, dict) else value)) <= ATOMS:
                return bool(levels & 1) and not isinstance(value, tuple | frozenset)
            elif levels >> 1:
                large.is_deep = True
                large.read = lambda: _digest(value) if len(value) <= _MOST_NESTED_ITEMS else None
        return True


def _items(container: Any, base: Any) -> list[Any]:
    # The base's own methods are used, since a subclass's may compute, or count the access.
    return [*base.__iter__(container), *(base.values(container) if issubclass(base, dict) else ())]


def _attributes(value: Any) -> dict[str, Any]:
    """Return the attributes, with the slots, whatever the class would show to pickle."""
    state: Any = vars(value) if type(value).__name__ == "_local" else object.__getstate__(value)
    return {name: it for part in (state if type(state) is tuple else [state]) for name, it in (part or {}).items()}


def _digest(value: Any) -> list[str] | None:
    size = getattr(value, "nbytes", 0) if hasattr(type(value), "nbytes") else 0
    digest = walk({"value": value}, digest=True).digest if size <= _MOST_BYTES else None
    return None if digest is None else [digest]


def _iterator_state(iterator: Any) -> list[Any] | None:
    if hasattr(iterator, "__length_hint__") and type(iterator).__module__ == "builtins":
        return [iterator.__length_hint__()]
    return [repr(iterator)] if type(iterator).__name__ == "count" else _digest(iterator)


def _position(resource: Any) -> list[Any]:
    """What is written to a file or sent to a server is a side effect, but reading on from the last call is state."""
    try:
        return [
            resource.total_changes if hasattr(resource, "total_changes") else resource.readable() and resource.tell()
        ]
    except Exception as error:
        return [type(error).__name__]


@functools.lru_cache(maxsize=1024)
def _compiled_bases(kind: type) -> list[Any]:
    """Return the bases that keep state outside of attributes."""
    bases: list[Any] = type.mro(kind)[:-1]
    return [
        base
        for base in bases
        if base.__basicsize__ > base.__base__.__basicsize__
        and vars(base).keys().isdisjoint(("__slots__", "__weakref__"))
        and base is not SimpleNamespace
        and base.__name__ != "_local"
    ]


@functools.lru_cache(maxsize=1024)
def _is_repeatable(kind: type) -> bool:
    modules = [str(base.__module__) for base in type.mro(kind)]
    known = [module for module in modules if module in _REPEATABLE or module.partition(".")[0] in _REPEATABLE]
    # A script of the user's may be called datasets.py, and a `csv.reader` remembers its line.
    is_known = kind.__module__ == "typing" or any(origin_of(module) is not Origin.USER for module in known)
    return is_known and not hasattr(kind, "__next__") and not hasattr(kind, "qsize")


def _is_hashed_by_value(value: object, base: Any) -> bool:
    """What a compiled class hashes cannot change."""
    try:
        return base.__hash__ is not object.__hash__ and base.__hash__(value) is not None
    except TypeError:
        return False


def _is_view(kind: type) -> bool:
    """Tell whether only the rule of this class can see what an instance holds."""
    return kind.__name__ in ("ContextVar", "WeakKeyDictionary", "WeakValueDictionary", "WeakSet")


def _is_left_alone(holder: object) -> bool:
    """A call of a class leaves its attributes alone, and the tensors of a torch module count their own writes."""
    return isinstance(holder, type) or _has_rule(holder, rules.torch_module_rule)


def _has_rule(value: object, rule: object) -> bool:
    kind: type = type(value)
    return rules.rule_for(kind) is rule


def _torch_parts(module: Any) -> dict[str, Any]:
    state = vars(module)
    return {"training": module.training, **state["_modules"], **state["_parameters"], **state["_buffers"]}


def _is_global_generator(value: object) -> bool:
    """A worker seeds these from the system, and `seed=` sets them for each call."""
    return any(value is namespace_of(sys.modules.get(home)).get(name) for home, name, _ in _GLOBAL_GENERATORS)

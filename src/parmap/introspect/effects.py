"""What the user's code, taken together, may change, and which of its changes only load something once.

The state watch compares values. It asks here what a comparison cannot tell, or would take too long to: that a large
table is only read, and that a variable that was None now holds a model and not something of an earlier row.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from types import CodeType
from typing import Any

from parmap.introspect.flow import COMPARED, READERS, WRITING_METHODS, CallSite, Flow, Operand, Overlap, flows_of

# Levels are the bits of an int: bit 0 is an object, bit 1 its items and attributes, and so on.
ALL_LEVELS = -1
_LEVELS_TOLD_APART = 4
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setstate__")
_SELF = ("self@", "cls@")


def names_of(trail: Any) -> list[str]:
    """Return the names by which code reaches what lies at the end of a walk's path, in the terms of `flow.py`."""
    parent, template, key = trail
    if template.startswith(("global", "closure")):
        return [key, f".{key}"]
    if template == "argument {}":
        return ["="]
    is_keyword = template == "[{!r}]" and parent[0] is None and parent[2] in ("fn_kwargs", "gen_kwargs", "setup")
    if is_keyword or template.startswith(("default", "argument")):
        return [f"={key}", "=*"]
    return [template.format(key)] if template in (".{}", "{}()") and key != "__self__" else []


def _is_local(name: str) -> bool:
    return "@" in name


class Effects:
    """`codes` are the user's functions, `entries` those that are given rows, and `fixed` the keywords that are not."""

    def __init__(self, codes: Iterable[CodeType], entries: Collection[CodeType], fixed: Collection[str]) -> None:
        self._flows = [flow for code in codes for flow in flows_of(code)]
        self._entries, self._fixed = entries, fixed
        self._named: dict[str, list[Flow]] = defaultdict(list)
        self._calls = [(flow, call) for flow in self._flows for call in flow.calls]
        self._called = {call.name for _, call in self._calls}
        for flow in self._flows:
            for name in flow.names:
                self._named[name].append(flow)

    @cached_property
    def written(self) -> dict[str, int]:
        """The levels of each name that a statement writes into, other than while loading or constructing."""
        return self._spread(self._writes())

    def _writes(self) -> Iterator[tuple[Operand, int]]:
        for flow in self._flows:
            for at, target, _ in flow.fills:
                if (id(flow), at) not in self._loading[1] and not _constructs(flow, target.owner or target):
                    yield target, 1

    @cached_property
    def exposed(self) -> dict[str, int]:
        """The levels of each name that may change: they are written into, or given to code that we cannot read."""
        changes = list(self._writes())
        changes += [(value, ALL_LEVELS) for flow in self._flows for _, target, value in flow.fills if not target.name]
        for _, call in self._calls:
            if not _is_known(call):
                # A method of the user's is read too, but its `self` may be any object.
                changes.append((call.callee.owner or call.callee, ALL_LEVELS))
                changes.append((Operand(frozenset({Overlap(call.callee.name)})), ALL_LEVELS))
                changes += [(value, ALL_LEVELS) for value in call.arguments if call.name not in self._named]
        # We cannot tell who gets what a callback, a lambda or an operator's method returns.
        called = self._called | {name[1:] for flow in self._flows for _, name in flow.loads if name[0] == "."}
        called.add("forward")  # It returns tensors, which count their own writes.
        unnamed = [flow for flow in self._flows if flow.names.isdisjoint(called) and flow.code not in self._entries]
        return self._spread(changes + [(value, ALL_LEVELS) for flow in unnamed for _, value in flow.returns])

    @cached_property
    def assigned(self) -> set[str]:
        """The globals, captured variables and attributes that get a new value, other than to load or construct."""
        return {name for _, _, name in self._changes(fills=False)} - self.loaded_once.keys()

    @property
    def loaded_once(self) -> dict[str, bool]:
        """The names that change only in a block such as `if model is None: model = load()`, which sees no row.

        Each has True if some other function may read it before that block has run.
        """
        return self._loading[0]

    @cached_property
    def given_away(self) -> dict[str, int]:
        """The levels of each name that code which we cannot read gets as an argument, and so may look into."""
        calls = [call for _, call in self._calls if not _is_known(call) and call.name not in self._named]
        return self._spread((value, ALL_LEVELS) for call in calls for value in call.arguments)

    def fills_and_reads(self, names: set[str]) -> bool:
        """Tell whether the code writes into the object that has these names, and also uses it in another way."""
        fills = sum(target.name in names for flow in self._flows for _, target, _ in flow.fills)
        return 0 < fills < sum(name in names for flow in self._flows for _, name in flow.loads)

    @cached_property
    def _assignments(self) -> list[tuple[str, Operand]]:
        """Each name, with each value that it may get."""
        found = []
        for flow in self._flows:
            found += [(name, value) for _, name, value in flow.stores]
            found += [(target.name, value) for _, target, value in flow.fills if target.name]
            results = [f"{name}()" for name in flow.names] + [f".{name}" for name in flow.names - self._called]
            found += [(name, value) for name in results for _, value in flow.returns]  # A property is not called.
            for index, name in enumerate(flow.parameters):
                outside = {Overlap("=" + name.partition("@")[0]), Overlap("=")}
                found.append((name, Operand(frozenset(outside))))
                if index >= flow.code.co_argcount + flow.code.co_kwonlyargcount:  # `*args` or `**kwargs`
                    found.append((name, Operand(frozenset({Overlap("=*")})).a_holder()))
        for _, call in self._calls:
            for flow in self._named.get(call.name, ()):
                found += _bind(call, flow)
        return found

    def _spread(self, changes: Iterable[tuple[Operand, int]]) -> dict[str, int]:
        """Follow changes back to all the names that the changed values may have come from."""
        sources = defaultdict(list)
        for name, value in self._assignments:
            sources[name].append(value)
        levels: dict[str, int] = {}
        pending = list(changes)
        while pending:
            value, changed = pending.pop()
            for name, offset, start in value.shares:
                moved = changed >> start << start + offset
                moved |= ALL_LEVELS << _LEVELS_TOLD_APART if moved >> _LEVELS_TOLD_APART else 0
                if moved & ~levels.get(name, 0):
                    levels[name] = levels.get(name, 0) | moved
                    pending += [(source, levels[name]) for source in sources[name]]
        return levels

    @cached_property
    def from_rows(self) -> set[str]:
        """The names whose values may depend on the row."""
        names = {"locals"} | {
            name
            for flow in self._flows
            if flow.code in self._entries or flow.names.isdisjoint(self._called)
            for name in self._row_parameters(flow)
        }
        while new := {name for name, value in self._assignments if not names.isdisjoint(value.inputs)} - names:
            names |= new
        return names

    def _row_parameters(self, flow: Flow) -> list[str]:
        names = [name for name in flow.parameters if not name.startswith(_SELF)]
        first = names[:1] if flow.code in self._entries else []
        return first + [name for name in names if name.partition("@")[0] not in self._fixed]

    def _changes(self, *, fills: bool = True) -> Iterator[tuple[Flow, int, str]]:
        """Yield each instruction that changes something that outlives the call."""
        for flow in self._flows:
            stores = [(at, name, value.owner) for at, name, value in flow.stores]
            stores += [(at, target.name, target.owner) for at, target, _ in flow.fills if fills]
            for at, name, owner in stores:
                if name and not _is_local(name) and not (name[0] == "." and owner and _constructs(flow, owner)):
                    yield flow, at, name

    @cached_property
    def _loading(self) -> tuple[dict[str, bool], set[tuple[int, int]]]:
        """Return `loaded_once`, and the instructions that do the loading."""
        names: dict[str, bool] = {}
        loading: set[tuple[int, int]] = set()
        changes = list(self._changes())
        lasting = {name for _, _, name in changes}
        for flow in self._flows:
            for at, test in flow.branches:
                begins, tested = _whole_test(flow, at, test)
                if lasting.isdisjoint(tested) or COMPARED in tested or not self.from_rows.isdisjoint(tested):
                    continue
                block = _guarded_block(flow, at, begins)
                if not self._is_invisible(flow, begins, block, tested):
                    continue
                places = self._run_only_by(flow, block)
                inside = {name for home, index, name in changes if (id(home), index) in places}
                inside -= {name for home, index, name in changes if (id(home), index) not in places}
                inside -= self.from_rows
                early = {name: self._early_reads(name, flow, begins, places) for name in inside}
                found = {name: bool(reads) for name, reads in early.items() if not any(reads)}
                if not tested.isdisjoint(found):
                    names |= found
                    loading |= places
        return names, loading

    def _is_invisible(self, flow: Flow, begins: int, block: range, tested: frozenset[str]) -> bool:
        """Tell whether a call that runs the block does and returns all else as a call that skips it."""
        steps, whole = flow.steps, range(begins, block.stop)
        if not block or steps[block[-1]].name == "RAISE_VARARGS":
            return False
        if any(steps[at].jump_effect is not None and not begins <= steps[at].argument <= block.stop for at in block):
            return False  # It has an `else`, a `break` or a `continue`.
        if any(at in block and name in self.from_rows for at, name in flow.loads):
            return False
        if any(at in block for at, _ in flow.returns):
            results = {(it.name, repr(it.constant), bool(it.inputs and not it.name)) for _, it in flow.returns}
            if len(results) > 1 or results.pop()[2]:
                return False
        changed = [(at, name) for at, name, _ in flow.stores] + [(at, it.name) for at, it, _ in flow.fills]
        used_later = {name for at, name in flow.loads if at not in whole and _is_local(name)}
        # `model = self.model`, then `if model is None: model = self.model = load()`.
        kept = {it.begins for at, name, it in flow.stores if at in block and not _is_local(name)}
        copied = {it.name for at, name, it in flow.stores if at in block and not _is_local(name)}
        copied |= {name for at, name, it in flow.stores if at in block and it.begins in kept}
        return used_later & {name for at, name in changed if at in whole} <= tested & copied

    def _run_only_by(self, flow: Flow, block: range) -> set[tuple[int, int]]:
        """Return the instructions of a block, and of the functions that nothing else calls."""
        places = {(id(flow), at) for at in block}
        while True:
            inside = {call.name for home, call in self._calls if (id(home), call.at) in places}
            inside -= {call.name for home, call in self._calls if (id(home), call.at) not in places}
            callees = [it for name in inside for it in self._named.get(name, ()) if it is not flow]
            if not (new := {(id(it), at) for it in callees for at in range(len(it.steps))} - places):
                return places
            places |= new

    def _early_reads(self, name: str, loader: Flow, begins: int, places: set[tuple[int, int]]) -> list[bool]:
        """List the reads that may come before the loading. True marks one that could tell, whatever is loaded."""
        found = []
        for flow in self._flows:
            loaded = [begins] * (flow is loader) + [call.at for call in flow.calls if call.name in loader.names]
            for at in (at for at, read in flow.loads if read == name and (id(flow), at) not in places):
                if not any(_always_precedes(flow, point, at) for point in loaded):
                    tests = any(test.begins <= at < index for index, test in flow.branches)
                    following = {step.name for step in flow.steps[at + 1 : at + 3]}
                    found.append(flow is loader or tests or not following.isdisjoint(("IS_OP", "UNARY_NOT")))
        return found


def _is_known(call: CallSite) -> bool:
    return call.name in READERS or (call.name in WRITING_METHODS and call.callee.owner is not None)


def _constructs(flow: Flow, owner: Operand) -> bool:
    return flow.code.co_name in _CONSTRUCTORS and owner.name in flow.parameters[:1]


def _bind(call: CallSite, flow: Flow) -> Iterator[tuple[str, Operand]]:
    names = [name for index, name in enumerate(flow.parameters) if index or not name.startswith(_SELF)]
    positional = min(call.positional, flow.code.co_argcount - len(flow.parameters) + len(names))
    if names == flow.parameters and "." in flow.code.co_qualname.rpartition("<locals>.")[2]:
        positional = 0  # A method whose first parameter may be `self` under another name.
    yield from zip(names, call.arguments[:positional], strict=False)
    for value in call.arguments[positional:]:
        yield from ((name, given) for name in names[positional:] for given in (value, value.a_holder()))


def _whole_test(flow: Flow, at: int, test: Operand) -> tuple[int, frozenset[str]]:
    """Return where a test begins and what it reads, with the tests that `or` joins to it and a variable made for it."""
    begins, tested = test.begins, test.inputs
    for index, earlier in reversed(flow.branches):
        if index == begins - 1 and flow.steps[index].argument == at + 1:
            begins, tested = earlier.begins, tested | earlier.inputs
    for index, name, value in flow.stores:
        if index == begins - 1 and _is_local(name) and name in tested:
            return value.begins, tested | value.inputs
    return begins, tested


def _guarded_block(flow: Flow, at: int, begins: int) -> range:
    """Return the instructions that a branch runs or skips."""
    target = flow.steps[at].argument
    for index, _, value in flow.stores:
        if index >= target and value.begins == begins:  # `model = model or load()`
            return range(at + 1, index + 1)
    skipped = flow.steps[at + 1 : target]
    if skipped and skipped[-1].name == "RETURN_VALUE" and all(it.name.startswith("LOAD_") for it in skipped[:-1]):
        return range(at + 1, len(flow.steps))  # `if model is not None: return model`
    return range(at + 1, target)


def _always_precedes(flow: Flow, first: int, second: int) -> bool:
    jumps = (step.argument for step in flow.steps[:first] if step.jump_effect is not None)
    return first <= second and not any(first < target <= second for target in jumps)

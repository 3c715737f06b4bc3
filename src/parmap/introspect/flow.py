"""Follows values through one function's bytecode: what it loads, stores, calls and may write into.

Nothing is run. A value is known by the names that it came from: `x` is a global or captured variable, `.x` an
attribute of any object, `x@7` a local variable, `=x` an argument that is given from outside, `f()` what a function
of that name returns, and `*` anything at all. `effects.py` joins the flows of all the functions that a walk reached.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from inspect import CO_VARARGS, CO_VARKEYWORDS
from itertools import count, zip_longest
from types import CodeType
from typing import Any, NamedTuple

from parmap.introspect.bytecode import GLOBAL_LOADS, Instruction, blocks, instructions

COMPARED = "<"
"""An input of each value that came from a comparison other than with zero or None."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Functions and methods that change neither their object nor their arguments, by what their result shares with those.
_SHARE_NOTHING = _words("""
    len str int float bool repr format print hash id isinstance hasattr callable type range round abs sum any all bytes
    join split strip lower upper replace translate startswith endswith encode decode index count find dumps deepcopy
    sub search match findall tensor astype tolist item dot matmul einsum mean std norm argmax argmin argsort cumsum
    prod var flatten nonzero tobytes clone searchsorted bisect bisect_left bisect_right isin where stack concatenate
    take isdisjoint issubset issuperset predict predict_proba transform""")
_SHARE_ITEMS = _words("""
    list tuple set frozenset dict sorted reversed zip enumerate iter copy keys values items union intersection
    difference sample choices most_common""")
_PICK_AN_ITEM = _words("get min max choice asarray from_numpy reshape ravel view squeeze transpose to numpy detach")
READERS = _SHARE_NOTHING | _SHARE_ITEMS | _PICK_AN_ITEM
WRITING_METHODS = _words("""
    append appendleft extend extendleft insert add update setdefault pop popleft popitem remove discard clear sort
    reverse rotate subtract move_to_end fill put __setitem__ __delitem__""")
_WRITING_FUNCTIONS = _words("""
    next setattr delattr shuffle heappush heappop heapreplace heappushpop insort copyto at place putmask put_along_axis
    fill_diagonal nan_to_num""")
_WRITING_KEYWORDS = _words("out inplace overwrite_input")
# All their other functions leave their first argument alone, unless a keyword or a last underscore says otherwise.
_ARRAY_PACKAGES = _words("np numpy torch scipy math")
_FIND_ANYTHING = _words("globals locals vars eval exec getattr")
_GATHERING = _words("LIST_APPEND SET_ADD MAP_ADD LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE")
_LEAVING = _words("RETURN_VALUE RERAISE RAISE_VARARGS JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT")
_scopes = count()


class Overlap(NamedTuple):
    """What lies `n >= start` levels inside a value may be what lies `n + offset` levels inside the named thing."""

    name: str
    offset: int = 0
    start: int = 0


class Operand(NamedTuple):
    """What is known of one place on the stack."""

    shares: frozenset[Overlap] = frozenset()
    inputs: frozenset[str] = frozenset()
    """All the names that it was computed from."""
    begins: int = 1 << 30
    """The index of the first instruction of its expression."""
    name: str = ""
    """The variable or attribute that it was loaded from, if nothing was done to it since."""
    owner: "Operand | None" = None
    """The object whose attribute it is."""
    constant: Any = None

    def an_item(self) -> "Operand":
        return self._sharing(Overlap(name, offset + 1, max(start - 1, 0)) for name, offset, start in self.shares)

    def a_holder(self) -> "Operand":
        return self._sharing(Overlap(name, offset - 1, start + 1) for name, offset, start in self.shares)

    def a_copy(self) -> "Operand":
        return self.an_item().a_holder()

    def _sharing(self, shares: Iterable[Overlap]) -> "Operand":
        return Operand(frozenset(shares), self.inputs, self.begins)


_NULL = Operand(name="NULL")  # The slot that a call keeps for `self`.


def _either(values: Sequence[Operand], shares: Sequence[Operand] | None = None) -> Operand:
    """Return a value that is computed from these, and may be any of `shares`, by default the same ones."""
    return Operand(
        frozenset().union(*(value.shares for value in (values if shares is None else shares))),
        frozenset().union(*(value.inputs for value in values)),
        min((value.begins for value in values), default=_NULL.begins),
    )


def _named(name: str, at: int) -> Operand:
    return Operand(frozenset({Overlap(name)}), frozenset({name}), at, name)


def _first_name(value: Operand) -> str:
    """Return the `np` of `np.linalg.norm`."""
    return value.name if value.owner is None else _first_name(value.owner)


class CallSite(NamedTuple):
    at: int
    name: str
    callee: Operand
    arguments: list[Operand]
    positional: int
    """How many of the arguments are known to be given by position."""


@dataclass
class Flow:
    """What one code object does. Each `int` is the index of an instruction."""

    code: CodeType
    steps: tuple[Instruction, ...]
    names: set[str]
    """The names under which it can be called."""
    parameters: list[str]
    loads: list[tuple[int, str]] = field(default_factory=list)
    stores: list[tuple[int, str, Operand]] = field(default_factory=list)
    fills: list[tuple[int, Operand, Operand]] = field(default_factory=list)
    """Each write into an object, with that object and what is put in it."""
    calls: list[CallSite] = field(default_factory=list)
    branches: list[tuple[int, Operand]] = field(default_factory=list)
    returns: list[tuple[int, Operand]] = field(default_factory=list)


def flows_of(code: CodeType) -> list[Flow]:
    """Return the flow of a function's code, and of each code nested in it. The result is shared."""
    try:
        return _flows(code)
    except TypeError:  # Generated code can have a constant with no hash.
        return _flows.__wrapped__(code)


@lru_cache(maxsize=1024)
def _flows(code: CodeType) -> list[Flow]:
    scope = f"@{next(_scopes)}"
    return [_FlowReader(block, code.co_freevars, scope).read() for block in blocks(code)]


class _FlowReader:
    """Goes through the instructions once, with a stack of `Operand`. Only the top of the stack need be right."""

    def __init__(self, code: CodeType, captured: tuple[str, ...], scope: str) -> None:
        self._captured, self._scope = captured, scope
        self._stack: list[Operand] = []
        self._keywords: tuple[str, ...] = ()
        size = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)).bit_count()
        names = {code.co_name + scope if code.co_name.startswith("<") else code.co_name}
        if code.co_name == "__init__":
            names.update(code.co_qualname.split(".")[-2:])
        parameters = [name + scope for name in code.co_varnames[:size]]
        self._flow = Flow(code, instructions(code, whole_stack=True), names, parameters)

    def read(self) -> Flow:
        waiting: dict[int, list[list[Operand]]] = {}
        goes_on = True
        for at, step in enumerate(self._flow.steps):
            if stacks := waiting.pop(at, None):
                columns = zip_longest(*map(reversed, stacks + [self._stack] * goes_on), fillvalue=_NULL)
                self._stack = [it[0] if all(v is it[0] for v in it) else _either(it) for it in columns][::-1]
            if step.jump_effect is not None:
                after = self._stack[: len(self._stack) + step.jump_effect] + [Operand()] * step.jump_effect
                waiting.setdefault(step.argument, []).append(after)
            self._step(at, step)
            goes_on = step.name not in _LEAVING
        return self._flow

    def _pop(self, number: int) -> list[Operand]:
        return [self._stack.pop() if self._stack else Operand() for _ in range(number)][::-1]

    def _variable(self, step: Instruction) -> str:
        is_local = step.is_variable and not (step.argument in self._captured and "FAST" not in step.name)
        return str(step.argument) + self._scope * is_local

    def _step(self, at: int, step: Instruction) -> None:
        name, argument, effect, stack, flow = step.name, step.argument, step.effect, self._stack, self._flow
        if name in ("LOAD_ATTR", "LOAD_SUPER_ATTR"):
            taken = self._pop(3 if name == "LOAD_SUPER_ATTR" else 1)
            stack += [self._attribute(at, taken[-1], argument), *[_NULL] * (len(taken) + effect - 1)]
        elif name == "IMPORT_FROM":
            stack.append(self._attribute(at, Operand(), argument))
        elif name in GLOBAL_LOADS or (step.is_variable and name.startswith("LOAD")):
            self._pop("FROM_DICT" in name)
            flow.loads.append((at, self._variable(step)))
            stack += [*[_NULL] * (effect - 1), _named(self._variable(step), at)]
        elif name == "PUSH_NULL":
            stack.append(_NULL)
        elif name.startswith("LOAD_"):
            label = argument.co_name + self._scope if isinstance(argument, CodeType) else ""
            stack += [Operand(begins=at, name=label, constant=argument)] * effect
        elif name.startswith(("STORE_", "DELETE_")):
            self._store(at, step, self._pop(-effect))
        elif name == "KW_NAMES":
            self._keywords = argument
        elif name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            stack.append(self._call(at, step))
        elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            taken = self._pop(1 - effect)
            flow.calls.append(CallSite(at, "defaults", Operand(), taken[: ((argument or 0) & 3).bit_count()], 0))
            stack.append(taken[-1])
        elif name in ("COPY", "SWAP"):
            taken = self._pop(argument)
            stack += [*taken, taken[0]] if name == "COPY" else [taken[-1], *taken[1:-1], taken[0]]
        elif name in _GATHERING:
            added, (holder, *above) = _either(self._pop(-effect)), self._pop(argument)
            stack += [_either([holder, added.a_holder(), added.a_copy()]), *above]
        elif name == "FOR_ITER":
            stack.append(_either(stack[-1:]).an_item())
        elif name.startswith("UNPACK_"):
            stack += [self._pop(1)[0].an_item()] * (effect + 1)
        elif "JUMP_" in name and "_IF_" in name:
            flow.branches.append((at, self._pop(1)[0]))
        elif name in ("RETURN_VALUE", "YIELD_VALUE"):
            (value,) = self._pop(1)
            if flow.steps[at - 1].name != "SEND":  # An `await` yields too.
                flow.returns.append((at, value if name == "RETURN_VALUE" else value.a_holder()))
            stack += [Operand()] * (name == "YIELD_VALUE")
        elif name.startswith(("POP_", "END_FOR")) or name in _LEAVING:
            self._pop(-effect)
        elif effect > 0 and not name.startswith("BUILD_"):
            stack += [_either(stack[-1:])] * effect
        else:
            stack.append(self._result(at, step, self._pop(1 - effect)))

    def _attribute(self, at: int, owner: Operand, attribute: str) -> Operand:
        name = "*" if attribute in ("__dict__", "__globals__") else f".{attribute}"
        self._flow.loads.append((at, name))
        if attribute in ("__annotations__", "__doc__"):
            self._flow.calls.append(CallSite(at, attribute, Operand(), [owner], 0))  # As `inspect` would be asked.
        return _either([owner.an_item(), _named(name, at)])._replace(name=name, owner=owner)

    def _result(self, at: int, step: Instruction, operands: list[Operand]) -> Operand:
        name, shares = step.name, operands
        if name == "BINARY_SUBSCR":
            shares = [operands[0].an_item()]
        elif name == "BINARY_OP" and step.argument.endswith("="):
            self._flow.fills.append((at, operands[0], Operand(inputs=operands[1].inputs)))
            shares = [operands[0], operands[1].a_copy()]
        elif name == "BINARY_SLICE":
            shares = [operands[0].an_item(), operands[0].a_copy()]  # A slice of an array is a view.
        elif name == "BINARY_OP":
            shares = [value.a_copy() for value in operands] if step.argument in ("+", "|") else []
        elif name.startswith("BUILD_") and name != "BUILD_STRING":
            shares = [value.a_holder() for value in operands]
        elif name == "COMPARE_OP" and (operands[1].inputs or operands[1].constant):
            return _either([*operands, _named(COMPARED, at)], [])
        elif name == "CONTAINS_OP" and "*" in operands[1].inputs:  # `"model" in globals()`
            return _either([*operands, *(_named(f"{dot}{operands[0].constant}", at) for dot in ("", "."))], [])
        elif name.endswith("_OP") or name.startswith(("UNARY_", "FORMAT_", "BUILD_", "TO_BOOL")):
            shares = []
        return _either([*operands, Operand(begins=at)], shares)

    def _store(self, at: int, step: Instruction, operands: list[Operand]) -> None:
        value = operands.pop(0) if step.name.startswith("STORE_") else Operand()
        if step.name.endswith("_ATTR"):
            self._store_attribute(at, operands[0], step.argument, value)
        elif operands:
            self._flow.fills.append((at, operands[0], _either([value, *operands[1:]], [value.a_holder()])))
        else:
            self._flow.stores.append((at, self._variable(step), value))

    def _store_attribute(self, at: int, owner: Operand, attribute: str, value: Operand) -> None:
        self._flow.stores.append((at, f".{attribute}", value._replace(owner=owner)))
        self._flow.fills.append((at, owner._replace(name="", owner=owner), Operand()))

    def _call(self, at: int, step: Instruction) -> Operand:
        if step.name == "CALL_KW":
            self._keywords = self._pop(1)[0].constant
        keywords, self._keywords = self._keywords, ()
        is_starred = step.name == "CALL_FUNCTION_EX"
        taken = self._pop(1 - step.effect if is_starred else step.argument + 2)
        callee, *arguments = [value for value in taken if value is not _NULL] or [Operand()]
        arguments = [value.an_item() for value in arguments] if is_starred else arguments
        name = callee.name if callee.name.startswith("<") else callee.name.lstrip(".").partition("@")[0]
        attribute = arguments[1].constant if len(arguments) > 1 else None
        if name in ("getattr", "hasattr") and isinstance(attribute, str):
            found = self._attribute(at, arguments[0], attribute)
            return _either([found, callee, *arguments[2:]])._replace(name=found.name, owner=found.owner)
        if name == "setattr" and isinstance(attribute, str):
            self._store_attribute(at, arguments[0], attribute, arguments[-1])
            return Operand()
        flow, owner = self._flow, callee.owner or Operand()
        writes = name in _WRITING_FUNCTIONS or name in WRITING_METHODS or name.endswith("_")
        writes |= not _WRITING_KEYWORDS.isdisjoint(keywords)
        if _first_name(callee) in _ARRAY_PACKAGES and not (writes or name in READERS):
            flow.calls.append(CallSite(at, f"array function {name}", Operand(), arguments[1:], 0))
            return _either([callee, *arguments], [value.an_item() for value in arguments[:1]])
        flow.calls.append(CallSite(at, name, callee, arguments, 0 if is_starred else len(arguments) - len(keywords)))
        if name in WRITING_METHODS and callee.owner:
            flow.fills.append((at, owner, _either(arguments).a_holder()))
        given = dict(zip(keywords[::-1], arguments[::-1], strict=False))
        if name in _WRITING_FUNCTIONS or "out" in given:
            flow.fills.append((at, given.get("out") or _either(arguments[:1]), Operand()))
        # A `key=` function is called, and is no part of the result.
        shared = [value for value in arguments if value is not given.get("key")]
        shares = [_named("*" if name in _FIND_ANYTHING and not callee.owner else f"{name}()", at)]
        if name in _SHARE_ITEMS:
            copy = _either([owner, *shared]).a_copy()
            shares += [copy, copy.a_holder()]
        elif name in _PICK_AN_ITEM or name in WRITING_METHODS:
            shares += [_either([owner, *shared]).an_item(), *shared[:-1]]
        return _either([callee, *arguments, shares[0]], shares)

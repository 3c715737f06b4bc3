"""The one reader of bytecode: a function's instructions in a form that is the same on each Python, and its digest."""

import dis
import marshal
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import xxhash

# How a name is used: each chain of attributes read from it. The empty chain means the object itself.
Chains: TypeAlias = dict[tuple[str, ...], None]

GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_NO_EFFECT = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "RESUME", "PRECALL", "COPY_FREE_VARS", "MAKE_CELL"})
_STACK_ONLY = frozenset({"PUSH_NULL", "LOAD_CLOSURE"})
_SAME_AS = {
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "POP_JUMP_FORWARD_IF_FALSE": "POP_JUMP_IF_FALSE",
    "POP_JUMP_FORWARD_IF_TRUE": "POP_JUMP_IF_TRUE",
    "POP_JUMP_FORWARD_IF_NONE": "POP_JUMP_IF_NONE",
    "POP_JUMP_FORWARD_IF_NOT_NONE": "POP_JUMP_IF_NOT_NONE",
}
_COMMON_CONSTANTS = {repr(value): value for value in (None, True, False, "", -1)}
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_VARIABLES = frozenset(dis.haslocal + dis.hasfree)


class Instruction(NamedTuple):
    name: str
    argument: Any = None
    """A constant, a name, a count, an operator's symbol, or the index of the instruction to jump to."""
    is_variable: bool = False
    """The argument names a local or captured variable."""
    is_target: bool = False
    """A jump leads here."""
    effect: int = 0
    """How much it makes the stack grow."""
    jump_effect: int | None = None
    """The same if it jumps. None if it never does."""


class Bound(NamedTuple):
    """A Python function, with what its callable passes before the caller's own arguments."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def unwrap(function: object) -> Bound | None:
    """See through partials, methods and callable objects. Return None for a function that has no bytecode."""
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    # Not isinstance: a proxy, such as a decorator made with wrapt, claims the class of what it wraps.
    while type(function) is not FunctionType:
        if type(function) is partial:
            if any(type(argument).__name__ == "_PlaceholderType" for argument in function.args):
                return None
            arguments, keywords, function = function.args + arguments, function.keywords | keywords, function.func
        elif type(function) is MethodType:
            arguments, function = (function.__self__, *arguments), function.__func__
        elif type(call := _own_call(function)) is FunctionType:
            arguments, function = (function, *arguments), call
        else:
            return None
    return Bound(function, arguments, keywords)


def _own_call(function: object) -> object:
    return next((vars(cls)["__call__"] for cls in type(function).__mro__ if "__call__" in vars(cls)), None)


def instructions(code: CodeType, *, whole_stack: bool = False) -> tuple[Instruction, ...]:
    """Return the instructions, with fused ones taken apart, and without those that only serve the interpreter.

    With `whole_stack`, all that push something are kept, so that their effects add up.
    """
    left_out = _NO_EFFECT if whole_stack else _NO_EFFECT | _STACK_ONLY
    try:
        return _decode(code, left_out)
    except TypeError:  # Generated code can have a constant with no hash.
        return _decode.__wrapped__(code, left_out)


@lru_cache(maxsize=256)
def _decode(code: CodeType, left_out: frozenset[str]) -> tuple[Instruction, ...]:
    found: list[Instruction] = []
    index_at, jumps, targets = {}, [], set()
    for original in dis.get_instructions(code):
        index_at[original.offset] = len(found)
        if original.opcode in _JUMPS:
            jumps.append((len(found), dis.stack_effect(original.opcode, original.arg, jump=True)))
        if original.is_jump_target:
            targets.add(len(found))
        if original.opname not in left_out:
            found += _plain(code, original)
    for index, effect in jumps:
        found[index] = found[index]._replace(argument=index_at[found[index].argument], jump_effect=effect)
    return tuple(item._replace(is_target=True) if index in targets else item for index, item in enumerate(found))


def _plain(code: CodeType, original: dis.Instruction) -> Iterator[Instruction]:
    name, value = original.opname.replace("_BORROW", ""), original.argval
    name = _SAME_AS.get(name, name)
    is_variable = original.opcode in _VARIABLES or "FAST" in name
    if is_variable and isinstance(value, tuple):
        for half, variable in zip(name.split("_")[::2], value, strict=True):
            yield Instruction(f"{half}_FAST", variable, True, effect=1 if half == "LOAD" else -1)
        return
    if name == "RETURN_CONST":
        yield from (Instruction("LOAD_CONST", value, effect=1), Instruction("RETURN_VALUE", effect=-1))
        return
    if name == "LOAD_COMMON_CONSTANT" and original.argrepr in _COMMON_CONSTANTS:
        name, value = "LOAD_CONST", _COMMON_CONSTANTS[original.argrepr]
    elif name == "BINARY_OP":
        name, value = ("BINARY_SUBSCR", None) if original.argrepr == "[]" else (name, original.argrepr)
    elif name == "FORMAT_VALUE" and original.arg == 0:
        name, value = "FORMAT_SIMPLE", None
    elif name == "KW_NAMES":
        value = code.co_consts[original.arg or 0]
    # Python 3.11 counts the arguments for PRECALL, which is left out.
    effect = -1 - value if name == "CALL" else dis.stack_effect(original.opcode, original.arg, jump=False)
    yield Instruction(name, value, is_variable, effect=effect)


class Import(NamedTuple):
    """One name that an import statement binds."""

    module: str
    level: int
    member: str | None
    """The name after `from module import`."""
    binds_top: bool
    """`import a.b` binds `a`, while `import a.b as c` binds `a.b`."""
    variable: str | None
    """The local variable that receives it, or None if it goes where we do not follow it."""


@dataclass
class Uses:
    """The names that a code object and the code nested in it use."""

    globals: dict[str, Chains] = field(default_factory=dict)
    variables: dict[str, Chains] = field(default_factory=dict)
    imports: list[Import] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    strings: dict[str, None] = field(default_factory=dict)
    rebound: set[str] = field(default_factory=set)
    """The globals and captured variables that it assigns to."""


_uses: WeakKeyDictionary[CodeType, Uses] = WeakKeyDictionary()


def uses_of(code: CodeType) -> Uses:
    """Scan a code object. The result is shared, so do not change it."""
    uses = _uses.get(code)
    if uses is None:
        uses = Uses()
        for block in blocks(code):
            _scan(block, uses, code.co_freevars)
        _uses[code] = uses
    return uses


def code_digest(code: CodeType) -> bytes:
    """Hash a code object without its file's name and its line numbers."""
    hasher = xxhash.xxh3_128()
    for block in blocks(code):
        body: Any = block.co_code, [_constant(value) for value in block.co_consts]
        if "__firstlineno__" in block.co_names:
            # From Python 3.13 on, the body of a class stores its own line number.
            steps = [step for step in dis.get_instructions(block) if step.opname != "EXTENDED_ARG"]
            body = [
                (step.opname, _constant(step.argval))
                for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True)
                if following.argval != "__firstlineno__"
            ]
        signature = block.co_argcount, block.co_posonlyargcount, block.co_kwonlyargcount, block.co_flags
        names = block.co_name, block.co_names, block.co_varnames, block.co_freevars, block.co_cellvars
        hasher.update(marshal.dumps((body, signature, names, block.co_exceptiontable), 2))
    return hasher.digest()


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return ["code"]  # No constant is a list, and `blocks` yields the code itself.
    try:
        marshal.dumps(value, 2)  # type: ignore[arg-type]
    except ValueError:
        return [repr(value)]  # A slice, from Python 3.14 on.
    return value


def blocks(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object and all that are nested in it."""
    pending = [code]
    while pending:
        block = pending.pop()
        yield block
        pending.extend(value for value in block.co_consts if isinstance(value, CodeType))


def _scan(code: CodeType, uses: Uses, captured: tuple[str, ...]) -> None:
    uses.names.update(code.co_names)
    for value in code.co_consts:
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, str):
                uses.strings[item] = None
    steps = instructions(code)
    for at, step in enumerate(steps):
        if step.name in GLOBAL_LOADS:
            uses.globals.setdefault(step.argument, {})[_chain(steps, at)] = None
        elif step.is_variable and step.name.startswith("LOAD"):
            uses.variables.setdefault(step.argument, {})[_chain(steps, at)] = None
        elif step.name == "STORE_GLOBAL" or (step.name == "STORE_DEREF" and step.argument in captured):
            uses.rebound.add(step.argument)
        elif step.name == "IMPORT_NAME":
            uses.imports.extend(_imports(steps, at))


def _chain(steps: tuple[Instruction, ...], at: int) -> tuple[str, ...]:
    end = at + 1
    while steps[end].name == "LOAD_ATTR":
        end += 1
    return tuple(step.argument for step in steps[at + 1 : end])


def _imports(steps: tuple[Instruction, ...], at: int) -> Iterator[Import]:
    level, members, module = (step.argument for step in steps[at - 2 : at + 1])
    stores = (steps[i] for i in range(at + 1, len(steps)) if steps[i].name.startswith("STORE_"))
    binds_top = not members and steps[at + 1].name != "IMPORT_FROM"
    for member, store in zip(members or [None], stores, strict=False):
        yield Import(module, level, member, binds_top, store.argument if store.is_variable else None)

"""A function's bytecode, in a form that is the same on each Python."""

import dis
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

_NO_EFFECT = frozenset(
    {
        "EXTENDED_ARG",
        "NOP",
        "NOT_TAKEN",
        "RESUME",
        "PRECALL",
        "PUSH_NULL",
        "COPY_FREE_VARS",
        "MAKE_CELL",
        "LOAD_CLOSURE",
    }
)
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


def instructions(code: CodeType) -> tuple[Instruction, ...]:
    """Return the instructions, with fused ones taken apart, and without those that only serve the interpreter."""
    try:
        return _decode(code)
    except TypeError:  # Generated code can have a constant with no hash.
        return _decode.__wrapped__(code)


@lru_cache(maxsize=256)
def _decode(code: CodeType) -> tuple[Instruction, ...]:
    found: list[Instruction] = []
    index_at, jumps, targets = {}, [], set()
    for original in dis.get_instructions(code):
        index_at[original.offset] = len(found)
        if original.opcode in _JUMPS:
            jumps.append(len(found))
        if original.is_jump_target:
            targets.add(len(found))
        found += _plain(original)
    for index in jumps:
        found[index] = found[index]._replace(argument=index_at[found[index].argument])
    return tuple(item._replace(is_target=True) if index in targets else item for index, item in enumerate(found))


def _plain(original: dis.Instruction) -> Iterator[Instruction]:
    name, value = original.opname.replace("_BORROW", ""), original.argval
    name = _SAME_AS.get(name, name)
    if name in _NO_EFFECT:
        return
    if original.opcode in _VARIABLES or "FAST" in name:
        if isinstance(value, tuple):
            first, _, second = name.partition("FAST_")
            yield from (Instruction(first + "FAST", value[0], True), Instruction(second, value[1], True))
        else:
            yield Instruction(name, value, True)
    elif name == "RETURN_CONST":
        yield from (Instruction("LOAD_CONST", value), Instruction("RETURN_VALUE"))
    elif name == "LOAD_COMMON_CONSTANT" and original.argrepr in _COMMON_CONSTANTS:
        yield Instruction("LOAD_CONST", _COMMON_CONSTANTS[original.argrepr])
    elif name == "BINARY_OP":
        yield Instruction("BINARY_SUBSCR") if original.argrepr == "[]" else Instruction(name, original.argrepr)
    elif name == "FORMAT_VALUE" and original.arg == 0:
        yield Instruction("FORMAT_SIMPLE")
    else:
        yield Instruction(name, value)

"""Reads from a function's bytecode whether all it does with its row is to get and set columns by literal name.

Such a function cannot tell a whole row from a plain dict of just those columns, and nothing is faster than a dict.
Whatever is not recognised here gets the general view, so a new Python's bytecode costs speed and never a row.
"""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any

# Through these names, code can reach a local variable without loading it.
_PEEKING = frozenset({"locals", "vars", "eval", "exec", "query", "breakpoint", "set_trace", "_getframe", "f_locals"})
_NO_EFFECT = frozenset({"EXTENDED_ARG", "NOP", "PRECALL", "MAKE_CELL", "LOAD_CLOSURE"})
_VARIABLE_OPCODES = frozenset(dis.haslocal + dis.hasfree)


@dataclass
class Access:
    reads: set[str] = field(default_factory=set)
    writes: bool = False
    returns: bool = False
    returns_fresh: bool = field(default=False, compare=False)
    """All that it can return is a dict literal, a constant or the row: nothing that a later call could change."""


def row_access(function: object) -> Access | None:
    """Return what the function does with its first argument, or None if that may be anything."""
    position = 0
    while not isinstance(function, FunctionType):
        if type(function) is partial:
            position, function = position + len(function.args), function.func
        elif isinstance(function, MethodType):
            position, function = position + 1, function.__func__
        elif isinstance(call := _own_call(function), FunctionType):
            position, function = position + 1, call
        else:
            return None
    code = function.__code__
    if position >= code.co_argcount:
        return None
    name = code.co_varnames[position]
    access = Access(returns_fresh=_returns_fresh(code, name))
    return access if _scan(code, name, access, may_return=True) else None


def _returns_fresh(code: CodeType, row: str) -> bool:
    for before, instruction in pairwise(dis.get_instructions(code)):
        is_row = before.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and before.argval == row
        fresh = is_row or before.opname in ("BUILD_MAP", "BUILD_CONST_KEY_MAP", "LOAD_CONST")
        if instruction.opname == "RETURN_VALUE" and (instruction.is_jump_target or not fresh):
            return False
    return True


def _own_call(function: object) -> object:
    return next((vars(cls)["__call__"] for cls in type(function).__mro__ if "__call__" in vars(cls)), None)


def _steps(code: CodeType, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the instructions in a form that is the same on each Python."""
    shared = name in code.co_cellvars + code.co_freevars
    for instruction in dis.get_instructions(code):
        operation, value = instruction.opname.replace("_BORROW", ""), instruction.argval
        if operation in _NO_EFFECT:
            continue
        if instruction.opcode in _VARIABLE_OPCODES or "FAST" in operation:
            fused = isinstance(value, tuple)
            parts = operation.replace("FAST_", "FAST ").split() if fused else [operation]
            for part, variable in zip(parts, value if fused else [value], strict=False):
                # LOAD_FAST of a shared variable only hands its cell to inner code, which is scanned too.
                if variable != name or (shared and part == "LOAD_FAST"):
                    yield "other", None
                else:
                    yield "row" if part in ("LOAD_FAST", "LOAD_DEREF") else "unknown", None
        elif operation == "BINARY_SUBSCR" or (operation == "BINARY_OP" and instruction.argrepr == "[]"):
            yield "subscript", None
        elif operation in ("LOAD_METHOD", "LOAD_ATTR") and value == "get":
            yield "get", None
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            yield "text" if type(value) is str else "constant", value
        elif operation in ("CALL", "COPY"):
            yield f"{operation}{instruction.arg}", None
        else:
            yield operation, None


def _scan(code: CodeType, name: str, access: Access, *, may_return: bool) -> bool:
    if _PEEKING.intersection(code.co_names):
        return False
    steps = list(_steps(code, name))
    for index, (operation, _) in enumerate(steps):
        if operation == "unknown":
            return False
        if operation != "row":
            continue
        match steps[index + 1 : index + 5]:
            case [("text", key), ("subscript", _), *_]:
                access.reads.add(key)
            case [("get", _), ("text", key), ("CALL1", _), *_]:
                access.reads.add(key)
            case [("get", _), ("text", key), ("text" | "constant", _), ("CALL2", _)]:
                access.reads.add(key)
            case [("text", _), ("STORE_SUBSCR", _), *_]:
                access.writes = True
            case [("text", key), ("COPY2", _), ("COPY2", _), ("subscript", _)]:
                access.reads.add(key)
                access.writes = True
            case [("RETURN_VALUE", _), *_] if may_return:
                access.returns = True
            case _:
                return False
    inner = [value for value in code.co_consts if isinstance(value, CodeType) and name in value.co_freevars]
    return all(_scan(value, name, access, may_return=False) for value in inner)

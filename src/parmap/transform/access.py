"""Reads from a function's bytecode whether all it does with its row is to get and set columns by literal name.

Such a function cannot tell a whole row from a plain dict of just those columns, and nothing is faster than a dict.
Whatever is not recognised here gets the general view, so a new Python's bytecode costs speed and never a row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

from parmap.introspect.bytecode import instructions, unwrap

# Through these names, code can reach a local variable without loading it.
_PEEKING = frozenset({"locals", "vars", "eval", "exec", "query", "breakpoint", "set_trace", "_getframe", "f_locals"})


@dataclass
class Access:
    reads: set[str] = field(default_factory=set)
    writes: bool = False
    returns: bool = False
    returns_other: bool = field(default=True, compare=False)
    """It may return something that is neither the row nor a constant."""


def row_access(function: object) -> Access | None:
    """Return what the function does with its first argument, or None if that may be anything."""
    bound = unwrap(function)
    if bound is None or len(bound.arguments) >= bound.function.__code__.co_argcount:
        return None
    code = bound.function.__code__
    return _access(code, code.co_varnames[len(bound.arguments)])


@lru_cache(maxsize=64)
def _access(code: CodeType, name: str) -> Access | None:
    access = Access(returns_other=_returns_other(code, name))
    return access if _scan(code, name, access, may_return=True) else None


def _returns_other(code: CodeType, row: str) -> bool:
    for before, instruction in pairwise(instructions(code)):
        is_row = before.name in ("LOAD_FAST", "LOAD_DEREF") and before.argument == row
        is_known = is_row or before.name == "LOAD_CONST"
        if instruction.name == "RETURN_VALUE" and (instruction.is_target or not is_known):
            return True
    return False


def _steps(code: CodeType, row: str) -> Iterator[tuple[str, Any]]:
    """Yield each instruction as what it means for the row."""
    shared = row in code.co_cellvars + code.co_freevars
    for name, value, is_variable, *_ in instructions(code):
        if is_variable:
            # LOAD_FAST of a shared variable only hands its cell to inner code, which is scanned too.
            if value != row or (shared and name == "LOAD_FAST"):
                yield "other", None
            else:
                yield "row" if name in ("LOAD_FAST", "LOAD_DEREF") else "unknown", None
        elif name == "BINARY_SUBSCR":
            yield "subscript", None
        elif name == "LOAD_ATTR" and value == "get":
            yield "get", None
        elif name == "LOAD_CONST":
            yield "text" if type(value) is str else "constant", value
        elif name in ("CALL", "COPY"):
            yield f"{name}{value}", None
        else:
            yield name, None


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

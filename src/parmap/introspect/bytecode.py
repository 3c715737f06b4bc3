"""What a code object does, apart from where it stands in its file: its digest, and the names that it uses."""

import dis
import marshal
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import xxhash

# How a name is used: each chain of attributes read from it. The empty chain means the object itself.
Chains: TypeAlias = dict[tuple[str, ...], None]

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}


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


_uses: WeakKeyDictionary[CodeType, Uses] = WeakKeyDictionary()


def uses_of(code: CodeType) -> Uses:
    """Scan a code object. The result is shared, so do not change it."""
    uses = _uses.get(code)
    if uses is None:
        uses = Uses()
        for block in _blocks(code):
            _scan(block, uses)
        _uses[code] = uses
    return uses


def code_digest(code: CodeType) -> bytes:
    """Hash a code object without its file's name and its line numbers."""
    hasher = xxhash.xxh3_128()
    for block in _blocks(code):
        body: Any = block.co_code, [_constant(value) for value in block.co_consts]
        if "__firstlineno__" in block.co_names:
            # From Python 3.13 on, the body of a class stores its own line number.
            steps = _instructions(block)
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
        return ["code"]  # No constant is a list, and `_blocks` yields the code itself.
    try:
        marshal.dumps(value, 2)  # type: ignore[arg-type]
    except ValueError:
        return [repr(value)]  # A slice, from Python 3.14 on.
    return value


def _blocks(code: CodeType) -> Iterator[CodeType]:
    pending = [code]
    while pending:
        block = pending.pop()
        yield block
        pending.extend(value for value in block.co_consts if isinstance(value, CodeType))


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _scan(code: CodeType, uses: Uses) -> None:
    uses.names.update(code.co_names)
    for value in code.co_consts:
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, str):
                uses.strings[item] = None
    steps = _instructions(code)
    for at, step in enumerate(steps):
        operation = step.opname
        if operation in _GLOBAL_LOADS:
            uses.globals.setdefault(step.argval, {})[_chain(steps, at)] = None
        elif operation in _CELL_LOADS or "LOAD_FAST" in operation:
            name = step.argval
            if isinstance(name, tuple):  # Two instructions fused into one.
                first, name = name
                if operation.startswith("LOAD"):
                    uses.variables.setdefault(first, {})[()] = None
            uses.variables.setdefault(name, {})[_chain(steps, at)] = None
        elif operation == "IMPORT_NAME":
            uses.imports.extend(_imports(steps, at))


def _chain(steps: list[dis.Instruction], at: int) -> tuple[str, ...]:
    end = at + 1
    while steps[end].opname in _ATTRIBUTE_LOADS:
        end += 1
    return tuple(step.argval for step in steps[at + 1 : end])


def _imports(steps: list[dis.Instruction], at: int) -> Iterator[Import]:
    module, level, members = steps[at].argval, steps[at - 2].argval, steps[at - 1].argval
    stores = (steps[i] for i in range(at + 1, len(steps)) if steps[i].opname.startswith("STORE_"))
    binds_top = not members and steps[at + 1].opname != "IMPORT_FROM"
    for member, store in zip(members or [None], stores, strict=False):
        variable = store.argval[0] if isinstance(store.argval, tuple) else store.argval
        is_local = store.opname.startswith(("STORE_FAST", "STORE_DEREF"))
        yield Import(module, level, member, binds_top, variable if is_local else None)

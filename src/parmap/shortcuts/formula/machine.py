"""Runs a formula's instructions once for many rows.

All rows start on one path. Where they would go different ways, at a branch or a null, the path is parted and each
half goes on by itself. So each operation is applied to just the rows that Python would apply it to.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parmap.introspect.bytecode import Instruction
from parmap.shortcuts.formula import operations, texts
from parmap.shortcuts.formula.texts import Pieces
from parmap.shortcuts.formula.values import (
    ATOMS,
    MOST_CHARACTERS,
    Cells,
    Flags,
    Outside,
    PartingError,
    UnfitError,
    agreed,
    from_cells,
    is_text,
    is_vector,
    narrowed,
)

# Each path has a fixed cost, which must stay below that of calling the function for its rows.
_FEW_PATHS = 16
_ROWS_FOR_A_PATH = 128

ROW: Any = object()
"""The function's row."""
KEPT: Any = object()
"""In a dict that was filled from the row: the input's value, which was never read."""


@dataclass(eq=False)
class Method:
    name: str
    owner: Any


@dataclass(frozen=True)
class Input:
    """The rows, as the machine sees them."""

    count: int
    names: Collection[str]
    cells: Callable[[str], Cells]
    has_media: bool


@dataclass(eq=False)
class Path:
    """Some of the rows, at one instruction."""

    input: Input
    variables: dict[str, Any]
    positions: NDArray[np.int64] | None = None
    """Which of the input's rows these are, if not all."""
    at: int = 0
    stack: list[Any] = field(default_factory=list)
    read: dict[str, Any] = field(default_factory=dict)
    edits: dict[str, Any] = field(default_factory=dict)
    """The columns that were set in the row."""

    @property
    def count(self) -> int:
        return self.input.count if self.positions is None else len(self.positions)

    def part(self, flags: Flags) -> "Path":
        """Return the flagged rows. Two names for one dict or vector stay so."""
        copies: dict[int, Any] = {}

        def copy(value: Any) -> Any:
            if id(value) not in copies:
                if is_vector(value):
                    copies[id(value)] = narrowed(value, flags)
                elif type(value) is dict:
                    copies[id(value)] = {name: copy(part) for name, part in value.items()}
                elif type(value) is Method:
                    copies[id(value)] = Method(value.name, copy(value.owner))
                elif type(value) is Pieces:
                    copies[id(value)] = Pieces(value.method, list(map(copy, value.operands)))
            return copies.get(id(value), value)

        positions = np.flatnonzero(flags) if self.positions is None else self.positions.compress(flags)
        stack = list(map(copy, self.stack))
        return Path(self.input, copy(self.variables), positions, self.at, stack, copy(self.read), copy(self.edits))

    def column(self, name: str) -> Any:
        if name in self.edits:
            return self.edits[name]
        if name not in self.read:
            self.read[name] = from_cells(self.input.cells(name).at(self.positions))
        return self.read[name]

    def has(self, name: Any) -> bool:
        return _name(name) in self.edits or name in self.input.names

    def apply(self, count: int, operation: Callable[..., Any], *first: Any) -> None:
        """Replace operands by a result. They stay on the stack if the rows have to part."""
        start = len(self.stack) - count
        self.stack[start:] = [operation(*first, *self.stack[start:])]

    def jump(self, target: int, *, when: bool) -> None:
        self.at = target - 1 if when else self.at


def run(program: tuple[Instruction, ...], start: Path) -> Iterator[tuple[Path, Any]]:
    """Yield each path when it returns, with what it returns."""
    waiting, allowed = [start], _FEW_PATHS + start.count // _ROWS_FOR_A_PATH
    while waiting:
        path = waiting.pop()
        try:
            while (instruction := program[path.at]).name != "RETURN_VALUE":
                STEPS[instruction.name](path, instruction.argument)
                path.at += 1
                if path.stack and type(top := path.stack[-1]) is str and len(top) * path.count > MOST_CHARACTERS:
                    raise UnfitError
        except PartingError as parting:
            if (allowed := allowed - 1) == 0:
                raise UnfitError from None
            waiting += [path.part(~parting.flags), path.part(parting.flags)]
        else:
            yield path, path.stack[-1]


def _name(key: Any) -> str:
    if type(key) is not str:
        raise UnfitError
    return key


def _storable(value: Any) -> Any:
    """A dict within a dict is left to real calls."""
    if not (type(value) in ATOMS or is_vector(value)):
        raise UnfitError
    return value


def _item(path: Path, value: Any, key: Any) -> Any:
    if value is ROW:
        return path.column(_name(key))
    return _storable(value[_name(key)]) if type(value) is dict else operations.item(value, _as_slice(key))


def _as_slice(key: Any) -> Any:
    """A slice of constants is itself a constant from Python 3.14 on."""
    return _slice(key.value.start, key.value.stop, key.value.step) if _is_outside(key, slice) else key


def _is_outside(value: Any, kind: type) -> bool:
    return type(value) is Outside and type(value.value) is kind


def _slice(*bounds: Any) -> slice:
    if not ATOMS.issuperset(map(type, bounds)):
        raise UnfitError
    return slice(*bounds)


def _set_variable(path: Path, name: str) -> None:
    # Pieces are split anew at each use, which a variable invites.
    if type(path.stack[-1]) is Pieces:
        raise UnfitError
    path.variables[name] = path.stack.pop()


def _set_item(path: Path, _: None) -> None:
    key, target, value = path.stack.pop(), path.stack.pop(), path.stack.pop()
    if target is not ROW and type(target) is not dict:
        raise UnfitError
    (path.edits if target is ROW else target)[_name(key)] = _storable(value)


def _record(*pairs: Any) -> dict[str, Any]:
    return dict(zip(map(_name, pairs[::2]), map(_storable, pairs[1::2]), strict=True))


def _record_with_keys(*values: Any) -> dict[str, Any]:
    return dict(zip(map(_name, values[-1].value), map(_storable, values[:-1]), strict=True))


def _add_entry(path: Path, depth: int) -> None:
    entry = _record(path.stack.pop(-2), path.stack.pop())
    path.stack[-depth].update(entry)


def _update(path: Path, depth: int) -> None:
    other = path.stack.pop()
    if other is ROW and not path.input.has_media:
        other = dict.fromkeys(path.input.names, KEPT) | path.edits
    if type(other) is not dict:
        raise UnfitError
    path.stack[-depth].update(other)


def _attribute(name: str, owner: Any) -> Any:
    if owner is ROW or _is_outside(owner, dict) or is_text(owner):
        if name not in (texts.METHODS if is_text(owner) else ("get",)):
            raise UnfitError
        return Method(name, owner)
    if type(owner) is not Outside:
        raise UnfitError
    return operations.attribute(owner, name)


def _call(path: Path, function: Any, *arguments: Any) -> Any:
    if type(function) is not Method:
        known = [how for builtin, how in operations.BUILTINS.items() if builtin is getattr(function, "value", None)]
        return known[0](*arguments)
    if function.owner is ROW:
        name, default = arguments if len(arguments) == 2 else (*arguments, None)
        return path.column(_name(name)) if path.has(name) else default
    if type(function.owner) is not Outside:
        return texts.call(function.name, function.owner, *arguments)
    if not function.owner.is_plain or not arguments:
        raise UnfitError
    return operations.look_up(function.owner, dict.get, *arguments)


def _contains(path: Path, inverted: int, item: Any, container: Any) -> Any:
    found = path.has(item) if container is ROW else operations.contains(container, item)
    return operations.untrue(found) if inverted else found


def _is(inverted: int, left: Any, right: Any) -> Any:
    found = operations.same(left, right)
    return operations.untrue(found) if inverted else found


def _branch(test: Callable[[Any], Any], wanted: bool, *, keeps: bool = False) -> Callable[[Path, int], None]:
    def step(path: Path, target: int) -> None:
        taken = agreed(test(path.stack[-1])) == wanted
        if not (keeps and taken):
            path.stack.pop()
        path.jump(target, when=taken)

    return step


def _swap(path: Path, depth: int) -> None:
    stack = path.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


STEPS: dict[str, Callable[[Path, Any], object]] = {
    "LOAD_CONST": lambda path, value: path.stack.append(value),
    "LOAD_COLUMN": lambda path, name: path.stack.append(path.column(name)),
    "LOAD_FAST": lambda path, name: path.stack.append(path.variables[name]),
    "STORE_FAST": _set_variable,
    "POP_TOP": lambda path, _: path.stack.pop(),
    "COPY": lambda path, depth: path.stack.append(path.stack[-depth]),
    "SWAP": _swap,
    "LOAD_ATTR": lambda path, name: path.apply(1, _attribute, name),
    "CALL": lambda path, count: path.apply(count + 1, _call, path),
    "BINARY_SUBSCR": lambda path, _: path.apply(2, _item, path),
    "BINARY_SLICE": lambda path, _: path.apply(3, lambda value, *ends: operations.item(value, _slice(*ends))),
    "BUILD_SLICE": lambda path, count: path.apply(count, _slice),
    "STORE_SUBSCR": _set_item,
    "BUILD_MAP": lambda path, count: path.apply(2 * count, _record),
    "BUILD_CONST_KEY_MAP": lambda path, count: path.apply(count + 1, _record_with_keys),
    "MAP_ADD": _add_entry,
    "DICT_UPDATE": _update,
    "BINARY_OP": lambda path, symbol: path.apply(2, operations.binary, symbol),
    "COMPARE_OP": lambda path, symbol: path.apply(2, operations.compare, symbol),
    "CONTAINS_OP": lambda path, inverted: path.apply(2, _contains, path, inverted),
    "IS_OP": lambda path, inverted: path.apply(2, _is, inverted),
    "UNARY_NEGATIVE": lambda path, _: path.apply(1, operations.negative),
    "UNARY_NOT": lambda path, _: path.apply(1, operations.untrue),
    "TO_BOOL": lambda path, _: path.apply(1, operations.truth),
    "FORMAT_SIMPLE": lambda path, _: path.apply(1, operations.as_text),
    "BUILD_STRING": lambda path, count: path.apply(count, texts.join),
    "JUMP_FORWARD": lambda path, target: path.jump(target, when=True),
    "POP_JUMP_IF_TRUE": _branch(operations.truth, True),
    "POP_JUMP_IF_FALSE": _branch(operations.truth, False),
    "POP_JUMP_IF_NONE": _branch(lambda value: value is None, True),
    "POP_JUMP_IF_NOT_NONE": _branch(lambda value: value is None, False),
    "JUMP_IF_TRUE_OR_POP": _branch(operations.truth, True, keeps=True),
    "JUMP_IF_FALSE_OR_POP": _branch(operations.truth, False, keeps=True),
}

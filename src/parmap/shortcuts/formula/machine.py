"""Runs a formula's instructions once for many rows.

All rows start on one branch. Where they would go different ways, at a jump or a null, the branch is split and each
half goes on by itself. So each operation is applied to just the rows that Python would apply it to.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parmap.introspect.bytecode import Instruction
from parmap.shortcuts.formula import operations, texts
from parmap.shortcuts.formula.texts import SplitText
from parmap.shortcuts.formula.values import (
    ATOMS,
    MOST_CHARACTERS,
    ArrowVector,
    Captured,
    Flags,
    NeedsCallsError,
    SplitRowsError,
    agreed,
    from_cells,
    is_text,
    is_vector,
    narrowed,
)

# Each branch has a fixed cost, which must stay below that of calling the function for its rows.
_FEW_BRANCHES = 16
_ROWS_FOR_A_BRANCH = 128

ROW: Any = object()
"""The function's row."""
KEPT: Any = object()
"""In a dict that was filled from the row: the input's value, which was never read."""


@dataclass(eq=False)
class Method:
    name: str
    owner: Any


@dataclass(frozen=True)
class InputRows:
    """The rows, as the machine sees them."""

    count: int
    names: Collection[str]
    cells: Callable[[str], ArrowVector]
    has_media: bool


@dataclass(eq=False)
class Branch:
    """Some of the rows, at one instruction."""

    input: InputRows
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

    def part(self, flags: Flags) -> "Branch":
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
                elif type(value) is SplitText:
                    copies[id(value)] = SplitText(value.method, list(map(copy, value.operands)))
            return copies.get(id(value), value)

        positions = np.flatnonzero(flags) if self.positions is None else self.positions.compress(flags)
        stack = list(map(copy, self.stack))
        return Branch(self.input, copy(self.variables), positions, self.at, stack, copy(self.read), copy(self.edits))

    def column(self, name: str) -> Any:
        if name in self.edits:
            return self.edits[name]
        if name not in self.read:
            self.read[name] = from_cells(self.input.cells(name).at(self.positions))
        return self.read[name]

    def has(self, name: Any) -> bool:
        return _name(name) in self.edits or name in self.input.names

    def apply(self, count: int, operation: Callable[..., Any], *first: Any) -> None:
        """Replace operands by a result. They stay on the stack if the rows have to split."""
        start = len(self.stack) - count
        self.stack[start:] = [operation(*first, *self.stack[start:])]

    def jump(self, target: int, *, when: bool) -> None:
        self.at = target - 1 if when else self.at


def run(program: tuple[Instruction, ...], start: Branch) -> Iterator[tuple[Branch, Any]]:
    """Yield each branch when it returns, with what it returns."""
    waiting, allowed = [start], _FEW_BRANCHES + start.count // _ROWS_FOR_A_BRANCH
    while waiting:
        branch = waiting.pop()
        try:
            while (instruction := program[branch.at]).name != "RETURN_VALUE":
                STEPS[instruction.name](branch, instruction.argument)
                branch.at += 1
                if branch.stack and type(top := branch.stack[-1]) is str and len(top) * branch.count > MOST_CHARACTERS:
                    raise NeedsCallsError
        except SplitRowsError as split:
            if (allowed := allowed - 1) == 0:
                raise NeedsCallsError from None
            waiting += [branch.part(~split.flags), branch.part(split.flags)]
        else:
            yield branch, branch.stack[-1]


def _name(key: Any) -> str:
    if type(key) is not str:
        raise NeedsCallsError
    return key


def _storable(value: Any) -> Any:
    """A dict within a dict is left to real calls."""
    if not (type(value) in ATOMS or is_vector(value)):
        raise NeedsCallsError
    return value


def _item(branch: Branch, value: Any, key: Any) -> Any:
    if value is ROW:
        return branch.column(_name(key))
    return _storable(value[_name(key)]) if type(value) is dict else operations.item(value, _as_slice(key))


def _as_slice(key: Any) -> Any:
    """A slice of constants is itself a constant from Python 3.14 on."""
    return _slice(key.value.start, key.value.stop, key.value.step) if _is_captured(key, slice) else key


def _is_captured(value: Any, kind: type) -> bool:
    return type(value) is Captured and type(value.value) is kind


def _slice(*bounds: Any) -> slice:
    if not ATOMS.issuperset(map(type, bounds)):
        raise NeedsCallsError
    return slice(*bounds)


def _set_variable(branch: Branch, name: str) -> None:
    # The text is split anew at each use, which a variable invites.
    if type(branch.stack[-1]) is SplitText:
        raise NeedsCallsError
    branch.variables[name] = branch.stack.pop()


def _set_item(branch: Branch, _: None) -> None:
    key, target, value = branch.stack.pop(), branch.stack.pop(), branch.stack.pop()
    if target is not ROW and type(target) is not dict:
        raise NeedsCallsError
    (branch.edits if target is ROW else target)[_name(key)] = _storable(value)


def _record(*pairs: Any) -> dict[str, Any]:
    return dict(zip(map(_name, pairs[::2]), map(_storable, pairs[1::2]), strict=True))


def _record_with_keys(*values: Any) -> dict[str, Any]:
    return dict(zip(map(_name, values[-1].value), map(_storable, values[:-1]), strict=True))


def _add_entry(branch: Branch, depth: int) -> None:
    entry = _record(branch.stack.pop(-2), branch.stack.pop())
    branch.stack[-depth].update(entry)


def _update(branch: Branch, depth: int) -> None:
    other = branch.stack.pop()
    if other is ROW and not branch.input.has_media:
        other = dict.fromkeys(branch.input.names, KEPT) | branch.edits
    if type(other) is not dict:
        raise NeedsCallsError
    branch.stack[-depth].update(other)


def _attribute(name: str, owner: Any) -> Any:
    if owner is ROW or _is_captured(owner, dict) or is_text(owner):
        if name not in (texts.METHODS if is_text(owner) else ("get",)):
            raise NeedsCallsError
        return Method(name, owner)
    if type(owner) is not Captured:
        raise NeedsCallsError
    return operations.attribute(owner, name)


def _call(branch: Branch, function: Any, *arguments: Any) -> Any:
    if type(function) is not Method:
        known = [how for builtin, how in operations.BUILTINS.items() if builtin is getattr(function, "value", None)]
        return known[0](*arguments)
    if function.owner is ROW:
        name, default = arguments if len(arguments) == 2 else (*arguments, None)
        return branch.column(_name(name)) if branch.has(name) else default
    if type(function.owner) is not Captured:
        return texts.call(function.name, function.owner, *arguments)
    if not function.owner.is_plain or not arguments:
        raise NeedsCallsError
    return operations.look_up(function.owner, dict.get, *arguments)


def _contains(branch: Branch, inverted: int, item: Any, container: Any) -> Any:
    found = branch.has(item) if container is ROW else operations.contains(container, item)
    return operations.untrue(found) if inverted else found


def _is(inverted: int, left: Any, right: Any) -> Any:
    found = operations.same(left, right)
    return operations.untrue(found) if inverted else found


def _branch(test: Callable[[Any], Any], wanted: bool, *, keeps: bool = False) -> Callable[[Branch, int], None]:
    def step(branch: Branch, target: int) -> None:
        taken = agreed(test(branch.stack[-1])) == wanted
        if not (keeps and taken):
            branch.stack.pop()
        branch.jump(target, when=taken)

    return step


def _swap(branch: Branch, depth: int) -> None:
    stack = branch.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


STEPS: dict[str, Callable[[Branch, Any], object]] = {
    "LOAD_CONST": lambda branch, value: branch.stack.append(value),
    "LOAD_COLUMN": lambda branch, name: branch.stack.append(branch.column(name)),
    "LOAD_FAST": lambda branch, name: branch.stack.append(branch.variables[name]),
    "STORE_FAST": _set_variable,
    "POP_TOP": lambda branch, _: branch.stack.pop(),
    "COPY": lambda branch, depth: branch.stack.append(branch.stack[-depth]),
    "SWAP": _swap,
    "LOAD_ATTR": lambda branch, name: branch.apply(1, _attribute, name),
    "CALL": lambda branch, count: branch.apply(count + 1, _call, branch),
    "BINARY_SUBSCR": lambda branch, _: branch.apply(2, _item, branch),
    "BINARY_SLICE": lambda branch, _: branch.apply(3, lambda value, *ends: operations.item(value, _slice(*ends))),
    "BUILD_SLICE": lambda branch, count: branch.apply(count, _slice),
    "STORE_SUBSCR": _set_item,
    "BUILD_MAP": lambda branch, count: branch.apply(2 * count, _record),
    "BUILD_CONST_KEY_MAP": lambda branch, count: branch.apply(count + 1, _record_with_keys),
    "MAP_ADD": _add_entry,
    "DICT_UPDATE": _update,
    "BINARY_OP": lambda branch, symbol: branch.apply(2, operations.binary, symbol),
    "COMPARE_OP": lambda branch, symbol: branch.apply(2, operations.compare, symbol),
    "CONTAINS_OP": lambda branch, inverted: branch.apply(2, _contains, branch, inverted),
    "IS_OP": lambda branch, inverted: branch.apply(2, _is, inverted),
    "UNARY_NEGATIVE": lambda branch, _: branch.apply(1, operations.negative),
    "UNARY_NOT": lambda branch, _: branch.apply(1, operations.untrue),
    "TO_BOOL": lambda branch, _: branch.apply(1, operations.truth),
    "FORMAT_SIMPLE": lambda branch, _: branch.apply(1, operations.as_text),
    "BUILD_STRING": lambda branch, count: branch.apply(count, texts.join),
    "JUMP_FORWARD": lambda branch, target: branch.jump(target, when=True),
    "POP_JUMP_IF_TRUE": _branch(operations.truth, True),
    "POP_JUMP_IF_FALSE": _branch(operations.truth, False),
    "POP_JUMP_IF_NONE": _branch(lambda value: value is None, True),
    "POP_JUMP_IF_NOT_NONE": _branch(lambda value: value is None, False),
    "JUMP_IF_TRUE_OR_POP": _branch(operations.truth, True, keeps=True),
    "JUMP_IF_FALSE_OR_POP": _branch(operations.truth, False, keeps=True),
}

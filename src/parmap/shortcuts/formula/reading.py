"""Decides whether a map's function is a formula, and binds all its names but those of the row."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

from parmap.introspect.bytecode import Bound, Instruction, instructions, unwrap
from parmap.introspect.plain import is_plain
from parmap.shortcuts.formula.machine import ROW, STEPS
from parmap.shortcuts.formula.numbers import ARITHMETIC
from parmap.shortcuts.formula.operations import BUILTINS, attribute
from parmap.shortcuts.formula.values import Captured, NeedsCallsError, captured
from parmap.transform.spec import Spec

# A later Python may give a known instruction another meaning.
_NEWEST_PYTHON = (3, 15)
_NOT_PLAIN = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


@dataclass(frozen=True)
class Formula:
    program: tuple[Instruction, ...]
    variables: dict[str, Any]
    """The parameters that are the same for all rows."""
    index: str | None
    """The parameter that takes each row's position."""
    columns: frozenset[str]
    """Every name that it may ask the row for by a literal."""

    def reaches_only_data(self) -> bool:
        """Tell whether a real call, too, could run no code but that of Python's own types."""
        values = list(self.variables.values())
        held: Any = None
        try:
            for step in self.program:
                if step.name == "LOAD_ATTR" and not _is_data(held):
                    held = attribute(held, step.argument)
                else:
                    values.append(held)
                    held = step.argument if step.name == "LOAD_CONST" else None
        except (NeedsCallsError, AttributeError):
            return False
        return all(map(_is_data, values))


def _is_data(value: Any) -> bool:
    return type(value) is not Captured or is_plain(value.value) or any(value.value is it for it in BUILTINS)


def read_formula(spec: Spec) -> Formula | None:
    """Return the formula, or None if the function has to be called."""
    if spec.batched or spec.with_rank or spec.setup is not None:
        return None
    if sys.version_info[:2] > _NEWEST_PYTHON or _is_debugged() or (bound := unwrap(spec.function)) is None:
        return None
    code = bound.function.__code__
    if code.co_flags & _NOT_PLAIN or code.co_exceptiontable or code.co_cellvars:
        return None
    try:
        names: dict[str, Any] = {}
        body = [_bind(instruction, bound.function, names) for instruction in instructions(code)]
        return _with_parameters(body, bound, spec)
    except (NeedsCallsError, KeyError, ValueError):  # The function's own calls report a missing name or parameter.
        return None


def _is_debugged() -> bool:
    """A breakpoint in the function must be reached."""
    monitoring = getattr(sys, "monitoring", None)
    return sys.gettrace() is not None or bool(monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID))


def _bind(instruction: Instruction, function: Any, names: dict[str, Any]) -> Instruction:
    name, argument = instruction.name, instruction.argument
    if name == "LOAD_CONST":
        return Instruction(name, captured(argument))
    if name in ("LOAD_GLOBAL", "LOAD_DEREF"):
        if argument not in names:
            value = _look_up(function, argument, is_global=name == "LOAD_GLOBAL")
            if callable(value) and not any(value is builtin for builtin in BUILTINS):
                raise NeedsCallsError
            names[argument] = captured(value)
        return Instruction("LOAD_CONST", names[argument])
    if name == "BINARY_OP":
        # Numbers and texts cannot change, so `+=` is `+`.
        if (symbol := argument.removesuffix("=")) not in ARITHMETIC:
            raise NeedsCallsError
        return Instruction(name, symbol)
    if name not in STEPS and name != "RETURN_VALUE":
        raise NeedsCallsError
    return instruction


def _look_up(function: Any, name: str, *, is_global: bool) -> Any:
    if not is_global:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    if type(function.__globals__) is not dict or type(function.__builtins__) is not dict:
        raise NeedsCallsError
    return function.__globals__[name] if name in function.__globals__ else function.__builtins__[name]


def _with_parameters(body: list[Instruction], bound: Bound, spec: Spec) -> Formula:
    function: Any = bound.function
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    keywords = bound.keywords | dict(spec.fn_kwargs)
    first = len(bound.arguments)
    inputs = 1 if spec.input_columns is None else len(spec.input_columns)
    given = first + inputs + spec.with_indices
    if given > len(positional) or not keywords.keys() <= {*parameters[max(given, code.co_posonlyargcount) :]}:
        raise NeedsCallsError
    values = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    values |= (function.__kwdefaults__ or {}) | keywords | dict(zip(positional, bound.arguments, strict=False))
    variables = {name: captured(values[name]) for name in (*parameters[:first], *parameters[given:])}
    literals = {step.argument for step in body if step.name == "LOAD_CONST" and type(step.argument) is str}
    head: list[Instruction] = []
    if spec.input_columns is None:
        variables[positional[first]] = ROW
    for parameter, column in zip(positional[first:], spec.input_columns or (), strict=False):
        head += [Instruction("LOAD_COLUMN", column), Instruction("STORE_FAST", parameter)]
    moved = [step._replace(argument=step.argument + len(head)) if "JUMP" in step.name else step for step in body]
    index = positional[given - 1] if spec.with_indices else None
    return Formula((*head, *moved), variables, index, frozenset(literals).union(spec.input_columns or ()))

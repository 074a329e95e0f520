"""Abstract JavaScript values, and the operators and conversions on them."""

import math
import operator
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum

from evalfleet.graders.files.syntax_tree import Node

Calls = frozenset[tuple[Node, Node]]
"""The functions being evaluated, each paired with the call that binds its parameters."""
NO_CALLS: Calls = frozenset()
_MAX_TEXT_LENGTH = 300
ENVIRONMENT = ("process.env", "Deno.env", "Bun.env", "import.meta.env", "process:env")


class Keyword(Enum):
    TRUE = "true"
    FALSE = "false"
    NULL = "null"
    UNDEFINED = "undefined"


@dataclass(frozen=True)
class Unknown:
    text: str
    """Identical for identical expressions. A package export is `package:name`."""
    is_external: bool = False
    """Whether it comes from the environment or an external caller, so that the project's default applies."""


@dataclass(frozen=True)
class Literal:
    """An object, array, enum, function or file of the project."""

    node: Node
    calls: Calls = frozenset()


Value = float | str | Keyword | Unknown | Literal
Values = frozenset[Value]
UNDEFINED: Values = frozenset([Keyword.UNDEFINED])


def push_call(calls: Calls, function: Node, call: Node) -> Calls:
    return frozenset(pair for pair in calls if pair[0] is not function) | {(function, call)}


def make_unknown(text: str, *sources: Value) -> Unknown:
    if len(text) > _MAX_TEXT_LENGTH:
        text = f"{text[:100]}...{zlib.crc32(text.encode()):x}"
    origins = [source.is_external for source in sources if isinstance(source, Unknown)]
    return Unknown(text, text.startswith(ENVIRONMENT) or (bool(origins) and all(origins)))


def make_opaque(node: Node) -> Unknown:
    return make_unknown(f"({' '.join(node.text.split())})")


def to_string(value: Value) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, Literal):
        return value.node.excerpt
    return value if isinstance(value, str) else value.value if isinstance(value, Keyword) else value.text


def to_boolean(value: Value) -> bool | None:
    if isinstance(value, Unknown):
        return None
    return value is Keyword.TRUE if isinstance(value, Keyword) else bool(value) and value == value


def to_booleans(values: Iterable[Value]) -> set[bool]:
    outcomes = set(map(to_boolean, values))
    return {True, False} if None in outcomes or not outcomes else set(map(bool, outcomes))


def to_number(value: Value) -> float | None:
    if isinstance(value, str):
        for convert in (float, lambda text: float(int(text, 0))):
            with suppress(ValueError, OverflowError):
                return convert(value or "0")
        return math.nan
    if isinstance(value, Keyword):
        return {Keyword.TRUE: 1.0, Keyword.UNDEFINED: math.nan}.get(value, 0.0)
    return value if isinstance(value, float) else None


def _to_int32(value: float) -> int:
    return (int(value) + 2**31) % 2**32 - 2**31


_ARITHMETIC: dict[str, Callable[..., float | bool]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: left / right if right else left * math.inf,
    "%": math.fmod,
    "**": math.pow,
    "<<": lambda left, right: _to_int32(_to_int32(left) << (int(right) % 32)),
    ">>": lambda left, right: _to_int32(left) >> (int(right) % 32),
    "|": lambda left, right: _to_int32(left) | _to_int32(right),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "Number": float,
    "parseFloat": float,
    "parseInt": lambda value, base=10: math.trunc(value) if base == 10 else int(f"{value:.0f}", int(base)),
    "Math.pow": math.pow,
    "Math.min": lambda *values: min(values),
    "Math.max": lambda *values: max(values),
    "Math.abs": abs,
    "Math.floor": math.floor,
    "Math.ceil": math.ceil,
    "Math.trunc": math.trunc,
    "Math.round": lambda value: math.floor(value + 0.5),
}
CONSTANTS: dict[str, Value] = {
    "Infinity": math.inf,
    "NaN": math.nan,
    "Number.POSITIVE_INFINITY": math.inf,
    "Number.MAX_VALUE": math.inf,
    "Number.MAX_SAFE_INTEGER": float(2**53 - 1),
}


def from_boolean(condition: object) -> Keyword:
    return Keyword.TRUE if condition else Keyword.FALSE


def apply_operator(name: str, *operands: Value) -> Value:
    """Apply `name`, an operator or a function that the project does not define, to `operands`."""
    name = name.replace("Number.parse", "parse")
    known = [operand for operand in operands if not isinstance(operand, Unknown | Literal)]
    numbers = list(map(to_number, known))
    if name == "Math.min" and numbers:  # a known upper bound holds regardless of the unknown operands
        operands = tuple(known)
    if len(known) == len(operands):
        if name in ("===", "!==", "==", "!="):
            left, right = known
            nullish = {left, right} <= {Keyword.NULL, Keyword.UNDEFINED}
            return from_boolean((left == right or (nullish and len(name) == 2)) == name.startswith("="))
        if name == "Boolean" and known:
            return from_boolean(to_boolean(known[0]))
        if name == "String" or (name == "+" and any(isinstance(operand, str) for operand in known)):
            text = "".join(map(to_string, known))
            return text if len(text) <= _MAX_TEXT_LENGTH else make_unknown(text)
        if name in _ARITHMETIC:
            with suppress(ArithmeticError, ValueError, TypeError):
                result = _ARITHMETIC[name](*numbers)
                return from_boolean(result) if isinstance(result, bool) else float(result)
    # The result of an unknown function is not external, even if its operands are.
    sources = operands if name in _ARITHMETIC else ()
    return make_unknown(f"{name}({', '.join(map(to_string, operands))})", *sources)

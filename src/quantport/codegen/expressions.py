"""Prints the IR's scalar expressions as C."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantport import ir
from quantport.codegen.integers import Integer, rescaled, within
from quantport.codegen.syntax import ctype, number

Value = Integer | str  # a float is just its text


class Printer:
    """Prints one expression, as often as a kernel needs it."""

    def __init__(self, body: ir.Expr) -> None:
        self.body = body
        self.order = body.walk()
        self.uses = Counter(arg for expr in self.order for arg in expr.args)
        reads = [expr for expr in self.order if isinstance(expr.detail, np.ndarray)]
        names: dict[tuple[np.dtype, bytes], str] = {}
        self.tables = {
            expr: names.setdefault((expr.dtype, expr.detail.tobytes()), f"table{len(names)}")
            for expr in reads
        }

    @property
    def constants(self) -> dict[str, np.ndarray]:
        return {name: expr.detail for expr, name in self.tables.items()}

    def print(self, operands: Sequence[object]) -> tuple[str, str]:
        """Statements, and the result in terms of what they declare."""
        values: dict[ir.Expr, Value] = {}
        statements: list[str] = []
        for expr in self.order:
            args = [values[arg] for arg in expr.args]
            if expr.kind == "operand":
                value = _whole(str(operands[expr.detail]), expr.dtype)
            elif expr in self.tables:
                value = _TABLES[expr.kind](self.tables[expr], expr.detail, *args)
            else:
                value = (_FLOATS if expr.dtype == ir.FLOAT32 else _INTEGERS)[expr.kind](expr, *args)
            text = value if isinstance(value, str) else value.text
            if text and (self.uses[expr] > 1 or (len(text) > _LONGEST and expr is not self.body)):
                name = f"v{len(statements)}"
                kind = "float" if isinstance(value, str) else "int32_t"
                statements.append(f"const {kind} {name} = {text};\n")
                value = name if isinstance(value, str) else replace(value, text=name)
            values[expr] = value
        cast = f"({ctype(self.body.dtype)})" if self.body.dtype.itemsize < 4 else ""
        return "".join(statements), f"{cast}{values[self.body]}"


_LONGEST = 40  # a longer text gets a name


def _whole(text: str, dtype: np.dtype) -> Value:
    return text if dtype == ir.FLOAT32 else Integer(text, *ir.limits(dtype))


def _add(_: ir.Expr, a: Integer, b: Integer) -> Integer:
    if (total := a + b).fits:
        return total
    return within(f"({a} + {b})", *total.range)


def _sub(_: ir.Expr, a: Integer, b: Integer) -> Integer:
    if (difference := a + b * -1).fits and not b.text:
        return difference
    return within(f"({a} - {b})", *difference.range)


def _mul(_: ir.Expr, a: Integer, b: Integer) -> Integer:
    for x, factor in (a, b), (b, a):
        if not factor.text and (product := x * factor.offset).fits:
            return product
    return within(f"({a} * {b})", *_products(a, b))


def _products(a: Integer, b: Integer) -> list[int]:
    return [x * y for x in a.range for y in b.range]


def _shift_left(_: ir.Expr, a: Integer, b: Integer) -> Integer:
    if not b.text and b.offset < 31 and (product := a * (1 << b.offset)).fits:
        return product
    return Integer(f"(int32_t)((uint32_t){a} << {b})")


def _shift_right(_: ir.Expr, a: Integer, b: Integer) -> Integer:
    return within(f"({a} >> {b})", 0, *a.range) if b.text else a >> b.offset


def _round_shift(_: ir.Expr, a: Integer, b: Integer) -> Integer:
    if not b.text and (total := a + Integer.constant(1 << b.offset >> 1)).fits:
        return total >> b.offset
    return within(f"qp_round_shift({a}, {b})", 0, *a.range)


def _mul_shift(expr: ir.Expr, a: Integer, b: Integer) -> Integer:
    shift = expr.detail
    ends = ((product + (1 << shift >> 1)) >> shift for product in _products(a, b))
    return within(f"qp_mul_shift({a}, {b}, {shift})", *ends)


def _extreme(function: str, pick: Callable[[int, int], int]) -> Callable[..., Integer]:
    return lambda _, a, b: Integer(f"{function}({a}, {b})", *map(pick, a.range, b.range))


def _cast(expr: ir.Expr, x: Value) -> Value:
    return _whole(f"qp_round({x})", expr.dtype) if isinstance(x, str) else x


def _rescale(expr: ir.Expr, x: Integer) -> Integer:
    zero_point, rescale = expr.detail
    centred = _sub(expr, x, Integer.constant(zero_point))
    return rescaled(centred, int(rescale.multiplier), int(rescale.shift), rescale)


def _lookup(name: str, table: np.ndarray, x: Integer) -> Value:
    text = f"{name}[{x + Integer.constant(128)}]"
    return text if table.dtype == ir.FLOAT32 else Integer(text, int(table.min()), int(table.max()))


def _interpolate(name: str, table: np.ndarray, x: Integer) -> Integer:
    return Integer(f"qp_interpolate({name}, {x})", int(table.min()) << 7, int(table.max()) << 7)


def _spelt(pattern: str) -> Callable[..., str]:
    return lambda _, *args: pattern.format(*args)


_TABLES: dict[str, Callable[..., Value]] = {"lookup": _lookup, "interpolate": _interpolate}

# By the type of the result.
_INTEGERS: dict[str, Callable[..., Any]] = {
    "literal": lambda expr: Integer.constant(expr.detail),
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "minimum": _extreme("qp_min", min),
    "maximum": _extreme("qp_max", max),
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "round_shift": _round_shift,
    "mul_shift": _mul_shift,
    "leading_zeros": lambda _, x: Integer(f"qp_leading_zeros({x})", 0, 32),
    "cast": _cast,
    "bitcast": lambda _, x: Integer(f"qp_bits({x})"),
    "rescale": _rescale,
}
_FLOATS: dict[str, Callable[..., Any]] = {
    "literal": lambda expr: number(expr.detail),
    "add": _spelt("({} + {})"),
    "sub": _spelt("({} - {})"),
    "mul": _spelt("qp_rounded({} * {})"),
    "div": _spelt("qp_rounded({} / {})"),  # dividing by a power of two may become a product
    "minimum": _spelt("qp_min_float({}, {})"),
    "maximum": _spelt("qp_max_float({}, {})"),
    "cast": _spelt("(float){}"),
    "bitcast": _spelt("qp_float({})"),
}

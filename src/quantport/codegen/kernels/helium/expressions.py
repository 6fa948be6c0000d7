"""Computes the IR's integer expressions in 32-bit lanes.

Constant factors, offsets, shifts and clamps wait until a value is needed, since they often merge:
an int8 addition, with its three rescales, takes five instructions between loads and store.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantport import ir
from quantport.codegen.integers import LEAST, MOST, SATURATION_BITS
from quantport.codegen.kernels.helium import finish
from quantport.codegen.kernels.helium.routine import Pointer, Routine
from quantport.ir.expr import INTERPOLATION_BITS

_UNBOUNDED = LEAST, MOST


class Unsupported(Exception):
    pass


@dataclass(frozen=True)
class Lanes:
    """`(vector * factor + offset) >> shift`, clamped to `bounds`, which lies in `low` to `high`.

    A constant has no vector. Whatever is given a value may overwrite its vector.
    """

    vector: str
    low: int = LEAST
    high: int = MOST
    factor: int = 1
    offset: int = 0
    shift: int = 0
    bounds: tuple[int, int] = _UNBOUNDED

    def within(self, *ends: int) -> "Lanes":
        """The IR promises that every value fits int32, so wrapping on the way does no harm."""
        return replace(self, low=max(min(ends), LEAST), high=min(max(ends), MOST))


class Vectorizer:
    def __init__(
        self, r: Routine, operand: Callable[[int], str], tables: Mapping[ir.Expr, Pointer]
    ) -> None:
        self.r, self.operand, self.tables = r, operand, tables

    def value(self, body: ir.Expr) -> Lanes:
        order = body.walk()
        uses = Counter(arg for expr in order for arg in expr.args)
        values: dict[ir.Expr, Lanes] = {}

        def take(expr: ir.Expr) -> Lanes:
            uses[expr] -= 1
            if not (uses[expr] and values[expr].vector):
                return values[expr]
            x = values[expr] = self.settled(values[expr])
            return replace(x, vector=self.r.compute("vmov", x.vector))

        if any(expr.dtype == ir.FLOAT32 for expr in order):
            raise Unsupported
        for expr in order:
            values[expr] = getattr(self, f"_{expr.kind}")(expr, *map(take, expr.args))
        return values[body]

    def narrowed(self, x: Lanes, dtype: np.dtype) -> str:
        """A vector whose lanes end in the results."""
        if x.bounds == _UNBOUNDED or dtype == ir.INT32:
            return self.plain(x)
        late = min(max(x.shift - finish.NARROWING_SHIFT, 0), finish.LATE_SHIFT)
        late *= dtype.itemsize == 1
        early = x.shift - late
        rounding = (1 << early >> 1) + (1 << late >> 1 << early)  # that `narrow` will add
        total = self.plain(replace(x, offset=x.offset - rounding, shift=0, bounds=_UNBOUNDED))
        result = finish.narrow(self.r, [total], dtype, early, 0, late)
        finish.clamp(self.r, [result], dtype, *np.clip(x.bounds, *ir.limits(dtype)).tolist())
        return result

    def plain(self, x: Lanes) -> str:
        r, vector = self.r, x.vector
        if not vector:
            return r.splat(x.offset)
        if x.factor != 1:
            r.emit("vmul.i32", vector, vector, r.scalar(x.factor))
        if x.offset:
            r.emit("vadd.i32", vector, vector, r.scalar(x.offset))
        if x.shift:
            r.emit("vshr.s32", vector, vector, x.shift)
        if bits := SATURATION_BITS.get(x.bounds):
            r.emit("vqshl.s32", vector, vector, 32 - bits)
            r.emit("vshr.s32", vector, vector, 32 - bits)
        else:
            finish.clamp(r, [vector], ir.INT32, *x.bounds)
        return vector

    def settled(self, x: Lanes) -> Lanes:
        return Lanes(self.plain(x), x.low, x.high)

    def affine(self, x: Lanes, factor: int = 1, offset: int = 0) -> Lanes:
        x = self.settled(x) if x.shift or x.bounds != _UNBOUNDED else x
        ends = x.low * factor + offset, x.high * factor + offset
        return replace(x, factor=x.factor * factor, offset=x.offset * factor + offset).within(*ends)

    def binary(self, name: str, a: Lanes, b: Lanes) -> Lanes:
        x, y = self.plain(a), self.plain(b)
        self.r.emit(name, x, x, y)
        self.r.release(y)
        return Lanes(x)

    def unary(self, name: str, a: Lanes, *operands: int) -> Lanes:
        x = self.plain(a)
        self.r.emit(name, x, x, *operands)
        return Lanes(x)

    def extreme(self, name: str, pick: Callable[[int, int], int], a: Lanes, b: Lanes) -> Lanes:
        if a.vector and not b.vector:
            result = replace(a, bounds=(pick(a.bounds[0], b.offset), pick(a.bounds[1], b.offset)))
        else:
            result = self.binary(name, a, b)
        return result.within(pick(a.low, b.low), pick(a.high, b.high))

    # One method for each of `ir.PRIMITIVES` that can have an integer result and arguments.

    def _operand(self, expr: ir.Expr) -> Lanes:
        return Lanes(self.operand(expr.detail), *ir.limits(expr.dtype))

    def _literal(self, expr: ir.Expr) -> Lanes:
        return Lanes("", expr.detail, expr.detail, offset=expr.detail)

    def _cast(self, expr: ir.Expr, x: Lanes) -> Lanes:
        low, high = ir.limits(expr.dtype)
        return x.within(min(max(x.low, low), high), max(min(x.high, high), low))

    def _add(self, _: ir.Expr, a: Lanes, b: Lanes) -> Lanes:
        a, b = sorted(map(self.affine, (a, b)), key=lambda x: (not x.vector, x.factor != 1))
        if not b.vector:
            return self.affine(a, offset=b.offset)
        x = self.plain(replace(a, offset=0))
        if b.factor in (1, -1):
            self.r.emit("vadd.i32" if b.factor == 1 else "vsub.i32", x, x, b.vector)
        else:
            self.r.emit("vmla.s32", x, b.vector, self.r.scalar(b.factor))
        self.r.release(b.vector)
        return Lanes(x, offset=a.offset + b.offset).within(a.low + b.low, a.high + b.high)

    def _sub(self, expr: ir.Expr, a: Lanes, b: Lanes) -> Lanes:
        if b.low == LEAST:  # its negation has no range
            return self.binary("vsub.i32", a, b).within(a.low - b.high, a.high - b.low)
        return self._add(expr, a, self.affine(b, -1))

    def _mul(self, _: ir.Expr, a: Lanes, b: Lanes) -> Lanes:
        for x, factor in (a, b), (b, a):
            if not factor.vector:
                return self.affine(x, factor.offset)
        return self.binary("vmul.i32", a, b).within(*_products(a, b))

    def _minimum(self, _: ir.Expr, a: Lanes, b: Lanes) -> Lanes:
        return self.extreme("vmin.s32", min, a, b)

    def _maximum(self, _: ir.Expr, a: Lanes, b: Lanes) -> Lanes:
        return self.extreme("vmax.s32", max, a, b)

    def _shift_left(self, _: ir.Expr, a: Lanes, b: Lanes) -> Lanes:
        return self.binary("vshl.s32", a, b) if b.vector else self.affine(a, 1 << b.offset)

    def _shift_right(self, _: ir.Expr, a: Lanes, b: Lanes, rounding: str = "") -> Lanes:
        if b.vector:
            shifted = self.binary(f"v{rounding}shl.s32", a, self.unary("vneg.s32", b))
            return shifted.within(0, a.low, a.high)
        if not b.offset:
            return a
        ends = a.low >> b.offset, (a.high >> b.offset) + bool(rounding)
        return self.unary(f"v{rounding}shr.s32", a, b.offset).within(*ends)

    def _round_shift(self, expr: ir.Expr, a: Lanes, b: Lanes) -> Lanes:
        return self._shift_right(expr, a, b, "r")

    def _mul_shift(self, expr: ir.Expr, a: Lanes, b: Lanes) -> Lanes:
        shift, products = expr.detail, _products(a, b)
        if shift < 32 and min(products) >= LEAST and max(products) <= MOST:
            result = self.unary("vrshr.s32", self._mul(expr, a, b), shift)
        elif shift > 32:
            result = self.unary("vrshr.s32", self.binary("vmulh.s32", a, b), shift - 32)
        elif shift >= 31:
            result = self.binary("vqrdmulh.s32" if shift == 31 else "vrmulh.s32", a, b)
        else:
            a, b = self.settled(a), self.settled(b)
            high = Lanes(self.r.compute("vmulh.s32", a.vector, b.vector), factor=1 << 32 - shift)
            low = self.unary("vrshr.u32", self.binary("vmul.i32", a, b), shift)
            result = self._add(expr, low, high)
        return result.within(min(products) >> shift, (max(products) >> shift) + 1)

    def _leading_zeros(self, _: ir.Expr, x: Lanes) -> Lanes:
        return self.unary("vclz.i32", x).within(0, 32)

    def _rescale(self, expr: ir.Expr, x: Lanes) -> Lanes:
        zero_point, rescale = expr.detail
        multiplier, shift = int(rescale.multiplier), int(rescale.shift)
        x = self.affine(x, offset=-zero_point)
        bias = (rescale.zero_point << shift) + (1 << shift >> 1)
        low, high = (end * multiplier + bias for end in (x.low, x.high))
        twos = min(shift, (multiplier & -multiplier).bit_length() - 1) if multiplier else shift
        room = (1 << shift) - (1 << twos)  # for `narrowed`
        if shift - twos < 32 and low - room >> twos >= LEAST and high >> twos <= MOST:
            result = self.affine(x, multiplier >> twos, bias >> twos)
            result = replace(result if result.vector else self.settled(result), shift=shift - twos)
        else:
            if rescale.dtype == ir.INT32 and max(-x.low, x.high) * multiplier >> shift >= 2**30:
                raise Unsupported  # a saturated step would show
            vector = self.plain(x)
            if rest := finish.scale(self.r, vector, multiplier, shift):
                self.r.emit("vrshr.s32", vector, vector, rest)
            if rescale.zero_point:
                self.r.emit("vqadd.s32", vector, vector, self.r.scalar(rescale.zero_point))
            result = Lanes(vector)
        if rescale.low <= low >> shift and high >> shift <= rescale.high:
            return result.within(low >> shift, high >> shift)
        return replace(result, bounds=(rescale.low, rescale.high)).within(rescale.low, rescale.high)

    def _lookup(self, expr: ir.Expr, x: Lanes) -> Lanes:
        index = self.plain(self.affine(x, offset=128))
        entry = self.r.gather(self.tables[expr], index, expr.dtype, 32)
        self.r.release(index)
        return Lanes(entry, int(expr.detail.min()), int(expr.detail.max()))

    def _interpolate(self, expr: ir.Expr, x: Lanes) -> Lanes:
        r, table, bits = self.r, self.tables[expr], INTERPOLATION_BITS
        fraction = self.plain(self.affine(x, offset=2**15))
        index = r.compute("vshr.u32", fraction, bits)
        r.emit("vmla.s32", fraction, index, r.scalar(-(1 << bits)))
        before = r.gather(table, index, ir.INT16, 32)
        r.emit("vadd.i32", index, index, r.scalar(1))
        slope = r.gather(table, index, ir.INT16, 32)
        r.release(index)
        r.emit("vsub.i32", slope, slope, before)
        rise = self.binary("vmul.i32", Lanes(slope), Lanes(fraction))
        total = self._add(expr, rise, Lanes(before, factor=1 << bits))
        return total.within(int(expr.detail.min()) << bits, int(expr.detail.max()) << bits)


def _products(a: Lanes, b: Lanes) -> list[int]:
    return [x * y for x in (a.low, a.high) for y in (b.low, b.high)]

"""Convolutions and linear layers, as products of a band or of patches gathered from it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantport import ir
from quantport.codegen.epilogue import Epilogue, folded_bias
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.helium.band import Band
from quantport.codegen.kernels.helium.finish import Finish
from quantport.codegen.kernels.helium.product import LANES, Product, Rows
from quantport.codegen.kernels.helium.routine import VECTOR, WORD, Routine
from quantport.codegen.syntax import block
from quantport.codegen.unit import Unit
from quantport.codegen.weights import is_4_bit

_CYCLES_PER_STEP, _CYCLES_PER_OUTPUT, _CYCLES_PER_BLOCK, _CYCLES_PER_CALL = 2, 3, 14, 40


def conv(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    finish = Finish(Epilogue.of_conv(op, node))
    if not finish.is_exact:
        return None
    plans = [_Plan.of(op, node, finish, gathered) for gathered in (False, True)]
    return min((plan for plan in plans if plan.rows), key=lambda plan: plan.cost).code(unit)


@dataclass(frozen=True)
class _Plan:
    """If `gathered`, each pixel's window is first made one run, so that short ones fill vectors."""

    op: ir.Conv
    finish: Finish
    band: Band
    gathered: bool

    @classmethod
    def of(cls, op: ir.Conv, node: ir.Node, finish: Finish, gathered: bool) -> "_Plan":
        plan = cls(op, finish, Band.of(op.window, node, op.zero_point, slack=gathered), gathered)
        vectors = len(plan.runs) * -(-plan.run_bytes // VECTOR)
        steps = plan.patch_bytes // VECTOR if gathered else vectors
        per_pixel = len(op.weight) * (steps * _CYCLES_PER_STEP + _CYCLES_PER_OUTPUT)
        per_strip = op.groups * (_CYCLES_PER_CALL + plan.outputs / LANES * _CYCLES_PER_BLOCK)
        band = plan.band.in_strips(per_pixel, per_strip, plan.patch_bytes * gathered)
        return replace(plan, band=band)

    @property
    def outputs(self) -> int:
        """Of a group."""
        return len(self.op.weight) // self.op.groups

    @property
    def group_bytes(self) -> int:
        return self.band.pixel // self.op.groups

    @cached_property
    def runs(self) -> list[int]:
        """Where each stretch of adjacent taps starts."""
        taps, width = self.band.taps, self.band.geometry.x.kernel
        for count in len(taps), width:
            if all(np.diff(taps[:count]) == self.group_bytes):
                return taps[::count]
        return taps

    @property
    def run_bytes(self) -> int:
        return self.group_bytes * len(self.band.taps) // len(self.runs)

    @property
    def patch_bytes(self) -> int:
        return -(-self.run_bytes * len(self.runs) // VECTOR) * VECTOR

    @property
    def rows(self) -> Rows | None:
        """None if the runs are not evenly spaced."""
        dtype = self.band.geometry.input.dtype
        if self.gathered:
            return Rows(dtype, self.patch_bytes, self.patch_bytes // dtype.itemsize, aligned=True)
        spacings = set(np.diff(self.runs).tolist()) or {0}
        if len(spacings) > 1:
            return None
        length, aligned = self.run_bytes // dtype.itemsize, self.group_bytes % WORD == 0
        return Rows(dtype, self.band.pitch, length, len(self.runs), spacings.pop(), aligned)

    @cached_property
    def product(self) -> Product:
        assert self.rows
        whole = Product(self.rows, self.finish, self.band.pixels, self.outputs, len(self.op.weight))
        whole = replace(whole, nibbles=is_4_bit(self.op.weight))
        return whole.tuned(self.band.strips * self.op.groups)

    @property
    def cost(self) -> float:
        routines = [self.product.routine, *[self.gather(self.band.pixels)] * self.gathered]
        calls = self.band.strips * self.op.groups
        time = self.band.cycles * self.band.strips + sum(r.cost(calls) for r in routines)
        return time * self.band.penalty(self.patch_bytes * self.gathered)

    def gather(self, pixels: int) -> Routine:
        """Of (band, patches). What a store writes past its run, the next one overwrites."""
        r = Routine(2)
        source, target = r.arguments
        source.aligned = self.group_bytes % WORD == 0
        vectors = -(-self.run_bytes // VECTOR)
        counters = [r.register(), r.register()]
        inner, outer = counters if vectors >= 8 else counters[::-1]
        for _ in r.repeat(pixels, outer):
            for index, start in enumerate(self.runs):
                for _ in r.repeat(vectors, inner, 4):
                    x = r.load(source, start, ir.INT8, 8)
                    r.store(x, target, index * self.run_bytes, ir.INT8, 8)
                    source.move(VECTOR)
                    target.move(VECTOR)
                source.move(-vectors * VECTOR)
                target.move(-vectors * VECTOR)
            source.move(self.band.pitch)
            target.move(self.patch_bytes)
        return r

    def code(self, unit: Unit) -> Code:
        op, band, product = self.op, self.band, self.product
        weights = op.weight.reshape(len(op.weight), -1)
        depth = product.rows.runs * product.rows.length
        weights = np.pad(weights, ((0, 0), (0, depth - weights.shape[1])))
        biases = folded_bias(op)
        groups = [product.pack(weights, biases, n * self.outputs) for n in range(op.groups)]
        packed = np.frombuffer(b"".join(groups) + bytes(VECTOR), ir.INT8)

        def compute(pixels: int) -> str:
            def part(array: str, size: int) -> str:
                return f"{array} + group * {size}" if op.groups > 1 else array

            source, calls = part("band", self.group_bytes), []
            if self.gathered:
                patches = f"band + {band.nbytes}"
                calls.append(f"{self.gather(pixels).define(unit, 'patches')}({source}, {patches});")
                source = patches
            multiply = replace(product, pixels=pixels).routine.define(unit, "product")
            arguments = source, part("weights", len(groups[0])), part("to", self.outputs)
            calls.append(f"{multiply}({', '.join(arguments)});")
            head = f"for (int group = 0; group < {op.groups}; group++)"
            return block(head, "\n".join(calls)) if op.groups > 1 else "\n".join(calls)

        name = "pointwise" if math.prod(op.window.kernel) == 1 else "conv"
        name = "dense" if band.geometry.pixels == 1 and name == "pointwise" else name
        scratch = (band.pixels * self.patch_bytes + VECTOR) * self.gathered
        return band.code(name, compute, {"weights": packed}, scratch)

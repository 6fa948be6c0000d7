"""Maximum and sum pooling, a vector of channels at a time."""

from dataclasses import dataclass

from quantport import ir
from quantport.codegen.epilogue import Epilogue
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.helium.band import Band
from quantport.codegen.kernels.helium.finish import Finish
from quantport.codegen.kernels.helium.routine import VECTOR, WORD, Routine
from quantport.codegen.unit import Unit

_WRITTEN_OUT = 9  # taps, up to which a window needs no loop
_UNROLL = 4
_BYTES_IN_A_HALFWORD = 256  # that it can add up


def pool(op: ir.Pool, node: ir.Node, unit: Unit) -> Code | None:
    dtype, area = node.inputs[0].dtype, op.window.kernel[0] * op.window.kernel[1]
    if dtype == ir.FLOAT32:
        return None
    finish = Finish(Epilogue.of_pool(op, node))
    band = Band.of(op.window, node, ir.limits(dtype)[0] if op.kind == "max" else op.zero_point)
    g, rows = band.geometry, len(finish.constants)
    if not finish.is_exact or (rows and finish.constants.shape[1] != g.y.outputs * g.x.outputs):
        return None
    bits = 8 * dtype.itemsize
    if op.kind == "sum":
        short = dtype == ir.INT8 and area <= _BYTES_IN_A_HALFWORD and finish.dtype != ir.INT32
        bits = 16 if short else 32
    band = band.in_strips(-(-g.channels * bits // (8 * VECTOR)) * (2 * area + _UNROLL))
    kernel = _Pool(op, finish, band, bits)
    factors = f"factors + (y * {g.x.outputs} + x) * {rows}" if rows else "0"

    def compute(pixels: int) -> str:
        return f"{kernel.routine(pixels).define(unit, 'window')}(band, {factors}, to);"

    return band.code(f"{op.kind}_pool", compute, {"factors": finish.constants.T} if rows else {})


@dataclass(frozen=True)
class _Pool:
    op: ir.Pool
    finish: Finish
    band: Band
    bits: int  # of a lane

    def routine(self, pixels: int) -> Routine:
        """Of (band, each pixel's constants for the rescale, output)."""
        band, g = self.band, self.band.geometry
        r = Routine()
        source, factors, target = r.arguments
        source.aligned = band.pixel % WORD == 0
        lanes = 8 * VECTOR // self.bits
        blocks, rest = divmod(g.channels, lanes)
        # Innermost first, since the first register makes the cheapest loop.
        looped = len(band.taps) > _WRITTEN_OUT
        loops = looped and g.x.kernel >= 2 * _UNROLL, looped and g.y.kernel > 1, blocks > 1, True
        across, down, channels, columns = (r.register() if needed else None for needed in loops)

        def block(count: int) -> None:
            total = None
            if looped:
                total = r.splat(band.padding * (self.op.kind == "max"), self.bits)
            for _ in r.repeat(g.y.kernel, down, 1 if looped else _WRITTEN_OUT):
                for _ in r.repeat(g.x.kernel, across, _UNROLL if looped else _WRITTEN_OUT):
                    x = r.load(source, 0, g.input.dtype, self.bits, predicated=count < lanes)
                    if total:
                        name = "vmax.s" if self.op.kind == "max" else "vadd.i"
                        r.emit(f"{name}{self.bits}", total, total, x)
                        r.release(x)
                    total = total or x
                    source.move(band.steps[1])
                source.move(band.steps[0] - g.x.kernel * band.steps[1])
            source.move(count * g.input.dtype.itemsize - g.y.kernel * band.steps[0])
            assert total
            result = total if self.op.kind == "max" else self.finished(r, total)
            r.store(result, target, 0, self.finish.dtype, self.bits, count < lanes)
            target.move(count * self.finish.dtype.itemsize)

        if rest:
            r.predicate(rest, self.bits)
        for _ in r.repeat(pixels, columns):
            for _ in r.repeat(blocks, channels):
                block(lanes)
            if rest:
                block(rest)
            source.move(band.pitch - band.pixel)
            factors.move(WORD * len(self.finish.constants))
        return r

    def finished(self, r: Routine, total: str) -> str:
        halves = [total]
        if self.bits == 16:
            halves = [r.compute(f"vmovl{half}.s16", total) for half in "bt"]
            r.release(total)
        for x in halves if self.op.zero_point else ():
            r.emit("vsub.i32", x, x, r.scalar(self.op.zero_point * len(self.band.taps)))
        for row in range(len(self.finish.constants)):
            factor = r.broadcast(r.arguments[1], WORD * row, ir.INT32)
            for x in halves:
                self.finish.scale(r, x, row, factor)
            r.release(factor)
        return self.finish.results(r, [halves])[0]

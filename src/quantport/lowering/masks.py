"""Takes the attention masks off the input of a softmax, so that its scores stay integers."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quantport import ir
from quantport.lowering.affine import Affine, Term
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.qparams import BOOLEAN
from quantport.lowering.selection import Where
from quantport.lowering.tabulated import ENDLESS, MASKING
from quantport.lowering.values import Constant, Quantized, Value

_SWALLOWING = 1e7  # a float32 sum with a number this large keeps nothing of a score


class Mask(NamedTuple):
    kept: ir.Tensor  # a 1 where a score counts
    uniform: bool  # a row that is wholly masked gets equal weights, rather than none


def unmasked(x: Value, axis: int) -> tuple[Quantized | None, list[Mask]]:
    """The quantized scores behind any masks, for a softmax along `axis`, which is negative."""
    if isinstance(x, Where):
        for scores, fill, bit in ((x.no, x.yes, _cleared), (x.yes, x.no, lambda bit: bit)):
            if isinstance(fill, Constant) and fill.array.max() <= MASKING:
                codes, masks = unmasked(scores, axis)
                kept = x.b.map(bit, x.condition.quantize(BOOLEAN))
                uniform = fill.array.max() > -np.inf and _may_hide_a_row(kept, axis)
                return codes, [*masks, Mask(kept, uniform)]
    if isinstance(x, Affine):
        rest, shown = [term for term in x.terms if not _is_mask(term)], x.offset > MASKING
        plain = len(rest) == 1 and rest[0].step.size == 1 and rest[0].step > 0
        if plain and not x.offset[shown].any():
            masks = [
                _added(x.b, x.b.map(_raised, term.source.tensor), term.step.min(), axis)
                for term in filter(_is_mask, x.terms)
            ]
            if not shown.all():
                kept = ir.Tensor.constant(np.asarray(shown, np.int8))
                masks.append(_added(x.b, kept, -x.offset[~shown].max(), axis))
            source = rest[0].source
            qparams = replace(source.qparams, scale=rest[0].step.item())
            return Quantized(x.b, source.tensor, qparams), masks
    return x.small_codes(), []


def _added(b: LayerBuilder, kept: ir.Tensor, depth: float, axis: int) -> Mask:
    """A mask that subtracts `depth`. A small depth changes nothing in a wholly masked row."""
    endless = ENDLESS / 1e3 < depth < ENDLESS * 1e3 or np.isinf(depth)
    if endless or not _may_hide_a_row(kept, axis):
        return Mask(kept, uniform=False)
    if depth >= _SWALLOWING:
        return Mask(kept, uniform=True)
    kept = b.reshape(kept, (1,) * (-axis - kept.rank) + kept.shape)
    some = b.reduce("max", [axis], lambda bit: bit, kept)
    return Mask(b.map(lambda bit, other: bit.maximum(_cleared(other)), kept, some), uniform=False)


def _may_hide_a_row(kept: ir.Tensor, axis: int) -> bool:
    return kept.data is None or kept.rank < -axis or not kept.data.any(axis).all()


def _is_mask(term: Term) -> bool:
    qparams = term.source.qparams
    two_levels = (qparams.low, qparams.high, qparams.zero_point) == (-1, 0, 0)
    return two_levels and bool(np.all(-term.step <= MASKING))


def _raised(code: ir.Expr) -> ir.Expr:
    return (code.cast(ir.INT32) + 1).cast(ir.INT8)


def _cleared(bit: ir.Expr) -> ir.Expr:
    return (1 - bit.cast(ir.INT32)).cast(bit.dtype)

"""Takes the attention masks off the input of a softmax, so that its scores stay integers."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quantport import ir
from quantport.lowering.affine import Affine, Term
from quantport.lowering.builder import Builder
from quantport.lowering.curve import ENDLESS, MASKING
from quantport.lowering.grid import TRUTH
from quantport.lowering.values import Constant, Quantized, Value, small_integers
from quantport.pytorch.rules.selection import Choice

_SWALLOWING = 1e7  # a float32 sum with a number this large keeps nothing of a score


class Mask(NamedTuple):
    kept: ir.Tensor  # a 1 where a score counts
    levels: bool  # a row that it hides whole gets equal weights, rather than none


def unmasked(x: Value, axis: int) -> tuple[Quantized | None, list[Mask]]:
    """The quantized scores behind any masks, for a softmax along `axis`, which is negative."""
    if isinstance(x, Choice):
        for scores, fill, bit in ((x.no, x.yes, _cleared), (x.yes, x.no, lambda bit: bit)):
            if isinstance(fill, Constant) and fill.array.max() <= MASKING:
                codes, masks = unmasked(scores, axis)
                kept = x.b.map(bit, x.condition.quantize(TRUTH))
                levels = fill.array.max() > -np.inf and _may_hide_a_row(kept, axis)
                return codes, [*masks, Mask(kept, levels)]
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
            grid = replace(source.grid, scale=rest[0].step.item())
            return Quantized(x.b, source.tensor, grid), masks
    return small_integers(x), []


def _added(b: Builder, kept: ir.Tensor, depth: float, axis: int) -> Mask:
    """A mask that subtracts `depth`. A mild one changes nothing in a row that it hides whole."""
    endless = ENDLESS / 1e3 < depth < ENDLESS * 1e3 or np.isinf(depth)
    if endless or not _may_hide_a_row(kept, axis):
        return Mask(kept, levels=False)
    if depth >= _SWALLOWING:
        return Mask(kept, levels=True)
    kept = b.reshape(kept, (1,) * (-axis - kept.rank) + kept.shape)
    some = b.reduce("max", [axis], lambda bit: bit, kept)
    return Mask(b.map(lambda bit, other: bit.maximum(_cleared(other)), kept, some), levels=False)


def _may_hide_a_row(kept: ir.Tensor, axis: int) -> bool:
    return kept.data is None or kept.rank < -axis or not kept.data.any(axis).all()


def _is_mask(term: Term) -> bool:
    grid = term.source.grid
    two_levels = (grid.low, grid.high, grid.zero_point) == (-1, 0, 0)
    return two_levels and bool(np.all(-term.step <= MASKING))


def _raised(code: ir.Expr) -> ir.Expr:
    return (code.cast(ir.INT32) + 1).cast(ir.INT8)


def _cleared(bit: ir.Expr) -> ir.Expr:
    return (1 - bit.cast(ir.INT32)).cast(bit.dtype)

"""Turns the causes of the outputs' noise into things to try."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from quantport.accuracy.losses import Loss
from quantport.report.text import quoted
from quantport.report.verification import Advice

_WORTH_NAMING, _WORTH_A_SCHEME = 0.1, 0.4  # shares of the noise
_MOST_NAMED = 3

Shares = dict[Loss, float]


def advise(losses: Sequence[Loss]) -> tuple[Advice, ...]:
    """The remedies, from the one that addresses the most noise down."""

    def shares(cause: str, applies: Callable[[Loss], object]) -> Shares:
        found = {layer: layer.shares[cause] for layer in losses if applies(layer)}
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    def flagged(flag: str) -> Callable[[Loss], bool]:
        return lambda x: bool(x.range and x.range.flag == flag and not x.is_dynamic)

    narrow = shares("rounding", lambda x: x.bits and x.bits <= 8 and not x.is_dynamic)
    coarse = shares("weights", lambda x: x.weight_bits and x.weight_bits < 8)
    advice = [
        *_widen(narrow, "a16w8", "16-bit activations"),
        *_widen(coarse, "a8w8", "8-bit weights"),
        *_remedy(
            shares("clipping", flagged("saturated")),
            "The samples exceed the range of {}. Calibrate on more data like them, with the "
            'default ranges="min-max".',
        ),
        *_remedy(
            shares("rounding", flagged("wasted")),
            "The samples use little of the range of {}. If the calibration data has outliers, "
            "remove them, or cut them off.",
            ranges="percentile",
        ),
        *_remedy(
            shares("weights", lambda x: x.weight_bits == 8),
            "No scheme has finer weights than those of {}. Quantization-aware training can adapt "
            "the model to them.",
            _WORTH_A_SCHEME,
        ),
    ]
    return tuple(sorted(advice, key=lambda each: -each.share))


def _widen(shares: Shares, scheme: str, what: str) -> Iterator[Advice]:
    """An override for the worst layers, and a whole scheme if much of the noise is in the rest."""
    worst = [x for x in shares if shares[x] >= _WORTH_NAMING and x.module][:_MOST_NAMED]
    named, total = sum(shares[layer] for layer in worst), sum(shares.values())
    if worst:
        overrides = dict.fromkeys((layer.module for layer in worst), scheme)
        yield _advice(f"Give {quoted(overrides)} {what}.", named, overrides=overrides)
    if total - named >= _WORTH_A_SCHEME:
        yield _advice(f"Give every layer {what}.", total, scheme=scheme)


def _remedy(
    shares: Shares, text: str, least: float = _WORTH_NAMING, **options: Any
) -> Iterator[Advice]:
    if (total := sum(shares.values())) >= least:
        names = list(dict.fromkeys(layer.name for layer in shares))
        listed = quoted(names[:_MOST_NAMED]) + " and others" * (len(names) > _MOST_NAMED)
        yield _advice(text.format(listed), total, **options)


def _advice(text: str, share: float, **options: Any) -> Advice:
    gain = f", or {-10 * math.log10(1 - share):.1f} dB" if share < 0.9 else ""
    return Advice(f"{text} At stake: {share:.0%} of the noise{gain}.", share, options)

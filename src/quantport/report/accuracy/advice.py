"""Turns the causes of the outputs' noise into things to try."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from quantport.report.accuracy.losses import Loss
from quantport.report.layers import Layer, module_of
from quantport.report.text import quoted
from quantport.report.verification import Advice

_WORTH_NAMING, _WORTH_A_SCHEME = 0.1, 0.4  # shares of the noise
_MOST_NAMED = 3

Shares = dict[Layer, float]


def advise(losses: Mapping[Layer, Loss]) -> tuple[Advice, ...]:
    """The remedies, from the one that addresses the most noise down."""

    def shares(cause: str, applies: Callable[[Layer], object]) -> Shares:
        found = {layer: loss.shares[cause] for layer, loss in losses.items() if applies(layer)}
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    def flagged(flag: str) -> Callable[[Layer], bool]:
        return lambda x: bool((use := losses[x].range) and use.flag == flag and not x.is_dynamic)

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
    modules = {x: name for x in shares if shares[x] >= _WORTH_NAMING and (name := _module(x))}
    worst = list(modules)[:_MOST_NAMED]
    named, total = sum(shares[layer] for layer in worst), sum(shares.values())
    if worst:
        overrides = dict.fromkeys((modules[layer] for layer in worst), scheme)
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


def _module(layer: Layer) -> str:
    """An override holds for what a module reads and writes, so a reader's does as well."""
    path, is_leaf = module_of(layer.head)
    if layer.weight_bits or is_leaf:
        return path
    reader = layer
    while reader.readers and not (module_of(reader.head)[1] or reader.weight_bits):
        reader = reader.readers[0]
        if not reader.only_moves:
            break
    return module_of(reader.head)[0] if module_of(reader.head)[1] else path

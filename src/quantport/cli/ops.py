"""List the quantized operators, and what each target does with them."""

from argparse import Namespace
from collections.abc import Sequence

_TARGETS = ("c, cortex-*", "tosa, ethos-*", "onnx", "executorch", "cadence")
# For each form that a call can take, what each of these targets does with it.
_FATES = {
    "STATIC": ("yes", "yes", "yes", "yes", "yes"),
    "WEIGHTS": ("weights", "weights", "yes", "yes", "weights"),
    "EITHER": ("yes", "fixed scales", "yes", "yes", "fixed scales"),
    "DYNAMIC": ("in float", "no", "yes", "yes", "no"),
    "FLOAT": ("in float", "no", "yes", "yes", "in float"),
}


def run(arguments: Namespace) -> int:
    from quantport.pytorch.ops import OPERATORS

    operators = [OPERATORS[name] for name in sorted(OPERATORS)]
    taken = [(f"`{op.name}`", *_FATES[op.form.name]) for op in operators if not op.reason]
    declined = [(f"`{op.name}`", op.reason) for op in operators if op.reason]
    print(_table(("Operator", *_TARGETS), taken), _table(("Declined", "Why"), declined), sep="\n\n")
    return 0


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, aligned for a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = (header, ["-" * width for width in widths], *rows)
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)

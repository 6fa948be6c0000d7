"""The report as one HTML file, which loads nothing and has no script."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from quantport.report.outline import Block, assign
from quantport.report.page import drawing
from quantport.report.text import number
from quantport.report.verification import Verification
from quantport.targets.interface import LayerCost


def render(report: object, rows: Iterable[dict[str, Any]]) -> str:
    """Only the templates read `report`."""
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(number=number)
    template = environment.get_template("report.html.jinja")
    return template.render(report=report, rows=list(rows), drawing=drawing)


def rows(
    graph: Sequence[Block],
    costs: Sequence[LayerCost],
    keys: Sequence[str],
    verification: Verification | None,
) -> Iterator[dict[str, Any]]:
    """Each block of the graph, with the sums over its steps and its part of the verification."""
    layers = verification.layers if verification else ()
    checked = assign([layer.name for layer in layers], [block.name for block in graph])
    for block, indices in zip(graph, checked, strict=True):
        steps = [costs[index] for index in block.steps]
        results = [layers[index] for index in indices]
        row: dict[str, Any] = {"block": block, "results": results}
        for key in keys:
            values = [x for step in steps if (x := getattr(step, key)) is not None]
            row[key] = (max if key == "ram" else sum)(values) if values else None
        row["kernels"] = ", ".join(dict.fromkeys(step.operation for step in steps))
        row["share"] = sum(result.share for result in results)
        row["flags"] = dict.fromkeys(result.flag for result in results if result.flag)
        compared = [result.exporting for result in results if result.exporting]
        row["exporting"] = min(compared, key=lambda each: each.snr_db, default=None)
        yield row

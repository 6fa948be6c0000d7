"""The report as one HTML file, which loads nothing and has no script."""

from collections.abc import Iterator
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from quantport.report.outline import assign
from quantport.report.page import drawing
from quantport.report.text import number


def render(report: Any) -> str:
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
    return template.render(report=report, rows=list(_rows(report)), drawing=drawing)


def _rows(report: Any) -> Iterator[dict[str, Any]]:
    """Each block of the graph, with the sums over its steps and its part of the verification."""
    layers = report.verification.layers if report.verification else ()
    keys = [column.key for column in report.columns()]
    checked = assign([layer.name for layer in layers], [block.name for block in report.graph])
    for block, indices in zip(report.graph, checked, strict=True):
        steps = [report.layers[index] for index in block.steps]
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

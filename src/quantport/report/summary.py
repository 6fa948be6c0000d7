"""What a build costs, as text, JSON and HTML."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from quantport.report.text import paragraph, table
from quantport.targets.interface import Build, LayerCost, TensorSpec

FORMAT_VERSION = 1


class Figure(NamedTuple):
    key: str
    label: str
    unit: str = ""


_TOTALS = [
    Figure("flash", "Flash", "bytes"),
    Figure("ram", "RAM", "bytes"),
    Figure("ram_lower_bound", "RAM lower bound", "bytes"),
    Figure("stack", "Stack", "bytes"),
    Figure("cycles", "Cycles", "estimated"),
    Figure("instructions", "Instructions"),
    Figure("macs", "MACs"),
]
_BY_LAYER = [
    Figure("macs", "MACs"),
    Figure("flash", "Constants", "bytes"),
    Figure("ram", "RAM", "bytes"),
    Figure("cycles", "Cycles"),
    Figure("instructions", "Instructions"),
]


@dataclass(frozen=True, repr=False)
class Report:
    """Sizes are in bytes. A figure is None where it is not known; `method` says what they are."""

    name: str
    target: str
    method: str
    flash: int | None
    ram: int | None  # the arena
    ram_lower_bound: int | None
    stack: int | None
    cycles: int | None
    instructions: int | None
    macs: int | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    layers: tuple[LayerCost, ...]
    float_layers: tuple[str, ...]

    def __repr__(self) -> str:
        columns = self._columns()
        rows = [["Layer", "Operation", *(column.label for column in columns)]]
        for layer in self.layers:
            figures = (_number(getattr(layer, column.key)) for column in columns)
            rows.append([layer.layer, layer.operation, *figures])
        by_layer = table(rows, "<<" + ">" * len(columns)) + "\n\n" if self.layers else ""
        return by_layer + self.summary()

    def summary(self) -> str:
        """The totals as text, without the table of layers."""
        totals = [[figure.label, value, figure.unit] for figure, value in self._totals()]
        parts = [
            paragraph(f"{self.name} for {self.target}"),
            table(totals, "<><"),
            paragraph(self._float_note()),
            paragraph(self.method),
        ]
        return "\n".join(filter(None, parts))

    def to_json(self) -> str:
        facts: dict[str, Any] = {"version": FORMAT_VERSION, **asdict(self)}
        for spec in (*facts["inputs"], *facts["outputs"]):
            spec["dtype"] = _type_name(spec["dtype"])
        return json.dumps(facts, indent=2, default=np.generic.item) + "\n"

    def to_html(self) -> str:
        environment = Environment(
            loader=PackageLoader("quantport.report", "."),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters.update(number=_number, type_name=_type_name)
        columns = self._columns()
        return environment.get_template("report.html.jinja").render(
            report=self,
            totals=self._totals(),
            columns=columns,
            largest={column.key: max(_values(self.layers, column)) for column in columns},
            float_note=self._float_note(),
        )

    def _totals(self) -> list[tuple[Figure, str]]:
        values = ((figure, getattr(self, figure.key)) for figure in _TOTALS)
        return [(figure, _number(value)) for figure, value in values if value is not None]

    def _columns(self) -> list[Figure]:
        return [figure for figure in _BY_LAYER if any(_values(self.layers, figure))]

    def _float_note(self) -> str:
        return f"Left in float: {', '.join(self.float_layers)}." if self.float_layers else ""


def summarize(name: str, target: str, build: Build, measure: bool = True) -> Report:
    """Without `measure`, the report holds only what is known with no compiler or emulator."""
    costs = build.costs(measure)
    return Report(
        name=name,
        target=target,
        method=costs.method,
        flash=costs.flash,
        ram=costs.ram,
        ram_lower_bound=costs.ram_lower_bound,
        stack=costs.stack,
        cycles=costs.cycles,
        instructions=costs.instructions,
        macs=sum(layer.macs for layer in costs.layers) if costs.layers else None,
        inputs=tuple(build.inputs),
        outputs=tuple(build.outputs),
        layers=tuple(costs.layers),
        float_layers=tuple(build.float_layers),
    )


def _values(layers: Sequence[LayerCost], figure: Figure) -> list[int]:
    return [getattr(layer, figure.key) or 0 for layer in layers]


def _number(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")

"""Vela's result as C arrays, with a header that states the buffers."""

from pathlib import Path

import jinja2
import numpy as np

from quantport import ir
from quantport.codegen.syntax import ctype, quoted
from quantport.targets.ethos_u.vela import Compiled, Configuration

BYTES_PER_LINE = 16

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(ctype=ctype, quoted=quoted, real=lambda value: f"{np.float32(value)!s}f")


def c_files(
    name: str, graph: ir.Graph, used: ir.Graph, configuration: Configuration, compiled: Compiled
) -> dict[str, bytes]:
    """`used` lacks the inputs of `graph` that nothing reads."""
    offsets = dict(zip(used.sources, (buffer.offset for buffer in compiled.inputs), strict=True))
    ports = {
        "input": [(port, offsets.get(port.tensor)) for port in graph.inputs],
        "output": list(
            zip(graph.outputs, (buffer.offset for buffer in compiled.outputs), strict=True)
        ),
    }
    arrays = {"commands": compiled.commands, "weights": compiled.weights}
    values = {
        "name": name,
        "configuration": configuration,
        "compiled": compiled,
        "ports": ports,
        "arrays": {key: _lines(data or bytes(1)) for key, data in arrays.items()},
    }
    return {
        f"{name}.{suffix}": _TEMPLATES.get_template(f"model.{suffix}.j2").render(values).encode()
        for suffix in ("h", "c")
    }


def _lines(data: bytes) -> list[str]:
    starts = range(0, len(data), BYTES_PER_LINE)
    return ["0x" + data[i : i + BYTES_PER_LINE].hex(",").replace(",", ", 0x") for i in starts]

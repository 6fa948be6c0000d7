"""Reads graphs from IR text, so that the test of a pass shows its input and its output.

The text is that of `ir.to_text`, less the numbers that no reader could check: an array shows only
its type, and biases, multipliers and default settings are left out. The reader draws them at
random, and the interpreter checks that a pass has treated them rightly.
"""

import re
from dataclasses import replace
from functools import partial
from inspect import cleandoc
from textwrap import dedent
from unittest.mock import patch

import numpy as np

from quantport import ir
from quantport.passes.rewriting import remove_dead_nodes

LEFT_OUT = re.compile(
    r"#[0-9a-f]{8}|, bias=\w+\[\d+\]#\w+|(multiplier|shift)=int64\[[\d,]*\]#\w+, |, window=\(\)"
    r"|, zero_point=0|, low=-128, high=127"
)
# From the IR's spelling to Python's.
SPELLINGS = {
    r"\b(u?int\d+|float32)\[([\d,]*)\]": r"constant('\1', [\2])",
    r"dtype=(\w+)": r"dtype='\1'",
    r"%(\d+)": r"tensors[\1]",
    r"\$(\d+)": r"x[\1]",
    r"body=\{(.*)\}": r"body=lambda x: \1",
    r"=\((\d+)\)": r"=(\1,)",
    r"window=\(": "window=Window(",
    r"rescale=\(": "rescale=dict(",
}
STATEMENT = re.compile(r"^(\S.*\{\n(?: .*\n)+)?\S.*", re.MULTILINE)


def check(run, before, after=None):
    """The pass turns `before` into `after`, dead nodes aside, and changes no bit of any result.

    Without `after`, the pass leaves the graph as it is.
    """
    graph = parse(before)
    result = remove_dead_nodes(run(graph))
    ir.verify(result)
    assert shown(result) == cleandoc(after or before)
    assert shown(graph) == cleandoc(before), "the input is misspelt, or the pass has changed it"

    rng, old, new = np.random.default_rng(1), ir.Interpreter(graph), ir.Interpreter(result)
    for _ in range(2):  # the second call reads any state
        inputs = [draw(rng, *port.tensor.type) for port in graph.inputs]
        for expected, actual in zip(old.run(inputs), new.run(inputs), strict=True):
            assert len(np.unique(expected)) > 1, "so dull a result would hide a mistake"
            np.testing.assert_array_equal(actual, expected, strict=True)


def shown(graph):
    with patch("quantport.ir.printer.LONGEST_ARRAY", 0):
        return LEFT_OUT.sub("", ir.to_text(graph)).rstrip()


def draw(rng, shape, dtype):
    """An int32 is small, since it may be an index."""
    if dtype == ir.FLOAT32:
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(*((0, 4) if dtype == ir.INT32 else (-128, 128)), shape).astype(dtype)


def parse(text):
    graph = _read(cleandoc(text), np.random.default_rng(0))
    ir.verify(graph)
    return graph


def _read(text, rng):
    graph, tensors = ir.Graph(), []

    def constant(dtype, shape):
        return ir.Tensor.constant(draw(rng, shape, np.dtype(dtype)))

    names = {"tensors": tensors, "constant": constant, "Window": ir.Window}
    names |= {kind: partial(_primitive, kind) for kind in ir.PRIMITIVES}
    names |= {name: partial(ir.Expr.cast, dtype=np.dtype(name)) for name in ("int8", "int32")}

    def evaluate(code, **more):
        for pattern, spelling in SPELLINGS.items():
            code = re.sub(pattern, spelling, code)
        return eval(code, names | more)

    for match in STATEMENT.finditer(text):
        statement, _, layer = re.fullmatch(r"(?s)(.*?)(  # '(\w+)')?", match[0]).groups("")
        word, _, rest = statement.partition(" ")
        if word in ("input", "state"):
            declared = evaluate(rest.split()[1])
            tensors.append(ir.Tensor(*declared.type))
            if word == "input":
                graph.inputs.append(ir.Port(tensors[-1]))
            else:
                graph.states.append(ir.State(tensors[-1], tensors[-1], declared.data))
        elif word == "update":  # of the only state
            graph.states = [replace(graph.states[0], next=evaluate(rest.split()[-1]))]
        elif word == "output":
            graph.outputs.append(ir.Port(evaluate(rest)))
        else:
            name, arguments = re.search(r"(?s) = (\w+)(\(.*)", statement).groups()
            inner = re.search(r"(?s)\{\n(.*)\}", arguments)
            inputs, settings = evaluate(
                "call" + (arguments.replace(inner[0], "inner") if inner else arguments),
                call=lambda *inputs, **settings: (inputs, settings),
                inner=inner and _read(dedent(inner[1]), rng),
            )
            op = _operator(name, inputs, settings, rng)
            tensors += graph.add(op, *inputs, layer=layer).outputs
    return graph


def _primitive(kind, a, b):
    return ir.Expr(kind, a.dtype, (a, b if isinstance(b, ir.Expr) else ir.literal(b, a.dtype)))


def _operator(name, inputs, settings, rng):
    factor = 0.3 if name != "matmul" else 0.003
    if name in ("conv", "pool"):
        settings.setdefault("window", ir.Window())
    if name == "conv":
        weight = settings["weight"].data
        bias = draw(rng, len(weight), np.dtype(np.int64) if weight.dtype == ir.INT8 else ir.FLOAT32)
        settings |= {"weight": weight, "bias": bias}
        factor = rng.uniform(0.003, 0.009, len(weight)) / np.sqrt(weight[0].size)
    if name in ("map", "reduce"):
        settings["body"] = settings["body"]([ir.operand(i, x.dtype) for i, x in enumerate(inputs)])
    if rescale := settings.get("rescale"):
        settings["rescale"] = replace(
            ir.Rescale.by(factor, np.dtype(rescale.pop("dtype"))), **rescale
        )
    return getattr(ir, {"matmul": "MatMul"}.get(name, name.title()))(**settings)

"""Turns a graph into calls: a kernel for each node, and a place for each tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from re import findall

import numpy as np

from quantport import ir
from quantport.codegen.kernel import Code, InstructionSet, names
from quantport.codegen.loops import View, copy
from quantport.codegen.memory import Needs, plan_memory, storage
from quantport.codegen.schedule import schedule
from quantport.codegen.syntax import block, ctype, quoted
from quantport.codegen.unit import Unit
from quantport.codegen.windows import lying


@dataclass(frozen=True)
class Step:
    node: ir.Node
    name: str  # of its kernel
    call: str  # a statement, in which `memory` is the start of the program's arena
    flash: int  # bytes of constants
    ram: int  # bytes in use while it runs


class Program:
    def __init__(self, graph: ir.Graph, instructions: InstructionSet, unit: Unit) -> None:
        self.instructions, self.unit = instructions, unit
        self.graph = _with_copies(graph)
        self.owners = storage(self.graph)
        nodes = [node for node in self.graph.nodes if not isinstance(node.op, ir.Reshape)]
        self.inner_flash: dict[ir.Node, int] = {}
        codes = {node: self._code(node) for node in nodes}
        needs = {node: Needs(code.scratch, code.overlaps) for node, code in codes.items()}
        self.plan = plan_memory(self.graph, needs)
        if (reordered := schedule(self.graph, needs)) is not self.graph:
            plan = plan_memory(reordered, needs)
            if plan.size < self.plan.size:
                self.graph, self.plan = reordered, plan
        self.steps = [self._step(node, codes[node]) for node in self.graph.nodes if node in codes]

    def pointer(self, x: ir.Tensor) -> str:
        data = self.owners.get(x, x).data
        if data is not None:
            return self.unit.constant("tensor", data)
        return f"({ctype(x.dtype)} *)(void *)(memory + {self.plan.offsets[x]})"

    def run(self) -> str:
        """One call for each step, and no other."""
        return "\n".join(f"/* {quoted(step.node.layer)} */\n{step.call}" for step in self.steps)

    def init(self) -> str:
        nodes = [_copy(ir.Tensor.constant(s.initial), s.current) for s in self.graph.states]
        return "\n".join(self._call(node, self._code(node)) for node in nodes)

    def _code(self, node: ir.Node) -> Code:
        if isinstance(node.op, ir.Scan):
            return self._scan(node.op, node)
        return self.instructions.code(lying(node), self.unit)

    def _step(self, node: ir.Node, code: Code) -> Step:
        flash = sum(data.nbytes for data in code.constants.values()) + self.inner_flash.get(node, 0)
        flash += sum(x.nbytes for x in node.inputs if x not in self.plan.offsets)
        return Step(node, code.name, self._call(node, code), flash, self.plan.in_use[node])

    def _call(self, node: ir.Node, code: Code) -> str:
        arguments = {}  # by the parameter's type and name
        for const, stem, tensors in ("const ", "input", node.inputs), ("", "output", node.outputs):
            for name, x in zip(names(stem, tensors), tensors, strict=True):
                arguments[const + ctype(x.dtype), name] = self.pointer(x)
        for name, data in code.constants.items():
            arguments[f"const {ctype(data.dtype)}", name] = self.unit.constant(name, data)
        if code.scratch:
            arguments["void", "scratch"] = f"memory + {self.plan.scratch[node]}"
        used = set(findall(r"\w+", code.body))
        unused = "".join(f"(void){name};\n" for _, name in arguments if name not in used)
        parameters = ", ".join(f"{kind} *{name}" for kind, name in arguments)
        function = self.unit.function(code.name, parameters, unused + code.body, "QP_STEP void")
        return f"{function}({', '.join(arguments.values())});"

    def _scan(self, op: ir.Scan, node: ir.Node) -> Code:
        """The body is a program of its own, in the scratch; the carried values are its states."""
        body, carried = op.body, op.carried
        pairs = zip(body.sources[:carried], body.sinks[:carried], strict=True)
        states = [ir.State(current, after, np.empty(0)) for current, after in pairs]
        graph = ir.Graph(body.inputs[carried:], body.outputs[carried:], body.nodes, states)
        inner = Program(graph, self.instructions, self.unit)
        self.inner_flash[node] = sum(step.flash for step in inner.steps)
        inputs, outputs = names("input", node.inputs), names("output", node.outputs)
        values = [state.current for state in states]

        def transfer(outer: Sequence[str], tensors: Sequence[ir.Tensor], row: bool) -> str:
            """Copies between the node's arrays and the body's tensors, whichever way is due."""
            statements = []
            for name, x in zip(outer, tensors, strict=True):
                whole = View(f"({name} + t * {x.size})" if row else name, (1,))
                part = View(f"({inner.pointer(x)})", (1,))
                source, target = (whole, part) if name in inputs else (part, whole)
                statements.append(copy((x.size,), x.dtype, source, target))
            return "\n".join(statements)

        steps = node.inputs[-1].shape[0]
        order = f"{steps - 1}; t >= 0; t--" if op.reverse else f"0; t < {steps}; t++"
        iteration = [
            transfer(inputs[carried:], [port.tensor for port in inner.graph.inputs], row=True),
            inner.run(),
            transfer(outputs[carried:], [port.tensor for port in inner.graph.outputs], row=True),
        ]
        statements = [
            "uint8_t *memory = scratch;",
            transfer(inputs[:carried], values, row=False),
            block(f"for (int t = {order})", "\n".join(iteration)),
            transfer(outputs[:carried], values, row=False),
        ]
        return Code("scan", "\n".join(statements), scratch=inner.plan.size)


def _copy(source: ir.Tensor, target: ir.Tensor, layer: str = "") -> ir.Node:
    return ir.Node(ir.Map(ir.operand(0, source.dtype)), (source,), (target,), layer)


def _with_copies(graph: ir.Graph) -> ir.Graph:
    """The graph with its outputs in the arena, and with last nodes that update its states."""
    owners, nodes = storage(graph), list(graph.nodes)
    updates = [s for s in graph.states if owners.get(s.next, s.next) is not s.current]
    overwritten = {state.current for state in updates}

    def kept(x: ir.Tensor, layer: str, *, in_arena: bool) -> ir.Tensor:
        owner = owners.get(x, x)
        if owner in overwritten or (in_arena and owner.data is not None):
            nodes.append(_copy(x, ir.Tensor(*x.type), layer))
            return nodes[-1].output
        return x

    outputs = [replace(p, tensor=kept(p.tensor, p.name, in_arena=True)) for p in graph.outputs]
    values = [kept(state.next, "state", in_arena=False) for state in updates]
    nodes += [_copy(x, state.current, "state") for x, state in zip(values, updates, strict=True)]
    return ir.Graph(graph.inputs, outputs, nodes, graph.states)

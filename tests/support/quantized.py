"""Small tools for looking at quantized modules."""

import torch
from torch import nn
from torch.utils import _pytree as pytree


class Lambda(nn.Module):
    """`function(self, x)` as a model, with the given layers and buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                self.add_module(name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def calls(module, name):
    return [node for node in module.graph.nodes if _name(node) == name]


def outline(module):
    """The graph's operators, with `|` wherever an activation is rounded."""
    names = [_name(node) for node in module.graph.nodes]
    shown = [name for name in names if name and not name.startswith(("dequantize", "sym_size"))]
    return " ".join("|" if name.startswith("quantize") else name for name in shown)


def integers(module, dequantize):
    """The stored integers and scales behind a constant's dequantize node."""
    return tuple(module.get_buffer(node.target) for node in dequantize.args[:2])


def snr(expected, actual):
    assert expected.shape == actual.shape
    return float(20 * torch.log10(expected.detach().norm() / (expected - actual).detach().norm()))


def _name(node):
    is_call = node.op == "call_function"
    return getattr(node.target, "overloadpacket", node.target).__name__ if is_call else ""


def describe(program):
    """All of an exported program that a target reads, in a form that compares well."""
    lines = [*map(repr, program.graph_signature.input_specs + program.graph_signature.output_specs)]
    for node in program.graph.nodes:
        values = [] if node.op == "output" else pytree.tree_leaves(node.meta["val"])
        layouts = [(x.dtype, x.shape, x.stride()) for x in values if isinstance(x, torch.Tensor)]
        modules = [each for each in node.meta.get("nn_module_stack", {}).values() if each[0]]
        lines.append(f"{node} = {node.target}{node.args} {node.kwargs} {layouts} {modules}")
    tensors = {name: x.tolist() for name, x in {**program.state_dict, **program.constants}.items()}
    return (
        lines,
        tensors,
        program.call_spec,
        program.module_call_graph[0].signature.forward_arg_names,
    )

"""Decomposing single calls gives the graph that PyTorch's own trace of the whole program does."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import ExportedProgram

import quantport as qp
from quantport.pytorch import decomposition
from quantport.pytorch.capture import capture
from quantport.pytorch.walk import lower
from support.lowering import Lambda, traced


def listing(program):
    return [(n.name, n.target, str(n.args), str(n.kwargs)) for n in program.graph.nodes]


@pytest.mark.skipif(not decomposition.is_tested("torch"), reason="PyTorch does all the tracing")
def test_the_graph_and_its_names_are_pytorchs(monkeypatch):
    def forward(x):
        first, second = x.unbind(0)
        joined = torch.stack([first.tril(), torch.zeros(4, 4)])
        return torch.einsum("bik,bjk->bij", x, joined), F.glu(second), x.max(1).indices

    x = torch.randn(2, 4, 4)
    program = capture(traced(forward, [x]), (x,))
    with monkeypatch.context() as patches:
        patches.delattr(ExportedProgram, "run_decompositions")
        quick = lower(program).exported
    monkeypatch.setattr(decomposition, "is_tested", lambda library: False)
    assert listing(quick) == listing(lower(program).exported) != listing(program.exported)
    torch.testing.assert_close(quick.module()(x), forward(x))


def test_a_decomposition_that_writes_in_place_is_left_to_pytorch():
    def forward(x):
        return F.cosine_similarity(x, x.flip(1)), F.rrelu(x)

    x = torch.randn(3, 5)
    torch.testing.assert_close(qp.compile(Lambda(forward), (x,), target="reference")(x), forward(x))


def test_operands_that_share_a_fake_tensor_stay_apart():
    """A graph transform may give a new node the metadata of an old one."""

    def forward(x):
        return torch.stack([x.sin(), x.cos()])

    x = torch.randn(3)
    program = capture(traced(forward, [x]), (x,))
    _, sine, cosine, *_ = program.exported.graph.nodes
    cosine.meta["val"] = sine.meta["val"]
    torch.testing.assert_close(lower(program).exported.module()(x), forward(x))

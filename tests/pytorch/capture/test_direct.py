"""The direct export gives PyTorch's own functional program, or leaves the graph to PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quantport as qp
from quantport.pytorch import speed
from quantport.pytorch.capture import capture, direct
from quantport.pytorch.capture.direct import export_directly
from support.quantized import Lambda, describe

pytestmark = pytest.mark.skipif(
    not speed.is_tested("torch"), reason="add this release to speed.TESTED first"
)
aten = torch.ops.aten


def graph_module(model, *inputs, **options):
    return torch.export.export(model, inputs, **options).module()


def assert_as_pytorch(module, *inputs):
    expected = torch.export.export(module, inputs).run_decompositions({})
    assert describe(export_directly(module, inputs)) == describe(expected)


def views(x):
    """Each operator that may return a view, on a tensor of shape (2, 3, 4)."""
    like = torch.ones(4, 6)
    return [
        *x.chunk(2, 2),
        x.contiguous() + 1,
        x[:, :1].expand(2, 5, -1),
        x[:, :1].expand_as(x),
        x.flatten(1),
        x.flatten(1, 1) + 1,
        x.movedim(0, -1),
        x.mT,
        x.narrow(2, 1, 2),
        aten.numpy_T(x[0]),
        x.permute(2, 0, 1),
        x.reshape(-1, 6),
        x.reshape_as(like),
        x.split(2, 1)[1],
        x.split([1, 3], 2)[0],
        x[:1].squeeze(),
        x[:, :1].squeeze(1),
        x.swapaxes(0, 2),
        x[1].t(),
        x.transpose(0, 1),
        x.unbind(1)[2],
        x.unflatten(2, (2, 2)),
        x.unfold(2, 2, 1),
        x.unsqueeze(-1),
        x.view(2, 3, 2, 2),
        x.contiguous().view_as(like),
    ]


def test_every_view_on_contiguous_and_on_strided_tensors():
    x = torch.randn(2, 3, 4)
    model = Lambda(lambda _, x: views(x) + views(x.reshape(3, 2, 4).transpose(0, 1)))
    module = graph_module(model, x)
    assert {str(n.target).rpartition(".")[0] for n in module.graph.nodes} >= direct._VIEWS
    assert_as_pytorch(module, x)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv2d(2, 4, 3), nn.LSTM(4, 3, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 2))

    def forward(self, input, Gain):
        y = F.max_pool2d(self.conv(input).relu(), 2).flatten(2).transpose(1, 2)
        steps, (hidden, _) = self.lstm(y)
        scores = self.head(steps).softmax(-1) * Gain
        return {"scores": scores.view(input.shape[0], -1), "rest": [hidden, scores.argmax(1)]}


def test_a_quantized_model_with_a_free_batch_size():
    inputs = torch.randn(3, 2, 6, 6), torch.rand(1)
    quantized = qp.quantize(Mixed().eval().to(memory_format=torch.channels_last), [inputs])
    assert any(node.target is aten.sym_size.int for node in quantized.graph.nodes)
    assert_as_pytorch(quantized, *inputs)


def test_unused_calls_and_weights_and_results_that_repeat():
    def forward(m, x):
        x.relu(), torch.rand_like(x), m.lstm(x)
        y = m.used(x.relu() + torch.arange(4))
        return y, y, x

    x = torch.randn(2, 4)
    model = Lambda(forward, used=nn.Linear(4, 2), idle=nn.Linear(1, 1), lstm=nn.LSTM(4, 2))
    assert_as_pytorch(graph_module(model, x), x)


def write_through_view(m, x):
    y = x + 1
    y[0].zero_()
    return y


def without_gradients(m, x):
    with torch.no_grad():
        return x + 1


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


def not_persistent():
    model = Lambda(lambda m, x: x + m.offset)
    model.register_buffer("offset", torch.ones(4), persistent=False)
    return model


class NamedLikeACall(nn.Module):
    def forward(self, relu):
        return relu.relu()


LEFT_TO_PYTORCH = {
    "in place": lambda: Lambda(lambda m, x: (x + 1).relu_()),
    "write through a view": lambda: Lambda(write_through_view),
    "write to an input": lambda: Lambda(lambda m, x: x.add_(1) * 2),
    "state": lambda: Lambda(lambda m, x: m.total.add_(x) * 2, total=torch.zeros(2, 4)),
    "hidden write": lambda: nn.BatchNorm1d(4).train(),
    "cast": lambda: Lambda(lambda m, x: x.to(torch.int32)),
    "constant": lambda: Lambda(lambda m, x: x + torch.tensor([1.0, 2, 3, 4])),
    "size from data": lambda: Lambda(lambda m, x: x.nonzero()),
    "control flow": lambda: Lambda(lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])),
    "gradient mode": lambda: Lambda(without_gradients),
    "tied weights": tied,
    "buffer that is not saved": not_persistent,
    "clash of names": NamedLikeACall,
}


@pytest.mark.parametrize("case", LEFT_TO_PYTORCH)
def test_anything_else_is_left_to_pytorch_and_nothing_is_changed(case):
    x = torch.randn(2, 4)
    module = graph_module(LEFT_TO_PYTORCH[case](), x.clone())
    tensors = [x, *module.state_dict().values()]
    before = [each.clone() for each in tensors]
    assert export_directly(module, [x]) is None
    assert all(map(torch.equal, tensors, before))


def test_capture_traces_only_what_it_must(monkeypatch):
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), torch.randn(2, 2, 2)
    module, wrong = graph_module(model, x), torch.randn(3, 2, 2)
    with pytest.raises(qp.QuantportError, match="cannot trace"):
        capture(module, wrong)
    free = capture(model, x, [{0: torch.export.Dim("batch")}]).exported
    torch.testing.assert_close(free.module()(wrong), model(wrong))

    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    torch.testing.assert_close(capture(model, x).exported.module()(x), model(x))
    monkeypatch.delattr(torch.export, "export")
    torch.testing.assert_close(capture(module, x).exported.module()(x), model(x))
    monkeypatch.setitem(speed.TESTED, "torch", ())
    assert export_directly(module, [x]) is None

import pytest
import torch
from torch import nn
from torchao import quantization as ao

import quantport as qp
from quantport.pytorch.capture import capture, is_quantized
from support.cadence import PATTERNS, pattern
from support.quantized import Lambda, calls

TARGETS = ["cortex-m4", "onnx", "executorch", "cadence"]


@pytest.mark.quick(
    "keyword", "matmul", "image", "layer_norm", "add_cat", "softmax", "conv16", "w8a32_gru"
)
@pytest.mark.parametrize("name", PATTERNS)
def test_a_fused_graph_runs_on_the_cpu_and_lowers(name):
    case = pattern(name)
    assert calls(case.fused, case.operator)
    case.assert_faithful(case.fused.module())
    case.assert_faithful(
        qp.compile(case.fused, target="reference", integer_only="w8a32" not in name)
    )


@pytest.mark.quick(*(f"keyword-{target}" for target in TARGETS))
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", PATTERNS)
def test_a_fused_graph_is_a_source_for_each_target(name, target):
    case = pattern(name)
    case.assert_faithful(qp.compile(case.fused, target=target))


@pytest.mark.parametrize(
    "config",
    [
        ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(4)),
        ao.Int8DynamicActivationInt8WeightConfig(),
        ao.Int8WeightOnlyConfig(),
    ],
    ids=lambda config: type(config).__name__,
)
def test_tensor_subclasses_become_dequantized_integers(config):
    model, x = nn.Sequential(nn.Linear(16, 8)), torch.randn(2, 3, 16)
    ao.quantize_(model, config)
    program = capture(model, (x,))
    stored = {**program.exported.state_dict, **program.exported.constants}.values()
    assert is_quantized(program.original)
    assert {y.dtype for y in stored if y.numel() == 16 * 8} == {torch.int8}
    assert any("dequantize" in node.name for node in program.exported.graph.nodes)
    torch.testing.assert_close(program.exported.module()(x), model(x))


def test_state_is_not_mistaken_for_a_constant():
    def step(m, x):
        grid = (m.scale, m.zero, -128, 127, torch.int8)
        y = torch.ops.quantized_decomposed.quantize_per_tensor.tensor(m.total, *grid)
        m.total.add_(x)
        return y

    model = Lambda(step, total=torch.zeros(2), scale=torch.tensor(0.5), zero=torch.tensor(0))
    module = capture(model, (torch.ones(2),)).exported.module()
    assert [module(torch.ones(2))[0] for _ in range(3)] == [0, 2, 4]
    assert not model.total.any()


def test_the_cast_that_arms_quantizer_inserts_becomes_aten():
    qp.register_ops()
    cast = torch.ops.dim_order_ops._to_dim_order_copy.default
    model = Lambda(lambda m, x: cast(x, dtype=torch.int32) + 1)
    y = qp.compile(model, (torch.tensor([3, 4]),), target="reference")(torch.tensor([5, -6]))
    assert (y.dtype, y.tolist()) == (torch.int32, [6, -5])

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quantport as qp
from support.cadence import assert_faithful, pattern
from support.quantized import Lambda


def operators(artifact, folder):
    from executorch.exir._serialize._program import deserialize_pte_binary

    artifact.save(folder)
    program = deserialize_pte_binary((folder / "model.pte").read_bytes()).program
    return {operator.name for operator in program.execution_plan[0].operators}


@pytest.mark.parametrize(
    "name, expected",
    [
        ("keyword", "conv1d_nlc fully_connected"),
        ("image", "conv2d_nhwc max_pool2d_nhwc"),
        ("add_cat", "add linear"),
        ("matmul", "matmul"),
        ("layer_norm", "layer_norm"),
    ],
)
def test_it_fuses_a_graph_with_one_scale_for_each_weight(name, expected, tmp_path):
    case = pattern(name)
    artifact = qp.compile(case.unfused, case.samples[0], target="cadence", integer_only=True)
    case.assert_faithful(artifact)
    assert {f"cadence::quantized_{x}" for x in expected.split()} <= operators(artifact, tmp_path)


def quantized(model, shape, scheme="a8w8"):
    samples = [(torch.randn(shape),) for _ in range(32)]
    return qp.quantize(model.eval(), samples, scheme=scheme), samples


@pytest.mark.parametrize("scheme", ["a8w8", "a16w8"])
def test_a_scale_for_each_channel_is_kept_and_reported(scheme, tmp_path):
    model = nn.Sequential(
        nn.Conv1d(3, 8, 4, padding="same"), nn.ReLU6(), nn.Flatten(), nn.Linear(8 * 9, 5), nn.ReLU()
    )
    model[0].weight.data *= torch.logspace(-3, 0.5, 8).reshape(8, 1, 1)
    source, samples = quantized(model, (1, 3, 9), scheme)
    artifact = qp.compile(source, samples[0], target="cadence")
    assert_faithful(model, source, artifact, samples)
    assert min(artifact(*x).min() for x in samples) == 0  # the last ReLU lives in a quantize
    assert "cadence::quantized_conv2d_nhwc" in operators(artifact, tmp_path)
    assert {"0", "3"} <= set(artifact._build.float_layers)


def test_an_overhanging_average_counts_as_in_pytorch():
    model = nn.Sequential(nn.AvgPool2d(3, 2, (1, 0), ceil_mode=True))
    source, samples = quantized(model, (1, 2, 6, 6))
    assert_faithful(model, source, qp.compile(source, samples[0], target="cadence"), samples)


def test_state_carries_over_until_reset():
    def step(m, x):
        window = torch.cat([m.past, x], 1)
        m.past.copy_(x)
        return F.relu(m.layer(window))

    model = Lambda(step, layer=nn.Linear(8, 6), past=torch.ones(1, 4))
    source, samples = quantized(copy.deepcopy(model), (1, 4))
    artifact = qp.compile(source, samples[0], target="cadence")
    first = artifact(*samples[0])
    assert not torch.equal(artifact(*samples[0]), first)
    artifact.reset()
    assert torch.equal(artifact(*samples[0]), first)
    assert artifact.verify(samples).ok


def test_run_time_scales_and_dynamic_axes_are_refused():
    source, samples = quantized(nn.Sequential(nn.Linear(32, 4)), (2, 32), "8da4w")
    with pytest.raises(qp.QuantportError, match="one fixed scale"):
        qp.compile(source, samples[0], target="cadence")
    with pytest.raises(qp.QuantportError, match="dynamic axis"):
        qp.compile(
            source, samples[0], target="cadence", dynamic_shapes=({0: torch.export.Dim("n")},)
        )


@pytest.mark.parametrize("name", ["FuseQuantDequantToRequantizePass", "RemoveBranchedQuantDequant"])
def test_a_pass_that_must_not_run_cannot_slip_in_under_a_new_name(name, monkeypatch):
    case = pattern("matmul")
    from executorch.backends.cadence.aot import compiler, passes

    pipeline = passes.get_passes(compiler.CompileMode.DEFAULT)
    renamed = [type("New", (step,), {}) if step.__name__ == name else step for step in pipeline]
    monkeypatch.setattr(passes, "get_passes", lambda mode: renamed)
    with pytest.raises(qp.QuantportError, match=rf"^executorch lacks .*{name}.* executorch>="):
        qp.compile(case.unfused, case.samples[0], target="cadence")

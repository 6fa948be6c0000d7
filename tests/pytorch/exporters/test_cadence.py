import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quantport as qp
from support.cadence import assert_faithful, pattern
from support.exported import SideBySide
from support.quantized import Lambda


def operators(artifact, folder):
    from executorch.exir._serialize._program import deserialize_pte_binary

    artifact.save(folder)
    program = deserialize_pte_binary((folder / "model.pte").read_bytes()).program
    plan = program.execution_plan[0]
    calls = (step.instr_args for step in plan.chains[0].instructions)
    return Counter(plan.operators[call.op_index].name for call in calls)


@torch.no_grad()
def compiled_faithfully(models, source, samples, **options):
    """Compiles a `SideBySide`, and checks each output. Returns those too, for all samples."""
    artifact = qp.compile(source, samples[0], target="cadence", **options)
    ideal, had, has = (
        [torch.stack(output) for output in zip(*(run(*x) for x in samples), strict=True)]
        for run in (models, source, artifact)
    )
    for outputs in zip(ideal, had, has, strict=True):
        assert_faithful(*outputs)
    return artifact, has


def test_it_fuses_graphs_with_one_scale_for_each_weight(tmp_path):
    cases = [pattern(name) for name in ("keyword", "image", "add_cat", "matmul", "layer_norm")]
    models, source = SideBySide(*(x.model for x in cases)), SideBySide(*(x.unfused for x in cases))
    samples = [sum(calls, ()) for calls in zip(*(x.samples for x in cases), strict=True)]
    artifact, _ = compiled_faithfully(models, source, samples, integer_only=True)
    fused = "conv1d_nlc fully_connected conv2d_nhwc max_pool2d_nhwc add linear matmul layer_norm"
    assert {f"cadence::quantized_{x}" for x in fused.split()} <= set(operators(artifact, tmp_path))


def quantized(model, shape, scheme="a8w8"):
    samples = [(torch.randn(shape),) for _ in range(32)]
    return qp.quantize(model.eval(), samples, scheme=scheme), samples


def test_a_scale_for_each_channel_an_overhanging_average_and_an_embedding(tmp_path):
    model = nn.Sequential(
        nn.Conv1d(3, 8, 4, padding="same"), nn.ReLU6(), nn.Flatten(), nn.Linear(8 * 9, 5), nn.ReLU()
    )
    model[0].weight.data *= torch.logspace(-3, 0.5, 8).reshape(8, 1, 1)
    pool = nn.Sequential(nn.AvgPool2d(3, 2, (1, 0), ceil_mode=True))
    models = SideBySide(model, copy.deepcopy(model), pool, nn.Embedding(10, 4)).eval()
    shapes = (1, 3, 9), (1, 3, 9), (1, 2, 6, 6)
    samples = [(*map(torch.randn, shapes), torch.randint(10, (1, 3))) for _ in range(32)]
    source = qp.quantize(models, samples, overrides={"models.1": "a16w8"})
    artifact, results = compiled_faithfully(models, source, samples)
    assert results[0].min() == results[1].min() == 0  # the last ReLU lives in a quantize
    counts = operators(artifact, tmp_path)
    assert counts["cadence::quantized_conv2d_nhwc"] == 2
    assert counts["cadence::quantized_embedding_byte"] == 1
    scaled = {f"models.{case}.{layer}" for case in (0, 1) for layer in (0, 3)}
    assert scaled <= set(artifact.report().float_layers)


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

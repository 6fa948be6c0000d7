"""Each rewrite, as a CPU kernel, in the frontend and in a plain ONNX export."""

import inspect

import onnxruntime
import pytest
import torch
from torch.nn import functional as F

import quantport as qp
from quantport.pytorch.capture import capture
from quantport.pytorch.ops import CANONICAL, NAMESPACES, find_operator, is_out_variant
from quantport.pytorch.ops.upstream import defined_operators, overload_named
from support.quantized import Lambda

qd, ao, cadence = torch.ops.quantized_decomposed, torch.ops.torchao, torch.ops.cadence
INT8 = (-128, 127, torch.int8)


@pytest.fixture(autouse=True)
def registered():
    qp.register_ops()


def codes(*shape, low=-128, high=127, dtype=torch.int8):
    return torch.randint(low, high + 1, shape, dtype=dtype)


def scales(*shape):
    return torch.rand(shape) / 50 + 0.01


def test_every_upstream_operator_is_handled_or_declined():
    names = [x for x in defined_operators(*NAMESPACES) if "torchao" not in x or "affine" in x]
    assert len(names) > 200
    assert [name for name in names if not find_operator(name)] == []
    for name in names:
        operator, overload = find_operator(name), overload_named(name)
        if operator.rewrite:
            inputs = [item for item in overload._schema.arguments if not item.is_write]
            if not inspect.isbuiltin(operator.rewrite):
                inspect.signature(operator.rewrite).bind(*inputs)
        else:
            assert operator.reason or overload in CANONICAL or is_out_variant(name), name
        keys = ("CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
        has_kernel = any(torch._C._dispatch_has_kernel_for_dispatch_key(name, k) for k in keys)
        assert has_kernel or operator.reason, name


def affine(x, block, mapping, dtype=torch.int8, bounds=(None, None)):
    scale, zero = ao.choose_qparams_affine(
        x, mapping, block, dtype, *bounds, None, None, torch.int32
    )
    y = ao.quantize_affine(x, block, scale, zero, dtype, *bounds)
    return ao.dequantize_affine(y, block, scale, zero, dtype, *bounds)


def per_tensor(x, choose):
    parameters = choose(x, -128, 127, 1e-7, torch.int8)
    y = qd.quantize_per_tensor.tensor(x, *parameters, *INT8)
    return qd.dequantize_per_tensor.tensor(y, *parameters, *INT8)


def per_token(x, choose):
    parameters = choose(x, torch.int8)
    y = qd.quantize_per_token(x, *parameters, *INT8)
    return qd.dequantize_per_token(y, *parameters, *INT8, torch.float32)


def zoo(m, x):
    """A result for each operator that upstream can run itself."""
    rows = (x[:, 0] > 0).long() + 2
    narrow = (m.scale, m.zero, m.low, m.high, torch.int8)
    group = (m.scales, m.zeros, -8, 7, torch.int8, 4)
    return {
        "tokens": affine(x, [1, 8], "ASYMMETRIC"),
        "whole": affine(x, list(x.shape), "SYMMETRIC_NO_CLIPPING_ERR"),
        "groups": affine(x, [1, 4], "SYMMETRIC", bounds=(-8, 7)),
        "tiles": affine(m.weight, [2, 4], "ASYMMETRIC", torch.uint8) @ x.T,
        "columns": affine(m.weight, [6, 1], "SYMMETRIC") @ x.T,
        "weight": ao.dequantize_affine(m.table, [1, 4], m.scales, m.zeros, torch.int8) @ x.T,
        "offsets": ao.dequantize_affine(m.table, [1, 4], m.scales, m.scales * 9, torch.int8) @ x.T,
        "dynamic": per_tensor(x, qd.choose_qparams.tensor),
        "symmetric": per_tensor(x, qd.choose_qparams_symmetric.tensor),
        "token": per_token(x, qd.choose_qparams_per_token),
        "asymmetric token": per_token(x, qd.choose_qparams_per_token_asymmetric),
        "tensor2": qd.dequantize_per_tensor.tensor2(
            qd.quantize_per_tensor.tensor2(x, *narrow), *narrow
        ),
        "group": qd.quantize_per_channel_group(m.weight, *group).float() @ x.T,
        "fake": qd.fake_quant_per_channel(x, m.weight[0].abs(), m.table[0].int(), 1, -128, 127),
        "byte": qd.embedding_byte(m.table, m.scales, m.zeros.float(), -8, 7, rows),
        "4bit": qd.embedding_4bit(m.packed, m.scales, None, -8, 7, rows),
        "2bit": qd.embedding_2bit.dtype(m.packed, m.scales, None, -2, 1, rows, dtype=torch.float32),
    }


def zoo_model(*names):
    return Lambda(
        lambda m, x: {k: y for k, y in zoo(m, x).items() if k in names or not names},
        weight=torch.randn(6, 8) / 8,
        table=codes(6, 8, low=-8, high=7),
        packed=codes(6, 4, low=0, high=255, dtype=torch.uint8),
        scales=scales(6, 2),
        zeros=codes(6, 2, low=-3, high=3),
        **{
            k: torch.tensor(v)
            for k, v in {"scale": 0.05, "zero": 3, "low": -20, "high": 30}.items()
        },
    )


def test_the_frontend_leaves_only_canonical_operators_at_any_batch_size():
    model = zoo_model()
    program = capture(model, (torch.randn(3, 8),), ({0: torch.export.Dim("batch", min=2)},))
    left = {
        n.target
        for n in program.exported.graph.nodes
        if getattr(n.target, "namespace", "") in NAMESPACES
    }
    assert left <= CANONICAL
    x = torch.randn(5, 8)
    torch.testing.assert_close(program.exported.module()(x), model(x))


def test_a_plain_onnx_export_takes_other_operators_through_their_rewrites():
    names = ("whole", "weight", "4bit")
    model, x = zoo_model(*names), torch.randn(5, 8)
    exported = torch.onnx.export(
        model,
        (torch.randn(3, 8),),
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        custom_translation_table=qp.onnx_translations(),
        verbose=False,
    )
    assert "DequantizeLinear" in {node.op_type for node in exported.model.graph}
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    results = map(torch.from_numpy, session.run(None, {"x": x.numpy()}))
    torch.testing.assert_close(dict(zip(names, results, strict=True)), model(x))


@pytest.mark.parametrize("name, shape", [("mixed_linear", (6, 3)), ("mixed_mm", (6,))])
def test_mixed_products_agree_with_executorchs_kernels(name, shape):
    operator, is_linear = getattr(qd, name), name == "mixed_linear"
    inputs = (torch.randn(2, 8 if is_linear else 6), codes(6, 8), scales(*shape), None)
    expected = operator.out(*inputs, out=torch.empty(2, 6 if is_linear else 8))
    torch.testing.assert_close(operator.default(*inputs), expected)


def test_add_agrees_with_executorchs_kernel():
    a, b = (codes(40, low=0, high=255, dtype=torch.uint8) for _ in range(2))
    inputs = (a, 0.013, 100, 0, 255, b, 0.021, 140, 0, 255, 0.0317, 120, 0, 255)
    expected = qd.add.out(*inputs, out=torch.empty_like(a))
    assert torch.equal(qd.add.default(*inputs), expected)
    assert torch.equal(qd.add_relu(*inputs), expected.clamp(min=120))
    real = ((a.float() - 100) * 0.013 + 0.5) / 0.0317 + 120
    scalar = qd.add.scalar(*inputs[:5], torch.uint8, 0.5, *inputs[-4:], torch.uint8)
    assert (scalar - real).abs().max() <= 0.501


def test_cadences_linear_has_a_positive_multiplier_for_each_channel_and_an_out_variant():
    x, weight, bias = codes(3, 8), codes(4, 8), codes(4, dtype=torch.int32)
    multiplier = torch.tensor(
        [2**30, 1_500_000_001, 2_000_000_003, 1_234_567_891], dtype=torch.int32
    )
    shift = torch.tensor([-8, -9, -7, -10], dtype=torch.int32)
    inputs = (x, weight, bias, 5, torch.tensor([-3], dtype=torch.int32), multiplier, shift, 7, None)
    sums = (x.long() - 5) @ (weight.long() + 3).T + bias
    exact = (sums * multiplier.double() / 2**31 * 2.0**shift + 7).clamp(-128, 127)
    out = torch.empty(3, 4, dtype=torch.int8)
    assert cadence.quantized_linear.out(*inputs, out=out) is out
    assert torch.equal(out, cadence.quantized_linear.default(*inputs))
    assert (out - exact).abs().max() <= 0.501


def test_cadences_softmax_masks_what_comes_after_each_rows_position():
    x, mask = codes(3, 6), torch.zeros(1, dtype=torch.int32)
    y = cadence.quantized_softmax.per_tensor(
        x, mask, -1, 1, torch.tensor([1]), 0.02, 0, 1 / 255, -128
    )
    for row in range(3):
        expected = F.pad((x[row, : row + 2] * 0.02).softmax(0), (0, 4 - row))
        assert (y[row].float() + 128 - expected * 255).abs().max() <= 0.501


def test_cadences_patches_make_convolutions_products():
    x, weight = torch.randn(2, 3, 5, 6), torch.randn(4, 3, 3, 2)
    zero, window = torch.zeros(1, dtype=torch.int32), ([3, 2], [1, 2], [1, 0], [2, 3])
    rows = cadence.im2row(x.movedim(1, -1), *window, zero, True)
    expected = F.conv2d(x, weight, None, [2, 3], [1, 0], [1, 2])
    torch.testing.assert_close(rows @ weight.flatten(1).T, expected.flatten(2).mT)
    rows = cadence.transposed_im2row(x, *window, [1, 0], zero, False)
    expected = F.conv_transpose2d(
        x, weight.flip(2, 3).transpose(0, 1), None, [2, 3], [1, 0], [1, 0], 1, [1, 2]
    )
    torch.testing.assert_close(rows @ weight.flatten(1).T, expected.flatten(2).mT)


def test_a_declined_operator_is_refused_with_its_reason():
    model = Lambda(lambda m, x: cadence.idma_copy(x))
    with pytest.raises(qp.QuantportError, match=r"cadence::idma_copy .* memory transfers"):
        capture(model, (torch.ones(2),))

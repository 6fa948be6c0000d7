"""Architectures as `transformers` defines them, in small configurations with random weights."""

import pytest
import torch
from torch import nn

import quantport as qp
from support.agreement import assert_faithful, outputs_of
from support.quantized import Lambda

SIZE = 32
CONFIGURATIONS = {
    "MobileNetV1": {"depth_multiplier": 0.25},
    "MobileNetV2": {"depth_multiplier": 0.35},
    "EfficientNet": {"width_coefficient": 0.25, "depth_coefficient": 0.3, "hidden_dim": 320},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]},
    "ViT": {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "patch_size": 8,
    },
}


def classifier(name):
    import transformers

    options = {"image_size": SIZE, "num_labels": 10, **CONFIGURATIONS[name]}
    config = getattr(transformers, f"{name}Config")(**options)
    network = getattr(transformers, f"{name}ForImageClassification")(config)
    # The default initialisation lets the signal die out, which would leave nothing to compare.
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = None
    with torch.no_grad():
        network.train()(torch.randn(64, 3, SIZE, SIZE))
    return Lambda(lambda self, x: self.network(x).logits, network=network)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_architecture(name):
    model, samples = classifier(name), [(torch.randn(1, 3, SIZE, SIZE),) for _ in range(48)]
    quantized = qp.quantize(model, samples)
    artifact = qp.compile(quantized, samples[0], target="c", integer_only=True)
    (results,) = assert_faithful(model, quantized, artifact, samples)
    reference = qp.compile(quantized, samples[0], target="reference")
    assert torch.equal(outputs_of(reference, samples[:4])[0], results[:4])

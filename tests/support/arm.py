"""Arm's own quantizer."""

import torch
from executorch.backends.arm import quantizer as arm
from executorch.backends.arm.ethosu import EthosUCompileSpec
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

SCHEMES = {
    "a8w8": arm.get_symmetric_quantization_config,
    "a16w8": arm.get_symmetric_a16w8_quantization_config,
}


def arm_quantize(model, calibration, scheme="a8w8"):
    quantizer = arm.EthosUQuantizer(EthosUCompileSpec("ethos-u85-256"))
    quantizer.set_global(SCHEMES[scheme]())
    exported = torch.export.export(model, (calibration[0],)).module(check_guards=False)
    prepared = prepare_pt2e(exported, quantizer)
    for x in calibration:
        prepared(x)
    return convert_pt2e(prepared)

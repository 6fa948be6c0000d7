"""The four networks of the MLPerf Tiny benchmark (MLCommons), up to their logits.

Only the architectures are theirs. The weights are seeded, which leaves no dead channels to skip.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    """A convolution padded as TensorFlow's SAME pads an even-sized image."""
    if stride == 1 or kernel == 1:
        return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
    return nn.Sequential(
        nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(inputs, outputs, kernel, stride, groups=groups)
    )


def separable(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    depthwise = conv(inputs, inputs, 3, stride, groups=inputs)
    return nn.Sequential(depthwise, nn.ReLU(), conv(inputs, outputs, 1), nn.ReLU())


def head(channels: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv(inputs, outputs, 3, stride), nn.ReLU(), conv(outputs, outputs, 3)
        )
        self.skip = nn.Identity() if stride == 1 else conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.skip(x))


def keyword_spotting() -> nn.Module:
    stem = [nn.ZeroPad2d((1, 1, 4, 5)), nn.Conv2d(1, 64, (10, 4), 2), nn.ReLU()]
    return nn.Sequential(*stem, *(separable(64, 64) for _ in range(4)), head(64, 12))


def image_classification() -> nn.Module:
    blocks = [Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)]
    return nn.Sequential(conv(3, 16, 3), nn.ReLU(), *blocks, head(64, 10))


def visual_wake_words() -> nn.Module:
    widths = [8, 16, 32, 32, 64, 64, 128, 128, 128, 128, 128, 128, 256, 256]
    strides = [1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1]
    blocks = map(separable, widths, widths[1:], strides)
    return nn.Sequential(conv(3, 8, 3, 2), nn.ReLU(), *blocks, head(256, 2))


def anomaly_detection() -> nn.Module:
    widths = [640, 128, 128, 128, 128, 8, 128, 128, 128, 128]
    hidden = [m for pair in pairwise(widths) for m in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(128, 640))


NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "kws": (keyword_spotting, (1, 1, 49, 10)),
    "ic": (image_classification, (1, 3, 32, 32)),
    "vww": (visual_wake_words, (1, 3, 96, 96)),
    "ad": (anomaly_detection, (1, 640)),
}


def network(name: str) -> nn.Module:
    torch.manual_seed(0)
    model = NETWORKS[name][0]().eval()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return model


def samples(name: str, count: int = 16) -> list[Tensor]:
    """Seeded noise. Images are channels-last, as a camera gives them."""
    generator = torch.Generator().manual_seed(1)
    drawn = [torch.randn(NETWORKS[name][1], generator=generator) for _ in range(count)]
    return [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in drawn]

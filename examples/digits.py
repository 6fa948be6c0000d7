"""Trains a digit classifier, compiles it to C and runs it on an emulated Cortex-M4."""

from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import quantport as qp


def load_data() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """8 x 8 handwritten digits (Alpaydin and Kaynak, UCI): three quarters to train, one to test."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 4 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * 4 * 4, 10),
    )


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracy(model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> float:
    scores = torch.cat([model(image) for image in images.split(1)])
    return (scores.argmax(1) == labels).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    (images, labels), test_set = load_data()
    model = network()
    train(model, images, labels, epochs=10, rate=5e-3)
    model.eval()

    quantized = qp.quantize(model, calibration=images[:256])
    artifact = qp.compile(
        quantized, (images[:1],), target="cortex-m4", name="digits", integer_only=True
    )
    artifact.save("build/digits")

    print(artifact.report())
    print(f"\nFloat accuracy:   {accuracy(model, *test_set):.1%}")
    print(f"On-chip accuracy: {accuracy(artifact, *test_set):.1%} (emulated Cortex-M4)")
    print("The C code is in build/digits.")


if __name__ == "__main__":
    main()

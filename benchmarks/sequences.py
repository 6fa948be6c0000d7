"""Prints what recurrent classifiers cost on a Cortex-M4, as the table of docs/sequences.md."""

import torch
from torch import Tensor, nn

import quantport as qp

FEATURES, HIDDEN, CLASSES = 10, 64, 12


class Classifier(nn.Module):
    def __init__(self, kind: type[nn.LSTM] | type[nn.GRU]) -> None:
        super().__init__()
        self.layer = kind(FEATURES, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layer(x)[0][:, -1])


def main() -> None:
    print("| Layer | Steps | Flash | RAM | Cycles a step | Cycles a MAC |")
    print("| --- " * 6 + "|")
    for kind in (nn.LSTM, nn.GRU):
        for steps in (10, 100):
            torch.manual_seed(0)
            samples = torch.randn(32, steps, FEATURES)
            quantized = qp.quantize(Classifier(kind).eval(), samples)
            report = qp.compile(quantized, (samples[:1],), target="cortex-m4").report()
            print(
                f"| {kind.__name__} | {steps} | {report.flash:,} | {report.ram:,} "
                f"| {report.cycles // steps:,} | {report.cycles / report.macs:.2f} |"
            )


if __name__ == "__main__":
    main()

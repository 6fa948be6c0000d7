"""The sliding window that convolution and pooling share."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quantport.ir.tensor import require

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """Each pair is (height, width); `padding` is ((top, bottom), (left, right))."""

    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))

    @property
    def span(self) -> Pair:
        """The extent of the dilated kernel."""
        height, width = ((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))
        return height, width

    def output_size(self, height: int, width: int) -> Pair:
        require(min(*self.kernel, *self.stride, *self.dilation) >= 1, "a window's steps are >= 1")
        require(min(map(min, self.padding)) >= 0, "padding is not negative")
        axes = zip((height, width), self.padding, self.span, self.stride, strict=True)
        rows, columns = ((size + sum(pad) - span) // step + 1 for size, pad, span, step in axes)
        require(rows > 0 and columns > 0, "the window fits the padded input")
        return rows, columns

    def taps(self, x: np.ndarray, fill: float) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each kernel position in row-major order, the NHWC elements that it meets."""
        rows, columns = self.output_size(*x.shape[1:3])
        padded = np.pad(x, ((0, 0), *self.padding, (0, 0)), constant_values=fill)
        for i, j in np.ndindex(self.kernel):
            start = padded[:, i * self.dilation[0] :, j * self.dilation[1] :]
            yield i, j, start[:, :: self.stride[0], :: self.stride[1]][:, :rows, :columns]

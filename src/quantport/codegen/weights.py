"""Layouts of weights that several kernels use."""

from dataclasses import dataclass

import numpy as np

from quantport.codegen.syntax import block


@dataclass(frozen=True, eq=False)
class WeightRows:
    """Weights in rows along their last axis. Each row starts on a byte."""

    weights: np.ndarray
    in_nibbles: bool

    @property
    def packed(self) -> np.ndarray:
        """Of two weights that share a byte, the first has the low bits."""
        rows = self.weights.reshape(-1, self.weights.shape[-1])
        if not self.in_nibbles:
            return rows
        rows = np.pad(rows, ((0, 0), (0, rows.shape[1] % 2)))
        return rows[:, 0::2] & 15 | rows[:, 1::2] << 4

    def dot(self, row: str, element: str) -> str:
        """Adds to `sum` a row of the array `weights`, times `element` with each index for `{}`."""
        depth = self.weights.shape[-1]
        pitch = (depth + 1) // 2 if self.in_nibbles else depth
        start = f"const int8_t *row = weights + ({row}) * {pitch};\n"

        def term(index: object, weight: str) -> str:
            return f"sum += {element.format(index)} * {weight};\n"

        if not self.in_nibbles:
            return f"{start}for (int k = 0; k < {depth}; k++) {term('k', 'row[k]')}"
        pair = term("2 * k", "qp_low_nibble(row[k])") + term("2 * k + 1", "(row[k] >> 4)")
        last = term(depth - 1, f"qp_low_nibble(row[{depth // 2}])") * (depth % 2)
        return f"{start}{block(f'for (int k = 0; k < {depth // 2}; k++)', pair)}\n{last}"


@dataclass(frozen=True, eq=False)
class ChannelRecords:
    """A record of words for each output channel: its bias, its weights and its requantization.

    `parameters` holds all but the weights. If the weights are `shared`, the two are stored apart,
    and a record is put together in the scratch when it is needed.
    """

    weights: np.ndarray
    parameters: np.ndarray
    shared: bool

    @property
    def words(self) -> int:
        return self.weights.shape[1] + self.parameters.shape[1]

    @property
    def constants(self) -> dict[str, np.ndarray]:
        if self.shared:
            return {"weights": self.weights, "parameters": self.parameters}
        return {
            "weights": np.hstack([self.parameters[:, :1], self.weights, self.parameters[:, 1:]])
        }

    def join(self, channel: str, record: str) -> str:
        """C that writes a channel's record to the words at `record`."""
        taps, others = self.weights.shape[1], self.parameters.shape[1]
        return (
            f"for (int i = 0; i < {taps}; i++) "
            f"({record})[1 + i] = weights[({channel}) * {taps} + i];\n"
            f"for (int i = 0; i < {others}; i++) "
            f"({record})[i ? {taps} + i : 0] = parameters[({channel}) * {others} + i];"
        )

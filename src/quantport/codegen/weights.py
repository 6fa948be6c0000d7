"""How weights are stored: a byte each, or two to a byte where 4 bits hold them all."""

from dataclasses import dataclass

import numpy as np

from quantport.codegen.syntax import block


def is_4_bit(weights: np.ndarray) -> bool:
    return bool(weights.dtype.kind == "i" and weights.min() >= -8 and weights.max() <= 7)


@dataclass(frozen=True, eq=False)
class Rows:
    """Integer weights, in rows along their last axis. Each row starts on a byte."""

    weights: np.ndarray

    @property
    def packed(self) -> np.ndarray:
        """Of two that share a byte, the first has the low bits."""
        rows = self.weights.reshape(-1, self.weights.shape[-1])
        if not is_4_bit(rows):
            return rows
        rows = np.pad(rows, ((0, 0), (0, rows.shape[1] % 2)))
        return rows[:, 0::2] & 15 | rows[:, 1::2] << 4

    def dot(self, row: str, element: str) -> str:
        """Adds to `sum` a row of the array `weights`, times `element` with each index for `{}`."""
        depth, packed = self.weights.shape[-1], is_4_bit(self.weights)
        start = (
            f"const int8_t *row = weights + ({row}) * {(depth + 1) // 2 if packed else depth};\n"
        )
        if not packed:
            return (
                f"{start}for (int k = 0; k < {depth}; k++) sum += {element.format('k')} * row[k];"
            )

        def term(index: object, weight: str) -> str:
            return f"sum += {element.format(index)} * {weight};\n"

        pair = term("2 * k", "qp_low_nibble(row[k])") + term("2 * k + 1", "(row[k] >> 4)")
        last = term(depth - 1, f"qp_low_nibble(row[{depth // 2}])") * (depth % 2)
        return f"{start}{block(f'for (int k = 0; k < {depth // 2}; k++)', pair)}\n{last}"

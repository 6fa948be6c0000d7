"""The constants of a kernel that takes one channel at a time."""

import numpy as np


class ChannelRecords:
    """A record of words for each output channel: its bias, its weights and its requantization.

    `parameters` holds all but the weights. If the weights are `shared`, the two are stored apart,
    and a record is put together in the scratch when it is needed.
    """

    def __init__(self, weights: np.ndarray, parameters: np.ndarray, shared: bool) -> None:
        self.shared, self.taps, self.others = shared, weights.shape[1], parameters.shape[1]
        self.words = self.taps + self.others
        self.constants = {"weights": weights, "parameters": parameters}
        if not shared:
            self.constants = {"weights": np.hstack([parameters[:, :1], weights, parameters[:, 1:]])}

    def join(self, channel: str, record: str) -> str:
        """C that writes a channel's record to the words at `record`."""
        taps, others = self.taps, self.others
        return (
            f"for (int i = 0; i < {taps}; i++) "
            f"({record})[1 + i] = weights[({channel}) * {taps} + i];\n"
            f"for (int i = 0; i < {others}; i++) "
            f"({record})[i ? {taps} + i : 0] = parameters[({channel}) * {others} + i];"
        )

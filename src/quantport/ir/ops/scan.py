"""The loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantport.ir.graph import Graph, Node, Op
from quantport.ir.interpreter import Interpreter
from quantport.ir.tensor import Tensor, Type, require
from quantport.ir.verifier import verify


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """Runs `body` once for each index along the first axis of its sequences.

    The first `carried` inputs start values that each step hands to the next; the rest are
    sequences. The body takes the carried values and one row of each sequence, and returns the
    next carried values and one row of each further result. The node's results are the last
    carried values and those rows, stacked at their step's index.
    """

    body: Graph
    carried: int
    reverse: bool = False

    def result_types(self, inputs: Sequence[Tensor]) -> list[Type]:
        verify(self.body)
        require(not self.body.states, "a loop's body has no state of its own")
        carried, sequences = [x.type for x in inputs[: self.carried]], inputs[self.carried :]
        lengths = {x.shape[:1] for x in sequences}
        require(len(lengths) == 1 and () not in lengths, "the sequences have one length")
        rows = [Type(x.shape[1:], x.dtype) for x in sequences]
        require([x.type for x in self.body.sources] == carried + rows, "the body's inputs match")
        returned = [x.type for x in self.body.sinks]
        require(returned[: self.carried] == carried, "carried values keep their types")
        steps = lengths.pop()
        return carried + [Type(steps + shape, dtype) for shape, dtype in returned[self.carried :]]

    def results(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        carried, sequences = list(inputs[: self.carried]), inputs[self.carried :]
        direction = -1 if self.reverse else 1
        body, rows = Interpreter(self.body), []
        for step in range(len(sequences[0]))[::direction]:
            returned = body.run(carried + [sequence[step, ...] for sequence in sequences])
            carried = returned[: self.carried]
            rows.append(returned[self.carried :])
        return carried + [np.stack(column) for column in zip(*rows[::direction], strict=True)]

    def macs(self, node: Node) -> int:
        return node.inputs[-1].shape[0] * sum(inner.macs for inner in self.body.nodes)

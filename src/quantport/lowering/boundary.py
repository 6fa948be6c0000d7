"""The tensors that enter and leave a graph: inputs, state and outputs."""

from dataclasses import replace

import numpy as np

from quantport import ir
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.qparams import QParams
from quantport.lowering.values import Constant, Floats, Quantized, Value, read

# How the device holds each integer type of a model.
_DEVICE_TYPES = {
    **{dtype: dtype for dtype in (ir.UINT8, ir.INT8, ir.INT16, ir.INT32)},
    np.dtype(bool): ir.UINT8,
    np.dtype(np.int64): ir.INT32,
}


class Placeholder(Value):
    """An input or a state. It is stored as codes if all its readers ask for the same codes.

    Until `settle` decides that, readers get tensors that no node writes yet. `settle` puts those
    nodes into the graph of `b`, which runs before the readers.
    """

    def __init__(self, b: LayerBuilder, dtype: np.dtype) -> None:
        self.b, self.shape, self.dtype = b, b.shape, dtype
        self.asked: dict[QParams | None, ir.Tensor] = {}
        self.stored = None if dtype.kind == "f" else self._storage(_integer_qparams(dtype))

    def exact(self) -> Quantized | None:
        return self.stored.exact() if self.stored else None

    def write(self, qparams: QParams | None = None) -> ir.Tensor:
        if self.stored:
            return self.stored.write(qparams)
        return self.asked.setdefault(qparams, self._storage(qparams).tensor)

    quantize = floats = write

    def settle(self) -> Quantized | Floats:
        if self.stored:
            return self.stored
        wanted = {qparams and qparams.widened for qparams in self.asked}
        common = wanted.pop() if len(wanted) == 1 else None
        # A symmetric range lacks the lowest code. Letting that code pass saves a whole clamp.
        self.stored = stored = self._storage(common and replace(common, low=common.low + 1))
        for asked, promised in self.asked.items():
            _fill(self.b, promised, ir.Reshape(self.shape), stored.write(asked))
        return stored

    def _storage(self, qparams: QParams | None) -> Quantized | Floats:
        dtype = qparams.dtype if qparams else ir.FLOAT32
        return read(self.b, ir.Tensor(self.shape, dtype), qparams)


class Boundary:
    """Gives `graph` its ports. Make the placeholders, lower the layers, then call `finish`."""

    def __init__(self) -> None:
        self.graph = ir.Graph()
        self._conversions = ir.Graph()  # from a placeholder's storage to what its readers ask for
        self._inputs: list[tuple[Placeholder, tuple[int, ...]]] = []

    def placeholder(self, b: LayerBuilder, dtype: np.dtype) -> Placeholder:
        return Placeholder(replace(b, graph=self._conversions), dtype)

    def input(self, b: LayerBuilder, dtype: np.dtype, order: tuple[int, ...] = ()) -> Placeholder:
        """`order` lists the axes as the caller's memory holds them, if not in logical order."""
        self._inputs.append((x := self.placeholder(b, dtype), order))
        return x

    def state(self, x: Placeholder, initial: Constant, written: Value) -> None:
        if not x.asked and (codes := written.exact()):  # nothing reads it, so any scale will do
            x.quantize(codes.qparams)
        stored = x.settle()
        qparams = stored.qparams.widened if isinstance(stored, Quantized) else None
        first, following = initial.write(qparams), written.write(qparams)
        assert first.data is not None
        self.graph.states.append(ir.State(stored.tensor, following, first.data))

    def output(self, b: LayerBuilder, x: Value, dtype: np.dtype, name: str) -> None:
        if dtype.kind == "f":
            codes = x.exact()
            tensor = codes.tensor if codes else x.floats()
        else:
            codes, tensor = None, x.quantize(qparams := _integer_qparams(dtype))
            if _DEVICE_TYPES[dtype] == ir.UINT8:
                tensor = b.map(lambda code: qparams.steps(code).cast(ir.UINT8), tensor)
        self.graph.outputs.append(_port(tensor, name, codes))

    def finish(self) -> ir.Graph:
        feed = ir.Graph()
        self.graph.inputs = [_input_port(feed, x, order) for x, order in self._inputs]
        self.graph.nodes[:0] = feed.nodes + self._conversions.nodes
        ir.verify(self.graph)
        return self.graph


def _input_port(feed: ir.Graph, x: Placeholder, order: tuple[int, ...]) -> ir.Port:
    """The port that fills `x`, through nodes that go into `feed`."""
    b, stored = replace(x.b, graph=feed), x.settle()
    identity = tuple(range(len(x.shape)))
    order, dtype = order or identity, _DEVICE_TYPES.get(x.dtype, stored.tensor.dtype)
    tensor = signed = ir.Tensor(tuple(x.shape[axis] for axis in order), dtype)
    if dtype == ir.UINT8:
        signed = b.map(lambda byte: (byte.cast(ir.INT32) - 128).cast(ir.INT8), tensor)
    _fill(b, stored.tensor, ir.Transpose(tuple(np.argsort(order).tolist())), signed)
    port = _port(tensor, b.layer, stored.exact() if x.dtype.kind == "f" else None)
    return port if order == identity else replace(port, order=order)


def _integer_qparams(dtype: np.dtype) -> QParams:
    return QParams.spanning(*ir.limits(_DEVICE_TYPES[dtype]))


def _port(tensor: ir.Tensor, name: str, codes: Quantized | None) -> ir.Port:
    if codes:
        return ir.Port(tensor, name, codes.qparams.scale, codes.qparams.zero_point)
    return ir.Port(tensor, name)


def _fill(b: LayerBuilder, result: ir.Tensor, op: ir.Op, x: ir.Tensor) -> None:
    b.graph.nodes.append(ir.Node(op, (x,), (result,), b.layer))

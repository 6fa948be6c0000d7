"""An `ir.Model` made without PyTorch, and what it computes."""

import numpy as np

from quantport import ir

_random = np.random.default_rng(0)
STEM, HEAD = (_random.integers(-9, 10, shape, np.int8) for shape in ((4, 1, 1, 3), (5, 1, 1, 16)))
IMAGES = _random.integers(-128, 128, (6, 3, 2, 2), np.int8)
CHANNELS_LAST = (0, 2, 3, 1)


def classifier():
    """Its ports are channels-last. It returns the scores and the features."""
    graph, x = ir.Graph(), ir.Tensor((1, 2, 2, 3), ir.INT8)

    def dense(name, x, weight):
        rescale = ir.Rescale.by([1 / 32] * len(weight), ir.INT8)
        conv = ir.Conv(weight, np.zeros(len(weight), np.int64), ir.Window(), rescale=rescale)
        return graph.add(conv, x, layer=name).output

    features = dense("stem", x, STEM)
    flat = graph.add(ir.Reshape((1, 1, 1, 16)), features, layer="head").output
    scores = graph.add(ir.Reshape((1, 5)), dense("head", flat, HEAD), layer="head").output
    graph.inputs = [ir.Port(x, "image", 0.5, 0, CHANNELS_LAST)]
    graph.outputs = [ir.Port(scores, "scores", 0.25, 3), ir.Port(features, order=CHANNELS_LAST)]
    return ir.Model(graph)


def expected(images):
    def dense(x, weight):
        return np.floor(x @ weight[:, 0, 0].T.astype(float) / 32 + 0.5).clip(-128, 127)

    features = dense(images.transpose(CHANNELS_LAST), STEM)
    return dense(features.reshape(-1, 16), HEAD), features.transpose(0, 3, 1, 2)

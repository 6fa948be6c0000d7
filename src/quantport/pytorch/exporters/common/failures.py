"""Turns the failures of exporters and runtimes into errors that name a layer."""

import errno
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch.fx import Node

from quantport.errors import QuantportError, temporary_folder_error
from quantport.pytorch.compat import blaming_versions
from quantport.pytorch.nodes import layer_name
from quantport.pytorch.quiet import first_line, quiet_libraries
from quantport.pytorch.speed import quick_tracing

_MOST_LAYERS = 4
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def refusal(target: str, layers: Iterable[str], reason: str) -> QuantportError:
    names = list(dict.fromkeys(layers))
    if not names:
        return QuantportError(
            f"target {target!r} cannot take this model: {reason}. Try another target."
        )
    named = " or ".join(map(repr, names[:_MOST_LAYERS]))
    return QuantportError(
        f"target {target!r} cannot take layer {named}: {reason}. Write that layer with other "
        "operators, move it out of the model, or try another target."
    )


@contextmanager
def explained(target: str) -> Iterator[None]:
    """Keeps an exporter quiet, and reports its failure as that of the layer it was working on."""
    libraries = ["torch"] if target == "onnx" else ["torch", "executorch"]
    with blaming_versions(*libraries), quiet_libraries(), quick_tracing():
        try:
            yield
        except QuantportError:
            raise
        except Exception as error:  # the exporters raise every kind
            raise _explanation(target, error) from error


def _explanation(target: str, error: Exception) -> QuantportError:
    chain: list[BaseException] = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    if getattr(chain[-1], "errno", None) in _NO_ROOM:
        return temporary_folder_error(chain[-1])
    reason = first_line(chain[-1]).partition(". ")[0].removesuffix(".")
    layers = [layer_name(node) for cause in chain for node in _nodes_in_hand(cause)]
    return refusal(target, layers[-1:], reason or repr(chain[-1]))


def _nodes_in_hand(error: BaseException) -> Iterator[Node]:
    """The nodes in the frames that failed. Upstream's messages name nodes of temporary graphs."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for name in ("n", "node"):
            node = frame.f_locals.get(name)
            if isinstance(node, Node) and node.op == "call_function":
                yield node

"""Serves ExecuTorch's runtime over standard input and output. Imports nothing of quantport."""

import os
import pickle
import sys
from typing import Any


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the libraries print joins the log

    import torch
    from executorch.runtime import Runtime

    # isort: split
    import executorch.kernels.quantized  # noqa: F401  (needs the runtime's library loaded)

    runtime = Runtime.get()
    loaded: dict[int, Any] = {}

    def operators() -> set[str]:
        return runtime.operator_registry.operator_names

    def load(key: int, data: bytes) -> None:
        program = runtime.load_program(data)
        loaded[key] = program, program.load_method("forward")

    def run(key: int, inputs: list[Any]) -> list[Any]:
        tensors = [torch.from_numpy(x).clone(memory_format=torch.contiguous_format) for x in inputs]
        return [y.numpy() for y in loaded[key][1].execute(tensors)]

    commands: dict[str, Any] = {"operators": operators, "load": load, "run": run}
    while True:
        try:
            released, command, args = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)  # nothing needs PyTorch's slow shutdown
        for key in released:
            loaded.pop(key, None)
        try:
            reply: Any = commands[command](*args), None
        except Exception as error:
            reply = None, str(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()

"""The C targets: a graph becomes one header and one source file.

`generator` writes the files, `program` turns nodes into calls, and a folder for each instruction
set holds its kernels, which meet the interface in `kernel`. The other modules are parts that
kernels share. Only `target` needs PyTorch.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantport.targets.interface import Build, Request


def build(request: "Request") -> "Build":
    from quantport.targets.c.target import CBuild

    return CBuild(request)

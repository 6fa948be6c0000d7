"""Tries the tools that run C on a core or, without one, on this machine."""

from importlib.util import find_spec

from quantport.engines import toolchain
from quantport.engines.core import Core
from quantport.engines.qemu import QEMU, find_qemu
from quantport.errors import QuantportError


def tools_for(core: Core | None) -> list[str]:
    """The compiler and any emulator that would be used. Raises if one is missing or broken."""
    if core:
        command = toolchain.cross_compiler(toolchain.default_cross_compiler(), core)
    else:
        command = toolchain.host_compiler(None)
    compiler = "zig" if "ziglang" in command else toolchain.ARM_GCC if core else command[0]
    with toolchain.build_folder() as folder:
        (folder / "trial.c").write_text("#include <stdint.h>\nint32_t trial;\n")
        toolchain.call([*command, "-ffreestanding", "-c", "trial.c"], folder)
        if not core:
            return [compiler]
        if core.emulator == "unicorn":
            if not find_spec("unicorn"):
                raise QuantportError("Unicorn is missing. Get it with `pip install unicorn`.")
            return [compiler, "Unicorn"]
        if core.model not in toolchain.call([find_qemu(), "-M", "help"], folder):
            raise QuantportError(f"{QEMU} has no {core.model} board. Install version 7.2 or later.")
        return [compiler, "QEMU"]

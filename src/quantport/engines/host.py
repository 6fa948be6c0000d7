"""Runs generated C on this machine, as a shared library."""

import ctypes

from quantport.engines import toolchain
from quantport.engines.engine import ARENA_ALIGNMENT, CModule, Engine, generated_code_error


class HostEngine(Engine):
    """`compiler` is "gcc", "clang" or "zig"; by default `cc` if there is one, else zig."""

    def __init__(
        self, module: CModule, compiler: str | None = None, optimization: str = "-O2"
    ) -> None:
        command = [*toolchain.host_compiler(compiler), "-std=c99", *optimization.split()]
        with toolchain.build_folder() as folder:
            path = folder / "model.so"
            toolchain.call([*command, "-shared", "-fPIC", module.write(folder), "-o", path], folder)
            library = ctypes.CDLL(str(path))
        super().__init__(module, _Host(module, library))


class _Host:
    def __init__(self, module: CModule, library: ctypes.CDLL) -> None:
        self._memory = ctypes.create_string_buffer(module.arena_size + ARENA_ALIGNMENT)
        start = ctypes.addressof(self._memory)
        self.arena = start + -start % ARENA_ALIGNMENT
        signature = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)
        try:
            self._functions = {name: signature((name, library)) for name in module.functions}
        except AttributeError as error:
            raise generated_code_error(f"A function is missing: {error}") from None

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def call(self, function: str) -> int:
        return self._functions[function](self.arena)

"""Runs generated C under checks that the ordinary engines leave out for speed."""

import subprocess
from functools import cache
from io import BytesIO
from random import Random

import unicorn
from capstone import arm
from unicorn import arm_const

from quantport.engines import CORES, Engine, toolchain
from quantport.engines.firmware import STACK, link
from quantport.engines.timing import PER_WORD
from quantport.engines.unicorn import Unicorn

WARNINGS = "-Wall -Wextra -Werror"
IT_STATE = 0x0600FC00
NEEDS_ALIGNMENT = PER_WORD | {arm.ARM_INS_LDRD, arm.ARM_INS_STRD}


def strict_core(module, core_name, compiler="gcc", optimization="-O2"):
    """An engine on Unicorn that fails on what silicon, an interrupt or a caller would suffer from.

    That is a warning; an access outside the arena, the live stack and the constants; an unaligned
    access that the core does not allow; or a change to sp or a callee-saved register.
    """
    core = CORES[core_name]
    firmware = link(module, core, compiler, f"{optimization} {WARNINGS}")
    return Engine(module, StrictUnicorn(core, firmware, module.arena_size))


class StrictUnicorn(Unicorn):
    def __init__(self, core, firmware, arena_size):
        super().__init__(core, firmware, arena_size)
        self.arena_end = self.arena + arena_size
        self.constants = [(start, start + len(data)) for start, data in firmware.sections.items()]
        self.instruction_at = cache(lambda pc: self.decode(pc, 4)[0])
        self.kept = [f"R{number}" for number in range(4, 12)]
        if core.name != "cortex-m0plus":
            self.kept += [f"S{number}" for number in range(16, 32)]
        self.cpu.hook_add(unicorn.UC_HOOK_MEM_READ | unicorn.UC_HOOK_MEM_WRITE, self.check_access)
        self.write(STACK.start, Random(0).randbytes(len(STACK)))

    def register(self, name):
        return self.cpu.reg_read(getattr(arm_const, f"UC_ARM_REG_{name}"))

    def call(self, function):
        before = {name: Random(name).getrandbits(32) for name in self.kept}
        for name, value in before.items():
            self.cpu.reg_write(getattr(arm_const, f"UC_ARM_REG_{name}"), value)
        result = super().call(function)
        before["SP"] = STACK.stop
        changed = [name for name, value in before.items() if self.register(name) != value]
        assert not changed, f"{function} does not keep {', '.join(changed)}"
        return result

    def check_access(self, cpu, kind, address, size, _value, _data):
        # To call a memory hook, Unicorn saves the state of an IT block, and then never clears it:
        # the instructions after the next branch would be conditional.
        if (status := cpu.reg_read(arm_const.UC_ARM_REG_CPSR)) & IT_STATE:
            cpu.reg_write(arm_const.UC_ARM_REG_CPSR, status & ~IT_STATE)
        if address % min(size, 4):
            instruction = self.instruction_at(self.register("PC"))
            if self.core.name == "cortex-m0plus" or instruction.id in NEEDS_ALIGNMENT:
                self.fail("unaligned access", address, size)
        if self.arena <= address <= self.arena_end - size:
            return
        if address in STACK:
            # A push writes before it moves sp, so it is the read that shows a value kept below.
            if kind == unicorn.UC_MEM_READ and address < self.register("SP"):
                self.fail("read below sp", address, size)
            return
        for start, end in self.constants:
            if start <= address <= end - size and kind == unicorn.UC_MEM_READ:
                return
        self.fail("access outside the arena, the stack and the constants", address, size)

    def fail(self, what, address, size):
        pc = self.register("PC")
        instruction = self.instruction_at(pc)
        raise AssertionError(
            f"{what}: {size} bytes at {address:#x} (the arena is {self.arena:#x} to "
            f"{self.arena_end:#x}), by `{instruction.mnemonic} {instruction.op_str}` at {pc:#x}"
        )


MAIN = """\
#define _POSIX_C_SOURCE 200112L
#include <stdio.h>
#include <stdlib.h>
#include "{name}.h"

int main(void) {{
    void *arena;
    if (posix_memalign(&arena, 16, {arena_size})) return 2;
    for (long i = 0; i != {arena_size}; i++) ((unsigned char *)arena)[i] = (unsigned char)rand();
    {name}_init(arena);
    while (getchar() != EOF) {{
        {reads}
        {name}_run(arena);
        {writes}
    }}
    free(arena);
    return 0;
}}
"""


def run_sanitized(module, calls, compiler="gcc", optimization="-O1"):
    """The outputs of each call in turn, from a host program under AddressSanitizer and UBSan.

    `calls` holds the inputs of each call. The arena has exactly the stated size.
    """
    inputs = zip(module.input_functions, module.input_sizes, strict=True)
    outputs = zip(module.output_functions, module.output_sizes, strict=True)
    main = MAIN.format(
        name=module.name,
        arena_size=module.arena_size,
        reads="\n".join(
            f"if (fread({f}(arena), 1, {n}, stdin) != {n}) return 3;" for f, n in inputs
        ),
        writes="\n".join(f"fwrite({f}(arena), 1, {n}, stdout);" for f, n in outputs),
    )
    assert all(tuple(map(len, call)) == tuple(module.input_sizes) for call in calls)
    flags = f"-std=c99 -g {optimization} {WARNINGS} -fno-sanitize-recover=all".split()
    flags.append("-fsanitize=address,undefined,float-cast-overflow")
    with toolchain.build_folder() as folder:
        (folder / "test-main.c").write_text(main)
        sources = ["test-main.c", module.write(folder)]
        toolchain.call([*toolchain.host_compiler(compiler), *flags, *sources, "-o", "main"], folder)
        done = subprocess.run(
            [folder / "main"],
            input=b"".join(b"\n" + b"".join(call) for call in calls),
            env={"ASAN_OPTIONS": "detect_leaks=0"},  # its tracer is refused in containers
            capture_output=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    stream = BytesIO(done.stdout)
    return [[stream.read(size) for size in module.output_sizes] for _ in calls]

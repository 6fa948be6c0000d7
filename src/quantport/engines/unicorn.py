"""Emulates the cores without Helium on Unicorn."""

from collections import defaultdict
from functools import cache

import capstone
import unicorn
from unicorn import arm_const
from unicorn.unicorn_py3 import Uc  # `unicorn.Uc` is this too, but has the types of Python 2

from quantport.engines import timing
from quantport.engines.engine import RunCost, generated_fault, time_limit
from quantport.engines.firmware import FLASH, RAM, STACK, Firmware
from quantport.engines.toolchain import Core

Block = tuple[int, int]  # the address and size of instructions with no branch among them
Edges = dict[tuple[Block | None, Block], int]  # how often each block followed another

_PAGE = 4096
_RETURN = 0x1000  # a call ends on arriving here
_CODE = unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC
_DATA = unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE


class Unicorn:
    """Unlike silicon, Unicorn allows an unaligned LDRD, STRD, LDM or STM, except on the M0+."""

    arena = RAM.start

    def __init__(self, core: Core, firmware: Firmware, arena_size: int) -> None:
        self.core, self.firmware = core, firmware
        model = getattr(arm_const, f"UC_CPU_ARM_{core.model}")
        self.cpu = Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB, model)
        flash_end = max(address + len(data) for address, data in firmware.sections.items())
        for start, size, access in [
            (_RETURN, 0, _CODE),
            (FLASH.start, flash_end - FLASH.start, _CODE),
            (STACK.start, len(STACK), _DATA),
            (self.arena, arena_size, _DATA),
        ]:
            self.cpu.mem_map(start, max(size + -size % _PAGE, _PAGE), access)
        for address, data in firmware.sections.items():
            self.write(address, data)
        mode = capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS | capstone.CS_MODE_V8
        self._decoder = capstone.Cs(capstone.CS_ARCH_ARM, mode)
        self._decoder.detail = True

    def read(self, address: int, size: int) -> bytes:
        return bytes(self.cpu.mem_read(address, size))

    def write(self, address: int, data: bytes) -> None:
        self.cpu.mem_write(address, data)

    def call(self, function: str) -> int:
        self.cpu.reg_write(arm_const.UC_ARM_REG_R0, self.arena)
        self.cpu.reg_write(arm_const.UC_ARM_REG_SP, STACK.stop)
        self.cpu.reg_write(arm_const.UC_ARM_REG_LR, _RETURN | 1)
        try:
            # Unicorn's own time limit keeps a second processor busy.
            with time_limit(function, self.cpu.emu_stop):
                self.cpu.emu_start(self.firmware.symbols[function], _RETURN)
        except unicorn.UcError as error:
            pc = self.cpu.reg_read(arm_const.UC_ARM_REG_PC)
            where = f"{function} faulted near {pc:#010x} on the emulated {self.core.name}"
            raise generated_fault(f"{where}: {error}") from None
        return self.cpu.reg_read(arm_const.UC_ARM_REG_R0)

    def decode(self, address: int, size: int) -> list[capstone.CsInsn]:
        return list(self._decoder.disasm(self.read(address, size), address))

    def profile(self, function: str) -> list[RunCost]:
        """An instruction that its IT block skips counts as one that ran."""
        assert self.core.timing is not None
        model = timing.MODELS[self.core.timing]

        @cache
        def decode(block: Block) -> list[capstone.CsInsn]:
            body = self.decode(*block)
            if sum(instruction.size for instruction in body) != block[1]:
                raise generated_fault(f"Cannot decode the instructions at {block[0]:#010x}")
            return body

        @cache
        def cost(source: Block | None, target: Block) -> RunCost:
            body = decode(target)
            return RunCost(len(body), model.cycles(decode(source)[-1] if source else None, body))

        def total(edges: Edges) -> RunCost:
            return RunCost(
                sum(passes * cost(*edge).instructions for edge, passes in edges.items()),
                sum(passes * cost(*edge).cycles for edge, passes in edges.items()),
            )

        return [total(edges) for edges in self._trace(function)]

    def _trace(self, function: str) -> list[Edges]:
        """Counts how often each block follows another, separately for each step of the run."""
        edges: Edges = defaultdict(int)
        parts = [edges]
        previous: Block | None = None
        run_end = self.firmware.run_code.stop

        def on_block(_cpu: object, address: int, size: int, _data: object) -> None:
            nonlocal edges, previous
            if previous and previous[0] < run_end <= address:
                edges = defaultdict(int)
                parts.append(edges)
            block = address, size
            edges[previous, block] += 1
            previous = block

        hook = self.cpu.hook_add(unicorn.UC_HOOK_BLOCK, on_block, None, FLASH.start, FLASH.stop)
        self.cpu.ctl_flush_tb()  # hooks are compiled into the translated blocks
        try:
            self.call(function)
        finally:
            self.cpu.hook_del(hook)
            self.cpu.ctl_flush_tb()
        return parts

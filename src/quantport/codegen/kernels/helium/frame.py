"""The entry and the exit of a routine, as the procedure call standard has them."""

from collections.abc import Sequence

from quantport.codegen.kernels.helium.schedule import Instruction

_IN_REGISTERS = 4  # arguments; the rest arrive on the stack
_LINES = 80  # in one statement: C99 promises strings of only 4095 characters


def function_body(code: Sequence[Instruction], arguments: int, slots: int) -> str:
    """For code that finds argument `n` in `rn`, and `slots` words at sp."""
    used = set().union(*(this.uses for this in code))
    saved = [f"r{number}" for number in range(4, 12) if f"r{number}" in used or number < arguments]
    enter, leave = (
        [f"push {{{', '.join([*saved, 'lr'])}}}"],
        [f"pop {{{', '.join([*saved, 'pc'])}}}"],
    )
    for number in range(_IN_REGISTERS, arguments):
        enter.append(f"ldr r{number}, [sp, #{4 * (len(saved) + 1 + number - _IN_REGISTERS)}]")
    if vectors := [number for number in range(4, 8) if f"q{number}" in used]:
        enter.append(f"vpush {{d8-d{2 * max(vectors) + 1}}}")
        leave.append(f"vpop {{d8-d{2 * max(vectors) + 1}}}")
    if slots:
        enter.append(f"sub sp, #{4 * slots}")
        leave.append(f"add sp, #{4 * slots}")
    lines = [*enter, *("; ".join(this.lines) for this in code), *reversed(leave)]
    quoted = [f'"{line}\\n"\n' for line in lines]
    starts = range(0, len(quoted), _LINES)
    return "".join(f"__asm__(\n{''.join(quoted[at : at + _LINES])});\n" for at in starts)

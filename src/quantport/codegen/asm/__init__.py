"""The one assembler. An instruction set adds a table of opcodes and a subclass of `Routine`.

Compilers spill the accumulators of a loop that wants every register, reorder intrinsics, and keep
registers for themselves at -O0. A routine is the same under every compiler and option.
"""

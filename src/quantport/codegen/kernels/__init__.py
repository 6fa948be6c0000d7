"""The kernels, a folder for each instruction set."""

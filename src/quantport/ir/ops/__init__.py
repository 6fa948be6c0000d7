"""The operators of the IR, a module for each family."""

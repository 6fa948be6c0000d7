"""Real arithmetic to integer IR, in NumPy alone, for every source of models."""

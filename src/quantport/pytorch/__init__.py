"""Everything that imports PyTorch. The rest of quantport runs without it."""

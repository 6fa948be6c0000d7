"""From the IR to C: kernels offer candidates, the plan chooses, and the generator prints."""

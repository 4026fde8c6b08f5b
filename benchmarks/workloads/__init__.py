"""Kernels from applications. Each module has `kernel`, `small(rng)`, `large(rng)` and `peers()`."""

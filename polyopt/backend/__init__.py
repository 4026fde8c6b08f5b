"""Target-specific lowering from IR to IR."""

"""Target-independent passes from IR to IR."""

"""Front ends: source text to IR."""

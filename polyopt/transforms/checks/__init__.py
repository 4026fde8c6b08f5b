"""Remove the `Check` statements from loops, so that their iterations can be reordered or vectorized."""

"""Interpreter fallback for `allow_python=True`: outline what compiles, and interpret the rest."""

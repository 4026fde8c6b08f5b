"""Ahead-of-time output: exported C functions and rewritten C files."""

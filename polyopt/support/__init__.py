"""Utilities that depend on no compiler pass."""

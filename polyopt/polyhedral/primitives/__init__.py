"""Scheduling primitives: loop and storage transformations."""

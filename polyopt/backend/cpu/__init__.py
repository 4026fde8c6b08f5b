"""Lowering for CPUs: threads, loop partitioning and interrupt polls."""

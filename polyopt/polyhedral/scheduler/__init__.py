"""Automatic scheduling for CPUs and GPUs."""

"""Temporal blocking and 2.5-D streaming of stencils on GPUs."""

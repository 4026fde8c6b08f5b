"""Replace the regions of a C file with optimized code."""

"""Export a Python function as a C or CUDA file and its header."""

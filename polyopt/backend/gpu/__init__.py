"""Map annotated loops to GPU kernels and a host program."""

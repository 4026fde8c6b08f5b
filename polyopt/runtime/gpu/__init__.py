"""Run host programs, with their kernels on CUDA or OpenCL."""

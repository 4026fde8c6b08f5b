"""Print kernels as CUDA or OpenCL, and host programs as C."""

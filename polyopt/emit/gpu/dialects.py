"""The differences between CUDA and OpenCL source."""

from collections.abc import Mapping
from dataclasses import dataclass

from polyopt.ir import F32, F64, I32, I64, INT, U32, U64, Type


@dataclass(frozen=True)
class GpuDialect:
    """The syntax of one device language. Strings with braces are templates for `str.format`."""

    prelude: str
    """The name of the header definition that starts the source."""
    kernel_qualifiers: str
    device_function_qualifier: str
    """The qualifier of a function that kernels call."""
    index_builtins: tuple[str, str, str]
    """The expressions for `THREAD_INDEX`, `BLOCK_INDEX` and `BLOCK_COUNT`."""
    global_qualifier: str
    shared_qualifier: str
    barrier: str
    shuffle: str | None
    multiply_intrinsics: Mapping[Type, str]
    """Multiplications that no compiler option contracts into fused multiply-adds."""
    compare_and_swap: Mapping[int, str]
    """Indexed by the operand width in bits."""
    atomic_add: Mapping[Type, str]
    passes_pointer_offsets: bool
    """Whether a pointer is passed as a buffer and an offset in bytes."""
    has_math_overloads: bool
    """Whether the float and double versions of a math function have the same name."""


_CUDA_ATOMIC_ADD_64 = "atomicAdd((unsigned long long *){0}, (unsigned long long){1})"

DIALECTS = {
    "cuda": GpuDialect(
        "cuda_prelude",
        kernel_qualifiers='extern "C" __global__ void __launch_bounds__({threads}, {resident})',
        device_function_qualifier="__device__ ",
        index_builtins=("threadIdx.x", "blockIdx.x", "gridDim.x"),
        global_qualifier="",
        shared_qualifier="__shared__ ",
        barrier="__syncthreads();",
        shuffle="__shfl_xor_sync(0xffffffff, {0}, {1})",
        multiply_intrinsics={F32: "__fmul_rn", F64: "__dmul_rn"},
        compare_and_swap={32: "atomicCAS({0}, {1}, {2})", 64: "atomicCAS((unsigned long long *){0}, {1}, {2})"},
        atomic_add=dict.fromkeys((F32, F64, I32, U32), "atomicAdd({0}, {1})")
        | dict.fromkeys((I64, U64, INT), _CUDA_ATOMIC_ADD_64),
        passes_pointer_offsets=False,
        has_math_overloads=False,
    ),
    "opencl": GpuDialect(
        "opencl_prelude",
        kernel_qualifiers="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void",
        device_function_qualifier="",
        index_builtins=("get_local_id(0)", "get_group_id(0)", "get_num_groups(0)"),
        global_qualifier="__global ",
        shared_qualifier="__local ",
        barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
        shuffle=None,
        multiply_intrinsics={},
        compare_and_swap={32: "atomic_cmpxchg({0}, {1}, {2})", 64: "atom_cmpxchg({0}, {1}, {2})"},
        atomic_add=dict.fromkeys((I32, U32), "atomic_add({0}, {1})")
        | dict.fromkeys((I64, U64, INT), "atom_add({0}, {1})"),
        passes_pointer_offsets=True,
        has_math_overloads=True,
    ),
}

"""The list of all CPU benchmarks, with their inputs and peer implementations."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np

from benchmarks import loops, workloads

Inputs = Callable[[np.random.Generator], tuple]


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    kernel: Callable
    small: Inputs
    """Builds inputs that are small enough for the interpreter, which is the reference."""
    large: Inputs
    peers: Callable[[], dict[str, Callable]]


def get_numba_peer(kernel: Callable) -> dict[str, Callable]:
    return {"numba": importlib.import_module("numba").njit(kernel)} if find_spec("numba") else {}


def list_loop_cases() -> Iterator[Case]:
    for kernel, (small, large, build) in loops.INPUTS.items():
        input_builders = partial(build, n=small), partial(build, n=large)
        yield Case("loops", kernel.__name__, kernel, *input_builders, partial(get_numba_peer, kernel))


def list_workload_cases() -> Iterator[Case]:
    for module_info in pkgutil.iter_modules(workloads.__path__):
        module = importlib.import_module(f"{workloads.__name__}.{module_info.name}")
        peers = module.peers if find_spec("numba") else dict
        yield Case("workloads", module_info.name, module.kernel, module.small, module.large, peers)


def product_loops(A, B, C):
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            C[i, j] = 0
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def product_operator(A, B, C):
    C[:] = A @ B


def create_operands(rng: np.random.Generator, n: int, dtype: str, layout: str) -> tuple:
    """Return `n` by `n` operands and an output. A `t` in `layout` makes that operand a transposed view."""
    A, B = (rng.random((n, n), dtype).transpose((1, 0) if side == "t" else (0, 1)) for side in layout)
    return A, B, np.zeros((n, n), dtype)


def list_matmul_cases() -> Iterator[Case]:
    sweep = [(product_loops, n, "nn") for n in (200, 333, 512, 1001, 1501, 2048, 3000)]
    sweep += [(product_operator, n, layout) for n in (200, 1024, 1501) for layout in ("nt", "tn", "tt")]
    for dtype in ("float64", "float32"):
        for kernel, n, layout in sweep:
            small, large = (partial(create_operands, n=size, dtype=dtype, layout=layout) for size in (29, n))
            name = f"product_f{dtype[-2:]}_{layout}_{n}"
            yield Case("products", name, kernel, small, large, lambda: {"blas": np.matmul})


def get_parallel_jacobi_peer() -> dict[str, Callable]:
    if not find_spec("numba"):
        return {}
    import numba

    @numba.njit(parallel=True)
    def sweep(u, v):
        for i in numba.prange(1, u.shape[0] - 1):
            above, row, below, out = u[i - 1], u[i], u[i + 1], v[i]
            for j in range(u.shape[1] - 2):
                out[j + 1] = 0.25 * (above[j + 1] + below[j + 1] + row[j] + row[j + 2])

    def jacobi(u, v, steps):
        for _ in range(steps):
            sweep(u, v)
            sweep(v, u)

    return {"numba-parallel": jacobi}


def list_all_cases() -> list[Case]:
    def create_grids(rng: np.random.Generator, n: int, steps: int) -> tuple:
        return rng.random((n, n)), rng.random((n, n)), steps

    input_builders = partial(create_grids, n=23, steps=3), partial(create_grids, n=3000, steps=40)
    stencil = Case("stencil", "jacobi_beyond_l3", loops.jacobi, *input_builders, get_parallel_jacobi_peer)
    return [*list_loop_cases(), *list_workload_cases(), *list_matmul_cases(), stencil]

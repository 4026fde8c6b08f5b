"""The kernels that are timed on a GPU: the NumPy source for polyopt, and equivalent code for its peers.

A peer's version takes its array module first, and assigns through `set_elements`, since JAX's arrays are immutable.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import loops
from benchmarks.workloads import acoustic_wave3d, gray_scott, harris, layernorm_gelu, minplus


@dataclass(frozen=True)
class GpuCase:
    name: str
    kernel: Callable
    peer: Callable
    shapes: Callable[[int], list[tuple[int, ...]]]
    size: int
    dtype: str = "float32"
    steps: int = 0
    """If nonzero, the kernel's last argument. `peer` then runs one time step, and returns the arrays for the next."""
    is_memory_bound: bool = False
    """Whether the time to read the arguments and write the result once bounds its speed."""
    exact: bool = False
    """Whether the result must be bit-identical to the CPU target's."""

    def create_arrays(self, size: int) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.random(shape, self.dtype) for shape in self.shapes(size)]


def set_elements(array, index, value):
    if hasattr(array, "at"):
        return array.at[index].set(value)
    array[index] = value
    return array


def jacobi(u, v, steps):
    for _ in range(steps):
        v[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u[1:-1, 1:-1] = 0.25 * (v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:])
    return u


def jacobi_step(xp, u, v):
    inner = (slice(1, -1),) * 2
    v = set_elements(v, inner, 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]))
    return set_elements(u, inner, 0.25 * (v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:])), v


def smoothed(u):
    across = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
    return 0.4 * u[1:-1, 1:-1, 1:-1] + 0.1 * (across + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:])


def heat(u, v, steps):
    for _ in range(steps):
        v[1:-1, 1:-1, 1:-1] = smoothed(u)
        u[1:-1, 1:-1, 1:-1] = smoothed(v)
    return u


def heat_step(xp, u, v):
    inner = (slice(1, -1),) * 3
    v = set_elements(v, inner, smoothed(u))
    return set_elements(u, inner, smoothed(v)), v


def blur(a):
    rows = 0.25 * a[:-2] + 0.5 * a[1:-1] + 0.25 * a[2:]
    return 0.25 * rows[:, :-2] + 0.5 * rows[:, 1:-1] + 0.25 * rows[:, 2:]


def triad(a, b):
    return a + 3 * b


def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def softmax_peer(xp, x):
    e = xp.exp(x - xp.amax(x, 1)[:, None])
    return e / e.sum(1)[:, None]


def layernorm_peer(xp, x, residual, gamma, beta):
    x = x + residual
    x = x - x.mean(1)[:, None]
    y = x / xp.sqrt((x * x).mean(1)[:, None] + 1e-5) * gamma + beta
    return 0.5 * y * (1 + xp.tanh(0.7978845608028654 * (y + 0.044715 * y**3)))


def column_sums(a):
    return a.sum(0)


def product(a, b):
    return a @ b


def distances_peer(xp, x, y):
    return xp.sqrt(((x[:, None] - y[None]) ** 2).sum(2))


def minplus_peer(xp, a, b):
    return xp.amin(a[:, :, None] + b[None], 1)


def gram_distances_peer(xp, x, y):
    """Compute distances through a matrix product. Unlike `distances_peer`, this cancels badly for close points."""
    return xp.sqrt(xp.abs((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * (x @ y.T)))


def reaction(u, v, steps):
    return gray_scott.kernel(u, v, steps)[0]


def reaction_step(xp, u, v):
    def lap(a):
        return xp.roll(a, 1, 0) + xp.roll(a, -1, 0) + xp.roll(a, 1, 1) + xp.roll(a, -1, 1) - 4 * a

    uvv = u * v**2
    return u + (0.16 * lap(u) - uvv + 0.035 * (1 - u)), v + (0.08 * lap(v) + uvv - (0.035 + 0.06) * v)


def life(cells, steps):
    for _ in range(steps):
        cells[1:-1, 1:-1] = next_generation(cells)
    return cells


def next_generation(cells):
    rows = cells[:-2] + cells[1:-1] + cells[2:]
    around = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] - cells[1:-1, 1:-1]
    return (around > 2.5) & (around < 3.5) | (around > 1.5) & (around < 2.5) & (cells[1:-1, 1:-1] > 0.5)


def life_step(xp, cells):
    return (set_elements(cells, (slice(1, -1),) * 2, xp.where(next_generation(cells), 1, 0 * cells[1:-1, 1:-1])),)


def attraction(x, y):
    dx, dy = x[:, None] - x, y[:, None] - y
    return (dx / (dx * dx + dy * dy + 0.01) ** 2).sum(1)


def rms_norm(x, weight):
    return x / ((x * x).mean(1)[:, None] + 1e-6) ** 0.5 * weight


def standardized(x):
    x = x - x.mean(0)
    return x / (x * x).mean(0) ** 0.5


def symmetrized(a):
    return 0.5 * (a + a.T)


def residual(a, b):
    return (a - b) / ((a - b) ** 2).sum()


def pair_with_peer(kernel: Callable) -> tuple[Callable, Callable]:
    return kernel, lambda xp, *arrays: kernel(*arrays)


def get_square_shapes(count: int) -> Callable[[int], list[tuple[int, ...]]]:
    return lambda n: [(n, n)] * count


def get_layernorm_shapes(n: int) -> list[tuple[int, ...]]:
    return [(32 * n, n)] * 2 + [(n,)] * 2


_MAIN_CASES = [
    GpuCase("jacobi_2d", jacobi, jacobi_step, get_square_shapes(2), 4096, "float64", steps=50, exact=True),
    GpuCase("heat_3d", heat, heat_step, lambda n: [(n, n, n)] * 2, 256, "float64", steps=20, exact=True),
    GpuCase("blur", *pair_with_peer(blur), get_square_shapes(1), 8192, is_memory_bound=True, exact=True),
    GpuCase("harris", *pair_with_peer(harris.kernel), get_square_shapes(1), 8192, exact=True),
    GpuCase("triad", *pair_with_peer(triad), lambda n: [(n * n,)] * 2, 8192, is_memory_bound=True, exact=True),
    GpuCase("column_sums", *pair_with_peer(column_sums), lambda n: [(8 * n, n)], 4096, is_memory_bound=True),
    GpuCase("softmax", softmax, softmax_peer, lambda n: [(64 * n, n)], 1024, is_memory_bound=True),
    GpuCase("layernorm", layernorm_gelu.kernel, layernorm_peer, get_layernorm_shapes, 1024, is_memory_bound=True),
    GpuCase("distances", loops.distances, distances_peer, lambda n: [(n, 48)] * 2, 4096, "float64"),
    GpuCase("min_plus", minplus.kernel, minplus_peer, get_square_shapes(2), 1024, exact=True),
    GpuCase("product", *pair_with_peer(product), get_square_shapes(2), 4096),
]
_ADDITIONAL_CASES = [
    GpuCase("gray_scott", reaction, reaction_step, get_square_shapes(2), 4000, steps=4, exact=True),
    GpuCase("life", life, life_step, get_square_shapes(1), 6000, steps=24, exact=True),
    GpuCase(
        "laplacian_3d",
        *pair_with_peer(acoustic_wave3d.laplacian),
        lambda n: [(n, n, n)],
        400,
        is_memory_bound=True,
        exact=True,
    ),
    GpuCase("attraction", *pair_with_peer(attraction), lambda n: [(n,)] * 2, 20000),
    GpuCase("rms_norm", *pair_with_peer(rms_norm), lambda n: [(2 * n, n), (n,)], 5120, is_memory_bound=True),
    GpuCase("standardized", *pair_with_peer(standardized), lambda n: [(100 * n, n)], 700),
    GpuCase("symmetrized", *pair_with_peer(symmetrized), get_square_shapes(1), 8000, exact=True),
    GpuCase("residual", *pair_with_peer(residual), get_square_shapes(2), 7001),
    GpuCase("matvec", *pair_with_peer(product), lambda n: [(n, n), (n,)], 10000, "float64", is_memory_bound=True),
    GpuCase("product_f64", *pair_with_peer(product), get_square_shapes(2), 3000, "float64"),
    GpuCase("distances_by_gram", loops.distances, gram_distances_peer, lambda n: [(n, 48)] * 2, 4096, "float64"),
]
_SMALL_SIZES = {"jacobi_2d": 256, "triad": 64, "softmax": 64, "product": 256}

GROUPS = {
    "main": _MAIN_CASES,
    "further": _ADDITIONAL_CASES,
    "small": [
        replace(
            case, name=f"{case.name}_{_SMALL_SIZES[case.name]}", size=_SMALL_SIZES[case.name], is_memory_bound=False
        )
        for case in _MAIN_CASES
        if case.name in _SMALL_SIZES
    ],
}

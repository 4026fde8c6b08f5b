"""Seeded random programs on a GPU, or else on the mock driver, which detects races and out-of-bounds accesses."""

import random

import numpy as np
import pytest
from fuzz import compare_gpu
from fuzz.programs import generate_program
from support import assert_matches_interpreter, mock_cuda
from support.gpu_devices import launches, require_target, small_limits  # noqa: F401

import polyopt

TEMPORAL_BLOCKING_SEEDS = {0, 5, 6, 9, 10, 11, 12, 13, 16, 19, 23, 25, 26}
"""The seeds below 32 whose time loop must get temporal blocking. The others must not."""


def generate_stencil_source(seed, rank):
    """Return sweeps over three arrays, with asymmetric offsets, differing bounds, branches, weights and a time term."""
    rng, lines, loops, radius = random.Random(seed), [], "ijk"[:rank], 4 - rank

    def generate_access(array):
        return f"{array}[{', '.join(f'{loop} + {rng.randint(-radius, radius)}' for loop in loops)}]"

    for _ in range(rng.randint(1, 3)):
        target, *sources = rng.sample("abc", 3)
        reads, target_element = (
            [generate_access(rng.choice(sources)) for _ in range(3)],
            f"{target}[{', '.join(loops)}]",
        )
        value = f"0.25 * ({' + '.join(reads)})" + rng.choice(
            ["", " + t", f" - 0.5 * {target_element}", f" * {generate_access('w')}"]
        )
        for axis, loop in enumerate(loops):
            low, high = rng.randint(radius, radius + 2), rng.randint(radius, radius + 2)
            lines.append(f"{'    ' * (axis + 2)}for {loop} in range({low}, a.shape[{axis}] - {high}):")
        lines.append(f"{'    ' * (rank + 2)}{rng.choice(['', '', f'if {reads[0]} > 0.4: '])}{target_element} = {value}")
    return "\n".join(["def kernel(a, b, c, w, steps):", "    for t in range(steps):", *lines])


@pytest.mark.parametrize("seed", range(32) if mock_cuda.has_gpu() else [0, 1, 5, 20])
def test_random_stencils_match_the_cpu(seed, launches):  # noqa: F811
    shape = ((12, 30, 35) if seed % 2 else (30, 150)) * np.array(4 if mock_cuda.has_gpu() else 1)
    dtype, steps = "float32" if seed % 3 else "float64", 7 + seed % 4
    rng, source = np.random.default_rng(seed), generate_stencil_source(seed, len(shape))
    kernel = polyopt.from_source(source, target=require_target("cuda"), allow_python=False)
    actual = [rng.random(shape, dtype) for _ in range(4)]
    expected = [array.copy() for array in actual]
    kernel(*actual, steps), polyopt.from_source(source, threads=1)(*expected, steps)
    np.testing.assert_array_equal(actual, expected)
    expects_temporal_blocking = seed in TEMPORAL_BLOCKING_SEEDS
    assert ("temporal blocking" in str(kernel.explain(*actual, steps))) == expects_temporal_blocking
    if expects_temporal_blocking:
        sweep_count = steps * source.count("for i")
        assert len(set(launches)) == 1
        assert len(launches) <= sweep_count // 2


def test_stencil_in_place_and_with_swapped_arrays(launches):  # noqa: F811
    def relax(u, steps):
        for _ in range(steps):
            u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])

    def wave(old, new, steps):
        for _ in range(steps):
            old[1:-1, 1:-1] = 0.5 * (new[:-2, 1:-1] + new[2:, 1:-1] + new[1:-1, :-2] + new[1:-1, 2:]) - old[1:-1, 1:-1]
            old, new = new, old
        return new

    rng = np.random.default_rng(0)
    for func, arrays in ((relax, 1), (wave, 2)):
        launches.clear()
        assert_matches_interpreter(
            func, *(rng.random((25, 140)) for _ in range(arrays)), 33, exact=True, target=require_target("cuda")
        )
        assert len(launches) <= 12


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_match_on_the_device(seed):
    require_target("cuda")
    assert compare_gpu.compare_on_gpu(generate_program(seed))["calls"]

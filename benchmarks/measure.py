"""Check and time one case."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import polyopt
from benchmarks.cases import Case

TOLERANCE = {np.dtype(np.float32): 1e-3, np.dtype(np.float64): 1e-8}
"""Relative to the largest finite value of an array. Other types must be equal."""

_MIN_CALLS = 7
"""The first calls may include compilation and first-touch page faults."""


@dataclass(frozen=True)
class BenchmarkResult:
    """Times in seconds."""

    first_call: float
    polyopt_seconds: float | None = None
    peers: dict[str, float] = field(default_factory=dict)


def flatten_values(value: object) -> list[np.ndarray]:
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in flatten_values(item)]
    return [] if value is None else [np.asarray(value)]


def time_call(function: Callable, args: tuple) -> tuple[float, list[np.ndarray]]:
    """Call `function` on a copy of `args`. Return the time in seconds, and the arguments and new results as arrays."""
    args = copy.deepcopy(args)
    start = time.perf_counter()
    result = function(*args)
    seconds = time.perf_counter() - start
    return seconds, flatten_values((args, None if any(result is arg for arg in args) else result))


def measure_best_time(function: Callable, args: tuple, duration: float) -> tuple[float, list[np.ndarray]]:
    """Return the minimum time of the calls made in `duration` seconds, and the values of the first call."""
    time.sleep(0.2)  # wait until the previous runtime's threads stop spinning
    best, values = time_call(function, args)
    call_count, deadline = 1, time.perf_counter() + duration
    while call_count < (2 if best > duration else _MIN_CALLS) or time.perf_counter() + best < deadline:
        call_count, best = call_count + 1, min(best, time_call(function, args)[0])
    return best, values


def assert_results_match(actual_values: list[np.ndarray], expected_values: list[np.ndarray], reference: str) -> None:
    for actual, expected in zip(actual_values, expected_values, strict=True):
        is_equal = actual.shape == expected.shape and (not expected.ndim or actual.dtype == expected.dtype)
        if is_equal and expected.dtype in TOLERANCE:
            tolerance = TOLERANCE[expected.dtype] * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            is_equal = np.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
        elif is_equal:
            is_equal = np.array_equal(actual, expected)
        if not is_equal:
            raise AssertionError(f"the result differs from {reference}")


def measure_case(case: Case, duration: float | None, with_peers: bool = True) -> BenchmarkResult:
    """Check `case` against the interpreter. Unless `duration` is None, time each implementation for that long."""
    small = case.small(np.random.default_rng(0))
    kernel = polyopt.jit(case.kernel, allow_python=False)
    first_call, actual = time_call(kernel, small)
    assert_results_match(actual, time_call(case.kernel, small)[1], "the interpreter")
    if duration is None:
        return BenchmarkResult(first_call)
    large = case.large(np.random.default_rng(1))
    time_call(kernel, large)
    polyopt_seconds, actual = measure_best_time(kernel, large, duration)
    peers = {}
    for name, peer in (case.peers() if with_peers else {}).items():
        time_call(peer, small)
        peers[name], values = measure_best_time(peer, large, duration)
        rounded = [
            value.astype(result.dtype) for value, result in zip(values, actual, strict=True)
        ]  # Numba widens float32
        assert_results_match(actual, rounded, name)
    return BenchmarkResult(first_call, polyopt_seconds, peers)

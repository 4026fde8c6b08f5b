"""Time polyopt and its peers on arrays that are already on the device.

Each case runs in a separate process. Several compile concurrently, and are then timed one by one on an idle device.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

import polyopt
from benchmarks.gpu_cases import GROUPS, GpuCase
from benchmarks.gpu_peers import NUMPY, ArrayLibrary, load_cuda_libraries, load_pyopencl
from benchmarks.measure import assert_results_match

_QUICK_SIZE = 40
_BATCH_COUNT = 5
_BATCH_SECONDS = 0.01

_implementations: dict[str, tuple[ArrayLibrary, Callable]] = {}
"""The calls that this process has compiled, by library name."""


class _PreparedCase(NamedTuple):
    transferred_bytes: int
    """The total size of the arguments and the result."""
    copied_bytes: int
    """The number of bytes that the reference copy reads and writes."""
    failures: list[str]


def measure_seconds_per_call(library: ArrayLibrary, call: Callable) -> float:
    """Return the median time per `call` over batches of calls. Each batch ends with a device synchronization."""

    def time_batch(call_count: int) -> float:
        start = time.perf_counter()
        for _ in range(call_count):
            result = call()
        library.synchronize(result)
        return (time.perf_counter() - start) / call_count

    call_count = 1 + int(_BATCH_SECONDS / min(time_batch(1), time_batch(1)))
    return statistics.median(time_batch(call_count) for _ in range(_BATCH_COUNT))


def compile_with_polyopt(case: GpuCase, target: str) -> Callable:
    kernel = polyopt.jit(case.kernel, target=target, threads=1 if target == "cpu" else None, allow_python=False)
    return (lambda *arrays: kernel(*arrays, case.steps)) if case.steps else kernel


def _find_mismatches(case: GpuCase, arrays: list[np.ndarray], results: dict[str, np.ndarray]) -> Iterator[str]:
    actual = results.pop("polyopt")
    if case.exact and not np.array_equal(actual, compile_with_polyopt(case, "cpu")(*arrays)):
        yield "the result's bits differ from the CPU's"
    for name, expected in results.items():
        try:
            assert_results_match([actual], [expected], name)
        except AssertionError as error:
            yield str(error)


def _prepare_case(group: str, position: int, target: str, quick: bool) -> _PreparedCase:
    """Compile every implementation of the case at `position` in `group`, and compare their results."""
    case = GROUPS[group][position]
    peers = dict(load_cuda_libraries()) if target == "cuda" else {"numpy": NUMPY}
    array_library = (peers.get("cupy") or peers["torch"]) if target == "cuda" else load_pyopencl()
    arrays, results = case.create_arrays(_QUICK_SIZE if quick else case.size), {}
    for name, library in {"polyopt": array_library, **peers}.items():
        call = partial(
            library.compile_peer(case) if name in peers else compile_with_polyopt(case, target),
            *map(library.to_device, arrays),
        )
        _implementations[name], results[name] = (library, call), np.array(library.to_host(call()))
    source = array_library.to_device(np.ones(1 << (16 if quick else 27), np.float32))
    _implementations["copy"] = array_library, getattr(source, "clone", None) or source.copy
    transferred_bytes = sum(array.nbytes for array in (*arrays, results["polyopt"]))
    return _PreparedCase(transferred_bytes, 2 * source.nbytes, list(_find_mismatches(case, arrays, results)))


def _time_prepared() -> dict[str, float]:
    return {name: measure_seconds_per_call(*implementation) for name, implementation in _implementations.items()}


def _measure_batch(
    keys: Sequence[tuple[str, int]], target: str, quick: bool
) -> Iterator[tuple[_PreparedCase, dict[str, float]] | BaseException]:
    workers = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in keys]
    prepared = [worker.submit(_prepare_case, *key, target, quick) for worker, key in zip(workers, keys, strict=True)]
    errors = [future.exception() for future in prepared]
    for worker, future, error in zip(workers, prepared, errors, strict=True):
        yield error or (future.result(), worker.submit(_time_prepared).result())
    for worker in workers:
        worker.shutdown(wait=False)
    for process in multiprocessing.active_children():
        process.join()


def measure_cases(target: str, names: Sequence[str], quick: bool, jobs: int) -> bool:
    """Print a table of times for each group of cases. Return whether all cases passed their checks."""
    keys = [(g, n) for g, cases in GROUPS.items() for n, case in enumerate(cases) if not names or case.name in names]
    batches = (_measure_batch(keys[first : first + jobs], target, quick) for first in range(0, len(keys), jobs))
    ratios: dict[str, list[float]] = {}
    passed, rates = True, []
    for (group, position), result in zip(keys, (result for batch in batches for result in batch), strict=True):
        case = GROUPS[group][position]
        failures = [repr(result)[:300]] if isinstance(result, BaseException) else result[0].failures
        passed &= not failures
        print(*(f"FAILED  {case.name}: {failure}\n" for failure in failures), sep="", end="")
        if isinstance(result, BaseException):
            continue
        prepared, times = result
        rates.append(prepared.copied_bytes / times.pop("copy"))
        copy_seconds = prepared.transferred_bytes / rates[-1]
        if group not in ratios:
            print(f"\n{group + ', ms':20}{''.join(f'{name:>10}' for name in (*times, 'speed-up', 'of copy'))}")
        seconds, *others = times.values()
        ratios.setdefault(group, []).append(min(others) / seconds)
        columns = "".join(f"{1e3 * elapsed:10.3f}" for elapsed in times.values())
        bandwidth_column = f"{copy_seconds / seconds:10.0%}" if case.is_memory_bound else ""
        print(f"{case.name:20}{columns}{ratios[group][-1]:10.2f}{bandwidth_column}", flush=True)
    print(f"\ncopy: {statistics.median(rates or [0]) / 1e9:.0f} GB/s")
    for group, speedups in ratios.items():
        print(f"{group}: geometric mean over the best peer {statistics.geometric_mean(speedups):.2f}")
    return passed

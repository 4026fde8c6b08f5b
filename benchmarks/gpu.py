"""All checks and timings for a GPU: `python -m benchmarks.gpu`. It exits with 1 if any check fails."""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import polyopt
from benchmarks import cases
from benchmarks.gpu_timing import measure_cases
from benchmarks.measure import assert_results_match, time_call
from polyopt.runtime.gpu.backends import load_backend

_STAGES = ("check", "test", "sanitize", "fuzz", "time")
_TESTS = Path(__file__).parents[1] / "tests"
_PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short")
_FUZZ_PROGRAM_COUNT = 160


def _get_cases() -> dict[str, cases.Case]:
    return {case.name: case for case in (*cases.list_workload_cases(), *cases.list_loop_cases())}


def _check_case(target: str, large: bool, name: str) -> str | None:
    """Check the case `name`, and return a failure message or None.

    Small inputs are compared with the interpreter. With `large`, large inputs, which select different kernels, are
    compared with the CPU target.
    """
    case = _get_cases()[name]
    kernel = polyopt.jit(case.kernel, target=target, allow_python=False)
    on_cpu = polyopt.jit(case.kernel, threads=1)
    references = [(case.small, case.kernel, "the interpreter")]
    if large:
        references.append((case.large, on_cpu, "the CPU"))
    try:
        for inputs, reference, reference_name in references:
            args = inputs(np.random.default_rng(0))
            assert_results_match(time_call(kernel, args)[1], time_call(reference, args)[1], reference_name)
    except (AssertionError, polyopt.Error) as error:
        return f"FAILED  {name}: {error}"
    return None


def check_cases(target: str, names: Sequence[str], large: bool, jobs: int) -> bool:
    selected = [name for name in _get_cases() if not names or name in names]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        failures = list(filter(None, pool.map(partial(_check_case, target, large), selected)))
    print(*failures, f"{len(selected) - len(failures)} of {len(selected)} workloads and loop kernels agree", sep="\n")
    return not failures


def _run_commands(commands: Sequence[Sequence[str]], jobs: int) -> bool:
    """Run `commands`, `jobs` at a time, and return whether all succeed. Their outputs are not interleaved."""
    run = partial(subprocess.run, cwd=_TESTS, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    with ThreadPoolExecutor(jobs) as pool:
        processes = list(pool.map(run, commands))
    print(*(process.stdout for process in processes), sep="", end="", flush=True)
    return not any(process.returncode for process in processes)


def run_tests(jobs: int) -> bool:
    return _run_commands([(*_PYTEST, f"-n{jobs}", "backend/gpu", "runtime/gpu")], 1)


def run_sanitizers(jobs: int) -> bool:
    """Run memcheck and racecheck, which are slow, on the tests that cover every kind of kernel with small inputs."""
    if not shutil.which("compute-sanitizer"):
        print("compute-sanitizer is not on the PATH, so memcheck and racecheck are skipped")
        return True
    tests = (*_PYTEST, f"-n{max(jobs // 2, 1)}", "backend/gpu", "runtime/gpu", "-k", "(agrees and cuda) or stencil")
    tools = (("compute-sanitizer", "--tool", tool, "--error-exitcode", "1") for tool in ("memcheck", "racecheck"))
    return _run_commands([(*tool, "--target-processes", "all", *tests) for tool in tools], jobs)


def run_fuzzer(jobs: int) -> bool:
    count_per_job = -(-_FUZZ_PROGRAM_COUNT // jobs)
    return _run_commands(
        [(sys.executable, "-m", "fuzz", f"{n * count_per_job}", f"{count_per_job}", "--mode=gpu") for n in range(jobs)],
        jobs,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="check and time only these kernels")
    parser.add_argument("--target", choices=("cuda", "opencl"), default="cuda")
    parser.add_argument("--only", choices=_STAGES, action="append", help="may be given several times")
    parser.add_argument("--quick", action="store_true", help="small inputs only; the times are then not meaningful")
    parser.add_argument(
        "--jobs", type=int, default=min(os.cpu_count() or 1, 4), help="processes that compile and check at once"
    )
    options = parser.parse_args()
    try:
        print(load_backend(options.target).describe_device(), flush=True)
    except polyopt.ToolchainError as error:
        sys.exit(str(error))
    stages = {
        "check": partial(check_cases, options.target, options.names, not options.quick),
        "time": partial(measure_cases, options.target, options.names, options.quick),
        **({"test": run_tests, "sanitize": run_sanitizers, "fuzz": run_fuzzer} if options.target == "cuda" else {}),
    }
    passed = [stages[name](options.jobs) for name in options.only or _STAGES if name in stages]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

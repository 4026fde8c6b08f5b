"""Time polyopt against the installed peers, and check every result.

Each case runs in a fresh process with an empty cache, so its first call includes compilation.
A ratio above 1 means that polyopt is faster.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from itertools import groupby
from statistics import geometric_mean, median

from benchmarks.cases import list_all_cases
from benchmarks.measure import BenchmarkResult, measure_case


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="cases, groups (loops, workloads, products, stencil) or shell patterns"
    )
    parser.add_argument("--list", action="store_true", help="print the selected cases and stop")
    parser.add_argument("--check-only", action="store_true", help="compile and check on small inputs, without timing")
    parser.add_argument("--no-peers", action="store_true", help="time polyopt alone")
    parser.add_argument("--warm", action="store_true", help="use polyopt's default cache")
    parser.add_argument(
        "--seconds", type=float, default=1.0, help="time spent repeating each implementation (default 1)"
    )
    return parser


def run_case(name: str, options: argparse.Namespace) -> BenchmarkResult:
    case = next(case for case in list_all_cases() if case.name == name)
    with tempfile.TemporaryDirectory() as cache:
        if not options.warm:
            os.environ["POLYOPT_CACHE_DIR"] = cache
        return measure_case(case, None if options.check_only else options.seconds, not options.no_peers)


def compute_speedups(result: BenchmarkResult) -> dict[str, float]:
    """Return the speedup over each peer, and over the faster of NumPy and Numba on the same source."""
    speedups = {peer: seconds / result.polyopt_seconds for peer, seconds in result.peers.items()}
    if same_source := [speedups[peer] for peer in ("numpy", "numba") if peer in speedups]:
        speedups["same source"] = min(same_source)
    return speedups


def format_row(result: BenchmarkResult) -> str:
    time_column = "" if result.polyopt_seconds is None else f"{result.polyopt_seconds * 1e3:10.3f} ms"
    peers = "".join(f"{seconds / result.polyopt_seconds:8.2f}x {peer}" for peer, seconds in result.peers.items())
    return f"first call {result.first_call:5.2f} s{time_column}{peers}"


def format_summary(results: list[BenchmarkResult]) -> str:
    lines = [f"  median first call {median(result.first_call for result in results):.2f} s"]
    table = [compute_speedups(result) for result in results]
    for peer in dict.fromkeys(peer for line in table for peer in line):
        column = [line[peer] for line in table if peer in line]
        lines.append(
            f"  {geometric_mean(column):.2f}x {peer} (geometric mean of {len(column)}, worst {min(column):.2f}x)"
        )
    return "\n".join(lines)


def main() -> int:
    options = create_parser().parse_args()
    cases = list_all_cases()
    cases_by_pattern = {
        name: [c for c in cases if name == c.group or fnmatch(c.name, name)] for name in options.names or ["*"]
    }
    if unknown := [name for name, matches in cases_by_pattern.items() if not matches]:
        create_parser().error(f"no case or group matches {', '.join(unknown)}; --list shows the cases")
    cases = [case for case in cases if any(case in matches for matches in cases_by_pattern.values())]
    if options.list:
        print("\n".join(f"{case.group:10} {case.name}" for case in cases))
        return 0
    for setting in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # both slow NumPy down
        os.environ.pop(setting, None)
    failures = 0
    for group, members in groupby(cases, lambda case: case.group):
        print(group)
        results = []
        for case in members:
            try:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    results.append(process.submit(run_case, case.name, options).result())
                print(f"  {case.name:22} {format_row(results[-1])}", flush=True)
            except Exception as error:
                failures += 1
                print(f"  {case.name:22} FAILED {type(error).__name__}: {error}", flush=True)
        if results:
            print(format_summary(results))
    return 1 if failures else 0

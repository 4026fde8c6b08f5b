"""Run many fuzz programs, each in a separate process, so that a crash or a timeout is reported as a failure.

cd tests && python -m fuzz 0 1000 [--mode c] [--sanitize] [--shrink]
"""

import argparse
import faulthandler
import gc
import importlib
import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter

import numpy as np

import polyopt
from fuzz import compare, compare_c, compare_gpu, steps
from fuzz.mutation.mutants import compare_mutant, generate_mutants
from fuzz.programs import LOOKUP_SEEDS, generate_program
from fuzz.shrink import shrink_program
from polyopt.toolchain import compile_c

MODES = {
    "jit": compare.compare_program,
    "c": compare_c.compare_c_program,
    "steps": steps.compare_scheduled,
    "mixed": steps.compare_with_fallback,
}
MODES["gpu"] = compare_gpu.compare_on_gpu
MODES["mutate"] = compare_mutant
_SANITIZER_FLAGS = "-fsanitize=address,undefined -fno-sanitize=float-cast-overflow -fno-sanitize-recover=all"
_CPU_TIMEOUT = 40
"""The limit for one program, in CPU seconds."""
_WARM_UP_SOURCE = """
def multiply_and_sum(a, b):
    for i in range(1, len(a)):
        b[i] += np.exp(a[i - 1])
    return (a @ b).sum(axis=0)
"""


def run_in_subprocess(check, candidate):
    """Run `check(candidate)` in a child process. Return its event counts, or the failure kind and the traceback."""

    def run_child(pipe):
        gc.disable()
        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_TIMEOUT, _CPU_TIMEOUT + 1))
        faulthandler.register(signal.SIGXCPU, all_threads=False)
        with tempfile.TemporaryDirectory() as cache_directory:
            os.environ["POLYOPT_CACHE_DIR"] = cache_directory
            try:
                pipe.send(check(candidate))
            except Exception as error:
                last_frame = traceback.extract_tb(error.__traceback__)[-1]
                details = "".join(traceback.format_exception(error, limit=-4))
                pipe.send((f"{type(error).__name__} in {last_frame.name}", details))

    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=run_child, args=(writer,))
    process.start()
    writer.close()
    try:
        return reader.recv()
    except EOFError:
        process.join()
        return f"exit status {process.exitcode}", ""
    finally:
        process.join()


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__.partition("\n")[0])
    parser.add_argument("first", type=int, help=f"the first seed; from {LOOKUP_SEEDS}, subscripts come from arrays")
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--mode", choices=MODES, default="jit", help="the compiler entry point to test")
    parser.add_argument(
        "--sanitize", action="store_true", help="build with the address and undefined-behavior sanitizers"
    )
    parser.add_argument("--shrink", action="store_true", help="reduce each failing program")
    parser.add_argument("--optimize", metavar="LEVEL", help="the C compiler's -O level (default 1; 0 for mutants)")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this many seconds")
    options = parser.parse_args()
    if options.shrink and options.mode == "mutate":
        parser.error("--shrink does not apply to --mode mutate")
    level = options.optimize or ("0" if options.mode == "mutate" else "1")
    os.environ["POLYOPT_DEBUG"] = "1"
    compiler = os.environ.get("CC", "gcc")
    if options.sanitize and "asan" not in os.environ.get("LD_PRELOAD", ""):
        runtime = subprocess.check_output([*compiler.split(), "-print-file-name=libasan.so"], text=True).strip()
        sanitizer_environment = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
        os.execve(sys.executable, sys.orig_argv, os.environ | sanitizer_environment)
    os.environ["CC"] = f"{compiler} -O{level}"
    if options.sanitize:
        os.environ.pop("LD_PRELOAD", None)
        os.environ["CC"] += f" {_SANITIZER_FLAGS}"
    os.environ.setdefault("OMP_NUM_THREADS", "3")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    check = MODES[options.mode]
    _warm_up()
    totals, deadline = Counter(), time.monotonic() + options.seconds
    for candidate in itertools.islice(_generate_programs(options.mode, options.first), options.count):
        if time.monotonic() > deadline:
            break
        result = run_in_subprocess(check, candidate)
        totals["programs"] += 1
        if isinstance(result, Counter):
            totals += result
            continue
        totals["failures"] += 1
        if options.shrink:
            candidate = shrink_program(
                candidate, lambda smaller, kind=result[0]: _get_failure_kind(run_in_subprocess(check, smaller)) == kind
            )
            result = run_in_subprocess(check, candidate)
        print(f"seed {candidate.seed}, {candidate.math} math: {result[0]}\n{candidate.source}\n{result[1]}", flush=True)
    print(*(f"{count:6} {name}" for name, count in totals.most_common()), sep="\n")
    return 1 if totals["failures"] else 0


def _generate_programs(mode, first_seed):
    if mode == "mutate":
        return generate_mutants(first_seed)
    return (generate_program(seed, c_compatible=mode == "c") for seed in itertools.count(first_seed))


def _get_failure_kind(result):
    return None if isinstance(result, Counter) else result[0]


def _warm_up():
    """Import modules and probe the toolchain once, instead of in every child process. This starts no threads."""
    compile_c.get_toolchain()
    for module in ("driver.specialize", "api.program", "frontend.python.lower_function"):
        importlib.import_module(f"polyopt.{module}")
    polyopt.from_source(_WARM_UP_SOURCE, threads=1).program(np.ones((9, 9)), np.ones((9, 9))).optimize().source()


if __name__ == "__main__":
    sys.exit(main())

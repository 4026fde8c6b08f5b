"""Measure call overhead and startup time, compared with Numba. Run `python -m benchmarks.overheads`."""

import subprocess
import sys
import tempfile
import timeit
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import polyopt

STARTUP_SCRIPT = """\
import numpy as np, {module}
@{decorator}
def f(a):
    return np.exp(a) * 2 + a.sum()
f(np.ones(100))
"""


def in_place(a, b, c):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            c[i, j] = a[i, j] + b[i, j]


def new_array(a, b, c):
    return a * b + c


def measure_best_time(call, number):
    call()
    return min(timeit.repeat(call, number=number, repeat=5)) / number


def measure_startup(text):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "start.py")
        path.write_text(text)
        return measure_best_time(partial(subprocess.run, [sys.executable, path], check=True), 1)


def main():
    tools = {"polyopt": (polyopt.jit, "polyopt.jit")}
    if find_spec("numba"):
        import numba

        tools["numba"] = numba.njit, "numba.njit(cache=True)"
    arrays = [np.ones((4, 4)) for _ in range(3)]
    print(f"import numpy: {measure_startup('import numpy') * 1e3:.0f} ms")
    for name, (jit, decorator) in tools.items():
        calls = [
            f"{f.__name__} {measure_best_time(partial(jit(f), *arrays), 50_000) * 1e9:.0f} ns"
            for f in (in_place, new_array)
        ]
        seconds = measure_startup(STARTUP_SCRIPT.format(module=name, decorator=decorator))
        print(f"{name}: {', '.join(calls)}, start to a cached result {seconds * 1e3:.0f} ms")


if __name__ == "__main__":
    main()

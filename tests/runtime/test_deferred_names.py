"""Lazy imports and annotations, which Python evaluates only when they are needed."""

import inspect
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support import assert_matches_interpreter, run_script

import polyopt

PARTS_SOURCE = """
import numpy as np
WEIGHTS = np.arange(3.0)
SCALE = 2.0
def twice(x): return 2 * x
"""
LAZY_SOURCE = """
import pickle, sys
import polyopt
lazy import numpy as np
lazy import parts
lazy import absent
lazy from parts import SCALE, WEIGHTS, twice
lazy from math import sqrt

@polyopt.jit(allow_python=False)
def whole(a):
    return np.sum(twice(a) * WEIGHTS) * SCALE + parts.SCALE + sqrt(a[0])

@polyopt.jit
def mixed(a):
    if a[0] < 0:
        absent.complain()
    return np.sort(a) * SCALE + WEIGHTS + 1

a = sys.modules["numpy"].ones(3)
assert "parts" not in sys.modules
"""


@pytest.mark.parametrize(
    "statements",
    [
        "assert whole(a) == 15; SCALE = 3.0; assert whole(a) == 21",
        "assert mixed(a).tolist() == [3, 4, 5]\ntry: mixed(-a); sys.exit(1)\nexcept ImportError: pass",
        "assert whole.check(a) and mixed.check(a) and 'whole' in whole.explain(a)",
        "sent = pickle.dumps(whole); del whole; assert pickle.loads(sent)(a) == 15",
    ],
    ids=["compiled", "mixed", "views", "pickled"],
)
def test_lazy_imports_resolve_on_use(tmp_path, statements):
    (tmp_path / "parts.py").write_text(PARTS_SOURCE)
    assert run_script(tmp_path, f"{LAZY_SOURCE}{statements}\nprint('done')") == "done\n"


def test_cached_code_finds_lazy_imports(tmp_path):
    (tmp_path / "parts.py").write_text(PARTS_SOURCE)
    text, env = (
        f"{LAZY_SOURCE}print(whole(a), 'islpy' in sys.modules)",
        {**os.environ, "POLYOPT_CACHE_DIR": str(tmp_path)},
    )
    assert [run_script(tmp_path, text, env=env) for _ in range(2)] == ["15.0 True\n", "15.0 False\n"]


ANNOTATED_SOURCE = """
type Vector = Missing

def shifted[T: Missing](x: T, by: int = 1) -> T:
    return x + by

def f[T, *Ts](a: Vector, scale: Missing[T] = 2.0) -> Missing:
    def inner[U](x: U | Missing) -> U:
        return x * scale
    type Local = Missing
    b: Local = inner(shifted(a))
    return b
"""


def test_annotations_are_never_evaluated():
    kernel = polyopt.from_source(ANNOTATED_SOURCE, allow_python=False)
    assert assert_matches_interpreter(kernel, np.arange(3.0)).tolist() == [2, 4, 6]
    assert kernel.check(np.arange(3.0)) and "for" in str(kernel.program("f64[N]"))
    assert pickle.loads(pickle.dumps(kernel))(np.ones(2)).tolist() == [4, 4]
    with pytest.raises(NameError):
        inspect.get_annotations(kernel.py_func)


def test_a_kernel_has_the_annotations_of_its_function():
    kernel = polyopt.from_source("def f(a: Later) -> int: return 1")
    kernel.py_func.__globals__["Later"] = float
    assert kernel.__annotations__ == inspect.get_annotations(kernel) == {"a": float, "return": int}


INTERACTIVE_SOURCE = "import polyopt\nf = polyopt.jit(lambda x: x + 41, allow_python=False)\nprint('result', f(1))\n"


@pytest.mark.parametrize("arguments", [["-c", INTERACTIVE_SOURCE], ["-i"]], ids=["command", "console"])
def test_interactive_source_compiles(arguments):
    process = subprocess.run(
        [sys.executable, *arguments], input=INTERACTIVE_SOURCE, capture_output=True, text=True, check=False
    )
    assert "result 42" in process.stdout, process.stderr

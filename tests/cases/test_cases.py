"""Classes of miscompilation that are common in NumPy compilers. Each case makes all its calls through one kernel."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from support import assert_matches_interpreter

import polyopt

CASES = {
    f"{path.stem}.{name}": func
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if path.stem != Path(__file__).stem
    for name, func in vars(importlib.import_module(f"{__package__}.{path.stem}")).items()
    if hasattr(func, "builders")
}


@pytest.mark.parametrize("name", CASES)
def test_case_matches_the_interpreter(name):
    func = CASES[name]
    kernel = polyopt.jit(func, allow_python=False)
    calls = [build(np.random.default_rng(0)) for build in func.builders]
    if func.may_raise:
        with pytest.raises(func.may_raise):
            kernel(*calls.pop())
    for args in calls:
        assert_matches_interpreter(kernel, *args, exact=func.exact)

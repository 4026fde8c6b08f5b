"""The simplifier's running time is approximately linear, and it does not import slow modules."""

import cProfile
import pstats

import pytest
from support import run_script

from polyopt.ir import F64, INT, Assign, Function, Return, Var, op
from polyopt.transforms.simplify.simplifier import simplify_function

STEPS = {
    "floats": (F64, lambda value: value * 3 + 1),
    "integers": (INT, lambda value: value + 1),
    "shared": (F64, lambda value: op("sin", value) * value),
}


def count_function_calls(kind, length):
    """Return the number of Python calls in both simplifier runs on a chain of `length` assignments.

    Unlike time, this count is the same on every machine.
    """
    type_, step = STEPS[kind]
    names = [Var(f"{kind}{length}_{k}", type_) for k in range(length + 1)]
    chain = (Assign(names[k + 1], step(names[k])) for k in range(length))
    function = Function("chain", (names[0],), (*chain, Return((names[-1],))))
    with cProfile.Profile() as profile:
        simplify_function(simplify_function(function), late=True)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("kind", STEPS)
def test_ten_times_the_bindings_take_at_most_fifteen_times_the_work(kind):
    assert count_function_calls(kind, 1000) <= 15 * count_function_calls(kind, 100)


def test_importing_the_rules_does_not_import_sympy(tmp_path):
    assert (
        run_script(
            tmp_path, "import sys, polyopt.transforms.simplify.simplifier; print('sympy' in sys.modules)"
        ).strip()
        == "False"
    )

"""Random calls of every entry of the library, with each of its parameters, over mixed dtypes and memory orders.

A call must match NumPy or be rejected. POLYOPT_TEST_CALLS sets the number of calls for each parameter.
"""

import os
import random

import pytest
from evaluation import compare_with_interpreter
from library_calls import RandomCall
from support import assert_matches_interpreter
from support.ir_interpreter import UndefinedBehaviorError
from support.lowering import disable_optimizer

import polyopt
from polyopt.frontend.python.library.registry import LIBRARY_FUNCTIONS

CALL_COUNT = int(os.environ.get("POLYOPT_TEST_CALLS", "2"))
_MAX_ATTEMPTS = 400
_INVALID_CALL_SHARE = 0.1


def check_call(call):
    """Compare `call` with NumPy, and return whether it compiled and returned a result."""
    function = call.create_function()
    try:
        actual, _ = compare_with_interpreter(function, *call.arrays.values(), rtol=1e-4)
    except polyopt.UnsupportedError:
        return False
    except UndefinedBehaviorError as error:
        assert "has no value" in str(error)
        if "gamma" not in str(error):  # The conversion of a float that an integer cannot hold is unspecified.
            return False
        with disable_optimizer():
            actual = assert_matches_interpreter(function, *call.arrays.values())
    return not isinstance(actual, Exception)


@pytest.mark.parametrize("entry", LIBRARY_FUNCTIONS, ids=lambda entry: entry.name)
def test_entry_matches_numpy(entry):
    rng, failures = random.Random(entry.name), []
    for parameter in entry.signature.parameters.values():
        success_count = 0
        for _ in range(_MAX_ATTEMPTS * CALL_COUNT):
            call = RandomCall(entry, parameter, rng)
            if isinstance(call.get_numpy_outcome(), Exception) and rng.random() > _INVALID_CALL_SHARE:
                continue
            try:
                success_count += 1 if check_call(call) else 0
            except Exception as error:
                failures.append(f"{call}\n    {type(error).__name__}: {' '.join(str(error).split())[:200]}")
            if success_count == CALL_COUNT or len(failures) > 3:
                break
        assert not failures, "\n".join(failures)
        assert success_count, f"no call with {parameter.name} compiles"

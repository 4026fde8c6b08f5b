"""Run one Python program compiled and interpreted, and compare all behavior that a caller can observe."""

import ast
import traceback
import warnings
from collections import Counter

import numpy as np
from support import assert_same_layouts, assert_same_value, get_sharing_pattern

import polyopt
from fuzz import path_coverage
from fuzz.programs import LOOKUP_SEEDS, generate_calls

_MAX_VARIANTS = 2
"""No more calls are made after this many variants, because compilation dominates the cost of a program."""


def compare_program(program, allow_python=False):
    """Compare the calls of `program` with the interpreter, and return event counts. A mismatch raises."""
    kernel = polyopt.from_source(program.source, math=program.math, allow_python=allow_python)
    counts = Counter()
    with path_coverage.record_compilations(path_coverage.create_machine(program.seed)) as compiled_functions:
        for call in generate_calls(program):
            if len(compiled_functions) >= _MAX_VARIANTS:
                break
            try:
                counts[compare_call(kernel, kernel.py_func, call)] += 1
            except polyopt.UnsupportedError as error:
                return Counter({f"unsupported: {error.blockers[0].construct}": 1})
    return counts + Counter(
        {path for pair in compiled_functions for path in path_coverage.find_executed_paths(*pair, pair[0].hints)}
    )


def get_outcome(func, call, noise=0.0):
    """Return the result or exception of `func` for `call`, its arguments, and their underlying memory."""
    args, memory = call.build_arguments(noise)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return func(*args), args, memory
        except (ValueError, IndexError, OverflowError, ZeroDivisionError, AssertionError) as error:
            return error, args, memory


def compare_call(compiled, func, call):
    """Compare `compiled` with `func` on `call`, and return the event to count. A mismatch raises, noting `call`."""
    try:
        return _compare_outcomes(get_outcome(compiled, call), func, call)
    except Exception as error:
        error.add_note(str(call))
        raise


def _compare_outcomes(actual, func, call):
    expected = get_outcome(func, call)
    if call.has_invalid_index and isinstance(actual[0], OverflowError) and "int(" in call.program.source:
        return "calls with a Python int of more than 64 bits"
    if isinstance(expected[0], Exception) or isinstance(actual[0], Exception):
        assert type(actual[0]) is type(expected[0]), f"got {actual[0]!r}, expected {expected[0]!r}"
        if _is_raised_by_source(expected[0], call.program.source):
            assert actual[0].args == expected[0].args, f"got {actual[0]!r}, expected {expected[0]!r}"
        elif isinstance(expected[0], IndexError) and _may_depend_on_data(expected[0], call.program):
            return "calls"  # other iterations may have stored too
        expected, actual = (None, *expected[1:]), (None, *actual[1:])
    assert get_sharing_pattern(actual[:2]) == get_sharing_pattern(expected[:2]), "arrays share memory differently"
    assert_same_layouts(actual[0], expected[0])
    return compare_values(actual[::2], expected[::2], call, lambda: get_outcome(func, call, noise=8)[::2])


def _get_kernel_lines(error):
    return [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "kernel"]


def _is_raised_by_source(error, source):
    """Return whether `error` comes from a `raise` statement in `source`, not from a subscript on the same line."""
    lines = (source.splitlines()[line - 1] for line in _get_kernel_lines(error))
    return any("raise " in line for line in lines) and not str(error).startswith("index ")


def _may_depend_on_data(error, program):
    return (
        program.seed >= LOOKUP_SEEDS or "ix" in program.source or _is_under_data_dependent_branch(error, program.source)
    )


def _is_under_data_dependent_branch(error, source):
    lines = _get_kernel_lines(error)
    branches = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.If))
    conditions = (node.test for node in branches if lines and node.body[0].lineno <= lines[0] <= node.end_lineno)
    return any(isinstance(part, ast.Subscript) for condition in conditions for part in ast.walk(condition))


def compare_values(actual, expected, call, run_perturbed):
    """Compare `actual` with `expected`, and return the event to count.

    For an inexact program, a mismatch raises only if the oracle is well-conditioned: `run_perturbed()`, which changes
    the inputs by a few ulp, must be close to `expected`.
    """
    program = call.program
    rtol = 1e-3 if "float32" in program.source or any(a.dtype == "float32" for a in program.arrays) else 1e-9
    try:
        assert_same_value(actual, expected, program.exact, rtol)
    except AssertionError:
        if program.exact or _is_well_conditioned(expected, run_perturbed(), rtol):
            raise
        return "ill-conditioned calls"
    return "calls"


def _is_well_conditioned(expected, perturbed, rtol):
    pairs = zip(
        (*(expected[0] or ()), *expected[1]), (*(perturbed[0] if expected[0] else ()), *perturbed[1]), strict=True
    )
    with np.errstate(all="ignore"):
        for a, b in pairs:
            if not np.isfinite(a).all() or not np.allclose(a, b, rtol / 30, rtol * 1e-4 * np.abs(a).max(initial=0)):
                return False
    return True

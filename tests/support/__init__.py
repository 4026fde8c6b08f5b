"""Shared test utilities: comparison with the interpreter, and execution of IR functions and scripts."""

import subprocess
import sys
import textwrap
import warnings

import numpy as np

import polyopt
from polyopt.support.copy_arguments import copy_preserving_layout


def run_ir_function(function, *args):
    """Compile the IR `function` without optimization, and call it with `args`."""
    from support.run_ir import IRKernel

    return IRKernel(function)(*args)


def assert_matches_interpreter(func, *args, exact=False, rtol=None, **options):
    """Assert that compiled and interpreted calls on copies of `args` match in outcome, arguments and aliasing.

    `func` is a kernel, or a function to compile with `options`, by default without the interpreter fallback.
    Return the result or the exception of the compiled call.
    """
    kernel = func if isinstance(func, polyopt.Kernel) else polyopt.jit(func, **{"allow_python": False, **options})
    expected_args, actual_args = copy_arguments_deeply(args), copy_arguments_deeply(args)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = _get_outcome(kernel.py_func, expected_args)
    actual = _get_outcome(kernel, actual_args)
    if isinstance(actual, Exception) and not (isinstance(expected, Exception) and isinstance(actual, type(expected))):
        raise actual
    if isinstance(expected, Exception):
        assert isinstance(actual, Exception), f"expected {expected!r}, but the kernel returned {actual!r}"
    else:
        assert_same_value(actual, expected, exact, rtol, "the result")
        assert_same_layouts(actual, expected)
    assert_same_value(actual_args, expected_args, exact, rtol, "the arguments")
    assert get_sharing_pattern((actual, actual_args)) == get_sharing_pattern((expected, expected_args)), (
        "arrays share memory differently"
    )
    return actual


def assert_same_value(actual, expected, exact=False, rtol=None, description="the value"):
    """Assert equal structure, dtypes, shapes and values. Floats are compared within `rtol`, unless `exact`."""
    if isinstance(expected, tuple | list):
        assert type(actual) is type(expected) and len(actual) == len(expected), (
            f"{description}: {actual!r}, expected {expected!r}"
        )
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_value(*pair, exact, rtol, f"{description}[{position}]")
    elif isinstance(expected, np.ndarray | np.generic | int | float | complex):
        assert isinstance(actual, np.ndarray) == isinstance(expected, np.ndarray), (
            f"{description}: {actual!r}, expected {expected!r}"
        )
        typed = isinstance(
            expected, np.ndarray | np.generic
        )  # a Python number may take the type of another path's value
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert actual.shape == expected.shape, f"{description}: shape {actual.shape}, expected {expected.shape}"
        assert actual.dtype == expected.dtype or not typed, (
            f"{description}: dtype {actual.dtype}, expected {expected.dtype}"
        )
        if expected.dtype.kind in "fc" and not exact:
            rtol = rtol or (1e-4 if expected.real.dtype == np.float32 else 1e-9)
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol * 1e-2 * scale, err_msg=description)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=description)
            if expected.dtype.kind == "f":
                assert ((np.signbit(actual) == np.signbit(expected)) | np.isnan(expected)).all(), (
                    f"{description}: signs of zeros"
                )
    elif type(expected).__eq__ is not object.__eq__ or expected is None:
        assert actual == expected, f"{description}: {actual!r}, expected {expected!r}"


def assert_same_layouts(actual, expected):
    """Assert that corresponding arrays have the same memory order, stride signs and WRITEABLE flags."""
    for actual_array, expected_array in zip(_collect_arrays(actual), _collect_arrays(expected), strict=True):
        assert _describe_layout(actual_array) == _describe_layout(expected_array), (
            f"shape {expected_array.shape}: strides {actual_array.strides}, expected {expected_array.strides}; "
            f"writeable {actual_array.flags.writeable}, expected {expected_array.flags.writeable}"
        )


def _describe_layout(array):
    """Return the WRITEABLE flag of `array`, and the strides of its axes longer than 1, divided by the smallest."""
    strides = [stride for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1 and array.size]
    unit = min(filter(None, map(abs, strides)), default=1)
    return array.flags.writeable, [stride / unit for stride in strides]


def copy_arguments_deeply(args):
    """Copy the arrays in the nested tuples and lists `args`, preserving strides, alignment, flags and overlaps."""
    plain = [array for array in _collect_arrays(args) if type(array) is np.ndarray and not array.dtype.hasobject]
    copy_by_id = dict(zip(map(id, plain), copy_preserving_layout(plain), strict=True))

    def copy_value(value):
        if isinstance(value, tuple | list):
            return getattr(type(value), "_make", type(value))(map(copy_value, value))
        return copy_by_id.setdefault(id(value), value.copy()) if isinstance(value, np.ndarray) else value

    return copy_value(args)


def run_script(directory, text, *, env=None, timeout=120):
    """Run the Python source `text` in a subprocess in `directory`, and return its standard output."""
    path = directory / "script.py"
    path.write_text(textwrap.dedent(text))
    process = subprocess.run(
        [sys.executable, path], capture_output=True, text=True, env=env, timeout=timeout, cwd=directory
    )
    assert process.returncode == 0, f"status {process.returncode}\n{process.stdout}{process.stderr}"
    return process.stdout


def _get_outcome(func, args):
    try:
        return func(*args)
    except Exception as error:
        return error


def _collect_arrays(value):
    if isinstance(value, tuple | list):
        return [array for item in value for array in _collect_arrays(item)]
    return [value] if isinstance(value, np.ndarray) else []


def get_sharing_pattern(value):
    """Return, for each pair of arrays in `value`, whether they share memory."""
    arrays = _collect_arrays(value)
    return [np.shares_memory(a, b) for position, a in enumerate(arrays) for b in arrays[:position]]

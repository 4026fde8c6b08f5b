"""NumPy's error state and warnings as errors, set by the caller or in the kernel."""

import io
import os
import threading
import warnings

import numpy as np
import pytest
from support import assert_matches_interpreter, run_script

import polyopt
from polyopt._dispatch import are_float_errors_trapped


def compute_ratio(a, b):
    return a / b


def accumulate_quotients(a, b, out):
    for i in range(len(a)):
        out[i] = a[i] * a[i] // b[i]


@pytest.fixture(scope="module")
def ratio_kernel():
    """A kernel that already has a variant for the calls below."""
    kernel = polyopt.jit(compute_ratio, allow_python=False)
    assert np.isinf(kernel(np.ones(9), np.zeros(9))).all()
    return kernel


@pytest.mark.parametrize(
    ("error", "numerator", "denominator"),
    [("divide", 1.0, 0.0), ("invalid", 0.0, 0.0), ("over", 1e300, 1e-300), ("under", 1e-300, 1e300)],
)
def test_raise_mode_raises_floating_point_error(ratio_kernel, error, numerator, denominator):
    a, b = np.full(9, numerator), np.full(9, denominator)
    with np.errstate(**{error: "raise"}), pytest.raises(FloatingPointError, match=error):
        ratio_kernel(a, b)
    assert not are_float_errors_trapped()
    assert_matches_interpreter(ratio_kernel, a, b, exact=True)


def test_call_log_and_print_modes_report_the_error(ratio_kernel, capfd):
    calls, log = [], io.StringIO()
    for mode, handler in [("call", lambda kind, flag: calls.append(kind)), ("log", log), ("print", None)]:
        with np.errstate(divide=mode, call=handler):
            assert np.isinf(ratio_kernel(np.ones(9), np.zeros(9))).all()
    assert calls == ["divide by zero"]
    assert "divide by zero" in log.getvalue()
    assert "divide by zero" in "".join(capfd.readouterr())


@pytest.mark.parametrize(("factor", "divisor"), [(100, 1), (2, 0)])
def test_integer_scalar_errors_stop_the_loop(factor, divisor):
    a, b = np.full(9, 2, np.int8), np.ones(9, np.int8)
    a[4], b[4] = factor, divisor
    with np.errstate(all="raise"):
        assert isinstance(
            assert_matches_interpreter(accumulate_quotients, a, b, np.zeros(9, np.int8)), FloatingPointError
        )


def test_filters_are_followed_when_modified_in_place(ratio_kernel):
    with warnings.catch_warnings():
        ratio_kernel(np.ones(9), np.zeros(9))
        warnings.simplefilter("error")
        with pytest.raises(RuntimeWarning, match="divide by zero"):
            ratio_kernel(np.ones(9), np.zeros(9))
        warnings.simplefilter("ignore", RuntimeWarning, lineno=1)
        assert are_float_errors_trapped()
        warnings.simplefilter("default", RuntimeWarning)
        assert not are_float_errors_trapped()
        warnings.simplefilter("error", DeprecationWarning)
        assert not are_float_errors_trapped()
        warnings.filterwarnings("error", "divide")
        assert are_float_errors_trapped()
    assert not are_float_errors_trapped()


def test_error_state_is_thread_local():
    results = []
    with np.errstate(all="ignore"):
        thread = threading.Thread(target=lambda: results.append((np.seterr(all="raise"), are_float_errors_trapped())))
        thread.start()
        thread.join()
        assert results[0][1] and not are_float_errors_trapped()


def test_context_aware_warning_filters_are_followed(tmp_path):
    source = """
        import warnings
        from polyopt._dispatch import are_float_errors_trapped
        print(are_float_errors_trapped())
        with warnings.catch_warnings(action="error"):
            print(are_float_errors_trapped())
        print(are_float_errors_trapped())
    """
    output = run_script(tmp_path, source, env=os.environ | {"PYTHON_CONTEXT_AWARE_WARNINGS": "1"})
    assert output.split() == ["False", "True", "False"]


def set_errstate(a):
    np.seterr(divide="raise")
    for i in range(len(a)):
        a[i] = 1 / a[i]


def enter_errstate(a):
    state = np.errstate(divide="raise")
    with state:
        for i in range(len(a)):
            a[i] = 1 / a[i]


def enter_warning_filter(a):
    with warnings.catch_warnings(action="error"):
        for i in range(len(a)):
            a[i] = 1 / a[i]


@np.errstate(divide="raise")
def invert_decorated(a):
    for i in range(len(a)):
        a[i] = 1 / a[i]


def call_decorated_helper(a):
    invert_decorated(a)


@pytest.mark.parametrize("func", [set_errstate, enter_errstate, enter_warning_filter, call_decorated_helper])
def test_state_set_in_the_kernel(func):
    a = np.array([2.0, 4.0, 0.0, 8.0, 8.0, 8.0])
    with np.errstate(), pytest.raises((FloatingPointError, RuntimeWarning)):
        polyopt.jit(func)(a)
    assert a.tolist() == [0.5, 0.25, 0.0, 8.0, 8.0, 8.0]


def test_dask_blocks_follow_the_state_at_compute_time(ratio_kernel):
    dask_array = pytest.importorskip("dask.array")
    with np.errstate(divide="raise"):
        result = ratio_kernel(dask_array.ones(18, chunks=9), dask_array.zeros(18, chunks=9))
        with pytest.raises(FloatingPointError):
            result.compute(scheduler="synchronous")

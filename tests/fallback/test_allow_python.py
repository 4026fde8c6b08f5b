import warnings

import numpy as np
import pytest
from support import assert_matches_interpreter

import polyopt
from polyopt.driver.trace_fallback import trace_call


def get_relative_lines(func, blockers):
    return [blocker.location.line - func.__code__.co_firstlineno for blocker in blockers]


def smooth_then_solve(a, b):
    for i in range(len(a)):
        a[i, i] += len(a)
    x = np.linalg.solve(a, b)
    total = 0.0
    for i in range(len(x)):
        total += x[i] * b[i]
    print("total", round(total, 6))
    return x, total


def test_code_around_an_unsupported_statement_is_compiled(capsys):
    args = np.random.default_rng(0).random((6, 6)), np.arange(6.0)
    kernel = polyopt.jit(smooth_then_solve)
    assert_matches_interpreter(kernel, *args)
    interpreted, compiled = capsys.readouterr().out.splitlines()
    assert interpreted == compiled
    call_trace = trace_call(kernel, *args)
    assert get_relative_lines(smooth_then_solve, call_trace.blockers) == [3, 7]
    assert len(call_trace.compiled_functions) == 2


def test_all_unsupported_constructs_are_listed_without_allow_python():
    with pytest.raises(polyopt.UnsupportedError) as raised:
        polyopt.jit(smooth_then_solve, allow_python=False)(np.eye(3), np.ones(3))
    assert get_relative_lines(smooth_then_solve, raised.value.blockers) == [3, 7]


def filtered(a):
    spectrum = np.fft.rfft(a)
    for k in range(len(spectrum)):
        spectrum[k] /= 1 + k
    return np.fft.irfft(spectrum, len(a))


def test_helpers_are_split_too_and_loops_around_them_are_interpreted():
    def evolve(a, steps):
        history = []
        for _ in range(steps):
            a = filtered(a)
            for i in range(1, len(a)):
                a[i] += a[i - 1]
            history.append(a[-1])
        return a, history

    kernel = polyopt.jit(evolve)
    assert_matches_interpreter(kernel, np.arange(8.0), 3)
    assert_matches_interpreter(kernel, np.arange(8.0), 0)
    compiled_functions = trace_call(kernel, np.arange(8.0), 3).compiled_functions
    assert sorted(lowered.function.name for lowered in compiled_functions) == ["evolve", "filtered"]


def test_objects_keep_their_identity_through_outlined_functions():
    def gather(a, items):
        alias, view = items, a[1:]
        for i in range(len(view)):
            view[i] *= 2
        alias.append(sorted(a)[0])
        prefix = items[:1]
        again = prefix
        for i in range(len(view)):
            view[i] += 1
        prefix.append(sorted(a)[0])
        return alias is items, again, view

    assert_matches_interpreter(gather, np.arange(4.0), [1.0], allow_python=True)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("convert", [np.matrix, lambda a: np.ma.masked_less(a, 1), lambda a: a.astype(object)])
def test_arrays_with_overridden_arithmetic_are_interpreted(convert):
    def squared(a):
        return a * a + a * 2

    a = convert(np.arange(4.0).reshape(2, 2))
    assert repr(polyopt.jit(squared)(a)) == repr(squared(a))


def test_recursive_function_returns_a_big_integer():
    @polyopt.jit
    def factorial(n):
        return 1 if n < 2 else n * factorial(n - 1)

    assert factorial(25) == 15511210043330985984000000


def test_an_error_points_at_the_line_that_raised_it():
    with pytest.raises(np.linalg.LinAlgError) as raised:
        polyopt.jit(smooth_then_solve)(np.full((2, 2), -1.0), np.ones(2))
    assert "np.linalg.solve" in next(str(e.statement) for e in raised.traceback if e.name == "smooth_then_solve")


def test_a_hot_interpreted_loop_warns_once():
    @polyopt.jit
    def logged(a, log):
        for i in range(len(a)):
            log.append(f"{a[i]}")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logged(np.zeros(10), [])
        assert not caught
        logged(np.zeros(5000), [])
        logged(np.zeros(5000), [])
    (warning,) = caught
    assert warning.category is polyopt.PerformanceWarning and warning.filename == __file__
    assert f"line {logged.py_func.__code__.co_firstlineno + 3}" in str(warning.message)


def test_a_loop_that_may_leave_a_variable_unbound_is_compiled():
    def best_row(a):
        top = 0.0
        for i in range(len(a)):
            for j in range(a.shape[1]):
                if a[i, j] > top:
                    top, row = a[i, j], i
        return f"{row}" if top else "none"

    kernel, a = polyopt.jit(best_row), np.random.default_rng(0).random((50, 50))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [kernel(a), kernel(-a)] == [best_row(a), "none"]


def test_a_function_is_fully_compiled_once_its_inputs_are_supported():
    def weighted(a):
        total = 0.0
        for i in range(len(a)):
            total += weights[i] * a[i]
        return total

    kernel, weights = polyopt.jit(weighted), list(range(2000))
    with pytest.warns(polyopt.PerformanceWarning):
        assert kernel(np.ones(2000)) == 1999000
    weights = np.arange(2000)
    assert kernel(np.ones(2000)) == 1999000
    assert len(kernel._variants) == 2


def test_third_party_arrays_keep_their_type_between_statements():
    da = pytest.importorskip("dask.array")

    def lazily(a):
        x = da.from_array(a, chunks=5)
        y = (x - x.mean()) * 2 + 1
        return y.compute()

    assert_matches_interpreter(lazily, np.arange(20.0), allow_python=True)


def reciprocal(a):
    return 1 / a


def strictly(a, helper):
    with np.errstate(divide="raise"):
        return reciprocal(a) if helper else a * 2 + 1 / a + 1


@pytest.mark.parametrize("helper", [False, True])
def test_floating_point_traps_keep_their_block_in_the_interpreter(helper):
    assert isinstance(
        assert_matches_interpreter(strictly, np.arange(3.0), helper, allow_python=True), FloatingPointError
    )

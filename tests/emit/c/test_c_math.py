"""The inline transcendental functions are within 3 ulp everywhere, with and without fused multiply-add."""

import platform

import numpy as np
import pytest
from support.standalone import StandaloneLibrary

from polyopt.ir import F32, F64, INT, ZERO, Assign, For, Function, LoopKind, Var, make_buffer, op

n, i = Var("n", INT), Var("i", INT)
TARGETS = ["-march=native", "-march=x86-64"] if platform.machine() == "x86_64" else ["-march=native"]
SAMPLE_COUNT = 20_000


def compile_operation(name, type_, target, arity=1):
    *inputs, out = (make_buffer(f"x{k}", type_, (n,)) for k in range(arity + 1))
    loop = For(i, ZERO, n, (Assign(out[i], op(name, *(x[i] for x in inputs))),), kind=LoopKind.VECTOR)
    compiled = StandaloneLibrary(Function("f", (n, *inputs, out), (loop,)), flags=["-O2", target])
    assert f"po_{name}_{type_}" in compiled.source or name in ("pow", "hypot", "log10")

    def run_operation(*arrays):
        arrays = [np.ascontiguousarray(array, type_.dtype) for array in arrays]
        result = np.empty_like(arrays[0])
        compiled(result.size, *arrays, result)
        return result

    return run_operation


def generate_arguments(dtype, seed=0):
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    random_bit_patterns = np.frombuffer(rng.bytes(SAMPLE_COUNT * info.bits // 8), dtype)
    special_values = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    ranges = [rng.uniform(-limit, limit, SAMPLE_COUNT) for limit in (1, 10, 110, 750)]
    return np.concatenate(
        [random_bit_patterns, *ranges, 1 + ranges[0] / 2, special_values], dtype=dtype, casting="unsafe"
    )


def assert_close(actual, exact):
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert (np.signbit(actual) == np.signbit(rounded))[finite].all()
    assert np.max(abs(actual[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))) <= 3


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("type_", [F32, F64], ids=repr)
@pytest.mark.parametrize("name", ["exp", "log", "tanh"])
@np.errstate(all="ignore")
def test_error_is_at_most_3_ulp(name, type_, target):
    x = generate_arguments(type_.dtype)
    assert_close(compile_operation(name, type_, target)(x), getattr(np, name)(x.astype(np.longdouble)))


def test_float32_logarithms_of_powers_of_ten_are_exact():
    exponents = np.arange(11.0)
    assert (compile_operation("log10", F32, TARGETS[0])(10**exponents) == exponents).all()


@pytest.mark.parametrize("type_", [F32, F64], ids=repr)
@np.errstate(all="ignore")
def test_hypot_and_fmod_match_numpy(type_):
    hypot, fmod = (compile_operation(name, type_, TARGETS[0], 2) for name in ("hypot", "fmod"))
    x, y = generate_arguments(type_.dtype), generate_arguments(type_.dtype, 1)
    for other in (y, y[::-1], x / 3, x / 1000):
        assert_close(hypot(x, other), np.hypot(x.astype(np.longdouble), other))
        np.testing.assert_array_equal(fmod(x, other), np.fmod(x, other))

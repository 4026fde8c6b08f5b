"""The guards of `jit`, and the behavior of a kernel as a Python object."""

import array
import copy
import gc
import inspect
import pickle
import sys
import types
import weakref

import numpy as np
import pytest
from support import assert_matches_interpreter

import polyopt
from polyopt import _dispatch
from polyopt.driver import variant_cache
from polyopt.toolchain import compile_c

GAIN = 2.0
TABLE = np.arange(3.0)
SETTINGS = types.SimpleNamespace(shift=1.0)


def jit_without_fallback(func, **options):
    return polyopt.jit(func, allow_python=False, **options)


def helper(x):
    return x + 1


@polyopt.jit(allow_python=False)
def scale(a, /, factor=2.0, *, offset=0.0):
    """Scale and shift."""
    return a * factor + offset


def test_kernel_preserves_function_metadata():
    assert (scale.__name__, scale.__doc__, scale.__module__) == ("scale", "Scale and shift.", __name__)
    assert inspect.signature(scale) == inspect.signature(scale.py_func)
    assert pickle.loads(pickle.dumps(scale)) is scale and copy.deepcopy(scale) is scale


def test_arguments_bind_as_in_python(monkeypatch):
    a = np.ones(3)
    assert [scale(a)[0], scale(a, 3.0)[0], scale(a, offset=1.0, factor=4.0)[0]] == [2, 3, 5]
    monkeypatch.setattr(scale.py_func, "__defaults__", (7.0,))
    assert scale(a)[0] == 7
    for args, keywords in [((), {}), ((a, 1.0, 2.0), {}), ((), {"a": a}), ((a, 1.0), {"factor": 1.0})]:
        with pytest.raises(TypeError) as expected:
            scale.py_func(*args, **keywords)
        with pytest.raises(TypeError) as raised:
            scale(*args, **keywords)
        assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize("options", [{"math": "quick"}, {"target": "gpu"}, {"threads": 0}, {"threads": 2.0}])
def test_invalid_options_raise_at_decoration(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        polyopt.jit(**options)


def test_only_functions_are_accepted():
    with pytest.raises(TypeError, match="def or lambda"):
        polyopt.jit(np.add)


def test_changes_to_globals_closures_and_helpers_invalidate_variants(monkeypatch):
    bias = 0.0

    @jit_without_fallback
    def uses_everything(x):
        return helper(x) * GAIN + TABLE[1] + SETTINGS.shift + bias

    module = sys.modules[__name__]
    assert uses_everything(1.0) == 6
    monkeypatch.setattr(module, "GAIN", 3.0)
    assert uses_everything(1.0) == 8
    monkeypatch.setattr(module, "TABLE", np.full(3, 10.0))
    TABLE[1] = 20
    assert uses_everything(1.0) == 27
    monkeypatch.setattr(SETTINGS, "shift", 2.0)
    bias = 100.0
    monkeypatch.setattr(helper, "__code__", (lambda x: x + 2).__code__)
    assert uses_everything(1.0) == 131
    monkeypatch.delattr(module, "GAIN")
    with pytest.raises((NameError, polyopt.UnsupportedError), match="GAIN"):
        uses_everything(1.0)


def test_constant_guards_distinguish_signed_zeros_and_types():
    value = None
    read = jit_without_fallback(lambda: value)
    for value in 0.0, -0.0, 0, False, np.float32(-0.0):  # noqa: B020
        assert repr(read()) == repr(value)


def test_frequently_changing_value_selects_general_variant(monkeypatch):
    monkeypatch.setattr(variant_cache, "MAX_SPECIALIZED_VARIANTS", 2)
    time = 0.0
    advance = jit_without_fallback(lambda x: x + time)
    for time in np.arange(20.0).tolist():  # noqa: B020
        assert advance(1.0) == 1 + time
    assert len(advance._variants) == 3


def test_replacing_code_object_recompiles():
    patched = jit_without_fallback(lambda x: x + 1)
    assert patched(1) == 2
    patched.py_func.__code__ = (lambda x, y: x * y).__code__
    assert patched(3, y=4) == 12


def test_variants_specialize_on_aliasing_and_strides_but_not_sizes():
    @jit_without_fallback
    def shift(a, b):
        for i in range(1, len(a)):
            a[i] = b[i - 1] + 1

    memory = np.arange(60.0)
    assert_matches_interpreter(shift, memory[:20], memory[:20])
    assert_matches_interpreter(shift, memory[:40:2], memory[40:])
    for size in 20, 7, 1000:
        assert_matches_interpreter(shift, np.zeros(size), np.arange(float(size)))
    assert len(shift._variants) == 3


def test_kernel_binds_as_method():
    class Grid:
        spacing = 0.5

        @jit_without_fallback
        def slope(self, a):
            return (a[1] - a[0]) / self.spacing

    grid = Grid()
    assert grid.slope(TABLE) == Grid.slope(grid, TABLE) == 2
    grid.spacing = 0.25
    assert grid.slope(TABLE) == 4


class DLPackArray:
    """An array of another library that supports only the DLPack protocol."""

    def __init__(self, data):
        self.data = data

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


@pytest.mark.parametrize("device_type", [3, 11])
def test_arrays_in_pinned_host_memory_are_compiled(device_type):
    class PinnedArray(DLPackArray):
        def __dlpack_device__(self):
            return device_type, 0

    data = np.ones(3)
    polyopt.from_source("def double(a):\n    a *= 2", allow_python=False)(PinnedArray(data))
    assert data.tolist() == [2, 2, 2]


def test_memory_maps_and_foreign_arrays_are_not_copied(tmp_path):
    @jit_without_fallback
    def fill(a, value):
        a[:] = value

    mapped, data = np.memmap(tmp_path / "data", np.float64, "w+", shape=5), np.zeros(5)
    fill(mapped, 1.0)
    fill(DLPackArray(data), 2.0)
    mapped.flush()
    assert array.array("d", (tmp_path / "data").read_bytes()).tolist() == [1] * 5 and data.tolist() == [2] * 5
    assert len(fill._variants) == 1


def test_array_length_may_exceed_int32():
    @jit_without_fallback
    def last(a):
        a[len(a) - 1] = 7
        return len(a), a[::-1]

    a = np.zeros(2**31 + 5, np.uint8)  # its pages are never touched
    length, reverse = last(a)
    assert (length, a[-1], reverse[0], reverse.size) == (a.size, 7, 7, a.size)


def test_ints_beyond_64_bits_never_wrap():
    def following(n):
        return n + 1

    assert polyopt.jit(following)(2**70) == 2**70 + 1
    with pytest.raises(OverflowError, match="64 bits"):
        jit_without_fallback(following)(2**70)


def test_calls_leak_no_memory_or_references():
    @jit_without_fallback
    def pair(a, k=0):
        fresh = a + GAIN
        return fresh[k], fresh[1:], a

    def measure_usage_after_calls(count):
        for _ in range(count):
            pair(a), pair(a, k=1)
            with pytest.raises(IndexError):
                pair(a, 9)
        gc.collect()
        return _dispatch.get_heap_usage()[0], sys.getrefcount(a), sys.getrefcount(GAIN), sys.getallocatedblocks()

    a = np.ones(5)
    before, after = measure_usage_after_calls(10), measure_usage_after_calls(5000)
    assert before[:3] == after[:3] and after[3] - before[3] < 500


def test_kernels_are_collected():
    local = jit_without_fallback(lambda x: x + 1)
    local(1)
    reference = weakref.ref(local)
    del local
    gc.collect()
    assert reference() is None


def test_disable_runs_the_function_as_written(monkeypatch):
    monkeypatch.setenv("POLYOPT_DISABLE", "1")
    assert jit_without_fallback(lambda *args, key, **more: (sorted(args), key, more))(2, 1, key=3, z=4) == (
        [1, 2],
        3,
        {"z": 4},
    )


def test_from_source_compiles_last_function():
    text = """
    def inner(x):
        return math.sqrt(x) * K

    def outer(a):
        return inner(a[0]) + np.sum(a)
    """
    compiled = polyopt.from_source(text, {"K": 10}, allow_python=False)
    assert compiled.__name__ == "outer" and compiled(np.array([4.0, 1.0])) == 25
    assert pickle.loads(pickle.dumps(compiled))(np.array([9.0, 1.0])) == 40
    with pytest.raises(ValueError, match="def"):
        polyopt.from_source("x = 1")


@pytest.mark.parametrize(
    "patch_target", ["polyopt.driver.specialize.optimize_function", "polyopt.frontend.python.lower_python_function"]
)
def test_internal_error_in_pass_falls_back_with_warning(monkeypatch, patch_target):
    monkeypatch.setattr(patch_target, lambda *args, **keywords: [][0])
    kernel = polyopt.from_source("def faulty(a): return a[::-1] * 2")
    with pytest.raises(IndexError):
        kernel(TABLE)
    monkeypatch.delenv("POLYOPT_DEBUG")
    with pytest.warns(polyopt.PerformanceWarning, match="failed on faulty"):
        assert kernel(TABLE).tolist() == [4, 2, 0]


def test_unoptimized_fallback_polls_for_interrupts(monkeypatch):
    sources, build_library = [], compile_c.build_library

    def record_source(source, *args):
        sources.append(source)
        return build_library(source, *args)

    monkeypatch.setattr(compile_c, "build_library", record_source)
    monkeypatch.setattr("polyopt.driver.specialize.optimize_function", lambda *args, **keywords: [][0])
    monkeypatch.delenv("POLYOPT_DEBUG")
    kernel = polyopt.from_source("def halve(x):\n    while x > 1:\n        x /= 2\n    return x")
    with pytest.warns(polyopt.PerformanceWarning, match="failed on halve"):
        assert kernel(8.0) == 1
    assert "(PO_INTERRUPTED)" in sources[-1].partition("po_kernel")[2]


def test_long_expressions_compile_up_to_depth_limit():
    def compute_sum(term_count):
        return polyopt.from_source(f"def f(x): return {' + '.join(['x'] * term_count)}", allow_python=False)(1.0)

    assert compute_sum(400) == 400
    with pytest.raises(polyopt.UnsupportedError, match="nested over 600 deep"):
        compute_sum(700)

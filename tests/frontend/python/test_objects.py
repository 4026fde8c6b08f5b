"""Differential tests of attribute lookup, subclasses of built-in types, monkeypatches and helper functions."""

import abc
import asyncio
import builtins
import enum
import functools
import gc
import itertools
import math
import numbers
import os
import weakref
from collections import namedtuple
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from support import assert_matches_interpreter, assert_same_value, run_script
from support.lowering import disable_optimizer

import polyopt
from polyopt.frontend import python
from polyopt.runtime.variant_metadata import Priority

X = np.array([0.25, 1.0, 4.0])


@pytest.fixture(autouse=True)
def skip_optimizer():
    with disable_optimizer():
        yield


def compile_without_fallback(func, **options):
    return polyopt.jit(func, allow_python=False, **options)


def assert_matches_py_func(kernel, *args):
    assert_same_value(kernel(*args), kernel.py_func(*args))


def test_an_instance_attribute_shadows_a_method():
    class Activation:
        gain = 3.0

        def apply(self, x):
            return x

        def square(self, x):
            return x * x * self.gain

        @classmethod
        def scale(cls, x):
            return x * cls.gain

    kernel = compile_without_fallback(lambda activation, x: activation.apply(x) + 1)
    activation, other = Activation(), Activation()
    other.gain = 5.0
    assert_matches_py_func(kernel, activation, X)
    for replacement in activation.square, other.square, activation.scale, np.sqrt, lambda x: -x:
        activation.apply = replacement
        assert_matches_py_func(kernel, activation, X)
    del activation.apply
    Activation.apply = Activation.square
    assert_matches_py_func(kernel, activation, X)


def test_a_kernel_compiles_as_a_method_of_its_argument():
    class Model:
        gain = 2.0

        @polyopt.jit
        def apply(self, x):
            return x * self.gain

    assert_matches_py_func(compile_without_fallback(lambda model, x: model.apply(x) + 1), Model(), X)


@pytest.mark.parametrize("hook", ["property", "__getattribute__", "__getattr__", "cached_property"])
def test_attribute_hooks_run_on_each_access_even_if_added_later(hook):
    class Source:
        pass

    source, counter = Source(), itertools.count(1)
    source.value = 7
    kernel = polyopt.jit(lambda source: source.value * 100 + source.value)
    assert kernel(source) == 707
    if hook == "property":
        Source.value = property(lambda self: next(counter))
    elif hook == "__getattribute__":
        Source.__getattribute__ = lambda self, name: (
            next(counter) if name == "value" else object.__getattribute__(self, name)
        )
    else:
        if hook == "__getattr__":
            Source.__getattr__ = lambda self, name: next(counter) if name == "value" else object().missing
        else:
            Source.value = type("Counting", (), {"__get__": lambda *_: next(counter)})()
        assert compile_without_fallback(kernel.py_func)(source) == kernel(source) == 707
        del source.value
    assert [kernel(source), kernel(source)] == [102, 304]


def test_bool_method_added_after_compilation_is_called():
    class Flag:
        pass

    kernel = polyopt.jit(lambda flag: 1 if flag else 2)
    assert kernel(Flag()) == 1
    Flag.__bool__ = lambda self: False
    assert kernel(Flag()) == 2


class Vector(NamedTuple):
    x: float
    y: float

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __neg__(self):
        return Vector(-self.x, -self.y)

    def __mul__(self, factor):
        return Vector(self.x * factor, self.y * factor)

    def compute_norm(self):
        x, y = self
        return math.hypot(x, y)


class Reversed(namedtuple("Pair", "x y")):
    def __iter__(self):
        return iter((self.y, self.x))

    def __getitem__(self, index):
        return -1.0

    def __eq__(self, other):
        return False

    def sum(self, **options):
        return 99.0


class Shifted(namedtuple("Pair", "x y")):
    x = property(lambda self: self[0] + 100)


class Meters(float):
    def __mul__(self, other):
        return 42.0


class Word(str):
    def __eq__(self, other):
        return True


class Lenient(enum.Enum):
    A = 1

    def __ne__(self, other):
        return False


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        *((text, Vector(3.0, 4.0)) for text in ("(v + v)[1]", "(-v)[0]", "(v * 2)[1]", "(v * 0.5).x")),
        *((text, Reversed(3.0, 4.0)) for text in ("[*v]", "v[0]", "v == (3.0, 4.0)", "np.sum(v)", "v.x")),
        ("v.x + v.y", Shifted(3.0, 4.0)),
        *((text, Meters(3.0)) for text in ("v * 2", "np.isscalar(v)", "isinstance(v, float)")),
        ("v == 'other'", Word("word")),
        ("v != None", Lenient.A),
        ("v[0]", type("Ring", (list,), {"__getitem__": lambda self, index: 5})([1, 2])),
        ("(v + v).sum()", np.ma.array([1.0, 2.0], mask=[True, False])),
    ],
    ids=lambda value: value if type(value) is str else type(value).__name__,
)
def test_subclass_overrides_match_the_interpreter(expression, value):
    assert_matches_py_func(polyopt.from_source(f"def f(v): return {expression}"), value)


def test_fields_and_methods_of_a_named_tuple_with_operators_compile():
    def combine(v):
        x, y = v
        return x + v.y * v.compute_norm() + isinstance(v, Vector) + isinstance(v, (list, tuple))

    assert assert_matches_interpreter(combine, Vector(3.0, 4.0)) == 25


def test_overloaded_operators_and_new_named_tuples_compile():
    def combine(v, w, a):
        for i in range(len(a)):
            x, y = (-(v + w) * a[i] + Vector(y=a[i], x=i))[:2]
            a[i] = x - y
        return (v + w).compute_norm()

    assert_matches_interpreter(combine, Vector(1.0, 2.0), Vector(10.0, 20.0), X)


def test_named_tuples_that_do_not_compile_are_interpreted():
    class Scaled(namedtuple("Pair", "x y")):
        def __new__(cls, x, y):
            return super().__new__(cls, 2 * x, y)

    class Deferring(namedtuple("Pair", "x y")):
        def __add__(self, other):
            return NotImplemented

        def __radd__(self, other):
            return 5.0

    def accumulate(v, a):
        for value in a:
            v = v + Vector(value, 1.0) if value > 0.5 else v
        v += v
        return v

    assert polyopt.jit(lambda x: Scaled(x, x).x)(3.0) == 6
    assert_matches_py_func(polyopt.jit(accumulate), Vector(1.0, 2.0), X)
    assert polyopt.jit(lambda v: 1.0 + v)(Deferring(1.0, 2.0)) == 5
    with pytest.raises(TypeError):
        polyopt.jit(lambda v: (v + 1.0) is None)(Deferring(1.0, 2.0))


def test_named_tuple_fields_are_resolved_by_name():
    kernel = compile_without_fallback(lambda c: c.gain * 10 + c.offset)
    for fields in "gain offset", "offset gain":
        assert kernel(namedtuple("Calibration", fields)(gain=2.0, offset=3.0)) == 23


def test_isinstance_follows_redefinition_and_registration():
    def define_class():
        class Shape(abc.ABC):  # noqa: B024
            pass

        return Shape

    old, new = define_class(), define_class()
    kernel = compile_without_fallback(lambda value, cls: isinstance(value, cls))
    assert [kernel(old(), old), kernel(old(), new), kernel(new(), new)] == [True, False, True]
    new.register(old)
    assert kernel(old(), new)
    assert kernel(1.5, numbers.Real) and not kernel(1.5, int | str) and kernel(1.5, float | str)


def test_members_of_a_redefined_enum_differ():
    old, new = enum.Enum("Mode", "A B"), enum.Enum("Mode", "A B")
    kernel = compile_without_fallback(lambda mode, cls: mode is cls.A)
    assert [kernel(old.A, old), kernel(old.A, new), kernel(new.A, new)] == [True, False, True]


@pytest.mark.parametrize(
    ("module", "name", "body"),
    [
        (np, "sum", "return np.sum(x)"),
        (np, "sqrt", "return np.sqrt(x)"),
        (np.linalg, "norm", "return np.linalg.norm(x)"),
        (math, "exp", "return math.exp(x[0])"),
        (math, "log", "import math; return math.log(x[0])"),
        (builtins, "round", "return round(x[0])"),
    ],
    ids=lambda value: value if type(value) is str and value.isidentifier() else "",
)
def test_a_patched_function_is_seen_by_the_next_call(monkeypatch, module, name, body):
    kernel, original = polyopt.from_source(f"def f(x): {body}"), getattr(module, name)
    expected = kernel(X)
    with monkeypatch.context() as patches:
        patches.setattr(module, name, functools.wraps(original)(lambda *args: original(*args) + 1))
        assert_same_value(kernel(X), expected + 1)
        assert_same_value(polyopt.from_source(f"def f(x): {body}")(X), expected + 1)
    assert_same_value(kernel(X), expected)


def test_a_kernel_compiles_again_once_a_patch_is_undone(monkeypatch):
    kernel = polyopt.from_source("def f(x): return np.linalg.norm(x) - 3")
    with monkeypatch.context() as patches:
        patches.setattr(np.linalg, "norm", mock.Mock(return_value=10))
        assert kernel(X) == 7
    assert_matches_py_func(kernel, X)
    assert [variant.priority for variant in kernel._variants] == [Priority.SPECIALIZED, Priority.INTERPRETED]


def test_a_patched_constant_or_a_swapped_function_stays_compiled(monkeypatch):
    kernel = compile_without_fallback(lambda x: np.sin(x) * np.pi)
    assert_matches_py_func(kernel, X)
    monkeypatch.setattr(np, "pi", 3.0)
    monkeypatch.setattr(np, "sin", np.cos)
    assert_same_value(kernel(X), np.cos(X) * 3)


def test_patches_before_the_first_compilation_affect_only_their_callers(tmp_path):
    text = """
    import functools, math, numpy as np, polyopt
    originals = np.maximum, np.exp, np.interp, math.sqrt
    np.maximum, np.exp, np.interp = np.minimum, np.log, np.diff
    math.sqrt = functools.wraps(math.sqrt)(lambda x: 7.0)

    @polyopt.jit(allow_python=False)
    def f(x):
        return np.maximum(x, 2.0)[0] + x.max() + math.sqrt(4.0) + math.exp(x[0]) + np.exp(1.0) + np.diff(x)[0]

    x = np.array([1.0, 5.0])
    assert math.isclose(f(x), f.py_func(x))
    np.maximum, np.exp, np.interp, math.sqrt = originals
    assert math.isclose(f(x), f.py_func(x))
    """
    run_script(tmp_path, text, env={**os.environ, "POLYOPT_CACHE_DIR": str(tmp_path)})


def test_a_function_of_another_compiler_keeps_its_semantics():
    class Compiled:
        def __init__(self, func):
            self.py_func = self.__wrapped__ = func

        def __call__(self, x):
            return self.py_func(x) + 1000

    helper = Compiled(lambda x: x * 2)
    assert polyopt.jit(lambda x: helper(x) + 1)(3) == 1007
    assert compile_without_fallback(lambda x: helper.py_func(x) + 1)(3) == 7
    with pytest.raises(polyopt.UnsupportedError, match="py_func"):
        compile_without_fallback(lambda x: helper(x))(3)


def sum_in_order(a):
    total = 0.0
    for i in range(len(a)):
        total += a[i]
    return total


@pytest.mark.parametrize(("outer", "inner"), [("default", "strict"), ("strict", "fast"), ("fast", "default")])
def test_an_inlined_kernel_gives_the_stricter_mode(outer, inner):
    helper = polyopt.jit(sum_in_order, math=inner)

    def call_once(a):
        return helper(a)

    def call_in_loop(a):
        for i in range(len(a)):
            a[i] = helper(a)

    expected = "strict" if "strict" in (outer, inner) else "default"
    assert python.lower_python_function(call_once, {"a": X}, math=outer).function.math == expected
    assert (
        python.lower_python_function(call_in_loop, {"a": X}, math=outer, separate_kernels=True).function.math
        == expected
    )
    with pytest.raises(polyopt.UnsupportedError, match=f'math="{inner}"'):
        python.lower_python_function(call_once, {"a": X}, math=outer, separate_kernels=True)


def test_a_kernel_that_runs_separately_keeps_its_mode():
    helper = polyopt.jit(sum_in_order, math="strict")
    kernel = polyopt.jit(lambda a: helper(a) + 1, math="fast")
    assert kernel(np.tile([1e16, 1.0, -1e16, 1.0], 1000)) == 2
    assert len(helper._variants) == 1


def test_generators_and_coroutines_run_in_the_interpreter():
    def generate_squares(count, *, start=0):
        for i in range(start, count):
            yield i * i

    async def double(x):
        return 2 * x

    def call_nested_generator(flag):
        def generate():
            if flag:
                yield 1

        return generate() is None

    assert list(polyopt.jit(generate_squares)(4, start=1)) == [1, 4, 9]
    assert asyncio.run(polyopt.jit(double)(4)) == 8
    assert polyopt.jit(call_nested_generator)(False) is False
    with pytest.raises(polyopt.UnsupportedError, match="generator"):
        compile_without_fallback(generate_squares)(3)


def test_no_variant_keeps_an_argument_alive():
    @polyopt.jit
    def evaluate(data, callback, unused_method, unused_instance):
        def shift(x, offset=data):
            ordered = sorted(x)
            return data * ordered[0] + offset * 2 + x

        first = sorted(data)[0]
        return shift(data, offset=data) + shift(data) + callback(sorted(data)[0]) + first

    def call_with(data):
        holder = type("Holder", (), {"table": data})()
        arguments = data, lambda x: data * x, data.sum, holder
        assert_matches_py_func(evaluate, *arguments)
        return weakref.ref(data)

    references = [call_with(X + offset) for offset in range(3)]
    gc.collect()
    assert [reference() for reference in references] == [None] * 3

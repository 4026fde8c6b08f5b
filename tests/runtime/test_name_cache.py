"""The call path caches lookups in globals, builtins and modules. Every kind of change invalidates that cache."""

import builtins
import math
import subprocess
import sys
from types import FunctionType, ModuleType

import pytest

import polyopt

SCALE = 2.0
settings = ModuleType("settings")


def scale_by_global(x):
    return x * SCALE


def scale_by_attribute(x):
    return x * settings.SCALE


class Name(str):
    pass


def replace_all(namespace, **changes):
    items = {**namespace, **changes}
    namespace.clear()
    namespace.update(items)


def delete_and_add(namespace):
    del namespace["SCALE"]
    namespace.setdefault("SCALE", 5.0)


CHANGES = {
    "setitem": lambda namespace: namespace.__setitem__("SCALE", 5.0),
    "update": lambda namespace: namespace.update(SCALE=5.0),
    "exec": lambda namespace: exec("SCALE = 5.0", namespace),
    "str subclass": lambda namespace: namespace.__setitem__(Name("SCALE"), 5.0),
    "delete": delete_and_add,
    "clear": lambda namespace: replace_all(namespace, SCALE=5.0),
}


def create_warm_kernel(function, namespace):
    kernel = polyopt.jit(FunctionType(function.__code__, namespace))
    assert [kernel(1.0) for _ in range(3)] == [2.0] * 3
    return kernel


@pytest.fixture
def module():
    module = ModuleType("settings")
    module.SCALE = 2.0
    return module


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_change_to_globals(change):
    namespace = {"SCALE": 2.0}
    kernel = create_warm_kernel(scale_by_global, namespace)
    change(namespace)
    assert kernel(1.0) == 5.0


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_change_to_module_dict(change, module):
    kernel = create_warm_kernel(scale_by_attribute, {"settings": module})
    change(vars(module))
    assert kernel(1.0) == 5.0


def test_assignment_to_module_class(module):
    class Overriding(ModuleType):
        SCALE = property(lambda self: 5.0)

    kernel = create_warm_kernel(scale_by_attribute, {"settings": module})
    module.__class__ = Overriding
    assert kernel(1.0) == 5.0


def call_three_functions(x):
    return settings.first(x) + settings.second(x) + settings.third(x)


@pytest.mark.parametrize("name", ["first", "second", "third"])
def test_change_to_one_of_several_module_functions(name, module):
    module.first = module.second = module.third = math.fabs
    namespace = {"settings": module}
    kernel = polyopt.jit(FunctionType(call_three_functions.__code__, namespace), allow_python=False)
    assert [kernel(4.0) for _ in range(3)] == [12.0] * 3
    setattr(module, name, math.sqrt)
    assert [kernel(4.0) for _ in range(3)] == [10.0] * 3
    setattr(module, name, math.fabs)
    assert [kernel(4.0) for _ in range(3)] == [12.0] * 3
    namespace["settings"] = other = ModuleType("settings")
    other.first = other.second = other.third = math.sqrt
    assert kernel(4.0) == 6.0


def test_global_shadows_builtin():
    namespace = {"__builtins__": {**vars(builtins), "SCALE": 2.0}}
    kernel = create_warm_kernel(scale_by_global, namespace)
    namespace["SCALE"] = 5.0
    assert kernel(1.0) == 5.0
    del namespace["SCALE"]
    assert kernel(1.0) == 2.0
    namespace["__builtins__"]["SCALE"] = 7.0
    assert kernel(1.0) == 7.0


def test_instance_dict_as_globals():
    class Owner:
        pass

    owner = Owner()
    owner.SCALE = 2.0
    kernel = create_warm_kernel(scale_by_global, vars(owner))
    for index in range(100):  # long enough for Python to specialize the assignment
        owner.SCALE = 5.0 if index % 2 else 2.0
        assert kernel(1.0) == owner.SCALE


WITHOUT_WATCHER = """
import ctypes, warnings

callback = ctypes.PYFUNCTYPE(ctypes.c_int)(lambda: 0)
try:
    while True:
        ctypes.pythonapi.PyDict_AddWatcher(callback)
except RuntimeError:
    pass

import polyopt
from polyopt._dispatch import are_float_errors_trapped

@polyopt.jit
def scale(x):
    return x * SCALE

for SCALE in (2.0, 2.0, 5.0):
    assert scale(1.0) == SCALE
assert not are_float_errors_trapped()
with warnings.catch_warnings(action="error"):
    assert are_float_errors_trapped()
assert not are_float_errors_trapped()
"""


def test_no_watcher_id_is_available(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(WITHOUT_WATCHER)
    subprocess.run([sys.executable, script], check=True, timeout=120)

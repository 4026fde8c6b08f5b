"""NumPy and `math` without monkeypatches.

The compiler evaluates constants with these modules, and keys its tables by their functions. With the public ones, a
patch that is active during one compilation would change the code of other kernels, and stay in the cache.
"""

import builtins
import importlib.util
import sys
from functools import cache
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import TYPE_CHECKING

import numpy  # noqa: TID251

__all__ = ["find_patched_builtins", "get_original_name", "is_immutable_class", "load_extension_copy", "math", "np"]

_IMMUTABLE_TYPE_FLAG = 1 << 8
_COMPILED_BUILTINS = (
    "abs", "all", "any", "bool", "complex", "divmod", "enumerate", "float", "int", "isinstance", "len", "list", "max",
    "min", "pow", "range", "reversed", "round", "slice", "sum", "tuple", "zip",
)  # fmt: skip


def _copy_numpy() -> ModuleType:
    """`numpy._core` has most of the originals even if `numpy` was patched before this import."""
    module, core = ModuleType("numpy"), sys.modules["numpy._core"]
    vars(module).update(vars(numpy))
    vars(module).update({name: getattr(core, name) for name in core.__all__ if name in numpy.__all__})
    return module


@cache
def load_extension_copy(name: str) -> ModuleType:
    """Return a new instance of the standard library's extension module `name`."""
    spec = importlib.util.find_spec(name)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import math  # noqa: TID251

    import numpy as np  # noqa: TID251
else:
    np, math = _copy_numpy(), load_extension_copy("math")


def is_immutable_class(cls: type) -> bool:
    """Return whether `cls` has `Py_TPFLAGS_IMMUTABLETYPE`, so that it cannot be patched."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE_FLAG)


def get_original_name(value: object) -> str | None:
    """Return the dotted name under which `value` was defined, or None. `functools.wraps` cannot imitate this name."""
    cls = type(value)
    if cls is FunctionType:
        assert isinstance(value, FunctionType)
        return f"{value.__globals__.get('__name__')}.{value.__code__.co_qualname}"
    if cls is np.ufunc:
        return f"numpy.{name}" if vars(np).get(name := value.__name__) is value else None  # type: ignore[attr-defined]
    is_module_function = cls is BuiltinFunctionType and isinstance(value.__self__, ModuleType)  # type: ignore[attr-defined]
    if is_module_function or cls is type(np.concatenate) or issubclass(cls, type):
        return f"{value.__module__}.{value.__qualname__}"  # type: ignore[attr-defined]
    return next((f"numpy.{name}" for name in ("s_", "mgrid", "ogrid") if vars(np)[name] is value), None)


def find_patched_builtins() -> list[str]:
    """Return the names in `_COMPILED_BUILTINS` that have been rebound. The compiler itself also relies on them."""
    return [name for name in _COMPILED_BUILTINS if get_original_name(vars(builtins).get(name)) != f"builtins.{name}"]

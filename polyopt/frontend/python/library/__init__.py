"""Lowerings of builtins and of `math` and NumPy functions. Each module registers one category of functions."""

import sys

from polyopt.frontend.python.library import (
    builtins,
    concatenate,
    creation,
    elementwise,
    linalg_factorizations,
    linalg_products,
    math_module,
    reductions,
    reshape,
    searching,
    statistics,
)
from polyopt.frontend.python.library.registry import ATTRIBUTES, FUNCTIONS, METHODS, UFUNC_METHODS, LibraryFunction
from polyopt.frontend.python.semantics.union_dispatch import apply_by_case
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    ArrayView,
    BoundMethod,
    LazyArray,
    MaskSelection,
    NumberUnion,
    Scalar,
    Value,
    describe_value,
    scalar_from_constant,
    to_python_int,
)
from polyopt.support.unpatched_modules import get_original_name, np

LIBRARY_MODULES = (
    builtins,
    math_module,
    elementwise,
    reductions,
    statistics,
    linalg_products,
    linalg_factorizations,
    creation,
    reshape,
    concatenate,
    searching,
)


def find_library_function(function: object) -> LibraryFunction | None:
    """Return the registered lowering of `function`, or None if it has none."""
    if isinstance(function, LibraryFunction):
        return function
    if function is getattr(sys.modules.get("numba"), "prange", range):
        function = range
    if type(function) is np.ufunc and function.__name__ in elementwise.SCIPY_SPECIAL_UFUNCS:
        return elementwise.find_scipy_special_function(function)
    return FUNCTIONS.get(get_original_name(function) or "")


def lower_attribute(cx: Builder, owner: Value, name: str) -> Value:
    """Lower the attribute access `owner.name` on an array, scalar, ufunc, dtype, `np.finfo` or `np.iinfo`."""
    if isinstance(owner, NumberUnion):
        if name in METHODS and all(hasattr(case.kind.type, name) for case in owner.cases):
            return BoundMethod(owner, METHODS[name])
        return apply_by_case(cx, lambda number: lower_attribute(cx, number, name), owner)
    if isinstance(owner, Scalar) and not hasattr(owner.type, name):
        cx.emit_raise(AttributeError, f"'{owner.type.__name__}' object has no attribute '{name}'")
    match owner:
        case ArrayView() | LazyArray() | MaskSelection() | Scalar() if name in ATTRIBUTES:
            return ATTRIBUTES[name](cx, owner)
        case ArrayView() | LazyArray() | MaskSelection() | Scalar() if name in METHODS:
            return BoundMethod(owner, METHODS[name])
        case np.ufunc() if name in UFUNC_METHODS and find_library_function(owner):
            return BoundMethod(owner, UFUNC_METHODS[name])
        case np.dtype() if name in ("type", "kind", "name", "itemsize"):
            attribute: Value = to_python_int(owner.itemsize) if name == "itemsize" else getattr(owner, name)
            return attribute
        case np.finfo() | np.iinfo() if isinstance(limit := getattr(owner, name, None), int | np.number):
            return scalar_from_constant(limit)
        case tuple() if name in ("append", "extend", "insert", "pop"):
            raise LoweringError("a list that is changed", "allocate an array with np.empty and fill it")
    raise LoweringError(f"`.{name}` of {describe_value(owner)}", suggest_alternative(None))


def suggest_alternative(function: object) -> str:
    """Return the rewrite hint for a call of `function`, which has no lowering."""
    if hasattr(type(function), "py_func") or "py_func" in getattr(function, "__dict__", ()):
        return "call its py_func attribute, because another compiler's function may have different semantics"
    if getattr(function, "__module__", None) == "builtins" or isinstance(function, type):
        return "move it out of the compiled function"
    return "call it outside the compiled function, or write it with loops and the functions in docs/numpy.md"

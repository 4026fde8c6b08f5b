"""Bind the arguments of a call to the parameters of a function."""

import inspect
from types import CodeType, FunctionType
from typing import Any

from polyopt.support.unpatched_modules import np

_VARIADIC_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_DLPACK_HOST_DEVICES = (1, 3, 11)
"""kDLCPU, and the pinned host memory of kDLCUDAHost and kDLROCMHost."""


def get_parameter_names(code: CodeType) -> tuple[str, ...]:
    """Return the parameter names of `code`: positional, keyword-only, then `*args` and `**kwargs`."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _VARIADIC_FLAGS).bit_count()]


def create_binder(func: FunctionType) -> FunctionType:
    """Return a function with the signature of `func` that returns its arguments. The dispatcher sets its defaults."""
    code, names = func.__code__, get_parameter_names(func.__code__)
    parameter_list = "".join(f"p{index}," for index in range(len(names)))
    result: FunctionType = eval(f"lambda {parameter_list}: ({parameter_list})")
    result.__code__ = result.__code__.replace(
        co_argcount=code.co_argcount,
        co_posonlyargcount=code.co_posonlyargcount,
        co_kwonlyargcount=code.co_kwonlyargcount,
        co_flags=result.__code__.co_flags | code.co_flags & _VARIADIC_FLAGS,
        co_varnames=names,
    )
    result.__qualname__ = func.__qualname__
    return result


def call_interpreted(func: FunctionType, values: tuple[Any, ...]) -> Any:
    """Call `func` in the interpreter with the `values` that its binder returned."""
    code = func.__code__
    named_count = code.co_argcount + code.co_kwonlyargcount
    keywords = dict(
        zip(code.co_varnames[code.co_argcount : named_count], values[code.co_argcount : named_count], strict=True)
    )
    extra_args = values[named_count] if code.co_flags & inspect.CO_VARARGS else ()
    extra_keywords = values[-1] if code.co_flags & inspect.CO_VARKEYWORDS else {}
    return func(*values[: code.co_argcount], *extra_args, **keywords, **extra_keywords)


def to_numpy_view(value: Any) -> Any:
    """Return a NumPy view of `value` if it is another library's CPU array, or else `value` unchanged."""
    if isinstance(value, np.ndarray | np.generic) or not hasattr(type(value), "__dlpack_device__"):
        return value
    try:
        return np.from_dlpack(value) if value.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES else value
    except BufferError, RuntimeError, TypeError:  # the library rejects the export, as for tensors with gradients
        return value

"""Look up a global variable as the bytecode of a function does."""

from types import LazyImportType
from typing import Any


def resolve_global(func: Any, name: str) -> Any:
    """Return the global or builtin `name` of function `func`, resolving a lazy import. Raise `KeyError` if unset."""
    value = func.__globals__[name] if name in func.__globals__ else func.__builtins__[name]
    return eval(name, func.__globals__) if isinstance(value, LazyImportType) else value

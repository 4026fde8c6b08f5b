"""Load the function named by a `FILE.py:FUNCTION` argument, and lower it for the given types."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from polyopt.api.kernel import Kernel
from polyopt.errors import Error
from polyopt.frontend.python import lower_for_types
from polyopt.frontend.python.signature import LoweredFunction
from polyopt.ir import MathMode


def load_function(reference: str) -> Kernel[..., Any] | FunctionType:
    """Import the file in `reference`, which has the form `FILE.py:FUNCTION`, and return the function."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise Error(f"{reference}: expected FILE.py:FUNCTION, as in kernels.py:matmul")
    module = import_file(Path(file))
    function = getattr(module, name, None)
    if not isinstance(function, Kernel | FunctionType):
        function_names = [key for key, value in vars(module).items() if isinstance(value, Kernel | FunctionType)]
        hint = f"; it defines {', '.join(function_names)}" if function_names else ""
        raise Error(f"{file}: no function `{name}`{hint}")
    return function


def lower_reference(
    reference: str, types: Sequence[str], math: MathMode | None
) -> tuple[Callable[..., Any], LoweredFunction]:
    """Load `reference` and lower it for `types`. If `math` is None, a `@jit` function uses its own mode."""
    function = load_function(reference)
    func, default_math = (
        (function.py_func, function.options.math) if isinstance(function, Kernel) else (function, "default")
    )
    try:
        return func, lower_for_types(func, types, math=math or default_math)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise Error(str(error)) from error


def import_file(path: Path) -> ModuleType:
    """Execute `path` as a module, with its directory on `sys.path` and a `__name__` other than `"__main__"`."""
    if not path.is_file():
        raise Error(f"{path}: no such file")
    name = f"polyopt_loaded_{path.stem}"
    spec = ModuleSpec(name, None, origin=str(path))
    spec.has_location = True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    try:
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        raise Error(f"{path}:{line}: importing it raised {type(error).__name__}: {error}") from error
    return module

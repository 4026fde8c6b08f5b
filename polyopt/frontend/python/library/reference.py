"""Generate `docs/numpy.md` from the registry: `python -m polyopt.frontend.python.library.reference > docs/numpy.md`."""

import inspect
from collections.abc import Iterator
from types import ModuleType

from polyopt.frontend.python.library import LIBRARY_MODULES, elementwise
from polyopt.frontend.python.library.registry import ATTRIBUTES, LIBRARY_FUNCTIONS, LibraryFunction
from polyopt.frontend.python.symbolic.values import Scalar

_SCIPY_SPECIAL_NAMES = ", ".join(f"`{name}`" for name in elementwise.SCIPY_SPECIAL_UFUNCS)
_INTRODUCTION = f"""\
# Functions that compile

Each row lists functions and their supported parameters. A method's first parameter is its array. Results match
NumPy 2, including memory order and whether they are views. Any other function or parameter runs in the interpreter, or
with `allow_python=False` raises `UnsupportedError`. [The language](language.md) covers operators and subscripts.

- Arguments that decide a rank or a dtype (`axis`, `keepdims`, `dtype`, `mode`, ...) are constants, or arguments of
  the kernel. Each new value compiles a variant.
- `ufunc` is any of the elementwise functions that take `*x`. So are {_SCIPY_SPECIAL_NAMES}
  from `scipy.special`. `reduce` and `accumulate` take the associative ones.
- Complex arrays have arithmetic, `==`, `!=`, `abs`, `conj`, `rint`, `sqrt`, `exp`, `log`, `sin`, `cos`, `sinh`, `cosh`,
  and the tests for NaN and infinity.
- `out=` runs in the interpreter where NumPy truncates partial results into it, as in a sum of floats into integers.
- `np.einsum` with `optimize` and more than two operands compiles a variant for each shape if it returns a new array
  with several axes, because NumPy's memory order then depends on the sizes.

This page is generated: `python -m polyopt.frontend.python.library.reference > docs/numpy.md`.
"""


def _format_parameters(entry: LibraryFunction) -> str:
    if entry.subscripted:
        return "`[...]`"
    parameters = [
        parameter.replace(default=parameter.default.constant_value)
        if isinstance(parameter.default, Scalar)
        else parameter
        for parameter in entry.signature.parameters.values()
    ]
    return "attribute" if entry in ATTRIBUTES.values() else f"`{inspect.Signature(parameters)}`"


def _format_section(module: ModuleType) -> Iterator[str]:
    """Yield the lines of the section for `module`, whose docstring is the heading."""
    rows: dict[str, list[str]] = {}
    for entry in LIBRARY_FUNCTIONS:
        if entry.lower.__module__ == module.__name__:
            rows.setdefault(_format_parameters(entry), []).append(f"`{entry.name}`")
    yield from (f"## {str(module.__doc__).rstrip('.')}", "", "| Functions | Parameters |", "|---|---|")
    yield from (f"| {' '.join(names)} | {parameters} |" for parameters, names in rows.items())
    yield ""


def render_reference_page() -> str:
    """Return the Markdown text of `docs/numpy.md`."""
    return "\n".join([_INTRODUCTION, *(line for module in LIBRARY_MODULES for line in _format_section(module))])


if __name__ == "__main__":
    print(render_reference_page(), end="")

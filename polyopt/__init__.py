"""A polyhedral loop optimizer for Python, NumPy and C.

The lazy imports let the command line start without NumPy, and a cached kernel without isl.
"""

from polyopt.errors import Error, IllegalTransformError, PerformanceWarning, ToolchainError, UnsupportedError
lazy from polyopt.api.from_source import from_source
lazy from polyopt.api.kernel import Kernel, jit
lazy from polyopt.api.program import Program, from_c

__all__ = [
    "Error",
    "IllegalTransformError",
    "Kernel",
    "PerformanceWarning",
    "Program",
    "ToolchainError",
    "UnsupportedError",
    "from_c",
    "from_source",
    "jit",
]


def __getattr__(name: str) -> str:
    """Read `__version__` from the package metadata on demand, because `importlib.metadata` is slow to import."""
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib.metadata import version

    return version(__name__)

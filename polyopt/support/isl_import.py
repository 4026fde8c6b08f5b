"""The first import of islpy. Each package that uses islpy calls `import_islpy` before any of its modules runs."""

import sys
from functools import cache
from importlib import import_module

from polyopt.support.signals import SignalGuard

_EAGER_PACKAGES = frozenset(("islpy", "mpmath", "sympy"))
"""These add methods to their classes as a side effect of imports, which `-X lazy_imports=all` would skip."""


@cache
def import_islpy() -> None:
    """Import islpy with signals deferred, since an exception while its extension initializes aborts the process."""
    with SignalGuard():
        if sys.get_lazy_imports() == "all":
            _install_eager_import_filter()
        import_module("islpy")


def _install_eager_import_filter() -> None:
    """Make the imports inside `_EAGER_PACKAGES` eager, and leave all others to the program's own filter."""
    previous_filter = sys.get_lazy_imports_filter()

    def is_lazy(importer: str | None, name: str, fromlist: tuple[str, ...] | None) -> bool:
        if str(importer).partition(".")[0] in _EAGER_PACKAGES:
            return False
        return previous_filter is None or previous_filter(importer, name, fromlist)

    sys.set_lazy_imports_filter(is_lazy)

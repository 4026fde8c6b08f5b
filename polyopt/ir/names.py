"""Generation of unique symbol names. A name is a base name, optionally followed by `.` and a number."""

from collections.abc import Iterable

from polyopt.ir.effects import get_effects, get_layout_variables
from polyopt.ir.expr import Buffer
from polyopt.ir.stmt import Function


def get_base_name(name: str) -> str:
    """Return `name` without the suffix that makes it unique."""
    return name.partition(".")[0]


class NameGenerator:
    """Generates names that are not in `used_names`."""

    def __init__(self, used_names: Iterable[str] = ()) -> None:
        self.used_names = set(used_names)
        self._last_suffix: dict[str, int] = {}

    @classmethod
    def from_function(cls, function: Function) -> NameGenerator:
        """Return a generator that avoids the name of every symbol in `function`."""
        layout_variables = (var for p in function.params if isinstance(p, Buffer) for var in get_layout_variables(p))
        return cls(
            symbol.name for symbol in (*function.params, *layout_variables, *get_effects(*function.body).symbols)
        )

    def __call__(self, name_hint: str) -> str:
        """Reserve and return an unused name with the base name of `name_hint`."""
        name = base = get_base_name(name_hint)
        while name in self.used_names:
            self._last_suffix[base] = self._last_suffix.get(base, 0) + 1
            name = f"{base}.{self._last_suffix[base]}"
        self.used_names.add(name)
        return name

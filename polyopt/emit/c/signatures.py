"""Format parts of the C functions that user code calls: parameter lists, early returns and overlap tests."""

from collections.abc import Iterable, Sequence

from polyopt.emit.c.function import CPrinter
from polyopt.ir import Buffer, Function
from polyopt.ir.effects import Symbol
from polyopt.ir.traversal import collect_variables

_MAX_LINE_LENGTH = 112


def get_input_symbols(function: Function) -> list[Symbol]:
    """Return the symbols that the body of `function` needs declared: shape and stride variables, then parameters."""
    layouts = collect_variables(*(e for p in function.params if isinstance(p, Buffer) for e in (*p.shape, *p.strides)))
    return [*(var for var in layouts if var not in function.params), *function.params]


def wrap_list(opening: str, parts: Sequence[str], closing: str, indent: int = 4, separator: str = ",") -> str:
    """Join `parts` with `separator` between `opening` and `closing`, wrapping at `_MAX_LINE_LENGTH`."""
    lines = [opening]
    for index, part in enumerate(parts):
        text = part + (closing if index == len(parts) - 1 else separator)
        if index and len(lines[-1]) + len(text) >= _MAX_LINE_LENGTH:
            lines.append(" " * indent + text)
        else:
            lines[-1] += f" {text}" if index else text
    return "\n".join(lines) if parts else opening + closing


def indent_lines(lines: Iterable[str]) -> list[str]:
    """Return the nonempty `lines`, indented by one level."""
    return [f"    {line}" for line in lines if line]


def format_unused_casts(printer: CPrinter, names: Iterable[Symbol]) -> str:
    """Return `(void)` casts that suppress warnings for the `names` that `printer` has not used."""
    return " ".join(f"(void){printer.get_identifier(name)};" for name in names if name not in printer.used_symbols)


def emit_early_return(printer: CPrinter, conditions: Sequence[str], status: str) -> None:
    """Emit a statement that returns `status` if any of `conditions` holds."""
    if conditions:
        printer.emit_line(wrap_list("if (", conditions, f") return {status};", 8, " ||"))


def declare_byte_range(printer: CPrinter, base: str, first: str, last: str, size: int) -> str:
    """Declare the bytes of elements `first` to `last` of `base` for `po_test_overlap`, and return the identifier."""
    printer.helpers.use_definition("po_test_overlap")
    name = printer.identifiers.create_unique(f"{base}_bytes")
    printer.emit_line(f"const po_byte_range {name} = po_get_byte_range({base}, {first}, {last}, {size});")
    return name

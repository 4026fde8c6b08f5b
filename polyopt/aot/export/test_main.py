"""Emit a `main` that compares an exported function with its unoptimized loops, and times both."""

from collections.abc import Iterator

from polyopt.analysis.loop_info import compute_nest_depth
from polyopt.aot.export.functions import ExportModule
from polyopt.emit.c.identifiers import to_string_literal
from polyopt.emit.c.prelude import get_definition
from polyopt.emit.c.signatures import indent_lines, wrap_list
from polyopt.errors import Error
from polyopt.ir import Buffer, Function, Var, make_buffer
from polyopt.ir.effects import Symbol

_DEFAULT_ITERATION_COUNT = 2**24
"""The approximate iteration count of a run with the default sizes."""
_DEFAULT_VALUE_BY_KIND = {"f": 1.5, "b": 1}
_FILL_LIMIT_BY_KIND = {"f": 0, "b": 2}


def emit_test_main(module: ExportModule, reference: Function) -> str:
    """Return a `main` that tests the function of `module` against `reference`."""
    interface, get_name = module.interface, module.printer.get_identifier
    arrays = [p for p in interface.parameters if isinstance(p, Buffer)]
    scalars = [p for p in interface.parameters if isinstance(p, Var)]
    if any(array.strides != make_buffer("", array.type, array.shape).strides for array in arrays):
        raise Error("a test main() requires C-contiguous arrays; pass type strings, such as 'f64[N,K]'")

    def format_arguments(copy_index: int) -> dict[Symbol, str]:
        return {
            p: f"{get_name(p)}[{copy_index}]" if isinstance(p, Buffer) else get_name(p) for p in interface.parameters
        }

    outputs = [array for array in arrays if array in interface.written or array not in interface.arguments]
    tolerance = "1e-3" if any(p.type.is_float and p.type.bits == 32 for p in arrays) else "1e-9"
    usage = " ".join(f"[{get_name(var)}]" for var in scalars)
    comparisons = (
        f"PO_COMPARE({get_name(a)}, {module.printer.format_expression(a.size)}, {tolerance if a.type.is_float else 0});"
        for a in outputs
    )
    fields = {
        "USAGE": f"PROGRAM {usage}",
        "QUOTED_USAGE": to_string_literal(usage),
        "SETUP": "\n".join(indent_lines(_emit_setup(module, reference, scalars, arrays))),
        "OPTIMIZED_CALL": wrap_list(f"{module.name}(", [*format_arguments(0).values()], ")", 12),
        "REFERENCE_CALL": module.format_call("reference", format_arguments(1)),
        "COMPARISONS": "\n".join(indent_lines(indent_lines(comparisons))),
        "CLEANUP": "\n".join(
            indent_lines(f"free({get_name(array)}[0]); free({get_name(array)}[1]);" for array in arrays)
        ),
    }
    names = [
        "po_read_seconds",
        *(get_name for get_name, operands in (("PO_FILL", arrays), ("PO_COMPARE", outputs)) if operands),
    ]
    return "\n\n".join([*map(get_definition, names), get_definition("test_main", **fields)]) + "\n"


def _emit_setup(module: ExportModule, reference: Function, scalars: list[Var], arrays: list[Buffer]) -> Iterator[str]:
    printer = module.printer
    size = max(8, min(round(_DEFAULT_ITERATION_COUNT ** (1 / max(compute_nest_depth(reference.body), 1))), 2**20))
    for index, var in enumerate(scalars, 1):
        is_size = any(var in array.shape for array in arrays)
        default = size + index if is_size else _DEFAULT_VALUE_BY_KIND.get(var.type.kind, 4)
        parsed_argument = f"{'atof' if var.type.is_float else 'atoll'}(po_argv[{index}])"
        initializer = f"po_argc > {index} ? {parsed_argument} : {default}"
        yield f"const {printer.format_declaration(var)} = ({printer.format_type(var.type)})({initializer});"
    for var, value in module.interface.constants.items():
        yield f"const {printer.format_declaration(var)} __attribute__((unused)) = {value};"
    for array in arrays:
        limit = _FILL_LIMIT_BY_KIND.get(array.type.kind, 3)
        name, ctype = printer.get_identifier(array), printer.format_storage_type(array.type)
        yield f"PO_FILL({name}, {ctype}, {printer.format_expression(array.size)}, {limit})"

"""Format a `ScopFunction` as text, without generating loops, so that even an illegal schedule can be read."""

from collections.abc import Iterator

from polyopt.ir import LoopKind
from polyopt.ir.printer import format_block, format_expr, format_function
from polyopt.polyhedral.detect_scops import ScopFunction
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleTree
from polyopt.polyhedral.scop import Scop


def format_scop_function(scop_function: ScopFunction) -> str:
    """Return the function with a `scop(index)` statement for each scop, followed by the scops."""
    lines = [format_function(scop_function.function)]
    for index, scop in enumerate(scop_function.scops):
        lines.append(f"scop {index}:")
        lines += (f"    parameter {name} = {format_expr(value)}" for name, value in scop.parameters.values.items())
        for array, expanded_rank in scop.temporaries.items():
            shape = ", ".join(map(format_expr, array.shape))
            lines.append(f"    temporary {array.name}: {array.type}[{shape}], expanded rank {expanded_rank}")
        lines += _format_tree(scop, scop.tree, 1)
    return "\n".join(lines)


def _format_tree(scop: Scop, tree: ScheduleTree, indent_level: int) -> Iterator[str]:
    indent = "    " * indent_level
    for node in tree:
        if isinstance(node, ScheduleLoop):
            schedule = ", ".join(f"{name}: {format_expr(node.schedule[name])}" for name in node.statements)
            annotations = ", ".join(_list_annotations(node))
            header = f"{indent}loop {node.name} {{{schedule}}}:"
            yield f"{header}  # {annotations}" if annotations else header
            yield from _format_tree(scop, node.body, indent_level + 1)
        else:
            statement = scop.statements[node]
            yield f"{indent}{node}({', '.join(var.name for var in statement.iterators)}) in {statement.domain}:"
            yield from format_block(statement.body, indent_level=indent_level + 1)


def _list_annotations(loop: ScheduleLoop) -> list[str]:
    is_set = {
        loop.kind.value: loop.kind is not LoopKind.SERIAL,
        f"jam {loop.jam}": loop.jam > 1,
        "contraction": loop.contraction,
        "pinned": loop.pinned,
        "kept serial": loop.serial,
    }
    return [annotation for annotation in is_set if is_set[annotation]]

"""Format the IR as Python-like text."""

from collections import Counter
from collections.abc import Iterator

from polyopt.ir.contraction import Contraction
from polyopt.ir.expr import ZERO, Const, Expr, Load, Op, Var
from polyopt.ir.gpu import (
    Atomic,
    Barrier,
    Discard,
    GpuKernel,
    IfShufflesSupported,
    Launch,
    OnHost,
    SharedAlloc,
    Shuffle,
)
from polyopt.ir.names import get_base_name
from polyopt.ir.reductions import match_reduction_update
from polyopt.ir.stmt import (
    Alloc,
    Assign,
    Bind,
    Block,
    Break,
    Call,
    Check,
    Declare,
    For,
    Function,
    If,
    Likelihood,
    LoopKind,
    MapZeroPages,
    Return,
    ReturnedView,
    Stmt,
    VectorStore,
    While,
)
from polyopt.ir.traversal import collect_nodes, collect_operands, get_child_blocks, replace_children
from polyopt.ir.types import BOOL

_ATOM_PRECEDENCE = 12
_INFIX = {
    "lt": ("<", 4),
    "le": ("<=", 4),
    "eq": ("==", 4),
    "ne": ("!=", 4),
    "or": ("|", 5),
    "xor": ("^", 6),
    "and": ("&", 7),
    "shl": ("<<", 8),
    "shr": (">>", 8),
    "add": ("+", 9),
    "sub": ("-", 9),
    "mul": ("*", 10),
    "div": ("/", 10),
    "floordiv": ("//", 10),
    "mod": ("%", 10),
}
_COMPARISONS = ("lt", "le", "eq", "ne")
_LOGICAL = {"or": ("or", 1), "and": ("and", 2)}
_MAX_OPERAND_LENGTH = 4000
"""Longer operands are elided, because shared nodes can make the text exponentially longer than the expression."""


def format_expr(root: Expr, *, base_names: bool = False) -> str:
    """Return `root` as text. If `base_names` is set, omit the suffixes that make names unique."""
    formatted: dict[Expr, tuple[str, int]] = {}

    def format_operand(node: Expr, min_precedence: int = 0) -> str:
        text, precedence = formatted[node]
        if len(text) > _MAX_OPERAND_LENGTH:
            return "..."
        return text if precedence >= min_precedence else f"({text})"

    for node in collect_nodes(root):
        match node:
            case Const(value):
                formatted[node] = repr(value), 11 if value < 0 else _ATOM_PRECEDENCE
            case Var(name):
                formatted[node] = get_base_name(name) if base_names else name, _ATOM_PRECEDENCE
            case Load(buffer, index):
                name = get_base_name(buffer.name) if base_names else buffer.name
                element = f"{name}[{', '.join(map(format_operand, index)) or '()'}]"
                is_vector_access = node.type.vector and not buffer.type.vector
                formatted[node] = f"vector({element})" if is_vector_access else element, _ATOM_PRECEDENCE
            case Op("lanes", (sample,)):
                formatted[node] = f"lanes({sample.type})", _ATOM_PRECEDENCE
            case Op(name, (a, b)) if name in _INFIX:
                symbol, precedence = _LOGICAL[name] if name in _LOGICAL and node.type == BOOL else _INFIX[name]
                # Python chains comparisons, so a comparison on the left needs parentheses too.
                left = format_operand(a, precedence + 1 if name in _COMPARISONS else precedence)
                formatted[node] = f"{left} {symbol} {format_operand(b, precedence + 1)}", precedence
            case Op("not", (a,)) if node.type == BOOL:
                formatted[node] = f"not {format_operand(a, 3)}", 3
            case Op("neg" | "not" as name, (a,)):
                formatted[node] = f"{'-' if name == 'neg' else '~'}{format_operand(a, 11)}", 11
            case Op("select", (condition, a, b)):
                formatted[node] = (
                    f"{format_operand(a, 1)} if {format_operand(condition, 1)} else {format_operand(b)}",
                    0,
                )
            case Op(name, args):
                formatted[node] = (
                    f"{node.type if name == 'cast' else name}({', '.join(map(format_operand, args))})",
                    _ATOM_PRECEDENCE,
                )
    return formatted[root][0]


def format_statement(stmt: Stmt, *, base_names: bool = False) -> str:
    """Return the first line of `stmt`. `base_names` is as in `format_expr`."""

    def format_values(*values: Expr) -> str:
        return ", ".join(format_expr(value, base_names=base_names) for value in values)

    def format_name(unique_name: str) -> str:
        return get_base_name(unique_name) if base_names else unique_name

    match stmt:
        case Assign(target, Op("add" | "sub" | "mul" | "div" as operator, (a, b))) if a is target:
            return f"{format_values(target)} {_INFIX[operator][0]}= {format_values(b)}"
        case Assign(target, value):
            return f"{format_values(target)} = {format_values(value)}"
        case VectorStore(operation, mask, base, value, addressing):
            return f"{operation}({format_values(mask, base, value, *addressing)})"
        case Declare(var):
            return f"{format_values(var)}: {var.type}"
        case Alloc(buffer):
            return f"{format_name(buffer.name)} = empty([{format_values(*buffer.shape)}], {buffer.type})"
        case Bind(buffer, source, offset):
            arguments = f"{format_name(source.name)}, {format_values(offset)}, [{format_values(*buffer.shape)}]"
            return f"{format_name(buffer.name)} = view({arguments})"
        case For(var, start, stop, body, step, kind):
            bounds = format_values(stop) if start is ZERO and step == 1 else format_values(start, stop)
            if step != 1:
                bounds += f", {step}"
            annotations = [] if kind is LoopKind.SERIAL else [kind.value]
            updates = (match_reduction_update(inner) for inner in body)
            if any(update and var not in collect_nodes(update.target) for update in updates):
                annotations.append("reduction")
            header = f"for {format_values(var)} in range({bounds}):"
            return f"{header}  # {', '.join(annotations)}" if annotations else header
        case While(condition):
            return f"while {format_values(condition)}:"
        case MapZeroPages(result, buffers):
            return f"{format_values(result)} = zero_pages({', '.join(format_name(b.name) for b in buffers)})"
        case If(condition):
            header = f"if {format_values(condition)}:"
            return header if stmt.likelihood is Likelihood.UNKNOWN else f"{header}  # {stmt.likelihood.value}"
        case Contraction():
            roles = {"batch": stmt.batch, "rows": stmt.rows, "columns": stmt.columns, "reduction": stmt.reduction}
            groups = {**roles, "left": stmt.left, "right": stmt.right}
            arguments = ", ".join(f"{name}=[{format_values(*group)}]" for name, group in groups.items() if group)
            types = " x ".join(map(str, stmt.operand_types))
            return f"with contraction({arguments}):  # {types} into {stmt.accumulator_type}"
        case Break():
            return "break"
        case Check(condition, error):
            return f"check({format_values(condition)}, {error})"
        case Return(values):
            parts = (
                format_name(value.buffer.name) if isinstance(value, ReturnedView) else format_values(value)
                for value in values
            )
            return f"return {', '.join(parts)}".rstrip()
        case Call(callee, arguments, results):
            parts = (format_values(a) if isinstance(a, Expr) else format_name(a.name) for a in arguments)
            grid = f"[{format_values(stmt.block_count)}]" if isinstance(stmt, Launch) else ""
            call = f"{callee}{grid}({', '.join(parts)})"
            return f"{format_values(*results)} = {call}" if results else call
        case Discard(buffer):
            return f"discard({format_name(buffer.name)})"
        case OnHost():
            return "with host:"
        case Barrier():
            return "barrier()"
        case Atomic(target, value):
            return f"{format_values(target)} = {format_values(value)}  # atomic"
        case Shuffle(target, value, distance):
            return f"{format_values(target)} = shuffle_xor({format_values(value)}, {distance})"
        case IfShufflesSupported():
            return "if shuffles_supported:"
        case SharedAlloc(buffer, capacity):
            arguments_text = f"[{format_values(*buffer.shape)}], {buffer.type}, capacity={capacity}"
            return f"{format_name(buffer.name)} = shared({arguments_text})"
    return str(stmt)  # a statement that a later level defines


def format_block(block: Block, *, base_names: bool = False, indent_level: int = 0) -> Iterator[str]:
    """Yield the lines of `block`, indented by `indent_level` levels. `base_names` is as in `format_expr`."""
    indent = "    " * indent_level
    if not block:
        yield f"{indent}pass"
    for stmt in block:
        yield indent + format_statement(stmt, base_names=base_names)
        for index, inner in enumerate(get_child_blocks(stmt)):
            if index and not inner:
                continue
            if index:
                yield f"{indent}else:"
            yield from format_block(inner, base_names=base_names, indent_level=indent_level + 1)


def format_function(function: Function, *, base_names: bool = False) -> str:
    """Return `function` as text, followed by the functions of its module. `base_names` is as in `format_expr`."""
    parameters = (get_base_name(param.name) if base_names else param.name for param in function.params)
    lines = [f"@kernel(threads_per_block={function.threads_per_block})"] if isinstance(function, GpuKernel) else []
    lines.append(f"def {function.name}({', '.join(parameters)}):")
    lines += format_block(function.body, base_names=base_names, indent_level=1)
    for callee in function.module.functions:
        lines += ["", format_function(callee, base_names=base_names)]
    for definition in function.math_functions:
        lines.append("")
        lines.append(f"def {definition.name}({', '.join(f'{p.name}: {p.type}' for p in definition.params)}):")
        lines += format_block(_name_shared_nodes(*collect_operands(definition.body)), indent_level=1)
    return "\n".join(lines)


def _name_shared_nodes(root: Expr) -> Block:
    """Return statements that assign each operation with several uses in `root` to a variable, and return `root`."""
    nodes = collect_nodes(root)
    use_counts = Counter(child for node in nodes for child in node.children)
    assignments: list[Assign] = []
    results: dict[Expr, Expr] = {}
    for node in nodes:
        results[node] = replace_children(node, tuple(results[child] for child in node.children))
        if isinstance(node, Op) and use_counts[node] > 1:
            assignments.append(Assign(Var(f"t{len(assignments)}", node.type), results[node]))
            results[node] = assignments[-1].target
    return *assignments, Return((results[root],))

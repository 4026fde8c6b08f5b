"""Print and parse schedule trees.

    for t in serial(t):
        for i in vector(S0=i, S1=i + 1, jam=2):
            S0
            S1

A loop runs in ascending order of its partial schedule: one expression for all its statements, or one per statement.
Expressions use the source iterators of a statement and the size parameters. The text is parsed with Python's grammar,
and never evaluated.
"""

import ast
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from polyopt.analysis.isl_conversion import NotAffineError, to_boolean
from polyopt.errors import IllegalTransformError
from polyopt.ir import BOOL, INT, Expr, LoopKind, Var, all_of, any_of, cast, const, op
from polyopt.ir.expr import make_extremum
from polyopt.ir.printer import format_expr
from polyopt.ir.traversal import substitute_expr
from polyopt.polyhedral.name_resolution import get_iterator_names, get_size_names, to_isl_identifier
from polyopt.polyhedral.schedule_tree import ContractionRoles, ScheduleLoop, ScheduleNode, ScheduleTree, get_leaves
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement

MAX_SCHEDULE_CONSTANT = 2**31
"""The limit on tile sizes, factors and other constants, which keeps their products with sizes within 64 bits."""
MAX_UNROLL_FACTOR = 64

_ANNOTATIONS = {"jam": 1, "contraction": False, "serial": False}
"""The default of each annotation. Its type is that of the value in the text."""
_KINDS = {kind.value: kind for kind in LoopKind}
_OPERATORS: dict[type, Callable[[Expr, Expr], Expr]] = {
    ast.Add: Expr.__add__,
    ast.Sub: Expr.__sub__,
    ast.Mult: Expr.__mul__,
    ast.FloorDiv: Expr.__floordiv__,
    ast.Mod: Expr.__mod__,
    ast.Lt: lambda a, b: op("lt", a, b),
    ast.LtE: lambda a, b: op("le", a, b),
    ast.Gt: lambda a, b: op("lt", b, a),
    ast.GtE: lambda a, b: op("le", b, a),
    ast.Eq: lambda a, b: op("eq", a, b),
    ast.NotEq: lambda a, b: op("ne", a, b),
}


def _get_symbol_names(scop: Scop, statement: ScopStatement) -> dict[Expr, str]:
    return dict([*get_size_names(scop).items(), *get_iterator_names(statement).items()])


def format_schedule_expr(scop: Scop, statement: ScopStatement, value: Expr) -> str:
    """Format `value`, an expression over the iterators of `statement`, with the user's names."""
    return format_expr(
        substitute_expr(value, {old: Var(name, INT) for old, name in _get_symbol_names(scop, statement).items()})
    )


def format_schedule_tree(scop: Scop) -> str:
    """Format `scop.tree` in the syntax that `parse_schedule_tree` reads."""

    def format_lines(tree: ScheduleTree, indent: str) -> Iterator[str]:
        for node in tree:
            yield indent + (_format_loop_header(scop, node) if isinstance(node, ScheduleLoop) else node)
            if isinstance(node, ScheduleLoop):
                yield from format_lines(node.body, indent + "    ")

    return "\n".join(format_lines(scop.tree, ""))


def _format_loop_header(scop: Scop, loop: ScheduleLoop) -> str:
    values = {name: format_schedule_expr(scop, scop.statements[name], loop.schedule[name]) for name in loop.statements}
    default_value, count = Counter(values.values()).most_common(1)[0]
    parts = [default_value] if count > 1 or len(values) == 1 else []
    parts += [f"{name}={value}" for name, value in values.items() if value not in parts[:1]]
    annotations = {"jam": loop.jam, "contraction": loop.contraction is not None, "serial": loop.serial}
    parts += [f"{name}={value!r}" for name, value in annotations.items() if value != _ANNOTATIONS[name]]
    return f"for {to_isl_identifier(loop.name)} in {loop.kind.value}({', '.join(parts)}):"


def _parse_python(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(textwrap.dedent(text)).body
    except (SyntaxError, ValueError) as error:
        raise IllegalTransformError(f"cannot parse {text.strip()!r}: {error.args[0]}") from None


def parse_schedule_expr(
    scop: Scop, statement: ScopStatement, text: str, extra_names: Mapping[str, Expr] | None = None
) -> Expr:
    """Parse `text` as an affine expression over the iterators of `statement`, the sizes and `extra_names`."""
    match _parse_python(text):
        case [ast.Expr(value)]:
            return _parse_affine(scop, statement, value, extra_names or {})
    raise IllegalTransformError(f"{text!r} is not an expression")


def _parse_affine(scop: Scop, statement: ScopStatement, node: ast.expr, extra_names: Mapping[str, Expr]) -> Expr:
    symbols = {**{name: value for value, name in _get_symbol_names(scop, statement).items()}, **extra_names}
    try:
        value = _convert_expression(node, symbols)
        statement.space.to_pw_aff(value)
    except NotAffineError:
        raise IllegalTransformError(
            f"{ast.unparse(node)} is not an affine expression for {statement.name}, which may use {', '.join(symbols)}"
        ) from None
    return value


def _convert_expression(node: ast.expr, symbols: Mapping[str, Expr]) -> Expr:
    def convert_integer(part: ast.expr) -> Expr:
        return cast(_convert_expression(part, symbols), INT)

    def convert_condition(part: ast.expr) -> Expr:
        return to_boolean(_convert_expression(part, symbols))

    match node:
        case ast.Constant(int(value)) if abs(value) <= MAX_SCHEDULE_CONSTANT:
            return const(value, BOOL if isinstance(value, bool) else INT)
        case ast.Name(name) if name in symbols:
            return symbols[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -convert_integer(operand)
        case ast.UnaryOp(ast.Not(), operand):
            return op("not", convert_condition(operand))
        case ast.BinOp(a, operator, b) | ast.Compare(a, [operator], [b]) if type(operator) in _OPERATORS:
            return _OPERATORS[type(operator)](convert_integer(a), convert_integer(b))
        case ast.BoolOp(operator, values):
            return (all_of if isinstance(operator, ast.And) else any_of)(*map(convert_condition, values))
        case ast.IfExp(test, a, b):
            return op("select", convert_condition(test), convert_integer(a), convert_integer(b))
        case ast.Call(ast.Name("min" | "max" | "truncdiv" | "truncmod" as name), [_, _, *_] as args, []):
            return make_extremum(name, map(convert_integer, args))
        case ast.Call(ast.Name("abs" | "int" as name), [a], []):
            return op("abs", convert_integer(a)) if name == "abs" else convert_integer(a)
    raise NotAffineError(node)


def parse_statement_names(text: str) -> list[str]:
    """Return the statement names in `text`, a schedule tree."""
    expressions = (node for root in _parse_python(text) for node in ast.walk(root) if isinstance(node, ast.Expr))
    return [node.value.id for node in expressions if isinstance(node.value, ast.Name)]


def parse_schedule_tree(scop: Scop, text: str) -> ScheduleTree:
    """Parse `text` as a schedule tree of `scop`, with every loop pinned.

    The caller checks legality, and then calls `update_contraction_roles`.
    """
    if sorted(parse_statement_names(text)) != sorted(scop.statements):
        raise IllegalTransformError(f"a schedule must name each of {', '.join(scop.statements)} once")
    return tuple(_parse_node(scop, stmt) for stmt in _parse_python(text))


def _parse_node(scop: Scop, stmt: ast.stmt) -> ScheduleNode:
    match stmt:
        case ast.Expr(ast.Name(name)):
            return name
        case ast.For(ast.Name(name), ast.Call(ast.Name(kind), [] | [_] as positional, keywords), inner, []) if (
            kind in _KINDS
        ):
            body = tuple(_parse_node(scop, child) for child in inner)
            arguments = dict.fromkeys(get_leaves(body), positional[0]) if positional else {}
            arguments |= {str(keyword.arg): keyword.value for keyword in keywords}
            if missing := [child for child in get_leaves(body) if child not in arguments]:
                raise IllegalTransformError(f"the loop {name} has no schedule expression for {missing[0]}")
            schedule = {
                child: _parse_affine(scop, scop.statements[child], arguments.pop(child), {})
                for child in get_leaves(body)
            }
            annotations = {key: _parse_annotation(key, value) for key, value in arguments.items()}
            return ScheduleLoop(name, schedule, body, _KINDS[kind], pinned=True, **annotations)
    raise IllegalTransformError(
        f"cannot parse {ast.unparse(stmt).splitlines()[0]!r}: expected a statement name or a loop such as "
        f"`for j in serial(S0=j, S1=j + 1):`, whose kind is one of {', '.join(_KINDS)}"
    )


def _parse_annotation(name: str, node: ast.expr) -> Any:
    if name not in _ANNOTATIONS:
        raise IllegalTransformError(f"{name} is neither a statement in its loop nor one of {', '.join(_ANNOTATIONS)}")
    value = node.value if isinstance(node, ast.Constant) else None
    if type(value) is not type(_ANNOTATIONS[name]) or (name == "jam" and value not in range(1, MAX_UNROLL_FACTOR + 1)):
        raise IllegalTransformError(f"{name} cannot be {ast.unparse(node)}")
    if name == "contraction":
        return ContractionRoles() if value else None
    return value

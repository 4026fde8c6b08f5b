"""Lower C blocks, branches and jumps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pycparser import c_ast

from polyopt.frontend.c.arithmetic import wrap_index
from polyopt.frontend.c.context import Context, JumpContext
from polyopt.frontend.c.declarations import declare_variable, lower_declaration
from polyopt.frontend.c.expressions import lower_condition, lower_expression, lower_side_effects
from polyopt.frontend.c.lvalues import store_value
from polyopt.frontend.c.name_resolution import Locals
from polyopt.frontend.c.parse import ast_queries
from polyopt.frontend.c.symbols import ConditionalPointer, Value
from polyopt.frontend.c.types import C_INT
from polyopt.ir import ONE, ZERO, Break, Expr, If, op

_KEYWORDS = {c_ast.Goto: "goto", c_ast.Label: "a label", c_ast.Return: "return"}
_REWRITES = {c_ast.Goto: "use break, continue or a flag"}

_RETURN_FLAG = "<returned>"

Continuation = tuple[tuple[c_ast.Node, Locals], ...]
"""The statements that remain to be lowered, each with its scope."""


def _resolve_conditional_pointer(value: Value | None, condition: Expr, is_true: bool) -> Value | None:
    if isinstance(value, ConditionalPointer) and value.condition is condition:
        return value.then if is_true else value.otherwise
    return value


def _truncate_at_break(nodes: Sequence[c_ast.Node]) -> tuple[list[c_ast.Node], bool]:
    """Return the statements of `nodes` before the first unconditional `break`, and whether there is one."""
    for index, node in enumerate(nodes):
        inner, has_break = (
            _truncate_at_break(ast_queries.get_items(node)) if isinstance(node, c_ast.Compound) else ([], False)
        )
        if has_break or isinstance(node, c_ast.Break):
            return [*nodes[:index], c_ast.Compound(inner, node.coord)], True
    return [*nodes], False


@contextmanager
def enter_scope(
    context: Context, scope: Locals | None = None, jump_context: JumpContext | None = None
) -> Iterator[None]:
    """Make `scope` (by default a new child scope) and `jump_context` current for the `with` block."""
    saved = context.resolver.locals, context.jump_context
    context.resolver.locals = context.resolver.locals.new_child() if scope is None else scope
    context.jump_context = jump_context or context.jump_context
    try:
        yield
    finally:
        context.resolver.locals, context.jump_context = saved


def lower_statements(context: Context, nodes: Sequence[c_ast.Node]) -> None:
    """Lower `nodes` in the current scope."""
    _lower_continuation(context, tuple((node, context.resolver.locals) for node in nodes))


def _lower_continuation(context: Context, pending: Continuation) -> None:
    """Lower `pending`.

    The IR has no `continue` or early `return`, so code after a branch with one moves into its arms.
    """
    while pending:
        (node, scope), pending = pending[0], pending[1:]
        with enter_scope(context, scope):
            context.location = (
                context.location if context.resolver.in_helper else context.resolver.unit.get_location(node)
            )
            match node:
                case c_ast.Compound():
                    inner_scope = scope.new_child()
                    pending = (*((item, inner_scope) for item in ast_queries.get_items(node)), *pending)
                case _ if condition := _find_pointer_condition(context, node):
                    return _lower_branch_arms(context, condition, ((node, scope), *pending), ((node, scope), *pending))
                case c_ast.Switch():
                    pending = (_convert_switch_to_if(context, node), scope), *pending
                case c_ast.If() if ast_queries.has_escaping_jump(node, c_ast.Continue) or ast_queries.has_escaping_jump(
                    node, c_ast.Return
                ):
                    return _lower_if(context, node, pending)
                case c_ast.Continue() if context.jump_context.in_loop:
                    return None
                case c_ast.Break() if context.jump_context.in_loop:
                    return context.emit_statement(Break())
                case c_ast.Return() if context.jump_context.in_helper:
                    return _lower_return(context, node)
                case _ if (
                    context.jump_context.in_helper
                    and isinstance(node, ast_queries.LOOPS)
                    and ast_queries.has_escaping_jump(node, c_ast.Return)
                ):
                    _clear_return_flag(context, node)
                    context.dispatch.lower_loop(context, node)
                    conditional_return = c_ast.If(
                        c_ast.ID(_RETURN_FLAG, node.coord), c_ast.Return(None, node.coord), None, node.coord
                    )
                    pending = (conditional_return, scope), *pending
                case _:
                    _lower_simple_statement(context, node)
    return None


def _lower_simple_statement(context: Context, node: c_ast.Node) -> None:
    match node:
        case c_ast.If():
            _lower_if(context, node, ())
        case c_ast.For() | c_ast.While() | c_ast.DoWhile():
            context.dispatch.lower_loop(context, node)
        case c_ast.Decl():
            lower_declaration(context, node)
        case c_ast.Typedef():
            context.resolver.locals[node.name] = node
        case c_ast.EmptyStatement() | c_ast.Pragma() | c_ast.StaticAssert():
            pass
        case c_ast.Break() | c_ast.Continue():
            raise context.create_error(node, "a jump out of the region", "put the whole loop in the region")
        case _ if type(node) in _KEYWORDS:
            rewrite = _REWRITES.get(type(node), "end the loop with break, and decide after the region")
            raise context.create_error(node, _KEYWORDS[type(node)] + " here", rewrite)
        case _:
            lower_side_effects(context, node)


def _convert_switch_to_if(context: Context, node: c_ast.Switch) -> c_ast.Node:
    """Return the `switch` as an if-else chain. Each arm runs from its label to the next `break`."""
    cases = ast_queries.get_items(node.stmt)
    if any(context.resolver.iter_assignments(node.cond)) or not all(
        isinstance(case, c_ast.Case | c_ast.Default) for case in cases
    ):
        raise context.create_error(
            node, "a switch with side effects in its condition, or with code before its first case", "use if and else"
        )
    arms = {}
    for index, case in enumerate(cases):
        following = [statement for later_case in cases[index:] for statement in later_case.stmts]
        arms[case] = c_ast.Compound(_truncate_at_break(following)[0], case.coord)
        if ast_queries.has_escaping_jump(arms[case], c_ast.Break):
            raise context.create_error(case, "a case that is left by a conditional break", "use if and else")
    result = next(
        (arm for case, arm in arms.items() if isinstance(case, c_ast.Default)), c_ast.Compound([], node.coord)
    )
    for case in reversed([case for case in cases if isinstance(case, c_ast.Case)]):
        result = c_ast.If(c_ast.BinaryOp("==", node.cond, case.expr, case.coord), arms[case], result, case.coord)
    return result


def _lower_if(context: Context, node: c_ast.If, continuation: Continuation) -> None:
    arms = [((arm, context.resolver.locals.new_child()),) if arm else () for arm in (node.iftrue, node.iffalse)]
    _lower_branch_arms(
        context, lower_condition(context, node.cond), (*arms[0], *continuation), (*arms[1], *continuation)
    )


def _lower_branch_arms(context: Context, condition: Expr, then: Continuation, otherwise: Continuation) -> None:
    entry_values = context.static_values
    scopes = {id(scope): (scope.maps[0], dict(scope.maps[0])) for _, scope in (*then, *otherwise)}
    arms, exit_values = [], []
    for pending, is_true in ((then, True), (otherwise, False)):
        for scope, declared in scopes.values():
            scope.clear()
            scope.update(declared)
        context.static_values = {
            variable: _resolve_conditional_pointer(value, condition, is_true)
            for variable, value in entry_values.items()
        }
        with context.capture_block(
            context.scope.add_condition(condition if is_true else op("not", condition))
        ) as block:
            _lower_continuation(context, pending)
        arms.append(tuple(block))
        exit_values.append(context.static_values)
    context.merge_branches(condition, *exit_values)
    context.emit_statement(If(condition, *arms))


def _find_pointer_condition(context: Context, node: c_ast.Node) -> Expr | None:
    """Return the condition of a conditional pointer that `node` uses, or None."""
    conditional_pointers = (
        (variable, value) for variable, value in context.static_values.items() if isinstance(value, ConditionalPointer)
    )
    return next(
        (value.condition for variable, value in conditional_pointers if ast_queries.uses_name(variable.name, node)),
        None,
    )


def _lower_return(context: Context, node: c_ast.Return) -> None:
    if node.expr and context.jump_context.result:
        store_value(context, context.jump_context.result, lower_expression(context, node.expr), node)
    elif node.expr:
        lower_side_effects(context, node.expr)
    if context.jump_context.in_loop:
        store_value(context, context.resolver.resolve_name(c_ast.ID(_RETURN_FLAG)), wrap_index(C_INT, ONE), node)
        context.emit_statement(Break())


def _clear_return_flag(context: Context, loop: c_ast.Node) -> None:
    """Declare and clear the flag that a `return` inside `loop` sets. It is tested after each enclosing loop."""
    if not context.jump_context.in_loop:
        flag = context.resolver.locals[_RETURN_FLAG] = declare_variable(
            context, "returned", C_INT, loop, is_tracked=False
        )
        store_value(context, flag, wrap_index(C_INT, ZERO), loop)

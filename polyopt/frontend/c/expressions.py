"""Lower C expressions. Side effects become statements, in an evaluation order that C permits."""

from collections import ChainMap
from collections.abc import Callable, Sequence

from pycparser import c_ast

from polyopt.analysis.loop_scope import LoopScope
from polyopt.errors import UnsupportedError
from polyopt.frontend.c import arithmetic
from polyopt.frontend.c.arithmetic import Number, convert_number, wrap_condition, wrap_expression, wrap_index
from polyopt.frontend.c.context import Context
from polyopt.frontend.c.lvalues import (
    check_pointer_type,
    compute_sizeof,
    dereference_pointer,
    load_value,
    select_member,
    store_value,
    take_address,
)
from polyopt.frontend.c.operators import apply_binary_operator, convert_to_common_type, convert_to_condition
from polyopt.frontend.c.parse import ast_queries
from polyopt.frontend.c.symbols import Aggregate, Lvalue, Value, select_value
from polyopt.frontend.c.types import C_INT, VOID, Array, CType, Pointer, Scalar, UnsupportedType, promote_type
from polyopt.ir import FALSE, TRUE, ZERO, Assign, Expr, If, Op, Stmt, Var, const, op
from polyopt.ir.builder import fold_op
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.traversal import collect_loads


def evaluate_constant(context: Context, node: c_ast.Node) -> Number | None:
    """Return the value of `node`, or None if it is not a constant expression."""
    constant_node_types = (c_ast.Constant, c_ast.BinaryOp, c_ast.UnaryOp)
    if not all(isinstance(child, constant_node_types) for child in ast_queries.walk_nodes(node)):
        return None
    try:
        return lower_number(context, node)
    except UnsupportedError:
        return None


def evaluate_at_entry(context: Context, node: c_ast.Node) -> Number | None:
    """Return the integer expression `node`, from outside the region, in terms of the region's inputs, or None."""
    saved = (context.static_values, context.resolver.locals, context.resolver.in_helper)
    guard_count = len(context.guards)
    context.static_values, context.resolver.locals, context.resolver.in_helper = {}, ChainMap(), False
    try:
        with context.capture_block(LoopScope()):
            number = lower_number(context, node)
            index = context.to_exact_index(number) if number.index and context.is_invariant(number.index) else None
    except UnsupportedError:
        index = None
    context.static_values, context.resolver.locals, context.resolver.in_helper = saved
    if index is None:
        del context.guards[guard_count:]
        return None
    return wrap_index(number.ctype, index)


def lower_side_effects(context: Context, node: c_ast.Node) -> None:
    """Lower the expression `node`, whose value is unused."""
    match node:
        case c_ast.ExprList():
            for operand in node.exprs:
                lower_side_effects(context, operand)
        case c_ast.FuncCall():
            context.dispatch.lower_call(context, node)
        case c_ast.Cast() if context.resolver.resolve_region_type(node.to_type) == VOID:
            lower_side_effects(context, node.expr)
        case _ if ast_queries.get_assignment_target(node):
            _lower_assignment(context, node, is_value_used=False)
        case _:
            lower_expression(context, node)


def lower_number(context: Context, node: c_ast.Node) -> Number:
    """Lower the expression `node`, which must have an arithmetic type."""
    return _require_number(context, lower_expression(context, node), node)


def _require_number(context: Context, value: Value, node: c_ast.Node) -> Number:
    if not isinstance(value, Number):
        raise context.create_error(node, "a pointer or a structure used as a number")
    return value


def lower_condition(context: Context, node: c_ast.Node) -> Expr:
    """Lower the controlling expression `node` to a Boolean expression."""
    return convert_to_condition(context, lower_expression(context, node), node)


def lower_expression(context: Context, node: c_ast.Node) -> Value:
    """Emit the side effects of the expression `node`, and return its value."""
    match node:
        case c_ast.Constant():
            number = arithmetic.parse_literal(node.value, context.target)
            if number is None:
                raise context.create_error(node, f"the constant {node.value}")
            return number
        case _ if ast_queries.get_assignment_target(node):
            return _lower_assignment(context, node, is_value_used=True)
        case c_ast.StructRef(name=c_ast.FuncCall(), type=".") if isinstance(
            structure := lower_expression(context, node.name), Aggregate
        ):
            return structure.members[node.field.name]
        case c_ast.ID() | c_ast.ArrayRef() | c_ast.StructRef() | c_ast.UnaryOp(op="*") | c_ast.CompoundLiteral():
            return load_value(context, lower_lvalue(context, node), node)
        case c_ast.UnaryOp():
            return _lower_unary_operator(context, node)
        case c_ast.BinaryOp(op="&&" | "||"):
            return _lower_logical_operator(context, node)
        case c_ast.BinaryOp():
            return _lower_operator_chain(context, node)
        case c_ast.TernaryOp():
            arms = (lambda: lower_expression(context, node.iftrue)), (lambda: lower_expression(context, node.iffalse))
            return _lower_conditional(context, lower_condition(context, node.cond), *arms, node)
        case c_ast.Cast():
            return _lower_cast(context, node)
        case c_ast.ExprList():
            lower_side_effects(context, c_ast.ExprList(node.exprs[:-1]))
            return lower_expression(context, node.exprs[-1])
        case c_ast.FuncCall() if (result := context.dispatch.lower_call(context, node)) is not None:
            return result
        case c_ast.Compound() if ast_queries.uses_name("__assert_fail", node):
            raise context.create_error(node, "assert", "move it out of the region, or pass -DNDEBUG")
    raise context.create_error(node, f"an expression of kind {type(node).__name__}")


def lower_lvalue(context: Context, node: c_ast.Node) -> Lvalue:
    """Return the object that the expression `node` designates."""
    match node:
        case c_ast.ID():
            return context.resolver.resolve_name(node)
        case c_ast.ArrayRef():
            base, subscript = lower_expression(context, node.name), lower_expression(context, node.subscript)
            return dereference_pointer(context, apply_binary_operator(context, "+", base, subscript, node), node)
        case c_ast.UnaryOp(op="*"):
            return dereference_pointer(context, lower_expression(context, node.expr), node)
        case c_ast.StructRef():
            structure = (
                dereference_pointer(context, lower_expression(context, node.name), node)
                if node.type == "->"
                else lower_lvalue(context, node.name)
            )
            return select_member(
                context, structure, node.field.name, node, is_element=isinstance(node.name, c_ast.ArrayRef)
            )
        case c_ast.CompoundLiteral():
            return context.dispatch.lower_compound_literal(context, node)
    raise context.create_error(
        node, f"an expression of kind {type(node).__name__} used as an lvalue", "assign it to a variable first"
    )


def _lower_assignment(context: Context, node: c_ast.Assignment | c_ast.UnaryOp, *, is_value_used: bool) -> Value:
    if isinstance(node, c_ast.UnaryOp):
        operator, value = node.op[-1], wrap_index(C_INT, const(1))
    else:
        operator, value = node.op[:-1], lower_expression(context, node.rvalue)  # type: ignore[assignment]
    target = lower_lvalue(context, ast_queries.get_assignment_target(node))
    new_value: Value = value
    if operator:
        old_value = load_value(context, target, node)
        old_value = context.snapshot_value(old_value) if is_value_used and node.op[0] == "p" else old_value
        new_value = apply_binary_operator(context, operator, old_value, value, node)
    if is_value_used:
        if isinstance(target.ctype, Scalar):
            new_value = convert_number(_require_number(context, new_value, node), target.ctype)
        new_value = context.snapshot_value(new_value)
    store_value(context, target, new_value, node)
    return old_value if node.op[0] == "p" else new_value


def _lower_unary_operator(context: Context, node: c_ast.UnaryOp) -> Value:
    if node.op == "&":
        return take_address(context, lower_lvalue(context, node.expr), node)
    if node.op == "!":
        return wrap_condition(op("not", lower_condition(context, node.expr)))
    if node.op == "sizeof":
        return wrap_index(
            context.target.size_t, compute_sizeof(context, _lower_sizeof_operand(context, node.expr), node)
        )
    number = lower_number(context, node.expr)
    number = convert_number(number, promote_type(number.ctype))
    if node.op == "~" and not number.ctype.type.is_float:
        return wrap_expression(number.ctype, fold_op("not", number.expr))
    if node.op not in "+-":
        raise context.create_error(node, f"the operator {node.op} here")
    return arithmetic.negate_number(number) if node.op == "-" else number


def _lower_sizeof_operand(context: Context, node: c_ast.Node) -> Lvalue | CType:
    """Return the object or type that `node` denotes, without emitting its side effects."""
    if isinstance(node, c_ast.Typename):
        return context.resolver.resolve_region_type(node)
    static_values = dict(context.static_values)
    with context.capture_block():
        is_object = isinstance(node, c_ast.ID | c_ast.ArrayRef | c_ast.StructRef)
        if isinstance(node, c_ast.UnaryOp) and node.op == "*":
            pointer = lower_lvalue(context, node.expr)
            element = pointer.ctype.element if isinstance(pointer.ctype, Pointer) else None
            operand = (
                element
                if isinstance(element, Scalar) and not getattr(pointer, "origin", 1)
                else lower_lvalue(context, node)
            )
        else:
            operand = lower_lvalue(context, node) if is_object else lower_number(context, node)
    context.static_values = static_values
    return operand


def _lower_operator_chain(context: Context, node: c_ast.BinaryOp) -> Value:
    """Lower the left-associative chain `node` iteratively, since a long sum would exceed the recursion limit."""
    operations = [node]
    while isinstance(operations[-1].left, c_ast.BinaryOp) and operations[-1].left.op not in ("&&", "||"):
        operations.append(operations[-1].left)
    result = lower_expression(context, operations[-1].left)
    for operation in reversed(operations):
        with context.capture_block() as side_effects:
            right = lower_expression(context, operation.right)
        if side_effects and not (isinstance(result, Number) and _is_unmodified_by(result, side_effects)):
            result = context.snapshot_value(result)
        context.block += side_effects
        result = apply_binary_operator(context, operation.op, result, right, operation)
    return result


def _is_unmodified_by(number: Number, block: Sequence[Stmt]) -> bool:
    return get_effects(*block).writes.isdisjoint(collect_symbols(number.expr))


def _lower_logical_operator(context: Context, node: c_ast.BinaryOp) -> Number:
    left, is_conjunction = lower_condition(context, node.left), node.op == "&&"
    short_circuit_value = wrap_condition(FALSE if is_conjunction else TRUE)
    test = left if is_conjunction else fold_op("not", left)
    result = _lower_conditional(
        context, test, lambda: wrap_condition(lower_condition(context, node.right)), lambda: short_circuit_value, node
    )
    assert isinstance(result, Number)
    match result.expr:
        case Op("select", (_, selected, _)):
            right = arithmetic.build_nonzero_test(Number(C_INT, selected))
            if not collect_loads(right):
                return wrap_condition(op("and" if is_conjunction else "or", left, right))
            return wrap_condition(op("select", left, *((right, FALSE) if is_conjunction else (TRUE, right))))
    return result


def _lower_conditional(
    context: Context,
    condition: Expr,
    lower_then: Callable[[], Value],
    lower_else: Callable[[], Value],
    node: c_ast.Node,
) -> Value:
    entry_values = dict(context.static_values)
    with context.capture_block(context.scope.add_condition(condition)) as then:
        then_value = lower_then()
    then_values, context.static_values = context.static_values, entry_values
    with context.capture_block(context.scope.add_condition(op("not", condition))) as otherwise:
        else_value = lower_else()
    context.merge_branches(condition, then_values, context.static_values)
    if not isinstance(then_value, Number) or not isinstance(else_value, Number):
        pointer = select_value(condition, context.snapshot_value(then_value), context.snapshot_value(else_value))
        if pointer is None or then or otherwise or not context.is_static(condition):
            raise context.create_error(
                node, "a conditional pointer expression that depends on data", "branch with if instead"
            )
        return pointer
    then_value, else_value = convert_to_common_type(context, then_value, else_value)
    result = arithmetic.select_number(condition, then_value, else_value)
    if not then and not otherwise:
        return result
    var = Var(context.resolver.generate_name("t"), then_value.ctype.type)
    arms = (
        (*arm, Assign(var, number.expr, location=context.location))
        for arm, number in ((then, then_value), (otherwise, else_value))
    )
    context.emit_statement(If(condition, *arms))
    return result if context.is_static(result.expr) else wrap_expression(then_value.ctype, var)


def _lower_cast(context: Context, node: c_ast.Cast) -> Value:
    ctype, operand = context.resolver.resolve_region_type(node.to_type), node.expr
    if isinstance(operand, c_ast.Constant) and operand.type == "long double" and isinstance(ctype, Scalar):
        operand = c_ast.Constant("double", operand.value[:-1], operand.coord)  # as in DBL_MAX of <float.h>
    value = lower_expression(context, operand)
    if not isinstance(value, Number):
        if isinstance(ctype, Pointer) and isinstance(ctype.element, Array):
            raise context.create_error(node, "a cast to a pointer to rows", "convert it before the region")
        check_pointer_type(context, ctype, value, node)
        return value
    if ctype == Pointer(VOID) and value.index is ZERO:
        return value
    if not isinstance(ctype, Scalar):
        detail = f" ({ctype.description})" if isinstance(ctype, UnsupportedType) else ""
        raise context.create_error(node, f"a cast to a type other than an integer type, float or double{detail}")
    return convert_number(value, ctype)

"""Lower C's binary operators on numbers and pointers."""

from dataclasses import replace

from pycparser import c_ast

from polyopt.frontend.c import arithmetic
from polyopt.frontend.c.arithmetic import Number, convert_number, wrap_condition, wrap_index
from polyopt.frontend.c.context import Context
from polyopt.frontend.c.symbols import Address, ConditionalPointer, MemoryOrigin, Reference, Value, select_value
from polyopt.frontend.c.types import C_INT, promote_type
from polyopt.ir import ONE, TRUE, ZERO, Const, Expr, op
from polyopt.ir.expr import to_terms

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


def convert_to_condition(context: Context, value: Value, node: c_ast.Node) -> Expr:
    """Return the Boolean expression for `value != 0`."""
    match value:
        case Number() if (
            isinstance(arithmetic.build_nonzero_test(value), Const)
            or wrap_condition(arithmetic.build_nonzero_test(value)) == value
        ):
            return arithmetic.build_nonzero_test(value)
        case Number():
            return _compare_numbers(context, "!=", value, wrap_index(C_INT, ZERO))
        case Address(lvalue) if isinstance(lvalue.base, MemoryOrigin) and not lvalue.base.is_object:
            if lvalue.path == (ZERO,):
                return op(
                    "ne", context.resolver.intern_argument(f"{lvalue.base.text}_given", f"{lvalue.base.text} != 0"), 0
                )
        case Address() | Reference():
            return TRUE
    raise context.create_error(node, "a condition that is neither a number nor a null test of a pointer")


def apply_binary_operator(context: Context, operator: str, left: Value, right: Value, node: c_ast.Node) -> Value:
    """Return the value of `left operator right`."""
    if not isinstance(left, Number) or not isinstance(right, Number):
        return _apply_pointer_operator(context, operator, left, right, node)
    if operator in _COMPARISONS:
        return wrap_condition(_compare_numbers(context, operator, left, right))
    if operator in ("<<", ">>"):
        left, right = convert_number(left, promote_type(left.ctype)), convert_number(right, promote_type(right.ctype))
    else:
        left, right = convert_to_common_type(context, left, right)
    needs_constant_operand = (
        operator in ("/", "%", "<<", ">>")
        and context.is_static(left.index)
        and left.index
        and not context.is_invariant(left.index)
    )
    result = arithmetic.apply_arithmetic(
        operator, left, context.specialize_constant(right) if needs_constant_operand else right
    )
    if (
        result
        and result.index
        and operator in "/%"
        and left.index
        and right.index
        and _is_size_division(context, left.index, right.index)
    ):
        floored = left.index // right.index if operator == "/" else left.index % right.index
        return replace(result, index=floored, preconditions=(*result.preconditions, op("le", 0, left.index)))
    if result is None:
        raise context.create_error(node, f"the operator {operator} on floating-point numbers")
    return result


def _is_size_division(context: Context, dividend: Expr, divisor: Expr) -> bool:
    """Return whether an input size is divided by a positive constant, as in `n / 2`.

    Truncation equals floor division unless `dividend` is negative, and a guard against that is simpler than a case
    split.
    """
    has_positive_terms = all(scale > 0 for atom, scale in to_terms(dividend).items() if atom is not ONE)
    is_positive_constant = isinstance(divisor, Const) and divisor.value > 0
    return (
        is_positive_constant
        and has_positive_terms
        and context.is_invariant(dividend)
        and not isinstance(dividend, Const)
    )


def convert_to_common_type(context: Context, left: Number, right: Number) -> tuple[Number, Number]:
    """Apply the usual arithmetic conversions to `left` and `right`."""
    ctype = context.target.get_common_type(left.ctype, right.ctype)
    return convert_number(left, ctype), convert_number(right, ctype)


def convert_for_comparison(context: Context, left: Value, right: Value, node: c_ast.Node) -> tuple[Number, Number]:
    """Return two numbers in their common type, or the offsets of two pointers into the same row."""
    if isinstance(left, Number) and isinstance(right, Number):
        return convert_to_common_type(context, left, right)
    if not isinstance(left, Address) or not isinstance(right, Address):
        raise context.create_error(node, "this comparison of pointers", "count with an integer")
    offsets = (
        left.offset,
        right.offset
        + (0 if left.with_offset(right.offset) == right else _compute_pointer_distance(context, left, right, node)),
    )
    return wrap_index(context.target.get_integer_type("long"), offsets[0]), wrap_index(
        context.target.get_integer_type("long"), offsets[1]
    )


def _compute_pointer_distance(context: Context, left: Address, right: Address, node: c_ast.Node) -> Expr:
    """Return the distance in elements from the external pointer `left` to the external pointer `right`."""
    if any(
        len(pointer.lvalue.path) > 1 or not isinstance(pointer.lvalue.base, MemoryOrigin) for pointer in (left, right)
    ):
        raise context.create_error(node, "a comparison of unrelated pointers", "count with an integer")
    byte_distance = f"((intptr_t)&{right.lvalue.format_expression()} - (intptr_t)&{left.lvalue.format_expression()})"
    element_size = f"(intptr_t)sizeof {left.lvalue.format_expression()}"
    context.interface.entry_conditions[f"{byte_distance} % {element_size} == 0"] = None
    return context.resolver.intern_argument("length", f"{byte_distance} / {element_size}")


def _apply_pointer_operator(context: Context, operator: str, left: Value, right: Value, node: c_ast.Node) -> Value:
    match operator, left, right:
        case ("+" | "-", Address() as pointer, Number() as step) | ("+", Number() as step, Address() as pointer):
            if not step.ctype.type.is_float:
                return pointer.with_offset(pointer.offset + context.to_offset(step) * (-1 if operator == "-" else 1))
        case "+" | "-", ConditionalPointer(condition, then, otherwise), Number():
            arms = (_apply_pointer_operator(context, operator, arm, right, node) for arm in (then, otherwise))
            if context.is_static(right.index) and (result := select_value(condition, *arms)):
                return result
        case ("==" | "!=", other, Number(index=null)) | ("==" | "!=", Number(index=null), other) if null is ZERO:
            return wrap_condition(
                convert_to_condition(context, other, node)
                if operator == "!="
                else op("not", convert_to_condition(context, other, node))
            )
        case "+", Reference(), Number(index=distance) if distance is ZERO:
            return left
        case _ if operator in ("-", *_COMPARISONS):
            return apply_binary_operator(context, operator, *convert_for_comparison(context, left, right, node), node)
    raise context.create_error(node, f"the operator {operator} on these pointers", "use subscripts")


def _compare_numbers(context: Context, operator: str, left: Number, right: Number) -> Expr:
    left, right = convert_to_common_type(context, left, right)
    is_static = context.is_static(left.index) and context.is_static(right.index)
    if (
        left.index
        and right.index
        and is_static
        and context.try_assume(*left.exactness_conditions, *right.exactness_conditions)
    ):
        return arithmetic.build_comparison(operator, left.index, right.index)
    return arithmetic.build_comparison(operator, left.expr, right.expr)

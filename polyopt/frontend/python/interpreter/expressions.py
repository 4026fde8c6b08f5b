"""Evaluate Python expressions to symbolic values."""

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from polyopt.frontend.python import library
from polyopt.frontend.python.interpreter import branches, calls, conditions, named_tuples
from polyopt.frontend.python.interpreter.desugar import reject_walrus
from polyopt.frontend.python.interpreter.frame import Frame
from polyopt.frontend.python.interpreter.liveness import find_assigned_names
from polyopt.frontend.python.library.linalg_products import matmul
from polyopt.frontend.python.semantics import advanced_indexing, arrays, basic_indexing, sequences, ufuncs, unions
from polyopt.frontend.python.semantics.unions import AnyNumber
from polyopt.frontend.python.signature import AccessStep
from polyopt.frontend.python.symbolic.exceptions import LoweringError, PoisonedOperandError
from polyopt.frontend.python.symbolic.values import (
    BOOLEAN,
    ArrayView,
    CountedSequence,
    ExternalObject,
    IteratorValue,
    LazyArray,
    ListValue,
    MaskSelection,
    MaybeBound,
    NamedTupleValue,
    NumberUnion,
    Poison,
    Scalar,
    UnsupportedValue,
    Value,
    describe_value,
    iter_views,
    reject_overloaded_operators,
    scalar_from_constant,
    to_python_bool,
)
from polyopt.ir import FALSE, TRUE
from polyopt.ir.builder import logical_not

OPERATORS = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder", ast.Pow: "power", ast.LShift: "left_shift", ast.RShift: "right_shift",
    ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor", ast.MatMult: "matmul",
    ast.USub: "negative", ast.UAdd: "positive", ast.Invert: "invert",
}  # fmt: skip
_REWRITES = {
    ast.Dict: ("a dict", "use separate variables, or a tuple"),
    ast.Set: ("a set", "use a tuple"),
    ast.TemplateStr: ("a template string", "build it outside the compiled function"),
    ast.JoinedStr: ("a formatted string", "format it outside the compiled function"),
}


def evaluate_expression(frame: Frame, node: ast.expr) -> Value:
    """Return the symbolic value of `node` in `frame`, emitting the statements that it requires."""
    match node:
        case ast.Constant(value):
            return scalar_from_constant(value) if isinstance(value, int | float | complex) else value
        case ast.Name(name):
            return require_supported(lookup_variable(frame, name))
        case ast.BinOp(left, _, right):
            return _apply_operator(frame, node, evaluate_in_order(frame, (left, right)))
        case ast.UnaryOp(ast.Not()):
            return to_python_bool(logical_not(conditions.lower_condition(frame, node.operand)))
        case ast.UnaryOp(_, operand):
            return _apply_operator(frame, node, [frame.evaluate_expression(operand)])
        case ast.BoolOp(operator, operands):
            return conditions.lower_boolean_operator(frame, operands, isinstance(operator, ast.And))
        case ast.Compare(left, operators, others):
            return _evaluate_comparison_chain(frame, lambda: frame.evaluate_expression(left), operators, others)
        case ast.IfExp(test, then, otherwise):
            arms = lambda: frame.evaluate_expression(then), lambda: frame.evaluate_expression(otherwise)
            return branches.lower_conditional(
                frame, conditions.lower_condition(frame, test), *arms, frame.get_site(node)
            )
        case ast.Tuple(items) | ast.List(items):
            return (ListValue if isinstance(node, ast.List) else tuple)(evaluate_items(frame, items))
        case ast.Slice(start, stop, step):
            return slice(*evaluate_in_order(frame, [part or ast.Constant(None) for part in (start, stop, step)]))
        case ast.Subscript(owner, key):
            return evaluate_subscript(frame, *evaluate_in_order(frame, (owner, key)))
        case ast.Attribute(owner, name):
            return evaluate_attribute(frame, frame.evaluate_expression(owner), name)
        case ast.Call():
            return _evaluate_call(frame, node)
        case ast.Lambda():
            return calls.define_nested_function(frame, node)
        case ast.NamedExpr(ast.Name(name), value):
            frame.bind_variable(name, frame.evaluate_expression(value))
            return frame.env[name]
        case ast.ListComp(element, generators) | ast.GeneratorExp(element, generators):
            reject_walrus(node)
            if any(isinstance(inner, ast.Lambda) for inner in ast.walk(element)):
                raise LoweringError("a lambda in a comprehension", "define a function that takes the variable")
            return (ListValue if isinstance(node, ast.ListComp) else IteratorValue)(
                _unroll_comprehension(frame, element, generators)
            )
    raise LoweringError(*_REWRITES.get(type(node), (f"the expression `{ast.unparse(node)[:40]}`",)))


def require_supported(value: Value) -> Value:
    """Return `value`, or raise if it is poisoned or unsupported."""
    if isinstance(value, Poison):
        raise PoisonedOperandError
    if isinstance(value, UnsupportedValue):
        raise LoweringError(value.error.construct, value.error.rewrite)
    return value


def lookup_variable(frame: Frame, name: str) -> Value:
    """Return the value of `name` by Python's scoping rules. Emit a check if it may be unbound."""
    cx, scope = frame.cx, frame
    while name not in scope.code.locals and name not in scope.env and scope.code.enclosing:
        scope = scope.code.enclosing
    if name in scope.code.locals or name in scope.env:
        value = scope.env.get(name, MaybeBound(FALSE, None))
        if scope.finished and (isinstance(value, MaybeBound) or any(iter_views(value))):
            raise LoweringError(f"`{name}` in a closure that outlives its function", "pass it as an argument")
        if isinstance(value, MaybeBound):
            message = f"cannot access local variable '{name}' where it is not associated with a value"
            cx.emit_check(value.condition, UnboundLocalError if scope is frame else NameError, message)
            return value.value
        return value
    owner = scope.code.owner
    try:
        return frame.inputs.follow_step(
            owner, AccessStep("cell" if name in owner.value.__code__.co_freevars else "global", name)
        )
    except KeyError, ValueError:
        raise LoweringError(f"the name `{name}`, which is not defined", "define it before the call") from None


@contextmanager
def preserve_values(frame: Frame, values: list[Value]) -> Iterator[None]:
    """Materialize lazy `values`, such as `a[i]`, before the `with` body if that body may write their inputs."""
    cx = frame.cx
    block, position = cx.block, len(cx.block)
    write_count, allocation_count = len(cx.buffers.write_log), len(cx.buffers.allocated)
    with frame.keep_alive(tuple(values)):
        yield
    if any(
        buffer is None or cx.buffers.allocated.get(buffer, -1) < allocation_count
        for buffer in cx.buffers.write_log[write_count:]
    ):
        with cx.emit_into([]) as saved:
            values[:] = [arrays.materialize_value(cx, value) for value in values]
        block[position:position] = saved


def evaluate_in_order(frame: Frame, nodes: Sequence[ast.expr]) -> list[Value]:
    """Evaluate `nodes` from left to right, protecting each value from the side effects of later ones."""
    if len(nodes) < 2 or not any(isinstance(n, ast.Call | ast.NamedExpr) for node in nodes[1:] for n in ast.walk(node)):
        return [frame.evaluate_expression(node) for node in nodes]
    first = [frame.evaluate_expression(nodes[0])]
    with preserve_values(frame, first):
        remaining = evaluate_in_order(frame, nodes[1:])
    return first + remaining


def evaluate_items(frame: Frame, nodes: Sequence[ast.expr]) -> list[Value]:
    """Evaluate `nodes` from left to right, and expand the starred ones."""
    return _expand_starred(
        frame,
        nodes,
        evaluate_in_order(frame, [node.value if isinstance(node, ast.Starred) else node for node in nodes]),
    )


def _expand_starred(frame: Frame, nodes: Sequence[ast.expr], values: Sequence[Value]) -> list[Value]:
    groups = (
        sequences.unpack_items(frame.cx, value) if isinstance(node, ast.Starred) else (value,)
        for node, value in zip(nodes, values, strict=False)
    )
    return [item for group in groups for item in group]


def _evaluate_call(frame: Frame, node: ast.Call) -> Value:
    callee = [frame.evaluate_expression(node.func)]
    calls.check_callable(frame, callee[0], node)
    if (reduction := calls.lower_generator_reduction(frame, callee[0], node)) is not None:
        return reduction
    if not all(keyword.arg for keyword in node.keywords):
        raise LoweringError("a call with `**`", "name each keyword argument")
    nodes = [arg.value if isinstance(arg, ast.Starred) else arg for arg in node.args]
    with preserve_values(frame, callee):
        values = evaluate_in_order(frame, [*nodes, *(keyword.value for keyword in node.keywords)])
    keywords = {str(keyword.arg): value for keyword, value in zip(node.keywords, values[len(nodes) :], strict=True)}
    return calls.lower_call(frame, callee[0], _expand_starred(frame, node.args, values), keywords, node)


def _apply_operator(frame: Frame, node: ast.BinOp | ast.UnaryOp, operands: Sequence[Value]) -> Value:
    if overload := named_tuples.find_overload(frame, node.op, operands):
        result = calls.lower_call(frame, *overload, {}, node)
        if isinstance(result, ExternalObject):
            raise LoweringError(
                f"an overloaded operator that returns {describe_value(result)}", "compute with the fields"
            )
        return result
    if isinstance(node, ast.BinOp):
        return apply_binary_operator(frame, node.op, *operands)
    return ufuncs.apply_operator(frame.cx, OPERATORS[type(node.op)], *operands)


def apply_binary_operator(frame: Frame, operator: ast.operator, a: Value, b: Value) -> Value:
    """Return `a operator b` for numbers, arrays, tuples and lists."""
    cx, name = frame.cx, OPERATORS[type(operator)]
    reject_overloaded_operators(a, b)
    if isinstance(a, tuple) or isinstance(b, tuple):
        a, b = (arrays.to_operand(cx, value) if isinstance(value, NumberUnion) else value for value in (a, b))
    match name, a, b:
        case "matmul", _, _:
            return matmul(cx, a, b)
        case "add", tuple(), tuple() if isinstance(a, ListValue) == isinstance(b, ListValue):
            return ListValue(a + b) if isinstance(a, ListValue) else a + b
        case ("multiply", tuple() as items, Scalar() as count) | ("multiply", Scalar() as count, tuple() as items):
            repeat_count = cx.resolve_constant(basic_indexing.to_index(cx, count), "a number of repetitions")
            if repeat_count > 256:
                raise LoweringError("a long list", "use an array, such as np.zeros(n)")
            repeated = tuple(arrays.materialize_value(cx, items)) * repeat_count
            return ListValue(repeated) if isinstance(items, ListValue) else repeated
    return ufuncs.apply_operator(cx, name, a, b)


def _evaluate_comparison_chain(
    frame: Frame, left: Callable[[], Value], operators: Sequence[ast.cmpop], others: Sequence[ast.expr]
) -> Value:
    first = [left()]
    with preserve_values(frame, first):
        right = frame.evaluate_expression(others[0])
    if len(operators) == 1:
        return conditions.lower_comparison(frame.cx, operators[0], first[0], right)
    if any(isinstance(node, ast.Call) for other in others[1:] for node in ast.walk(other)):
        right = arrays.materialize_value(frame.cx, right)
    comparison = _to_boolean(frame, conditions.lower_comparison(frame.cx, operators[0], first[0], right))

    def evaluate_remaining() -> AnyNumber:
        return _to_boolean(frame, _evaluate_comparison_chain(frame, lambda: right, operators[1:], others[1:]))

    failed = unions.replace_common(comparison, replace(unions.get_common_value(comparison), real=FALSE))
    result = branches.lower_conditional(
        frame, conditions.lower_truth_test(frame.cx, comparison), evaluate_remaining, lambda: failed, None
    )
    common = unions.get_common_value(result)
    return unions.replace_common(result, replace(common, real=conditions.flatten_select(common.real)))


def _to_boolean(frame: Frame, comparison: Value) -> AnyNumber:
    return (
        comparison
        if isinstance(comparison, Scalar | NumberUnion)
        else Scalar(conditions.lower_truth_test(frame.cx, comparison), BOOLEAN)
    )


def evaluate_subscript(frame: Frame, owner: Value, key: Value) -> Value:
    """Return `owner[key]`."""
    cx = frame.cx
    match owner:
        case NumberUnion():
            return evaluate_subscript(frame, arrays.to_operand(cx, owner), key)
        case ArrayView() | LazyArray() | MaskSelection() | Scalar(is_python=False):
            return advanced_indexing.load_subscript(
                cx, basic_indexing.apply_basic_indexing(cx, arrays.to_view(cx, owner), key)
            )
        case tuple():
            return sequences.get_tuple_item(cx, owner, key)
        case CountedSequence(is_range=True) if isinstance(key, Scalar | NumberUnion):
            return owner.get_item(
                basic_indexing.normalize_index(
                    cx, basic_indexing.to_index(cx, key), arrays.get_sequence_length(cx, owner), 0
                )
            )
        case ExternalObject(mapping) if type(mapping) in (dict, frozendict) and isinstance(key, str) and key in mapping:
            return require_supported(frame.inputs.follow_step(owner, AccessStep("item", key)))
    if (entry := library.find_library_function(owner)) and entry.subscripted:
        return entry.lower(cx, key)
    raise LoweringError(f"a subscript of {describe_value(owner)}", "use an array or a tuple")


def evaluate_attribute(frame: Frame, owner: Value, name: str) -> Value:
    """Return the attribute `name` of `owner`."""
    if not isinstance(owner, ExternalObject | NamedTupleValue):
        return library.lower_attribute(frame.cx, owner, name)
    try:
        if isinstance(owner, NamedTupleValue):
            return require_supported(named_tuples.read_attribute(frame, owner, name))
        return require_supported(frame.inputs.follow_step(owner, AccessStep("attribute", name)))
    except AttributeError:
        raise LoweringError(
            f"the attribute `{name}`, which {describe_value(owner)} lacks", "check its spelling"
        ) from None


def _unroll_comprehension(frame: Frame, element: ast.expr, generators: Sequence[ast.comprehension]) -> list[Value]:
    """Return the value of `element` for each iteration of the fully unrolled `generators`."""
    if not generators:
        return [arrays.materialize_value(frame.cx, item) for item in evaluate_items(frame, [element])]
    generator, results = generators[0], []
    items = sequences.unpack_items(frame.cx, frame.evaluate_expression(generator.iter))
    names = find_assigned_names(generator.target)
    shadowed, carried = {name: frame.env[name] for name in names if name in frame.env}, frame.carried
    frame.carried = {name: phi for name, phi in carried.items() if name not in names}
    try:
        for item in items:
            frame.assign_target(generator.target, item)
            if all(_evaluate_filter(frame, test) for test in generator.ifs):
                results += _unroll_comprehension(frame, element, generators[1:])
    finally:
        frame.env, frame.carried = {k: v for k, v in frame.env.items() if k not in names} | shadowed, carried
    return results


def _evaluate_filter(frame: Frame, test: ast.expr) -> bool:
    condition = conditions.lower_condition(frame, test)
    if (outcome := condition is TRUE or frame.cx.facts.decide_condition(condition, required=True)) is None:
        raise LoweringError("a comprehension whose filter depends on data", "use a mask: a[a > 0]")
    return outcome

"""Lower calls. Library functions are looked up in the registry, and user functions are inlined."""

import ast
import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import CodeType, FunctionType

from polyopt._dispatch import Dispatcher
from polyopt.errors import UnsupportedError
from polyopt.frontend.python import library, objects, source
from polyopt.frontend.python.interpreter import branches, named_tuples
from polyopt.frontend.python.interpreter.desugar import FIRST_ITERABLE, build_reduction_function, convert_lambda
from polyopt.frontend.python.interpreter.frame import RESULT, Env, Frame, FunctionDefinition, JoinPoint
from polyopt.frontend.python.interpreter.liveness import SyntaxLiveness, find_assigned_names
from polyopt.frontend.python.library.builtins import flatten_classes
from polyopt.frontend.python.library.registry import LibraryFunction
from polyopt.frontend.python.library.union_calls import call_library_function
from polyopt.frontend.python.semantics import arrays, unions
from polyopt.frontend.python.signature import AccessStep, get_call_signature
from polyopt.frontend.python.symbolic.exceptions import (
    LoweringError,
    PoisonedOperandError,
    TypeSplitRequired,
    UnreachableCode,
)
from polyopt.frontend.python.symbolic.values import (
    BoundMethod,
    ExternalObject,
    NamedTupleValue,
    NumberUnion,
    Poison,
    UnsupportedValue,
    Value,
    describe_value,
    reject_iterator,
    scalar_from_constant,
)
from polyopt.ir import Expr

_MAX_INLINE_DEPTH = 24
_Parameter = inspect.Parameter


def _list_parameters(tree: ast.FunctionDef) -> list[tuple[ast.arg, inspect._ParameterKind, ast.expr | None]]:
    args = tree.args
    positional = [(arg, _Parameter.POSITIONAL_ONLY) for arg in args.posonlyargs] + [
        (arg, _Parameter.POSITIONAL_OR_KEYWORD) for arg in args.args
    ]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    return [
        *((arg, kind, default) for (arg, kind), default in zip(positional, defaults, strict=True)),
        *([(args.vararg, _Parameter.VAR_POSITIONAL, None)] if args.vararg else []),
        *(
            (arg, _Parameter.KEYWORD_ONLY, default)
            for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True)
        ),
        *([(args.kwarg, _Parameter.VAR_KEYWORD, None)] if args.kwarg else []),
    ]


@lru_cache(maxsize=1024)
def _analyze_locals(tree: ast.FunctionDef) -> tuple[SyntaxLiveness, frozenset[str]]:
    global_names = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    parameter_names = {arg.arg for arg, _, _ in _list_parameters(tree)}
    return SyntaxLiveness.from_function(tree), (find_assigned_names(*tree.body) | parameter_names) - global_names


def load_definition(sources: dict[CodeType, source.FunctionSource], function: ExternalObject) -> FunctionDefinition:
    """Return the definition of `function`, caching its source in `sources`."""
    code = function.value.__code__
    if code not in sources:
        sources[code] = source.load_source(function.value)
    function_source = sources[code]
    return FunctionDefinition(
        function_source.tree, *_analyze_locals(function_source.tree), function_source.file, function
    )


def define_nested_function(frame: Frame, node: ast.FunctionDef | ast.Lambda) -> FunctionDefinition:
    """Return the definition of `node`, nested in `frame`. Its free variables are read at each call."""
    tree = convert_lambda(node) if isinstance(node, ast.Lambda) else node
    if tree.decorator_list:
        raise LoweringError("a decorated nested function", "define it at the top level")
    if any(isinstance(inner, ast.Yield | ast.YieldFrom) for inner in ast.walk(tree)):
        raise LoweringError(f"the generator {tree.name}", "return an array instead")
    defaults = {
        arg.arg: arrays.materialize_value(frame.cx, frame.evaluate_expression(value))
        for arg, _, value in _list_parameters(tree)
        if value
    }
    return FunctionDefinition(tree, *_analyze_locals(tree), frame.code.file, frame.code.owner, frame, defaults)


def _is_python_function(callee: Value) -> bool:
    """Return whether `callee` is a plain function or a kernel. Other compilers' functions have different semantics."""
    return isinstance(callee, ExternalObject) and issubclass(type(callee.value), FunctionType | Dispatcher)


def _unwrap_kernel(frame: Frame, kernel: ExternalObject) -> ExternalObject:
    """Return the function to inline for `kernel`. Code for a stricter math mode is valid in a more permissive one."""
    inputs = frame.inputs
    mode = kernel.value.options.math
    inputs.import_value(mode, (*kernel.path, AccessStep("attribute", "options"), AccessStep("attribute", "math")))
    in_loop = any(
        outer.loops or isinstance(outer.statement, ast.For | ast.While) for outer in (frame, *frame.iterate_callers())
    )
    if inputs.separate_kernels and mode != inputs.math and not in_loop:
        construct = f'the call of {kernel.value.__name__} as part of this kernel, since it has math="{mode}"'
        raise LoweringError(construct, "give both kernels the same mode")
    inputs.math_modes.add(mode)
    function = inputs.follow_step(kernel, AccessStep("attribute", "py_func"))
    if not isinstance(function, ExternalObject):
        raise LoweringError(
            f"the call of {kernel.value.__name__}, which wraps a library function", "call that directly"
        )
    return function


def check_callable(frame: Frame, callee: Value, node: ast.Call) -> None:
    """Reject an unknown `callee` before its arguments are lowered, so that it is reported even if they fail."""
    if named_tuples.is_constructor(callee):
        return
    if not (
        isinstance(callee, FunctionDefinition | BoundMethod)
        or _is_python_function(callee)
        or library.find_library_function(callee)
    ):
        function = callee.value if isinstance(callee, ExternalObject) else callee
        raise LoweringError(f"the call of {ast.unparse(node.func)}", library.suggest_alternative(function))


def lower_call(frame: Frame, callee: Value, args: Sequence[Value], keywords: Env, node: ast.expr) -> Value:
    """Lower `callee(*args, **keywords)` at the call site `node`, and return its value."""
    if isinstance(callee, BoundMethod):
        return lower_call(frame, callee.function, [callee.owner, *args], keywords, node)
    if isinstance(callee, ExternalObject) and named_tuples.is_constructor(callee):
        return named_tuples.construct_record(frame, callee, args, keywords)
    if isinstance(callee, ExternalObject) and _is_python_function(callee):
        function = callee if isinstance(callee.value, FunctionType) else _unwrap_kernel(frame, callee)
        try:
            callee = load_definition(frame.cx.decisions.syntax_trees, function)
        except UnsupportedError as error:
            raise LoweringError(error.blockers[0].construct, error.blockers[0].rewrite) from None
    if isinstance(callee, FunctionDefinition):
        for value in (*args, *keywords.values()):
            reject_iterator(value)
        return _inline_call(frame, callee, _bind_arguments(frame, callee, args, keywords), node)
    if entry := library.find_library_function(callee):
        if (
            entry.name == "isinstance"
            and len(args) == 2
            and not keywords
            and isinstance(args[0], ExternalObject | NamedTupleValue)
        ):
            return _test_instance(frame, entry, args[0], args[1])
        if frame.get_site(frame.statement) in frame.cx.decisions.split_calls:
            return _call_by_type(frame, entry, args, keywords)
        return call_library_function(frame.cx, entry, args, keywords)
    raise LoweringError(f"a call of {describe_value(callee)}")


def _call_by_type(frame: Frame, entry: LibraryFunction, args: Sequence[Value], keywords: Env) -> Value:
    """Call the function `entry`. If it depends on an argument's runtime type, call it in both arms of a test."""
    restore_checkpoint = branches.create_checkpoint(frame)
    union = next(unions.find_unions((*args, *keywords.values())), None)
    try:
        return call_library_function(frame.cx, entry, args, keywords)
    except TypeSplitRequired:
        if union is None:
            raise
        restore_checkpoint()
    condition = union.cases[0].condition

    def call_without(is_excluded: Callable[[Expr], bool]) -> Value:
        number = unions.restrict_cases(frame.cx, union, is_excluded)

        def restrict_union(other: NumberUnion) -> Value:
            return number if other == union else other

        restricted_keywords = {name: unions.map_unions(value, restrict_union) for name, value in keywords.items()}
        return _call_by_type(frame, entry, unions.map_unions(tuple(args), restrict_union), restricted_keywords)

    then = partial(call_without, lambda other: other is not condition)
    return branches.lower_conditional(
        frame, condition, then, partial(call_without, lambda other: other is condition), None
    )


def _test_instance(
    frame: Frame, entry: LibraryFunction, value: ExternalObject | NamedTupleValue, classes: Value
) -> Value:
    """Lower `isinstance(value, classes)` for an external object. A test against a user class becomes a guard."""
    if isinstance(value, NamedTupleValue) and value.is_constructed:
        raise LoweringError(f"isinstance of a new {value.cls.__name__}", "leave the test out")
    instance = value.source if isinstance(value, NamedTupleValue) else value
    library_classes = []
    for cls in flatten_classes(classes):
        if not isinstance(cls, ExternalObject):
            library_classes.append(cls)
        elif not objects.has_pure_instance_check(cls.value):
            raise LoweringError(f"isinstance with {describe_value(cls)}, whose metaclass defines __instancecheck__")
        elif frame.inputs.test_instance(instance, cls):
            return scalar_from_constant(True)
    return entry(frame.cx, instance, tuple(library_classes))


def _bind_arguments(frame: Frame, code: FunctionDefinition, args: Sequence[Value], keywords: Env) -> Env:
    if code.enclosing:
        parameters = [
            _Parameter(arg.arg, kind, default=default or _Parameter.empty)
            for arg, kind, default in _list_parameters(code.tree)
        ]
        signature = inspect.Signature(parameters)
    else:
        signature = get_call_signature(code.owner.value)
    try:
        env = dict(signature.bind(*args, **keywords).arguments)
    except TypeError as error:
        frame.cx.emit_raise(TypeError, f"{code.tree.name}(): {error}")
    for name, parameter in signature.parameters.items():
        if parameter.kind is _Parameter.VAR_KEYWORD:
            env[name] = UnsupportedValue(LoweringError(f"the use of **{name}", "name each keyword argument"))
        elif parameter.kind is _Parameter.VAR_POSITIONAL:
            env.setdefault(name, ())
        elif name not in env:
            env[name] = (
                code.defaults[name]
                if code.enclosing
                else frame.inputs.follow_step(code.owner, AccessStep("default", name))
            )
    return env


def _inline_call(frame: Frame, code: FunctionDefinition, arguments: Env, node: ast.expr) -> Value:
    cx = frame.cx
    if (
        len(cx.callers) >= _MAX_INLINE_DEPTH
        or sum(outer.code.tree is code.tree for outer in (frame, *frame.iterate_callers())) > 3
    ):
        raise LoweringError(f"the recursion of {code.tree.name}", "write it as a loop")
    env = {
        name: arrays.materialize_value(cx, value, name, (frame.get_site(node), name))
        for name, value in arguments.items()
    }
    inner = type(frame)(frame.inputs, frame.blockers, code, env, frame)
    inner.return_target = join_point = JoinPoint()

    def lower_body() -> bool:
        reaches_end = inner.execute_block(code.tree.body)
        inner.env = inner.env | {RESULT: None}
        return reaches_end

    location, callers, blocker_count = cx.location, cx.callers, len(frame.blockers)
    cx.callers = (*callers, frame.get_location(node))
    try:
        returns = branches.lower_region(inner, join_point, lower_body, [RESULT])
    finally:
        cx.location, cx.callers, inner.finished = location, callers, True
    if len(frame.blockers) > blocker_count or (returns and isinstance(inner.env[RESULT], Poison)):
        raise PoisonedOperandError
    if not returns:
        raise UnreachableCode
    return inner.env[RESULT]


def lower_generator_reduction(frame: Frame, callee: Value, node: ast.Call) -> Value | None:
    """Lower `sum`, `any` or `all` of a generator expression as a loop. Return None if `node` is any other call."""
    items = node.args[0] if len(node.args) == 1 and not node.keywords else None
    if not isinstance(items, ast.GeneratorExp | ast.ListComp) or isinstance(items.elt, ast.Starred):
        return None
    reducers = (sum, any, all) if isinstance(items, ast.GeneratorExp) else (sum,)
    if (name := next((reducer.__name__ for reducer in reducers if callee is reducer), None)) is None:
        return None
    function = define_nested_function(frame, build_reduction_function(items, name))
    return _inline_call(frame, function, {FIRST_ITERABLE: frame.evaluate_expression(items.generators[0].iter)}, node)

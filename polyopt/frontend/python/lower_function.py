"""Lower a Python function for the arguments of one call, or for declared types.

Lowering is abstract interpretation over symbolic values. It restarts when an attempt makes a decision that must
hold from the beginning, such as that two sizes are equal or that a loop must be unrolled.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, get_args

from polyopt import ir
from polyopt.analysis.alias import AliasAnalysis
from polyopt.analysis.expr_properties import get_leaves
from polyopt.errors import Location, UnsupportedConstruct, UnsupportedError
from polyopt.frontend.python import type_strings as type_strings_module
from polyopt.frontend.python.import_arguments import InputImporter
from polyopt.frontend.python.interpreter import calls
from polyopt.frontend.python.interpreter.statements import Interpreter
from polyopt.frontend.python.interpreter.type_tags import remove_dead_tags
from polyopt.frontend.python.reruns import restrict_reruns
from polyopt.frontend.python.semantics.python_numbers import POWER_TYPE_MESSAGE
from polyopt.frontend.python.signature import AccessStep, LoweredFunction, get_call_signature
from polyopt.frontend.python.symbolic.builder import Builder, LoweringDecisions, finalize_block
from polyopt.frontend.python.symbolic.exceptions import RestartLowering
from polyopt.frontend.python.symbolic.guards import GuardContext
from polyopt.frontend.python.symbolic.values import ExternalObject
from polyopt.ir import INT, ONE, TRUE, Buffer, MathMode, Op, Stmt, Var
from polyopt.ir.builder import logical_not
from polyopt.ir.effects import get_effects
from polyopt.ir.expr import to_terms
from polyopt.ir.traversal import map_statements, replace_buffers, walk_statements
from polyopt.support.pass_timer import time_pass
from polyopt.support.unpatched_modules import find_patched_builtins


@time_pass("frontend")
def lower_python_function(
    func: Callable[..., Any],
    args: Mapping[str, object],
    *,
    math: MathMode = "default",
    general: bool = False,
    separate_kernels: bool = False,
    exact_results: bool = False,
    exact_powers: bool = False,
) -> LoweredFunction:
    """Return the variant of `func` for arguments like `args`, which has a value for every parameter.

    With `general`, the variant has as few guards as possible.
    With `separate_kernels`, a call of a kernel with a different `math` mode is unsupported, unless it is in a loop.
    Otherwise that kernel is inlined, and the whole function gets the stricter mode.
    `exact_results` and `exact_powers` are as in `LoweringDecisions`.
    Raise `UnsupportedError` with all unsupported constructs if there are any.
    """
    if patched := find_patched_builtins():
        construct = f"any function while the builtin `{patched[0]}` is patched"
        raise UnsupportedError(UnsupportedConstruct(Location(), construct, "restore it before the first call"))
    decisions = LoweringDecisions(arguments_may_overlap=general, exact_results=exact_results, exact_powers=exact_powers)
    while True:
        try:
            return _try_lowering(
                func,
                args,
                InputImporter(Builder(decisions, GuardContext(general)), math, separate_kernels=separate_kernels),
            )
        except RestartLowering:
            decisions.loop_plans = {key: plan.copy_for_restart() for key, plan in decisions.loop_plans.items()}


def lower_for_types(
    func: Callable[..., Any], type_strings: Sequence[object], *, math: MathMode = "default"
) -> LoweredFunction:
    """Lower `func` for positional `type_strings` such as `"f64[N,K]"`. A non-string item is an example value."""
    declared = [type_strings_module.parse_type_string(text) if isinstance(text, str) else text for text in type_strings]
    try:
        bound = get_call_signature(func).bind(*declared)
    except TypeError as error:
        raise TypeError(
            f"{func.__name__}{get_call_signature(func)} needs one type for each parameter: {error}"
        ) from None
    bound.apply_defaults()
    return lower_python_function(func, bound.arguments, math=math)


def _try_lowering(func: Callable[..., Any], args: Mapping[str, object], inputs: InputImporter) -> LoweredFunction:
    """Run one lowering attempt. Raise `RestartLowering` if it changed the decisions."""
    cx, blockers = inputs.cx, list[UnsupportedConstruct]()
    code = calls.load_definition(cx.decisions.syntax_trees, ExternalObject(func, ()))
    # Numbers come first, so that a size can be expressed by an integer argument.
    ordered = sorted(args, key=lambda name: getattr(args[name], "shape", None) not in (None, ()))
    env = {name: inputs.import_value(args[name], (AccessStep("argument", name),)) for name in ordered}
    inputs.sort_parameters(list(args))
    frame = Interpreter(inputs, blockers, code, env, None)
    body = cx.block
    frame.execute_block(code.tree.body)
    if blockers:
        raise UnsupportedError(*dict.fromkeys(blockers))
    clean_body = _clean_control_flow(remove_dead_tags(finalize_block(body), cx.type_tags))
    function = ir.Function(
        func.__name__ if func.__name__.isidentifier() else "kernel",
        tuple(inputs.parameters),
        replace_buffers(clean_body, _finalize_buffers(inputs, clean_body)),
        tuple(cx.facts.guards),
        frozendict({var: int(hint) for var, hint in cx.facts.hints.items() if var.type.is_integer}),
        min(inputs.math_modes, key=get_args(MathMode).index),
        cx.decisions.arguments_may_overlap,
        frozenset(cx.buffers.unaligned),
        location=frame.get_location(code.tree),
    )
    written, returned = _find_exposed_buffers(function)
    has_new_overlap = not cx.decisions.arguments_may_overlap and inputs.has_overlap(written)
    cx.decisions.arguments_may_overlap |= has_new_overlap
    if _merge_equal_sizes(inputs) or has_new_overlap:
        raise RestartLowering
    function = restrict_reruns(function)
    checks = (stmt for stmt in walk_statements(function.body) if isinstance(stmt, ir.Check))
    if any(check.message == POWER_TYPE_MESSAGE and not check.reruns_in_interpreter for check in checks):
        cx.decisions.exact_powers = True
        raise RestartLowering
    return LoweredFunction(function, tuple(inputs.parameters.values()), inputs.get_assumptions(written | returned))


def _finalize_buffers(inputs: InputImporter, body: ir.Block) -> dict[Buffer, Buffer]:
    """Return replacements for the allocated buffers, with their source variables' names and their final strides.

    Only a `Bind` or a `Return` exposes strides. If all arguments are in C order, so is every other temporary.
    """
    cx = inputs.cx
    results = [value for stmt in walk_statements(body) if isinstance(stmt, ir.Return) for value in stmt.values]
    exposed = {stmt.source for stmt in walk_statements(body) if isinstance(stmt, ir.Bind)}
    exposed |= {value.buffer for value in results if isinstance(value, ir.ReturnedView)}
    prefers_c_order = all(array.flags.c_contiguous for array in inputs.arrays.values())
    reordered = cx.buffers.allocated.keys() - exposed if prefers_c_order else set()
    names = {old: old.name for old in reordered} | {
        old: cx.name_generator(name) for old, name in cx.buffers.labels.items()
    }
    finalized = {
        old: ir.make_buffer(name, old.type, old.shape, None if old in reordered else old.strides)
        for old, name in names.items()
    }
    return {old: new for old, new in finalized.items() if new is not old}


def _clean_control_flow(body: ir.Block) -> ir.Block:
    """Remove empty statements and unused `Bind`s from `body`, and turn a leading `break` into a loop condition."""
    used_names = get_effects(*body).reads | {
        s.target.buffer for s in walk_statements(body) if isinstance(s, ir.Assign) and isinstance(s.target, ir.Load)
    }

    def clean_statement(stmt: Stmt) -> Iterable[Stmt]:
        match stmt:
            case ir.While(always, (ir.If(stop, (ir.Break(),), ()), *remaining_body)) if always is TRUE:
                return (ir.While(logical_not(stop), tuple(remaining_body), location=stmt.location),)
            case ir.If(_, (), ()) | ir.For(body=()):
                return ()
            case ir.If(condition, (), otherwise):
                return (
                    ir.If(
                        logical_not(condition), otherwise, likelihood=stmt.likelihood.negate(), location=stmt.location
                    ),
                )
            case ir.Bind(buffer) if buffer not in used_names:
                return ()
        return (stmt,)

    return map_statements(body, clean_statement)


def _find_exposed_buffers(function: ir.Function) -> tuple[set[Buffer], set[Buffer]]:
    """Return the buffers that `function` may write, and those of which it may return a view."""
    aliases, written, returned = AliasAnalysis(function), set[Buffer](), set[Buffer]()
    for stmt in walk_statements(function.body):
        match stmt:
            case ir.Assign(ir.Load(buffer)):
                written |= aliases.find_underlying_buffers(buffer)
            case ir.Return(values):
                returned.update(
                    *(
                        aliases.find_underlying_buffers(value.buffer)
                        for value in values
                        if isinstance(value, ir.ReturnedView)
                    )
                )
    return written, returned


def _merge_equal_sizes(inputs: InputImporter) -> bool:
    """Record a variable substitution for each linear equality guard. Return whether any substitution is new."""
    substitutions, initial_count = inputs.cx.decisions.substitutions, len(inputs.cx.decisions.substitutions)
    for guard in inputs.cx.facts.guards:
        if isinstance(guard, Op) and guard.name == "eq" and guard.args[0].type == INT:
            difference = inputs.substitute_equalities(guard.args[0] - guard.args[1])
            parts = to_terms(difference)
            if get_leaves(difference) and all(atom is ONE or isinstance(atom, Var) for atom in parts):
                last = max(get_leaves(difference), key=inputs.declaration_order.index)
                if abs(parts[last]) == 1 and last not in inputs.stride_variables:
                    substitutions[last] = last - difference * parts[last]
    return len(substitutions) > initial_count

"""Remove all checks from a loop nest by loop versioning, so that it can become a scop.

Decidable checks are hoisted into a guard. If it is false, the original nest runs and raises the exception in the
correct iteration. The remaining checks are deferred until after the nest, so other iterations continue after a failure.
Where the caller could observe that, through a store that follows a `raise` or a value in the message,
`preserve_exceptions` runs the original nest for the failing call.
"""

from collections.abc import Set
from dataclasses import dataclass, replace

from polyopt.analysis.loop_info import is_innermost
from polyopt.analysis.loop_parallelism import has_carried_flow_dependence
from polyopt.analysis.taint import are_checks_data_dependent
from polyopt.ir import (
    TRUE,
    ZERO,
    Alloc,
    Assign,
    Block,
    Buffer,
    Check,
    CheckKind,
    Expr,
    For,
    If,
    Load,
    Stmt,
    Var,
    While,
    all_of,
    op,
)
from polyopt.ir.effects import collect_symbols, get_effects, is_scalar_invariant
from polyopt.ir.names import NameGenerator
from polyopt.ir.traversal import (
    collect_loads,
    collect_variables,
    get_child_blocks,
    get_operands,
    map_statements,
    walk_statements,
)
from polyopt.transforms.checks.defer import (
    NO_FAILURE,
    bound_trip_counts,
    collect_checks,
    defer_checks,
    has_check,
    has_distinct_exceptions,
)
from polyopt.transforms.checks.hoist import hoist_checks
from polyopt.transforms.checks.preserve_exceptions import Speculation, build_validation, is_validation_cheaper


@dataclass(frozen=True)
class VersionedNest:
    """A versioned loop nest: run `before`, then `nest` and `after` if `guard` is true, or else the original nest.

    `inspectors` read arrays and may make `guard` false. They run after `before`, each only if `guard` is still true.
    """

    before: Block
    guard: Expr
    nest: For
    after: Block
    inspectors: Block = ()
    speculation: Speculation | None = None
    """If set, a failure of `nest` is rolled back and the original nest raises the exception."""

    @property
    def outputs(self) -> frozenset[Var]:
        """The scalars that the failure handling reads after `nest`."""
        return (
            frozenset(collect_variables(self.speculation.failed))
            if self.speculation
            else get_effects(*self.after).upward_exposed
        )


def eliminate_checks(nest: For, name_generator: NameGenerator, visible: Set[Buffer]) -> VersionedNest | None:
    """Return a version of `nest` without checks, or None if its checks must remain.

    `visible` contains the arrays that `nest` writes and that the caller can observe after an exception.
    """
    if not has_check(nest):
        return VersionedNest((), TRUE, nest, ())
    hoisted = hoist_checks(nest, name_generator)
    nest = hoisted.nest
    versioned = VersionedNest(hoisted.before, hoisted.guard, nest, (), hoisted.inspectors)
    if not (checks := collect_checks(nest)):
        return versioned
    if (visible and not are_checks_data_dependent((nest,))) or _has_time_loop_exit_check(nest):
        return None
    if _needs_source_order(nest, checks, visible):
        return _preserve_exceptions(versioned, name_generator, visible)
    deferred = defer_checks(nest, name_generator, protected=visible, ordered=has_distinct_exceptions(checks))
    if deferred is None:
        return None
    return replace(
        versioned,
        before=(*versioned.before, deferred.initializer),
        guard=all_of(versioned.guard, deferred.guard),
        nest=deferred.nest,
        after=deferred.final_checks,
    )


def _has_time_loop_exit_check(nest: For) -> bool:
    """Return whether `nest` is a time loop that checks its state between sweeps.

    No array extent bounds the trip count of such a loop, so the exception cannot be deferred.
    """
    inner = list(walk_statements(nest.body))
    sweeps = [stmt for stmt in inner if isinstance(stmt, For)]
    sweep_statement_ids = {id(stmt) for sweep in sweeps for stmt in walk_statements(sweep.body)}
    private = {stmt.buffer for stmt in inner if isinstance(stmt, Alloc)}
    stored = (stmt.target for stmt in inner if isinstance(stmt, Assign) and id(stmt) in sweep_statement_ids)
    state = [target for target in stored if isinstance(target, Load) and target.buffer not in private]
    tests = [
        check for check in collect_checks(nest) if id(check) not in sweep_statement_ids and not check.is_arithmetic
    ]
    elements = (load for s in inner for load in collect_loads(*get_operands(s), getattr(s, "target", ZERO)))
    return bool(state and tests) and not any(nest.var in collect_symbols(element) for element in elements)


def _needs_source_order(nest: For, checks: list[Check], visible: Set[Buffer]) -> bool:
    """Return whether deferring `checks` until after `nest` would differ observably from the interpreter."""
    if any(check.arguments is not None for check in checks) and has_distinct_exceptions(checks):
        return True
    written = get_effects(nest).writes
    if not all(is_scalar_invariant(v, written) for check in checks if check.has_exact_message for v in check.values):
        return True
    distinct_errors = {None if check.kind is CheckKind.BOUNDS else check.exception_key for check in checks}
    if len(distinct_errors) > 1 and None in bound_trip_counts(nest).values():
        return True
    if not visible:
        return False
    return not all(check.allows_later_stores for check in checks) or any(
        isinstance(loop, For | While)
        and has_check(loop)
        and not visible.isdisjoint(get_effects(loop).writes)
        and (isinstance(loop, While) or has_carried_flow_dependence(loop))
        for loop in walk_statements([nest])
    )


def _preserve_exceptions(
    versioned: VersionedNest, name_generator: NameGenerator, visible: Set[Buffer]
) -> VersionedNest | None:
    """Make a failing call run the original nest, by validation or by speculation. Return None if neither applies."""
    nest = versioned.nest
    if is_innermost(nest) and has_carried_flow_dependence(nest):
        return None  # Scheduling cannot improve a single serial loop.
    if (deferred := defer_checks(nest, name_generator)) is None:
        return None
    nest_effects = get_effects(nest)
    private = {stmt.buffer for stmt in walk_statements(nest.body) if isinstance(stmt, Alloc)}
    updated = {name for name in nest_effects.reads & nest_effects.writes if isinstance(name, Buffer)}
    saved = frozenset((updated | set(visible)) - private)
    if saved and (validated := build_validation(deferred.nest, deferred.flag, name_generator)):
        validation, flag = validated
        if is_validation_cheaper(validation, deferred.nest, saved):
            return replace(
                versioned,
                before=(*versioned.before, Assign(flag, NO_FAILURE)),
                guard=all_of(versioned.guard, op("eq", flag, NO_FAILURE)),
                nest=_remove_checks(nest),
                inspectors=(*versioned.inspectors, validation),
            )
    return replace(
        versioned,
        before=(*versioned.before, deferred.initializer),
        nest=deferred.nest,
        speculation=Speculation(deferred.nest, deferred.has_failed, saved),
    )


def _remove_checks(nest: For) -> For:
    def visit_statement(stmt: Stmt) -> Block:
        is_empty = isinstance(stmt, If | For) and not any(get_child_blocks(stmt))
        return () if is_empty or isinstance(stmt, Check) else (stmt,)

    return replace(nest, body=map_statements(nest.body, visit_statement))

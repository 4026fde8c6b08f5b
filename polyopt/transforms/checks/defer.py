"""Defer the checks of a loop nest: record the first failure in a flag, which is tested after the nest.

    for i in range(n):                   failed = NO_FAILURE
        check(0 <= k[i] < m)             for i in range(n):
        y[i] = x[k[i]]                       if 0 <= k[i] < m:  # likely
                                                 y[i] = x[k[i]]
                                             else:
                                                 failed = min(failed, code)
                                         check(failed != code)

A deferred check is an `If` with a likelihood, and later passes identify the error path by that alone. A failure code
holds the position of the check instance in source order and the check's ID. The flag is thus a `min` reduction, whose
result is independent of the iteration order. The other iterations continue after a failure; the caller decides whether
that is acceptable.
"""

import re
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace

from polyopt.analysis.loop_info import compute_loop_extent, count_steps
from polyopt.analysis.symbolic_bounds import compute_bound_before_loop
from polyopt.ir import (
    BOOL,
    F64,
    FALSE,
    INT,
    TRUE,
    ZERO,
    Assign,
    Block,
    Break,
    Buffer,
    Check,
    CheckKind,
    Expr,
    For,
    If,
    Likelihood,
    Op,
    Stmt,
    Type,
    Var,
    While,
    cast,
    const,
    op,
)
from polyopt.ir.effects import Symbol, collect_symbols, get_effects, is_scalar_invariant
from polyopt.ir.names import NameGenerator
from polyopt.ir.traversal import (
    collect_loads,
    collect_loop_variables,
    collect_nodes,
    contains_statement,
    get_child_blocks,
    get_operands,
    map_blocks,
    map_statements,
    walk_statements,
)

NO_FAILURE = const(2**63 - 1)
_CHECK_ID_BITS, _POSITION_BITS = 8, 54
_LAST_CHECK_ID = 2**_CHECK_ID_BITS - 2
"""The ID of the last check in source order. The low bits of `NO_FAILURE` are one more."""


@dataclass(frozen=True)
class DeferredChecks:
    """A `nest` that records its failed checks in `flag`."""

    nest: For
    flag: Var
    guard: Expr
    """The condition under which the failure codes fit in `flag`."""
    final_checks: Block
    """The checks that raise the exception of the first failure, after `nest`."""

    @property
    def initializer(self) -> Assign:
        return Assign(self.flag, NO_FAILURE)

    @property
    def has_failed(self) -> Expr:
        return op("ne", self.flag, NO_FAILURE)


def defer_checks(
    nest: For, name_generator: NameGenerator, *, protected: Set[Buffer] = frozenset(), ordered: bool = False
) -> DeferredChecks | None:
    """Return `nest` with its checks deferred, or None if there are too many.

    An iteration does not store to a `protected` array after one of its checks has failed. If `ordered`, the failure
    that is reported is the first in source order, provided that `bound_trip_counts(nest)` bounds every loop.
    """
    if len(collect_checks(nest)) > _LAST_CHECK_ID:
        return None
    nest = replace(nest, body=_sink_checks(nest.body, get_assigned_symbols(nest), protected, name_generator))
    return _CheckDeferrer(nest, name_generator, protected, bound_trip_counts(nest) if ordered else {}).defer_nest()


def collect_checks(stmt: Stmt) -> list[Check]:
    """Return the checks in `stmt` at any depth, in source order."""
    return [inner for inner in walk_statements([stmt]) if isinstance(inner, Check)]


def has_check(stmt: Stmt) -> bool:
    """Return whether `stmt` is or contains a check."""
    return contains_statement([stmt], Check)


def has_distinct_exceptions(checks: list[Check]) -> bool:
    """Return whether the exception that is raised depends on which of `checks` fails first."""
    return len({check.exception_key for check in checks}) > 1


def has_induction_variable_check(loop: For) -> bool:
    """Return whether `loop` has a bounds check that uses its induction variable and loads no array element."""
    conditions = (check.condition for check in collect_checks(loop) if check.kind is CheckKind.BOUNDS)
    return any(loop.var in collect_symbols(condition) and not collect_loads(condition) for condition in conditions)


def get_assigned_symbols(nest: For) -> frozenset[Symbol]:
    """Return the symbols that `nest` writes, other than induction variables."""
    return get_effects(nest).writes - collect_loop_variables([nest])


def bound_trip_counts(nest: For) -> dict[int, Expr | None]:
    """Return an upper bound on the trip count of each loop in `nest` that continues after a failure.

    The keys are `id`s of loops. A bound is computable at the nest's entry, or None if it depends on data.
    """
    bounds: dict[int, Expr | None] = {}
    assigned = get_assigned_symbols(nest)

    def visit_statement(stmt: Stmt, enclosing_loops: dict[Expr, For]) -> None:
        if isinstance(stmt, For) and not _may_overrun(stmt, assigned):
            bound = compute_bound_before_loop(compute_loop_extent(stmt), enclosing_loops, nest, upper=True)
            bounds[id(stmt)] = None if bound is None else op("max", count_steps(bound, abs(stmt.step)), 1)
        loops = {**enclosing_loops, stmt.var: stmt} if isinstance(stmt, For) else enclosing_loops
        for child in filter(has_check, (child for block in get_child_blocks(stmt) for child in block)):
            visit_statement(child, loops)

    visit_statement(nest, {})
    return bounds


def _may_overrun(loop: For, assigned: Set[Symbol]) -> bool:
    """Return whether the innermost `loop` has a data-dependent bound, and only a bounds check limits its trip count."""
    return (
        not all(is_scalar_invariant(bound, assigned) for bound in (loop.start, loop.stop))
        and not contains_statement(loop.body, For, While)
        and has_induction_variable_check(loop)
    )


def _sink_checks(block: Block, assigned: Set[Symbol], protected: Set[Buffer], name_generator: NameGenerator) -> Block:
    """Replace the checks in each eligible `While` of `block` with one check after it, so that it needs no branch.

    while n != 1:                    valid = True
        check(fits(3 * n))    ->     while n != 1 and valid:
        n = ...                          valid &= fits(3 * n); n = ...
                                     check(valid)
    """
    result: list[Stmt] = []
    for stmt in block:
        if isinstance(stmt, While) and _can_finish_iteration(stmt, assigned, protected):
            valid = Var(name_generator("valid"), BOOL)
            final_check = replace(collect_checks(stmt)[0], condition=valid)
            result += Assign(valid, TRUE, location=stmt.location), *_accumulate_checks(stmt, valid), final_check
        elif has_check(stmt):
            result.append(map_blocks(stmt, lambda inner: _sink_checks(inner, assigned, protected, name_generator)))
        else:
            result.append(stmt)
    return tuple(result)


def _can_finish_iteration(loop: While, assigned: Set[Symbol], protected: Set[Buffer]) -> bool:
    """Return whether `loop` has checks for a single exception, and may safely finish an iteration after a failure."""
    checks = collect_checks(loop)
    if not checks or has_distinct_exceptions(checks):
        return False
    if any(check.values or check.condition is FALSE or _may_protect_access(check) for check in checks):
        return False
    # Each `While` will test the flag, so only the accesses in its condition matter.
    statements = (If(stmt.condition, ()) if isinstance(stmt, While) else stmt for stmt in walk_statements([loop]))
    return protected.isdisjoint(get_effects(loop).writes) and not _has_computed_control(statements, assigned)


def _accumulate_checks(loop: While, valid: Var) -> Block:
    def visit_statement(stmt: Stmt) -> Block:
        if isinstance(stmt, Check):
            return (Assign(valid, op("and", valid, stmt.condition), location=stmt.location),)
        return (replace(stmt, condition=op("and", stmt.condition, valid)) if isinstance(stmt, While) else stmt,)

    return map_statements((loop,), visit_statement)


class _CheckDeferrer:
    """Rewrites one nest. A success flag skips the statements after a branch or loop in which a check has failed."""

    def __init__(
        self, nest: For, name_generator: NameGenerator, protected: Set[Buffer], trip_counts: dict[int, Expr | None]
    ) -> None:
        self.nest, self.name_generator, self.protected, self.trip_counts = nest, name_generator, protected, trip_counts
        self.assigned = get_assigned_symbols(nest)
        self.flag = Var(name_generator("failed"), INT)
        self.final_checks: list[Check] = []
        """In reverse source order, which is the order of the rewrite."""

    def defer_nest(self) -> DeferredChecks:
        (nest,) = self._defer_block((self.nest,), ZERO, (), False)
        assert isinstance(nest, For)
        guard: Expr = TRUE
        if len(self.trip_counts) > 1:
            guard = op("le", self._count_positions((self.nest,), F64), 2.0**_POSITION_BITS)
        return DeferredChecks(nest, self.flag, guard, tuple(self.final_checks))

    def _count_positions(self, block: Block, type_: Type = INT) -> Expr:
        """Return the number of positions for the check instances of `block`, or 0 if failures are unordered."""
        total: Expr = const(0, type_)
        for stmt in filter(has_check, block) if self.trip_counts else ():
            count: Expr = const(1 if isinstance(stmt, Check) else 0, type_)
            for inner in get_child_blocks(stmt):
                count += self._count_positions(inner, type_)
            bound = self.trip_counts.get(id(stmt))
            total += count if bound is None else count * cast(bound, type_)
        return total

    def _defer_block(self, block: Block, position: Expr, success_flags: tuple[Var, ...], exits_loop: bool) -> Block:
        """Defer the checks of `block`, whose first check instance has `position` in source order.

        A failure clears `success_flags`, and exits the enclosing loop if `exits_loop` is true.
        """
        index = next((k for k, stmt in enumerate(block) if has_check(stmt)), None)
        if index is None:
            return block
        head, stmt = block[:index], block[index]
        next_position = position + self._count_positions((stmt,))
        successors = self._defer_block(block[index + 1 :], next_position, success_flags, exits_loop)
        if isinstance(stmt, Check):
            return *head, *self._defer_check(stmt, successors, position, success_flags, exits_loop)
        flag_type = self._choose_success_flag_type(stmt, successors, exits_loop)
        new_flags = () if flag_type is None else (Var(self.name_generator("check_passed"), flag_type),)
        on_failure: Block = ()
        if isinstance(stmt, For | While):
            stmt = self._defer_loop(stmt, position, new_flags, success_flags)
            on_failure = (Break(),) if exits_loop else ()
        else:
            flags = (*success_flags, *new_flags)
            stmt = map_blocks(stmt, lambda arm: self._defer_block(arm, position, flags, exits_loop))
        if not new_flags:
            return *head, stmt, *successors
        (flag,) = new_flags
        passed = flag if flag.type == BOOL else op("eq", flag, 1)
        initializer = Assign(flag, const(1, flag.type), location=stmt.location)
        return *head, initializer, stmt, _build_checked_branch(passed, successors, on_failure, stmt)

    def _defer_check(
        self, check: Check, successors: Block, position: Expr, success_flags: tuple[Var, ...], exits_loop: bool
    ) -> Block:
        """Return the branch that replaces `check`, with `successors` inside it if they must not follow a failure."""
        check_id = _LAST_CHECK_ID - len(self.final_checks)
        self.final_checks.append(self._build_final_check(check, check_id))
        code = position * 2**_CHECK_ID_BITS + check_id
        on_failure = (
            Assign(self.flag, op("min", self.flag, code), location=check.location),
            *(_clear_flag(flag, check) for flag in success_flags),
            *([Break()] if exits_loop else []),
        )
        if exits_loop:
            # The `Break` skips the successors, and nesting would make their definitions conditional. A bounds check
            # encloses its access nevertheless, for `add_bounds_check_fast_paths`.
            nests_successors = check.kind is CheckKind.BOUNDS
        else:
            nests_successors = bool(success_flags) or _may_protect_access(check) or self._must_skip(successors)
        if nests_successors:
            return (_build_checked_branch(check.condition, successors, on_failure, check),)
        return _build_checked_branch(check.condition, (), on_failure, check), *successors

    def _defer_loop(
        self, loop: For | While, position: Expr, new_flags: tuple[Var, ...], outer_flags: tuple[Var, ...]
    ) -> Stmt:
        """Defer the checks of `loop`. A `BOOL` flag serializes it, so those of `outer_flags` need a `While` nearby."""
        has_while = contains_statement([self.nest], While)
        flags = (*new_flags, *(flag for flag in outer_flags if flag.type == INT or has_while))
        if isinstance(loop, While):
            return replace(loop, body=self._defer_block(loop.body, position, flags, True))
        if self.trip_counts.get(id(loop)) is not None:
            distance = loop.var - loop.start if loop.step > 0 else loop.start - loop.var
            position += distance // abs(loop.step) * self._count_positions(loop.body)
        return replace(loop, body=self._defer_block(loop.body, position, flags, _may_overrun(loop, self.assigned)))

    def _choose_success_flag_type(self, stmt: Stmt, successors: Block, exits_loop: bool) -> Type | None:
        """Return the type of the success flag of the branch or loop `stmt`, or None if it needs none.

        An `INT` flag is a `min` reduction, which keeps the loops in `stmt` parallel.
        """
        if isinstance(stmt, For | While):
            if exits_loop:
                return INT if isinstance(stmt, For) else BOOL
            if contains_statement(successors, While):
                return BOOL  # The `While` may not terminate on values that failed a check.
        if contains_statement([stmt], For, While) and self._may_write_protected(successors):
            return INT
        if isinstance(stmt, If) and successors and not exits_loop:
            has_raise = any(check.condition is FALSE for check in collect_checks(stmt))
            return BOOL if has_raise or self._must_skip(successors) else None
        return None

    def _may_write_protected(self, block: Block) -> bool:
        return not self.protected.isdisjoint(get_effects(*block).writes)

    def _must_skip(self, block: Block) -> bool:
        """Return whether an invalid scalar could cause a protected store, an invalid access or a hang in `block`."""
        return self._may_write_protected(block) or _has_computed_control(walk_statements(block), self.assigned)

    def _build_final_check(self, check: Check, check_id: int) -> Check:
        """Return the check that raises the exception of `check` if `check_id` failed first.

        Values that vary within the nest are removed from a built-in message.
        """
        passed = op("ne", self.flag % 2**_CHECK_ID_BITS, check_id)
        if check.arguments is not None or not check.values:
            return replace(check, condition=passed)
        written = get_effects(self.nest).writes
        invariant_values = tuple(value for value in check.values if is_scalar_invariant(value, written))
        invariance_flags = (value in invariant_values for value in check.values)
        message = re.sub(r"\{\} ?", lambda field: field[0] if next(invariance_flags) else "", check.message)
        return replace(check, condition=passed, message=message, values=invariant_values)


def _build_checked_branch(passed: Expr, on_success: Block, on_failure: Block, source: Stmt) -> If:
    """Build the branch on the likely condition `passed`, at the location of `source`."""
    branch = If(passed, on_success, on_failure, likelihood=Likelihood.LIKELY, location=source.location)
    return branch if on_success else branch.swap_arms()


def _clear_flag(flag: Var, check: Check) -> Assign:
    return Assign(flag, FALSE if flag.type == BOOL else op("min", flag, 0), location=check.location)


def _has_computed_control(statements: Iterable[Stmt], assigned: Set[Symbol]) -> bool:
    """Return whether a control input of one of `statements` is an array or is in `assigned`."""
    inputs = (symbol for stmt in statements for symbol in _find_control_inputs(stmt))
    return any(not isinstance(symbol, Var) or symbol in assigned for symbol in inputs)


def _find_control_inputs(stmt: Stmt) -> Iterator[Symbol]:
    """Yield the symbols in the subscripts, loop bounds, loop conditions and allocation sizes of `stmt` itself."""
    targets = [stmt.target] if isinstance(stmt, Assign) else []
    for load in collect_loads(*get_operands(stmt), *targets):
        yield from collect_symbols(load) - {load.buffer}
    if not isinstance(stmt, Assign | If | Check):
        yield from frozenset().union(*map(collect_symbols, get_operands(stmt)))


def _may_protect_access(check: Check) -> bool:
    """Return whether later subscripts may rely on `check`."""
    compares_floats = any(
        isinstance(node, Op) and node.type == BOOL and node.args[-1].type.is_float
        for node in collect_nodes(check.condition)
    )
    return not check.is_arithmetic and not compares_floats

"""Hoist the checks that are decidable before a loop nest, as guards for loop versioning.

A check on extents and induction variables becomes a condition on the parameters. A check that is not affine, or that
reads unmodified data and is repeated by an enclosing loop, is evaluated once by an inspector loop.
"""

from collections.abc import Set
from dataclasses import dataclass, replace

import islpy as isl

from polyopt.analysis.isl_conversion import SET, IslParameters, IterationSpace
from polyopt.analysis.loop_info import make_entry_condition
from polyopt.ir import BOOL, TRUE, Assign, Block, Buffer, Check, Expr, For, If, Stmt, Var, all_of, const, op
from polyopt.ir.effects import collect_symbols, get_effects, is_scalar_invariant
from polyopt.ir.expr import make_max
from polyopt.ir.names import NameGenerator
from polyopt.ir.traversal import collect_loads, get_child_blocks, has_loop_break, map_blocks, map_statements
from polyopt.transforms.checks.defer import get_assigned_symbols, has_check, has_induction_variable_check

_MIN_BOUND_LIMIT = 2**18


@dataclass(frozen=True)
class HoistedChecks:
    """A `nest` with only its undecidable checks. The others pass if `guard` holds after `before` and `inspectors`."""

    before: Block
    guard: Expr
    nest: For
    inspectors: Block
    """Loops that read arrays and may make `guard` false. Each may run only while `guard` is true."""


def hoist_checks(nest: For, name_generator: NameGenerator) -> HoistedChecks:
    """Return `nest` without the checks that are decidable at its entry, and the guard that replaces them."""
    return _CheckHoister(nest).hoist_nest(name_generator)


class _CheckHoister:
    def __init__(self, nest: For) -> None:
        self.nest, self.assigned = nest, get_assigned_symbols(nest)
        written = get_effects(nest).writes
        self.parameters = IslParameters(lambda value: is_scalar_invariant(value, written))
        self.guards: list[Expr] = []
        self.static_check_ids: set[int] = set()
        self.data_check_ids: list[int] = []
        self.has_remaining_check = False
        """Whether a check remains in the nest, in which case later subscripts may rely on it."""

    def hoist_nest(self, name_generator: NameGenerator) -> HoistedChecks:
        root = IterationSpace(self.parameters)
        (nest,) = self._hoist_decidable_checks((self.nest,), root, root.universe, True)
        assert isinstance(nest, For)
        if not self.static_check_ids and not self.data_check_ids:
            return HoistedChecks((), all_of(*self.guards), nest, ())
        passed = Var(name_generator("passed"), BOOL)
        before = (Assign(passed, TRUE), *self._build_inspector(self.static_check_ids, passed))
        inspectors = tuple(loop for check in self.data_check_ids for loop in self._build_inspector({check}, passed))
        return HoistedChecks(before, all_of(*self.guards, passed), nest, inspectors)

    def is_static(self, value: Expr) -> bool:
        """Return whether `value` depends only on induction variables and scalars that the nest does not assign."""
        return is_scalar_invariant(value, self.assigned)

    def _hoist_decidable_checks(
        self, block: Block, space: IterationSpace, domain: isl.Set, has_static_control: bool
    ) -> Block:
        """Remove the checks of `block` that are decidable at the nest's entry, and record their guards.

        `domain` is a superset of the iterations that execute `block`. `has_static_control` is true if no enclosing
        condition or loop bound depends on data.
        """
        result: list[Stmt] = []
        for stmt in block:
            match stmt:
                case Check(condition) if space.is_affine_condition(condition):
                    failing = domain.subtract(space.to_set(condition)).params()
                    if not has_static_control and not failing.is_empty():
                        self.has_remaining_check = True
                        result.append(stmt)
                    else:
                        self.guards.append(self.parameters.to_condition(failing.complement()))
                case Check(condition) if self.parameters.is_invariant(condition) and has_static_control:
                    self.guards.append(condition)
                case Check(condition) if self.is_static(condition) and has_static_control:
                    self.static_check_ids.add(id(stmt))
                case Check(condition) if (
                    has_static_control
                    and not self.has_remaining_check
                    and self._is_repeated_data_check(condition, space)
                ):
                    self.data_check_ids.append(id(stmt))
                case Check():
                    self.has_remaining_check = True
                    result.append(stmt)
                case For(var, start, stop, body) if has_check(stmt):
                    inner = IterationSpace(self.parameters, (*space.iterators, var))
                    iterations = (
                        inner.to_loop_domain(stmt)
                        if space.is_affine_condition(op("lt", start, stop))
                        else inner.universe
                    )
                    is_inner_static = (
                        has_static_control
                        and self.is_static(start)
                        and self.is_static(stop)
                        and not has_loop_break(body)
                    )
                    loop = replace(
                        stmt,
                        body=self._hoist_decidable_checks(
                            body, inner, domain.add_dims(SET, 1) & iterations, is_inner_static
                        ),
                    )
                    self.guards += self._build_bound_guards(loop)
                    result.append(loop)
                case If(condition, then, otherwise) if has_check(stmt):
                    is_inner_static = has_static_control and self.is_static(condition)
                    affine = space.is_affine_condition(condition)
                    then_domain = domain & space.to_set(condition) if affine else domain
                    else_domain = domain.subtract(then_domain) if affine else domain
                    then = self._hoist_decidable_checks(then, space, then_domain, is_inner_static)
                    otherwise = self._hoist_decidable_checks(otherwise, space, else_domain, is_inner_static)
                    result.append(replace(stmt, then=then, otherwise=otherwise))
                case _:
                    result.append(
                        map_blocks(stmt, lambda inner: self._hoist_decidable_checks(inner, space, domain, False))
                    )
        return tuple(result)

    def _is_repeated_data_check(self, condition: Expr, space: IterationSpace) -> bool:
        """Return whether `condition` reads only unmodified data and is invariant in some loop of `space`."""
        names = collect_symbols(condition)
        subscripts = (i for element in collect_loads(condition) for i in element.index)
        is_read_only = names.isdisjoint(self.assigned) and all(map(self.is_static, subscripts))
        return is_read_only and not names.issuperset(space.iterators)

    def _build_inspector(self, check_ids: Set[int], passed: Var) -> Block:
        """Return a slice of the nest that only accumulates into `passed` the checks whose `id` is in `check_ids`."""

        def visit_statement(stmt: Stmt) -> Block:
            if isinstance(stmt, Check) and id(stmt) in check_ids:
                return (Assign(passed, op("and", passed, stmt.condition)),)
            if isinstance(stmt, For) and stmt.body and stmt.var not in get_effects(*stmt.body).reads:
                return (If(make_entry_condition(stmt), stmt.body),)  # The checks are loop-invariant.
            return (stmt,) if any(get_child_blocks(stmt)) else ()

        return map_statements((self.nest,), visit_statement)

    def _build_bound_guards(self, loop: For) -> list[Expr]:
        """Return guards that the bounds of `loop` are within a constant factor of the array extents.

        They limit the trip count, because a deferred check no longer exits the loop.
        """
        shapes = (size for name in get_effects(loop).symbols if isinstance(name, Buffer) for size in name.shape)
        sizes = [size for size in dict.fromkeys(shapes) if self.parameters.is_invariant(size)]
        size_names = frozenset().union(*map(collect_symbols, sizes))
        unrelated_bounds = [
            bound
            for bound in (loop.start, loop.stop)
            if self.parameters.is_invariant(bound) and not collect_symbols(bound) <= size_names
        ]
        if not unrelated_bounds or not has_induction_variable_check(loop):
            return []
        limit = make_max([*sorted(sizes, key=repr), const(_MIN_BOUND_LIMIT)]) * 4
        return [all_of(op("le", -limit, bound), op("le", bound, limit)) for bound in unrelated_bounds]

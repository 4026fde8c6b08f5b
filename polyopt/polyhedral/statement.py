"""The statements of a scop and their memory accesses."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce

import islpy as isl

from polyopt.analysis.cost_model import get_operation_cost
from polyopt.analysis.isl_conversion import IterationSpace, NotAffineError
from polyopt.analysis.reductions import find_arg_reduction_key
from polyopt.errors import Location
from polyopt.ir import (
    INT,
    Alloc,
    Assign,
    Block,
    Buffer,
    Declare,
    Expr,
    For,
    Load,
    MathMode,
    Op,
    Var,
    While,
    all_of,
    op,
)
from polyopt.ir.effects import Symbol, get_effects
from polyopt.ir.expr import to_terms
from polyopt.ir.reductions import match_reduction_update
from polyopt.ir.traversal import (
    collect_nodes,
    collect_operands,
    collect_stores,
    collect_variables,
    contains_statement,
    get_child_blocks,
    get_defined_symbol,
    get_operands,
    substitute_expr,
    walk_statements,
)
from polyopt.target import tuning


@dataclass(frozen=True, eq=False)
class MemoryAccess:
    """One memory reference. A scalar is treated as a zero-dimensional array."""

    reference: Var | Load
    relation: isl.Map
    """The map from statement instances to the elements that they may access."""
    reads: bool
    writes: bool
    is_exact: bool
    """This is a must-access: every element in `relation` is accessed."""
    operator: str | None = None
    """The reduction operator, if this is the accumulator of an update that may be reordered."""

    @property
    def array(self) -> Symbol:
        return self.reference.buffer if isinstance(self.reference, Load) else self.reference

    @property
    def index(self) -> tuple[Expr, ...]:
        return self.reference.children


@dataclass(frozen=True, eq=False)
class ScopStatement:
    """`body` runs once per point of `domain`. It is one assignment, several linked by scalars, or any control flow."""

    name: str
    space: IterationSpace
    domain: isl.Set
    body: Block
    math: MathMode

    @property
    def iterators(self) -> tuple[Var, ...]:
        return self.space.iterators

    @property
    def location(self) -> Location:
        return self.body[-1].location

    @property
    def assignment(self) -> Assign | None:
        """The only statement of `body` if that is an assignment, and otherwise None."""
        return self.body[0] if len(self.body) == 1 and isinstance(self.body[0], Assign) else None

    def is_decreasing(self, value: Expr) -> bool:
        """Return whether the schedule expression `value` decreases as the iterators increase."""
        scales = [scale for atom, scale in to_terms(value).items() if atom in self.iterators]
        return max(scales, default=0) < 0

    def solve_for_iterator(self, equation: Expr, iterator_values: Mapping[Var, Expr]) -> Mapping[Var, Expr]:
        """Extend `iterator_values` by solving `equation == 0`, if it has one unknown, with a unit coefficient."""
        equation = substitute_expr(equation, iterator_values)
        unknowns = [var for var in collect_variables(equation) if var in self.iterators]
        coefficient = to_terms(equation).get(unknowns[0], 0) if len(unknowns) == 1 else 0
        if abs(coefficient) != 1 or unknowns[0] in collect_variables(remainder := equation - unknowns[0] * coefficient):
            return iterator_values
        return {**iterator_values, unknowns[0]: remainder * -coefficient}

    @cached_property
    def has_loops(self) -> bool:
        return contains_statement(self.body, For, While)

    @cached_property
    def order_sensitive_accumulators(self) -> frozenset[Symbol]:
        """The accumulators whose result depends on the order of this statement's updates when operands tie."""
        updates = filter(None, map(match_reduction_update, walk_statements(self.body)))
        return frozenset(update.symbol for update in updates if update.has_order_dependent_ties(self.math))

    @cached_property
    def accumulators(self) -> tuple[MemoryAccess, ...]:
        """The accesses to the accumulator of a reorderable update, or to the key of an argmin or argmax."""
        keys = {find_arg_reduction_key(stmt, collect_stores([stmt])) for stmt in walk_statements(self.body)}
        return tuple(access for access in self.accesses if access.operator or access.reference in keys)

    @cached_property
    def operations(self) -> Counter[str]:
        """The count of each operation in one instance, excluding index arithmetic."""
        all_nodes = collect_nodes(*collect_operands(self.body))
        return Counter(
            node.name for node in all_nodes if isinstance(node, Op) and node.args and node.args[-1].type != INT
        )

    @property
    def cost(self) -> int:
        return sum(get_operation_cost(name) * count for name, count in self.operations.items())

    @cached_property
    def accesses(self) -> tuple[MemoryAccess, ...]:
        local_names = {
            get_defined_symbol(stmt) for stmt in walk_statements(self.body) if isinstance(stmt, Declare | Alloc | For)
        }
        local_names |= set(self.iterators)
        killed, exposed = get_effects(*self.body).killed, get_effects(*self.body).upward_exposed
        accesses = []
        for reference, conditions, reads, writes, is_unconditional, operator in dict.fromkeys(
            self._collect_references(self.body, True)
        ):
            if isinstance(reference, Load):
                if reference.buffer in local_names:
                    continue
            elif reference in local_names or self.space.parameters.is_invariant(reference):
                continue
            elif reference not in exposed:
                if not writes:
                    continue
                reads, operator = False, None
            relation, is_affine = self._build_access_relation(
                reference, self.domain & self.space.to_set(all_of(*conditions))
            )
            is_exact = is_affine and (is_unconditional or (writes and reference in killed))
            accesses.append(MemoryAccess(reference, relation, reads, writes, is_exact, operator))
        return tuple(accesses)

    @cached_property
    def arrays(self) -> dict[Symbol, tuple[MemoryAccess, ...]]:
        return {access.array: tuple(b for b in self.accesses if b.array is access.array) for access in self.accesses}

    def writes_array(self, array: Symbol) -> bool:
        """Return whether the statement may write `array`."""
        return any(access.writes for access in self.arrays.get(array, ()))

    def _collect_references(
        self, block: Block, is_unconditional: bool
    ) -> Iterator[tuple[Var | Load, tuple[Expr, ...], bool, bool, bool, str | None]]:
        """Yield `(reference, conditions, reads, writes, is_unconditional, operator)` for each reference in `block`."""
        for stmt in block:
            values = get_operands(stmt)
            if (update := match_reduction_update(stmt)) and update.may_reorder(self.math):
                yield update.target, (), True, True, is_unconditional, update.operator
                values = (update.operand, *update.target.children)
            elif isinstance(stmt, Assign):
                yield stmt.target, (), False, True, is_unconditional, None
            else:
                for inner in get_child_blocks(stmt):
                    yield from self._collect_references(inner, False)
            for reference, conditions in self._collect_reads(values):
                yield reference, conditions, True, False, is_unconditional, None

    def _collect_reads(self, roots: tuple[Expr, ...]) -> Iterator[tuple[Var | Load, tuple[Expr, ...]]]:
        """Yield each variable and load in `roots`, with the affine conditions of the selects that enclose it."""
        worklist: list[tuple[Expr, tuple[Expr, ...]]] = [(root, ()) for root in reversed(roots)]
        seen = set()
        while worklist:
            item = node, conditions = worklist.pop()
            if item in seen:
                continue
            seen.add(item)
            if isinstance(node, Var | Load):
                yield node, conditions
            match node:
                case Op("select", (test, a, b)) if len(
                    conditions
                ) < tuning.MAX_ACCESS_CONDITION_DEPTH and self.space.is_affine_condition(test):
                    worklist += [(b, (*conditions, op("not", test))), (a, (*conditions, test))]
                case _:
                    worklist += [(child, conditions) for child in reversed(node.children)]

    def _build_access_relation(self, reference: Var | Load, domain: isl.Set) -> tuple[isl.Map, bool]:
        """Return the access relation of `reference` and whether it is exact. A non-affine subscript covers its axis."""
        axes, is_affine = [], True
        for position, subscript in enumerate(reference.children):
            try:
                axes.append(isl.Map.from_pw_aff(self.space.to_pw_aff(subscript)))
            except NotAffineError:
                assert isinstance(reference, Load)
                axes.append(self._build_full_axis_relation(reference.buffer, position))
                is_affine = False
        return reduce(isl.Map.flat_range_product, axes, isl.Map.from_domain(domain)), is_affine

    def _build_full_axis_relation(self, buffer: Buffer, position: int) -> isl.Map:
        axis = isl.Map.from_domain_and_range(self.space.universe, isl.Set("{ [x] : x >= 0 }"))
        with suppress(NotAffineError):
            extent = isl.Map.from_pw_aff(self.space.to_pw_aff(buffer.shape[position]))
            axis = axis.intersect(extent.apply_range(isl.Map("{ [n] -> [x] : x < n }")))
        return axis

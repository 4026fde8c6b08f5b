"""The `Contraction` statement: a generalized matrix product, with the role of each of its loops."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from polyopt.ir.expr import Expr, Load, Op, Var
from polyopt.ir.stmt import Block, Stmt
from polyopt.ir.types import Type

LoopRange = tuple[Expr, Expr]
"""An inclusive start and an exclusive stop."""
LoopBox = Mapping[Var, LoopRange]
Constraints = tuple[Expr, ...]
"""`INT` expressions, linear in the induction variables, that must be nonnegative."""


@dataclass(frozen=True)
class ContractionDomain:
    """The convex iteration domain of a contraction: the points of `box` that satisfy `constraints`."""

    ranges: tuple[tuple[Var, LoopRange], ...]
    parameter_constraints: Constraints = ()
    """Unless these hold, there is no update, and the other fields are invalid."""
    constraints: Constraints = ()
    result_constraints: Constraints = ()
    """The constraints on the batch, row and column indices for which a result is written."""
    left_constraints: Constraints = ()
    right_constraints: Constraints = ()
    """This and `left_constraints` select the points at which the loads of those operands are in bounds."""

    @cached_property
    def box(self) -> LoopBox:
        return dict(self.ranges)

    def get_extent(self, var: Var) -> Expr:
        """Return the length of the bounding box along `var`."""
        start, stop = self.box[var]
        return stop - start

    def map_expressions(self, transform: Callable[[Expr], Expr]) -> ContractionDomain:
        """Return this domain with `transform` applied to its bounds and constraints."""
        groups = (
            self.parameter_constraints,
            self.constraints,
            self.result_constraints,
            self.left_constraints,
            self.right_constraints,
        )
        return ContractionDomain(
            tuple((var, (transform(start), transform(stop))) for var, (start, stop) in self.ranges),
            *(tuple(map(transform, group)) for group in groups),
        )


@dataclass(frozen=True)
class ContractionUpdate:
    """`target = operator(target, operand)`, where `operand` combines the left and right operands of a contraction."""

    target: Var | Load
    operator: str
    operand: Expr
    allow_reassociation: bool = False
    """As in `Assign`."""
    is_ordered: bool = False
    """Whether ties make the order of the updates observable. They may then be grouped, but not permuted."""


@dataclass(frozen=True, kw_only=True)
class Contraction(Stmt):
    """`result[batch, rows, columns] op= f(left[batch, rows, reduction], right[batch, reduction, columns])`.

    Each result starts from its initial value, receives its updates, and is then passed to `epilogue`. Results are
    independent of one another, and no operand is written. Each dimension may consist of several loops.

    An operand may be narrower than the accumulator. `i32(a) * i32(b)` has the operands `i32(a)` and `i32(b)`, and an
    exact product. `i32(a * b)` has the operands `a` and `b`, and its product wraps in their type.

    Loop generation creates this statement, and each back end replaces it before any other pass runs.
    """

    body: Block
    """Equivalent loops, which define the effects. They run for sizes at which tiling is not profitable."""
    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    """The last one indexes the rows of a register tile."""
    columns: tuple[Var, ...]
    """The last one is vectorized."""
    reduction: tuple[Var, ...]
    domain: ContractionDomain
    accumulator_type: Type
    left: tuple[Expr, ...]
    """The maximal subexpressions of the updates that are invariant in `columns`."""
    right: tuple[Expr, ...]
    """The remaining maximal subexpressions, which are invariant in `rows`."""
    updates: tuple[ContractionUpdate, ...]
    """One update, or the two of a complex product. A scalar target is local to one result."""
    initial_values: tuple[Expr, ...] = ()
    """The value of each target before its first update. If empty, the targets keep their contents."""
    epilogue: Block = ()

    @property
    def operand_types(self) -> tuple[Type, ...]:
        """The type of each of `left` and `right`, before any final conversion."""
        return tuple(
            value.args[0].type if isinstance(value, Op) and value.name == "cast" else value.type
            for value in (*self.left, *self.right)
        )

    def map_expressions(self, transform: Callable[[Expr], Expr]) -> Contraction:
        """Return this statement with `transform` applied to every expression outside `body` and `epilogue`."""

        def transform_update(update: ContractionUpdate) -> ContractionUpdate:
            target = transform(update.target)
            assert isinstance(target, Var | Load)
            return replace(update, target=target, operand=transform(update.operand))

        return replace(
            self,
            domain=self.domain.map_expressions(transform),
            left=tuple(map(transform, self.left)),
            right=tuple(map(transform, self.right)),
            updates=tuple(map(transform_update, self.updates)),
            initial_values=tuple(map(transform, self.initial_values)),
        )

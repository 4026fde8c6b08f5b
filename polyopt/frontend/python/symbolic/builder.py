"""The IR builder of the Python front end. It keeps its `GuardContext` consistent with the insertion point."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from polyopt import ir
from polyopt.analysis.expr_properties import get_leaves, has_load
from polyopt.errors import Location
from polyopt.frontend.python.symbolic.buffer_table import BufferTable
from polyopt.frontend.python.symbolic.exceptions import LoweringError, RestartLowering, UnreachableCode, get_error_name
from polyopt.frontend.python.symbolic.guards import GuardContext
from polyopt.frontend.python.symbolic.values import ArrayView, DType, Shape, create_full_view, get_element_type
from polyopt.ir import BOOL, FALSE, INT, ONE, TRUE, ZERO, Block, Buffer, Const, Expr, Load, Stmt, Type, Var, const
from polyopt.ir.builder import eq, fold_op, le, logical_and, logical_not
from polyopt.ir.effects import get_effects
from polyopt.ir.expr import split_conjuncts
from polyopt.ir.names import NameGenerator
from polyopt.ir.traversal import collect_nodes, map_blocks, substitute_block
from polyopt.transforms.clone import clone_block

_MAX_INLINE_NODES = 40
_AXIS_NAMES = "ijklmn"

_CHECK_KINDS: dict[type[BaseException], ir.CheckKind] = {
    IndexError: ir.CheckKind.BOUNDS,
    OverflowError: ir.CheckKind.ARITHMETIC,
    ZeroDivisionError: ir.CheckKind.ARITHMETIC,
}


@dataclass(frozen=True, eq=False)
class InsertionPoint(Stmt):
    """A statement list that can be extended later. It is not a scope: `finalize_block` splices it into its parent."""

    body: list[Stmt] = field(default_factory=list)


def finalize_block(block: Sequence[Stmt]) -> Block:
    """Return `block` with every `InsertionPoint`, at any depth, replaced by its statements."""
    statements: list[Stmt] = []
    for stmt in block:
        if isinstance(stmt, InsertionPoint):
            statements += finalize_block(stmt.body)
        else:
            statements.append(map_blocks(stmt, finalize_block))
    return tuple(statements)


@dataclass
class LoweringDecisions:
    """Decisions that persist when lowering of a function restarts."""

    symbols: dict[object, Var] = field(default_factory=dict)
    """The variable of each integer argument, extent and stride."""
    substitutions: dict[Expr, Expr] = field(default_factory=dict)
    """The members of `symbols` that are replaced by a constant or by an expression of earlier members."""
    unrolled_loops: set[object] = field(default_factory=set)
    packed_sites: set[object] = field(default_factory=set)
    """The source sites where a named mask selection must be materialized as an array."""
    guarded_branches: set[object] = field(default_factory=set)
    """The branches that must be resolved by guards on the arguments."""
    split_statements: set[object] = field(default_factory=set)
    """The statements that may be lowered once for each type of a `NumberUnion`."""
    split_calls: set[object] = field(default_factory=set)
    """The statements that compute the `NumberUnion` themselves, so that only their library calls can be split."""
    exact_results: bool = False
    """Whether a returned number keeps its path's type, even if the common type represents the same value."""
    exact_powers: bool = False
    """Whether a power of Python numbers with a data-dependent type is computed instead of triggering a rerun."""
    loop_plans: dict[object, Any] = field(default_factory=dict)
    arguments_may_overlap: bool = False
    syntax_trees: dict[Any, Any] = field(default_factory=dict)
    """The parsed functions. Their nodes identify source sites across restarts."""


@dataclass
class LoopContext:
    """The state of the loops that enclose the insertion point."""

    carried_variables: set[Expr] = field(default_factory=set)
    """The variables that the loops carry. No symbolic value that outlives a statement may use one."""
    trip_counts: list[Expr | None] = field(default_factory=list)
    """For each loop, an upper bound on its trip count, or None."""
    header_tags: list[Var] = field(default_factory=list)
    """The type tags of the loops, with their values at the start of the iteration."""
    unrollable: dict[Expr, object] = field(default_factory=dict)
    """The source loop of each loop variable whose trip count depends only on the arguments."""
    is_slow_path: bool = False
    """Whether the current loop version is the slow path, which is not versioned further."""
    iteration_token: object = field(default_factory=object)
    """Identifies the current iteration of the innermost source loop."""


class Builder:
    """Emits statements into `block`, and tracks the variables, buffers and facts at that point."""

    def __init__(self, decisions: LoweringDecisions, facts: GuardContext) -> None:
        self.decisions, self.facts = decisions, facts
        self.name_generator = NameGenerator(var.name for var in decisions.symbols.values())
        self.block: list[Stmt] = []
        self.location = Location()
        self.callers: tuple[Location, ...] = ()
        self.buffers = BufferTable(decisions.arguments_may_overlap)
        self.loops = LoopContext()
        self.assigned_values: dict[Expr, Expr] = {}
        """The definition of each single-assignment variable."""
        self.guarded_counter_sums: list[Expr] = []
        """The sums that a guard keeps in the counter range."""
        self.mask_counts: dict[object, Expr] = {}
        """The cached number of true elements of each mask, by mask key."""
        self.broadcast_steps: set[Var] = set()
        """The variables that are 0 if an axis is broadcast at run time, and otherwise 1."""
        self.type_tags: set[Var] = set()
        """The variables that only discriminate the cases of a `NumberUnion`. Dead ones are removed."""

    def emit_statement(self, statement_class: Callable[..., Stmt], *args: Any, **fields: Any) -> None:
        """Append `statement_class(*args, **fields)` to the current block, at the current source location."""
        self.block.append(statement_class(*args, location=self.location, **fields))

    def create_insertion_point(self) -> list[Stmt]:
        """Return a list whose statements, including those added later, run at the current point."""
        self.block.append(insertion_point := InsertionPoint())
        return insertion_point.body

    @contextmanager
    def emit_into(self, block: list[Stmt]) -> Iterator[list[Stmt]]:
        """Redirect emission to `block`. Conditions that are added inside the context are discarded on exit."""
        outer_block, outer_conditions = self.block, set(self.facts.conditions)
        self.block = block
        try:
            yield block
        finally:
            self.block = outer_block
            self.facts.conditions = [condition for condition in self.facts.conditions if condition in outer_conditions]

    @contextmanager
    def emit_if(self, condition: Expr) -> Iterator[None]:
        """Emit the statements of the context under `condition`."""
        if condition is TRUE:
            yield
            return
        with self.emit_into([]) as body, suppress(UnreachableCode):
            self.facts.add_condition(condition)
            yield
        if condition is not FALSE:
            self.emit_statement(ir.If, condition, (InsertionPoint(body),))

    @contextmanager
    def emit_loop(self, start: Expr, stop: Expr, name: str = "i", step: int = 1) -> Iterator[Var]:
        """Emit the statements of the context as a loop over `range(start, stop, step)`, and yield its variable."""
        var = self.create_variable(name, INT)
        with self.emit_into([]) as body, self.push_trip_count(stop - start), suppress(UnreachableCode):
            self.facts.add_loop(var, start, stop, step)
            yield var
        self.emit_statement(ir.For, var, start, stop, (InsertionPoint(body),), step)

    @contextmanager
    def push_trip_count(self, trip_count: Expr | None) -> Iterator[None]:
        """Record an enclosing loop of at most `trip_count` iterations. None means that no bound is known."""
        self.loops.trip_counts.append(trip_count)
        try:
            yield
        finally:
            self.loops.trip_counts.pop()

    @contextmanager
    def emit_loop_nest(self, shape: Sequence[Expr]) -> Iterator[tuple[Expr, ...]]:
        """Emit a perfect loop nest over `shape`, and yield its index. Axes of extent 1 get no loop."""
        block, start = self.block, len(self.block)
        with ExitStack() as loops:
            yield tuple(
                ZERO
                if extent is ONE
                else loops.enter_context(self.emit_loop(ZERO, extent, f"_{_AXIS_NAMES[axis % 6]}"))
                for axis, extent in enumerate(shape)
            )
        if self.broadcast_steps and not self.facts.is_general and shape:
            block[start:] = self._version_for_broadcasting(finalize_block(block[start:]))

    def _version_for_broadcasting(self, nest: Block) -> Block:
        """Apply loop versioning to `nest`, with a fast path for the case that no operand is broadcast at run time."""
        steps = sorted(get_effects(*nest).upward_exposed & self.broadcast_steps, key=lambda var: var.name)
        if not steps:
            return nest
        fast_nest = clone_block(substitute_block(nest, dict.fromkeys(steps, ONE)), self.name_generator)
        has_unit_steps = logical_and(*(eq(step, 1) for step in steps))
        return (ir.If(has_unit_steps, fast_nest, nest, likelihood=ir.Likelihood.LIKELY, location=self.location),)

    def create_variable(self, name: str, type_: Type) -> Var:
        """Return a new variable of type `type_` with a unique name derived from `name`."""
        return Var(self.name_generator(name), type_)

    def emit_assign(self, target: Var | Load, value: Expr, *, allow_reassociation: bool = False) -> None:
        """Emit `target = value`, and invalidate the conditions that use a scalar `target`."""
        self.emit_statement(ir.Assign, target, value, allow_reassociation)
        if isinstance(target, Var):
            self.facts.invalidate_conditions(target)
            if target in self.loops.carried_variables:
                self.buffers.write_log.append(None)

    def is_stable(self, value: Expr) -> bool:
        """Return whether `value` uses neither memory nor a loop-carried variable."""
        return not has_load(value) and self.loops.carried_variables.isdisjoint(get_leaves(value))

    def capture_value(self, value: Expr, name: str = "_t") -> Expr:
        """Return `value` in a form that later statements cannot change. Short index arithmetic stays inline."""
        if self.is_stable(value):
            value_nodes = collect_nodes(value)
            is_index_arithmetic = all(node.type in (INT, BOOL) or not node.children for node in value_nodes)
            if len(value_nodes) == 1 or (
                is_index_arithmetic and len(value_nodes) <= (8 if self.facts.is_general else _MAX_INLINE_NODES)
            ):
                return value
        return self.emit_temporary(value, name)

    def emit_temporary(self, value: Expr, name: str = "_t") -> Var:
        """Assign `value` to a new single-assignment variable, record its range and definition, and return it."""
        var = self.create_variable(name, value.type)
        self.emit_statement(ir.Assign, var, value)
        self.assigned_values[var] = value
        if value.type.is_integer:
            self.facts.set_range(var, *self.facts.compute_range(value))
        if self.facts.is_call_invariant(inlined := self.facts.inline_definitions(value)):
            self.facts.definitions[var] = inlined
        return var

    def allocate_array(self, shape: Shape, dtype: DType, name: str = "_t", strides: Shape | None = None) -> ArrayView:
        """Allocate an array of `shape` and `dtype`, in C order unless `strides` describes another dense layout."""
        if dtype.kind == "c":
            shape, strides = (*shape, const(2)), strides and (*strides, ONE)
        buffer = ir.make_buffer(self.name_generator(name), get_element_type(dtype), shape, strides)
        self.emit_statement(ir.Alloc, buffer)
        self.buffers.allocated[buffer] = len(self.buffers.allocated)
        return create_full_view(buffer, dtype)

    def emit_bind(self, buffer: Buffer, source: Buffer, offset: Expr) -> None:
        """Bind `buffer` to the memory of `source`, starting at `offset`."""
        self.emit_statement(ir.Bind, buffer, source, offset)
        self.buffers.bind_targets[buffer] = len(self.buffers.allocated)
        self.buffers.bind_sources.add(source)

    def emit_check(
        self,
        condition: Expr,
        error: type[BaseException],
        message: str,
        *values: Expr,
        reruns: bool = False,
        kind: ir.CheckKind | None = None,
    ) -> None:
        """Emit a check that raises `error` unless `condition` holds. A guard replaces the check where possible.

        `kind` defaults to the kind of check for which Python and NumPy raise `error`.
        """
        unproven = [conjunct for conjunct in split_conjuncts(condition) if not self.facts.try_assume(conjunct)]
        if not unproven:
            return
        for conjunct in unproven:
            self.facts.guard_check_failure(conjunct)
        if FALSE in unproven or self.facts.decide_condition(logical_not(logical_and(*unproven))):
            unproven = [FALSE]
        self.emit_statement(
            ir.Check,
            logical_and(*unproven),
            get_error_name(error),
            message,
            values,
            kind=kind or _CHECK_KINDS.get(error, ir.CheckKind.OTHER),
            reruns_in_interpreter=reruns,
        )
        if unproven == [FALSE]:
            raise UnreachableCode
        self.facts.add_condition(logical_and(*unproven))

    def emit_raise(self, error: type[BaseException], message: str, *values: Expr) -> NoReturn:
        """Emit an unconditional raise of `error`, with `values` formatted into `message`, and end the current path."""
        kind = _CHECK_KINDS.get(error, ir.CheckKind.OTHER)
        self.emit_statement(ir.Check, FALSE, get_error_name(error), message, values, kind=kind)
        raise UnreachableCode

    def emit_raise_from_factory(self, factory: Callable[[str], BaseException], message: str) -> NoReturn:
        """Emit a raise of `factory(message)`, for an exception class whose constructor does not accept a message."""
        self.emit_statement(ir.Check, FALSE, f"{factory.__module__}:{factory.__qualname__}", message, ())
        raise UnreachableCode

    def build_min(self, a: Expr, b: Expr) -> Expr:
        """Return `min(a, b)` for `INT` operands. `a` is the likely result."""
        return self._build_extremum(self.facts.decide_condition(le(a, b)), "min", a, b)

    def build_max(self, a: Expr, b: Expr) -> Expr:
        """Return `max(a, b)` for `INT` operands. `a` is the likely result."""
        return self._build_extremum(self.facts.decide_condition(le(b, a)), "max", a, b)

    def _build_extremum(self, selects_first: bool | None, name: str, a: Expr, b: Expr) -> Expr:
        if selects_first is not None:
            return a if selects_first else b
        if self.facts.can_prove(le(b, a) if name == "min" else le(a, b)):
            return b
        return self.capture_value(fold_op(name, a, b))

    def specialize_value(self, value: Expr) -> None:
        """Restart lowering with the arguments and loop variables in `value` as constants, if all of them allow it."""
        free_variables = get_leaves(self.facts.inline_definitions(value))
        if free_variables and all(
            leaf in self.loops.unrollable or self._can_specialize(leaf) for leaf in free_variables
        ):
            for leaf in free_variables:
                if leaf in self.loops.unrollable:
                    self.decisions.unrolled_loops.add(self.loops.unrollable[leaf])
                else:
                    self.decisions.substitutions[leaf] = const(self.facts.evaluate_hint(leaf))
            raise RestartLowering

    def _can_specialize(self, leaf: Expr) -> bool:
        return leaf in self.facts.hints and leaf.type == INT and leaf not in self.decisions.substitutions

    def resolve_constant(self, value: Expr, description: str) -> int:
        """Return `value` as a compile-time integer, by specialization or a guard. `description` names it in errors."""
        if isinstance(value, Const):
            return int(value.value)
        self.specialize_value(value)
        if (hint := self.facts.evaluate_hint(value)) is not None:
            self.facts.add_guard(ir.op("eq", self.facts.inline_definitions(value), hint))
            return int(hint)
        raise LoweringError(f"{description} that is computed at run time", "make it a constant or an argument")

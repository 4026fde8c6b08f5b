"""The context that the lowering functions share: the emitted statements and the static values of variables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from pycparser import c_ast

from polyopt.analysis.loop_scope import LoopScope
from polyopt.analysis.symbolic_bounds import SymbolicBounds
from polyopt.errors import Location
from polyopt.frontend.c.arithmetic import Number, convert_number, wrap_expression
from polyopt.frontend.c.name_resolution import NameResolver
from polyopt.frontend.c.parse import ast_queries
from polyopt.frontend.c.parse.preprocess import PreprocessedFile
from polyopt.frontend.c.symbols import (
    Address,
    Aggregate,
    ConditionalPointer,
    LocalStruct,
    Lvalue,
    MemoryLvalue,
    Reference,
    Value,
    Variable,
    select_value,
)
from polyopt.frontend.c.types import Scalar
from polyopt.ir import INT, TRUE, U64, Assign, Const, Expr, Function, Load, Stmt, Var, all_of, cast, const, op
from polyopt.ir.builder import fold_constants
from polyopt.ir.traversal import collect_nodes, substitute_expr

StaticValues = dict[Variable, Value | None]


@dataclass
class JumpContext:
    """The targets of `break`, `continue` and `return` in the current statement."""

    in_loop: bool = False
    in_helper: bool = False
    result: Variable | LocalStruct | None = None
    """The variable that receives the return value of the function being inlined."""


@dataclass(frozen=True)
class Dispatch:
    """The recursive calls that go against the import order of the lowering modules.

    That order is lvalues, operators, expressions, declarations, statements, calls and loops.
    """

    evaluate_constant: Callable[[Context, c_ast.Node], Number | None]
    evaluate_at_entry: Callable[[Context, c_ast.Node], Number | None]
    lower_compound_literal: Callable[[Context, c_ast.CompoundLiteral], Lvalue]
    lower_call: Callable[[Context, c_ast.FuncCall], Value | None]
    lower_loop: Callable[[Context, c_ast.Node], None]


class Context:
    """The state of the translation of one region.

    An expression is *static* if it depends only on the region's inputs and loop counters, so that no assignment can
    change its value.
    """

    def __init__(self, file: PreprocessedFile, site: ast_queries.RegionSite, dispatch: Dispatch) -> None:
        self.dispatch = dispatch
        self.resolver = NameResolver(
            file, site, partial(dispatch.evaluate_constant, self), partial(dispatch.evaluate_at_entry, self)
        )
        self.create_error = self.resolver.create_error
        self.target = self.resolver.target
        self.interface = self.resolver.interface
        self.block: list[Stmt] = []
        self.location = Location()
        self.scope = LoopScope()
        self.guards: list[Expr] = []
        self.static_values: StaticValues = {}
        """The static value of each assigned variable, or None if its value is not static."""
        self.loop_counters: set[Var] = set()
        self.ranges = SymbolicBounds(self.is_invariant, self.interface.likely_values)
        self.jump_context = JumpContext()
        self.inline_stack: list[str] = []
        """The names of the functions being inlined, outermost first."""
        self.callees: dict[str, Function] = {}
        """The functions of the region's module, by name."""
        self.array_extents: dict[str, c_ast.Node | None] = {}
        """The declared extent of each subscripted external array, keyed by the C expression of its first instance."""
        self.member_variables: dict[str, Variable] = {}
        """The variable for each loop-invariant scalar member, keyed by its C expression."""
        self.declared_variables: dict[c_ast.Decl, Variable | LocalStruct] = {}
        """A declaration that is lowered once per arm of a branch maps to the same variable in both arms."""
        targets = (
            ast_queries.get_assignment_target(write) for write, _ in self.resolver.iter_assignments(*site.statements)
        )
        self.assigned_members: set[str] = {
            target.field.name for target in targets if isinstance(target, c_ast.StructRef)
        }

    def is_invariant(self, value: Expr) -> bool:
        """Return whether `value` depends only on the region's integer inputs."""
        return all(node in self.interface.arguments for node in collect_nodes(value) if isinstance(node, Var | Load))

    def is_static(self, value: Expr | None) -> bool:
        """Return whether `value` depends only on the region's integer inputs and loop counters."""
        leaves = (node for node in collect_nodes(value) if isinstance(node, Var | Load)) if value else ()
        return value is not None and all(
            node in self.interface.arguments or node in self.loop_counters for node in leaves
        )

    def emit_statement(self, stmt: Stmt) -> None:
        """Append `stmt` to the current block, with the current source location."""
        self.block.append(replace(stmt, location=self.location))

    @contextmanager
    def capture_block(self, scope: LoopScope | None = None) -> Iterator[list[Stmt]]:
        """Yield a new block that receives the emitted statements, with `scope` as the current scope if it is given."""
        saved = self.block, self.scope, self.location
        self.block, self.scope = [], scope or self.scope
        try:
            yield self.block
        finally:
            self.block, self.scope, self.location = saved

    def copy_to_temporary(self, value: Expr, name_hint: str = "t") -> Expr:
        """Return `value` if it is static, or else a temporary that holds a copy of it."""
        if self.is_static(value):
            return value
        var = Var(self.resolver.generate_name(name_hint), value.type)
        self.emit_statement(Assign(var, value))
        return var

    def snapshot_value(self, value: Value, name_hint: str = "t") -> Value:
        """Return a value equal to `value` that later assignments cannot change."""
        if isinstance(value, Aggregate):
            return Aggregate(
                {member: self.snapshot_value(member_value, member) for member, member_value in value.members.items()}
            )
        if isinstance(value, ConditionalPointer | Reference):
            return value
        if isinstance(value, Address):
            return Address(self.snapshot_subscripts(value.lvalue, name_hint))
        if self.is_static(value.expr):
            return value
        return wrap_expression(value.ctype, self.copy_to_temporary(value.expr, name_hint))

    def snapshot_subscripts(self, lvalue: MemoryLvalue, name_hint: str = "t") -> MemoryLvalue:
        """Return `lvalue` with subscripts that later assignments cannot change."""
        path = (self.copy_to_temporary(step, name_hint) if isinstance(step, Expr) else step for step in lvalue.path)
        return replace(lvalue, path=tuple(path))

    def try_assume(self, *conditions: Expr, scope: LoopScope | None = None) -> bool:
        """Return whether `conditions` hold in `scope` under an entry guard that is likely to pass, and record it."""
        guard = (
            self.ranges.synthesize_guard(all_of(*map(fold_constants, conditions)), scope or self.scope)
            if conditions
            else TRUE
        )
        if guard is not None:
            self.guards.append(guard)
        return guard is not None

    def to_exact_index(self, number: Number) -> Expr | None:
        """Return `number` as an `INT` expression, or None if its exact form cannot be assumed to hold here."""
        return number.index if number.index and self.try_assume(*number.exactness_conditions) else None

    def to_offset(self, number: Number) -> Expr:
        """Return `number` as a subscript. Addresses wrap modulo 2**64, so 64-bit wraparound needs no guard."""
        conditions = number.preconditions if number.ctype.type.bits == 64 else number.exactness_conditions
        if number.index and self.try_assume(*conditions):
            return number.index
        return cast(number.expr, INT)

    def to_loop_bound(self, number: Number) -> Expr:
        """Return `number` as a loop bound, saturated at 2**62, which no terminating loop reaches."""
        saturated = op("min", number.expr, 2**62) if number.expr.type == U64 else number.expr
        return self.to_exact_index(number) or fold_constants(cast(saturated, INT))

    def specialize_constant(self, number: Number) -> Number:
        """Return `number` as a guarded constant if it depends only on size macros.

        This makes steps and divisors affine.
        """
        if number.index is None or isinstance(number.index, Const):
            return number
        leaves = [node for node in collect_nodes(number.index) if isinstance(node, Var | Load)]
        likely_values = {
            var: const(self.interface.likely_values[var]) for var in self.interface.constants if var in leaves
        }
        value = substitute_expr(number.index, likely_values)
        if not isinstance(value, Const) or number.preconditions:
            return number
        self.interface.assumed_values |= {var: likely_values[var] for var in sorted(likely_values, key=repr)}
        return wrap_expression(number.ctype, const(value.value, number.ctype.type))

    def get_value(self, variable: Variable) -> Value | None:
        """Return the current value of `variable`, or None for a pointer whose target is unknown."""
        value = self.static_values.get(variable, variable.initial)
        if value is None and variable.var and isinstance(variable.ctype, Scalar):
            return wrap_expression(variable.ctype, variable.var)
        return value

    def assign_variable(self, variable: Variable, value: Value) -> None:
        """Assign `value` to `variable`, and record the value if it is static."""
        if not isinstance(value, Number):
            self.static_values[variable] = self.snapshot_value(value, variable.name) if variable.is_tracked else None
            return
        assert variable.var is not None and isinstance(variable.ctype, Scalar)
        value = convert_number(value, variable.ctype)
        self.emit_statement(Assign(variable.var, value.expr))
        is_static = self.is_static(value.index) and self.is_static(value.expr)
        self.static_values[variable] = value if is_static and variable.is_tracked else None

    def merge_branches(self, condition: Expr, then: StaticValues, otherwise: StaticValues) -> None:
        """Merge the static values `then` and `otherwise` at the join point of a branch on `condition`."""
        self.static_values = {}
        for variable in {**then, **otherwise}:
            then_value, else_value = (arm.get(variable, variable.initial) for arm in (then, otherwise))
            subscripts = (
                step
                for side in (then_value, else_value)
                if isinstance(side, Address)
                for step in side.lvalue.subscripts
            )
            is_mergeable = then_value == else_value or (
                self.is_static(condition) and all(map(self.is_static, subscripts))
            )
            self.static_values[variable] = select_value(condition, then_value, else_value) if is_mergeable else None

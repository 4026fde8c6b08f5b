"""Build a scop from a sequence of IR statements."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby

import islpy as isl

from polyopt.analysis.isl_conversion import SET, IslParameters, IterationSpace, NotAffineError
from polyopt.analysis.liveness import compute_live_after, compute_live_after_body
from polyopt.ir import (
    ZERO,
    Alloc,
    Block,
    Buffer,
    Declare,
    Expr,
    For,
    Function,
    If,
    Load,
    MathMode,
    Stmt,
    Var,
    make_buffer,
    op,
)
from polyopt.ir.effects import get_effects, is_scalar_invariant
from polyopt.ir.names import NameGenerator, get_base_name
from polyopt.ir.traversal import (
    collect_loop_variables,
    has_loop_break,
    walk_statements,
)
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleNode, ScheduleTree, get_leaves
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.transforms.redirect_accesses import redirect_accesses


def construct_scop(
    block: Block,
    *,
    live: frozenset[Var],
    temporaries: Iterable[Buffer],
    assumptions: Iterable[Expr],
    name_generator: NameGenerator,
    statement_names: Iterator[str],
    function: Function,
) -> Scop:
    """Build the scop of `block`, taking names from `statement_names`.

    The scalars in `live` are read after `block`, and `assumptions` hold before it.
    """
    written = get_effects(*block).writes

    builder = _ScopBuilder(
        IslParameters(lambda value: is_scalar_invariant(value, written)),
        name_generator,
        statement_names,
        function.math,
        dict.fromkeys(temporaries, 0),
    )
    root_space = IterationSpace(builder.parameters)
    tree = builder.build_block(block, _Scope(root_space, root_space.universe, {}), live)
    context = _build_context(root_space, assumptions, builder.statements.values())
    restricted = {name: replace(s, domain=s.domain.intersect_params(context)) for name, s in builder.statements.items()}
    used_names = frozenset(name_generator.used_names)
    scop = Scop(
        restricted,
        tree,
        tree,
        builder.parameters,
        context,
        builder.temporaries,
        used_names,
        function.math,
        function.hints,
    )
    return scop.remove_statements(name for name, statement in restricted.items() if statement.domain.is_empty())


def _build_context(root_space: IterationSpace, assumptions: Iterable[Expr], users: Iterable[ScopStatement]) -> isl.Set:
    """Return the convex `assumptions` about the parameters of `users`. Others would only slow down isl."""
    used = {
        name for statement in users for access in statement.accesses for name in _get_parameter_names(access.relation)
    }
    context = root_space.universe.params()
    for assumption in assumptions:
        with suppress(NotAffineError):
            assumed_set = root_space.to_set(assumption).params()
            if assumed_set.n_basic_set() == 1 and used.issuperset(_get_parameter_names(assumed_set)):
                context &= assumed_set
    constraints = (
        constraint for piece in context.remove_divs().get_basic_sets() for constraint in piece.get_constraints()
    )
    small = (
        isl.Set.from_basic_set(isl.BasicSet.from_constraint(constraint))
        for constraint in constraints
        if _has_small_constant(constraint)
    )
    return reduce(isl.Set.intersect, small, root_space.universe.params()).remove_redundancies()


def _has_small_constant(constraint: isl.Constraint) -> bool:
    """Return False for the limits of integer types, which decide nothing in a scop but would appear in loop bounds."""
    return bool(abs(constraint.get_constant_val().to_python()) < 1 << 20)


def _get_parameter_names(points: isl.Set | isl.Map) -> Iterable[str]:
    return points.get_var_dict(isl.dim_type.param)


def expand_array(array: Var | Buffer, expanded_rank: int, name_generator: NameGenerator) -> Buffer:
    """Return a temporary like `array` with `expanded_rank` more leading axes, which code generation sizes."""
    if isinstance(array, Var):
        return make_buffer(name_generator(array.name), array.type, (ZERO,) * expanded_rank)
    outer_strides = (array.size,) * expanded_rank
    return Buffer(
        name_generator(array.name),
        array.type,
        (*(ZERO,) * expanded_rank, *array.shape),
        (*outer_strides, *array.strides),
    )


def _find_local_scalars(block: Block, live: frozenset[Var]) -> list[Var]:
    """Return the scalars that `block` writes and that are neither live-in nor in `live`."""
    block_effects = get_effects(*block)
    names = block_effects.writes - block_effects.upward_exposed - live - collect_loop_variables(block)
    return sorted((name for name in names if isinstance(name, Var)), key=lambda var: var.name)


@dataclass(frozen=True)
class _Scope:
    space: IterationSpace
    domain: isl.Set
    private: Mapping[Var | Buffer, Callable[[tuple[Expr, ...]], Load]]


class _ScopBuilder:
    def __init__(
        self,
        parameters: IslParameters,
        name_generator: NameGenerator,
        statement_names: Iterator[str],
        math: MathMode,
        temporaries: dict[Buffer, int],
    ) -> None:
        self.parameters = parameters
        self.name_generator = name_generator
        self.statement_names = statement_names
        self.math = math
        self.temporaries = temporaries
        self.statements: dict[str, ScopStatement] = {}

    def build_block(self, block: Block, scope: _Scope, live: frozenset[Var]) -> ScheduleTree:
        """Create the statements of `block`, whose live-out scalars are `live`, and return their schedule tree."""
        if self._has_dynamic_array(block, scope):
            return (self._add_statement(block, scope, live),)
        live_sets = compute_live_after(block, live)
        tree: list[ScheduleNode] = []
        structural_flags = [self._is_structural(stmt, scope) for stmt in block]
        for structural, group in groupby(range(len(block)), structural_flags.__getitem__):
            positions = list(group)
            if not structural:
                tree += self._group_statements(tuple(block[k] for k in positions), scope, live_sets[positions[-1]])
                continue
            for k in positions:
                stmt = block[k]
                if isinstance(stmt, Alloc):
                    scope = self._privatize_arrays(scope, [stmt.buffer])
                elif isinstance(stmt, For):
                    tree += self._build_loop(stmt, scope, live_sets[k])
                elif isinstance(stmt, If):
                    for test, branch in (stmt.condition, stmt.then), (op("not", stmt.condition), stmt.otherwise):
                        domain = (scope.domain & scope.space.to_set(test)).coalesce()
                        tree += self.build_block(branch, replace(scope, domain=domain), live_sets[k])
        return tuple(tree)

    def _has_dynamic_array(self, block: Block, scope: _Scope) -> bool:
        """Return whether `block` allocates an array of non-affine size.

        The allocation must then be in one statement with the code that computes the size.
        """
        for stmt in block:
            if sizes := get_effects(*(inner for inner in walk_statements([stmt]) if isinstance(inner, Alloc))).reads:
                other_effects = get_effects(*(other for other in block if other is not stmt))
                other_writes = other_effects.writes - collect_loop_variables(block)
                if sizes & other_writes or (isinstance(stmt, Alloc) and not self._is_structural(stmt, scope)):
                    return True
        return False

    @staticmethod
    def _is_structural(stmt: Stmt, scope: _Scope) -> bool:
        """Return whether `stmt` is a loop, branch or allocation that the polyhedral model represents exactly."""
        match stmt:
            case For(_, start, stop, body):
                return scope.space.is_affine_condition(op("lt", start, stop)) and not has_loop_break(body)
            case If(condition):
                return scope.space.is_affine_condition(condition)
            case Alloc(array):
                return all(scope.space.is_affine_condition(op("le", 0, size)) for size in array.shape)
        return False

    def _privatize_arrays(self, scope: _Scope, arrays: Iterable[Var | Buffer]) -> _Scope:
        iterators = scope.space.iterators

        def create_accessor(array: Var | Buffer) -> Callable[[tuple[Expr, ...]], Load]:
            expanded = expand_array(array, len(iterators), self.name_generator)
            self.temporaries[expanded] = len(iterators)
            return lambda index: expanded[(*iterators, *index)]

        return replace(scope, private={**scope.private, **{array: create_accessor(array) for array in arrays}})

    def _build_loop(self, loop: For, scope: _Scope, live: frozenset[Var]) -> ScheduleTree:
        space = IterationSpace(self.parameters, (*scope.space.iterators, loop.var))
        inner = _Scope(space, (scope.domain.add_dims(SET, 1) & space.to_loop_domain(loop)).coalesce(), scope.private)
        inner = self._privatize_arrays(inner, _find_local_scalars(loop.body, live))
        tree = self.build_block(loop.body, inner, compute_live_after_body(loop, live))
        value = loop.var if loop.step > 0 else -loop.var
        return (
            (ScheduleLoop(get_base_name(loop.var.name), dict.fromkeys(get_leaves(tree), value), tree),) if tree else ()
        )

    def _group_statements(self, block: Block, scope: _Scope, live: frozenset[Var]) -> Iterator[str]:
        """Create one statement per assignment, but group the writer and readers of a scalar local to `block`."""
        start = 0
        for end, live_out in enumerate(compute_live_after(block, live), 1):
            if (live_out - live).isdisjoint(get_effects(*block[start:end]).writes):
                yield self._add_statement(block[start:end], scope, live_out)
                start = end

    def _add_statement(self, body: Block, scope: _Scope, live: frozenset[Var]) -> str:
        local_scalars = _find_local_scalars(body, live)
        body = redirect_accesses(
            body, {array: accessor for array, accessor in scope.private.items() if array not in local_scalars}
        )
        name = next(self.statement_names)
        self.statements[name] = ScopStatement(
            name, scope.space, scope.domain, (*map(Declare, local_scalars), *body), self.math
        )
        return name

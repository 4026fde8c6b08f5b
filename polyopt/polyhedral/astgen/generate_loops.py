"""Generate IR loops from the schedule tree of a scop.

Each `ScheduleLoop` becomes one `For`, so annotations and private storage keep the meaning that the legality check
assumed. The induction variable becomes an isl parameter, and its range covers all statements of the loop. A statement
that does not run in every iteration gets a guard. The loops of a nest with contraction roles become the body of a
`Contraction`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import islpy as isl

from polyopt.analysis.isl_conversion import IterationSpace, NotAffineError, make_range_condition
from polyopt.ir import (
    INT,
    TRUE,
    Alloc,
    Assign,
    Block,
    Buffer,
    Const,
    Declare,
    Expr,
    For,
    Function,
    If,
    Likelihood,
    Load,
    LoopKind,
    Op,
    Stmt,
    Var,
    all_of,
    const,
    make_buffer,
    op,
)
from polyopt.ir.effects import Symbol, get_effects
from polyopt.ir.names import NameGenerator
from polyopt.ir.remarks import Remark, collect_remarks, emit_remarks
from polyopt.ir.traversal import (
    collect_nodes,
    collect_stores,
    collect_variables,
    map_statements,
    substitute_block,
)
from polyopt.polyhedral.astgen.build_contraction import GeneratedNest, build_contraction
from polyopt.polyhedral.astgen.if_convert import if_convert_arg_reductions
from polyopt.polyhedral.astgen.loop_bounds import align_start, compute_bounds, compute_stride
from polyopt.polyhedral.astgen.loop_verifier import make_marker, verify_loops
from polyopt.polyhedral.astgen.storage_folding import (
    LoopNestState,
    StorageMapping,
    compute_storage_mapping,
    find_allocation_scope,
)
from polyopt.polyhedral.astgen.unroll_and_jam import unroll_and_jam
from polyopt.polyhedral.dependences import Dependence, filter_by_statements, filter_not_carried
from polyopt.polyhedral.detect_scops import ScopFunction, ScopRef
from polyopt.polyhedral.legality import (
    collect_array_accesses,
    find_carried_reductions,
    find_jam_violation,
    require_each_instance_once,
)
from polyopt.polyhedral.schedule_tree import ScheduleLoop, ScheduleNode, ScheduleTree, get_leaves, iter_loops
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.support.compile_lock import is_env_flag_set, summarize_internal_error
from polyopt.target import tuning
from polyopt.transforms.clone import clone_block
from polyopt.transforms.redirect_accesses import redirect_accesses

LoweringHook = Callable[[Block, bool], Block]
"""Rewrites a generated block. The second argument is whether the block runs inside a threaded loop."""
InstrumentationHook = Callable[[Block, ScheduleNode], Block]
"""Rewrites a generated block. The second argument is the schedule node that the block implements."""


def keep_block(block: Block, _: object) -> Block:
    """Return `block` unchanged. This is the default hook."""
    return block


def generate_function_loops(
    scop_function: ScopFunction,
    name_generator: NameGenerator | None = None,
    *,
    lower_opaque: LoweringHook = keep_block,
    instrument: InstrumentationHook = keep_block,
) -> Function:
    """Replace each scop of `scop_function` with annotated loops, and emit the remarks that the scop has accumulated.

    `lower_opaque` rewrites the body of each statement that contains loops, and `instrument` the code of every node.
    """
    names = name_generator or NameGenerator(scop_function.used_names)

    def expand_scop(stmt: Stmt) -> Block:
        if not isinstance(stmt, ScopRef):
            return (stmt,)
        scop = scop_function.scops[stmt.scop_index]
        emit_remarks(*scop.remarks)
        return _generate_scop_loops(scop, names, lower_opaque, instrument)

    return replace(scop_function.function, body=map_statements(scop_function.function.body, expand_scop))


def _generate_scop_loops(
    scop: Scop,
    name_generator: NameGenerator,
    lower_opaque: LoweringHook,
    instrument: InstrumentationHook,
) -> Block:
    require_each_instance_once(scop)
    used_names = frozenset(name_generator.used_names)
    generator = _LoopGenerator(scop, name_generator, lower_opaque, instrument)
    scalar_buffers = {var: make_buffer(name_generator(var.name), var.type, ()) for var in _find_shared_scalars(scop)}
    generator.storage_mappings |= {var: StorageMapping(scalar_buffer) for var, scalar_buffer in scalar_buffers.items()}
    body = generator.generate_tree()
    if is_env_flag_set("POLYOPT_DEBUG"):
        marker_generator = _MarkerGenerator(scop, NameGenerator(used_names), keep_block, keep_block)
        with collect_remarks():
            verify_loops(scop, marker_generator.generate_tree())
    prologue = [
        stmt
        for var, scalar_buffer in scalar_buffers.items()
        for stmt in (Alloc(scalar_buffer), Assign(scalar_buffer[()], var))
    ]
    return (*prologue, *body, *(Assign(var, scalar_buffer[()]) for var, scalar_buffer in scalar_buffers.items()))


def _find_shared_scalars(scop: Scop) -> list[Var]:
    """Return the scalars that a threaded or vector loop writes other than by a reduction.

    They must be moved to memory, because iterations share no registers.
    """
    concurrent_loops = [loop for loop in iter_loops(scop.tree) if loop.is_threaded or loop.kind is LoopKind.VECTOR]
    return [
        var
        for var in scop.users
        if isinstance(var, Var)
        and any(
            a.writes and not a.operator for loop in concurrent_loops for a in collect_array_accesses(scop, loop, var)
        )
    ]


class _LoopGenerator:
    def __init__(
        self,
        scop: Scop,
        name_generator: NameGenerator,
        lower_opaque: LoweringHook,
        instrument: InstrumentationHook,
    ) -> None:
        self.instrument = instrument
        self.scop, self.name_generator, self.lower_opaque = scop, name_generator, lower_opaque
        self.nest: GeneratedNest | None = None
        """The record of the contraction whose loops are being generated."""
        self.root_space = IterationSpace(scop.parameters)
        self.storage_mappings: dict[Symbol, StorageMapping] = {}
        self.induction_variables: set[Var] = set()
        self.temporaries_by_loop: dict[ScheduleLoop | None, list[tuple[Buffer, ScheduleLoop | None]]] = {}
        for array in scop.temporaries:
            enclosing, carrying_loop = find_allocation_scope(scop, array)
            self.temporaries_by_loop.setdefault(enclosing[-1] if enclosing else None, []).append((array, carrying_loop))

    def generate_tree(self) -> Block:
        """Generate the whole schedule tree of the scop."""
        scop = self.scop
        domains = {name: statement.domain for name, statement in scop.statements.items()}
        initial_state = LoopNestState(domains, dict.fromkeys(scop.statements, {}), scop.context)
        return self.generate_block(scop.tree, None, initial_state, scop.dependences, False)

    def generate_block(
        self,
        tree: ScheduleTree,
        parent_loop: ScheduleLoop | None,
        state: LoopNestState,
        dependences: list[Dependence],
        in_parallel_loop: bool,
    ) -> Block:
        """Generate the nodes of `tree`, the body of `parent_loop`, and merge adjacent statements with equal guards.

        Each temporary that `parent_loop` owns is allocated before its first use.
        """
        result: list[Stmt] = []
        for node in tree:
            statement_names = get_leaves([node])
            for array, carrying_loop in self.temporaries_by_loop.get(parent_loop, ()):
                users = self.scop.users[array]
                if array not in self.storage_mappings and any(user.name in statement_names for user in users):
                    self.storage_mappings[array] = mapping = compute_storage_mapping(
                        self.scop, array, state, carrying_loop, self.name_generator
                    )
                    result.append(replace(mapping.declaration, location=users[0].location))
                    result += _define_unwritten_scalar(mapping, array, users)
                    if self.nest:
                        self.nest.declarations.append(mapping.declaration)
                    if len(array.shape) > self.scop.temporaries[array] or mapping.axes:
                        emit_remarks(Remark(users[0].location, "storage", str(mapping)))
            if isinstance(node, ScheduleLoop):
                generate = self._generate_contraction if node.contraction else self._generate_loop
                generated = generate(node, state, filter_by_statements(dependences, statement_names), in_parallel_loop)
            else:
                generated = self._generate_statement(self.scop.statements[node], state, in_parallel_loop)
            for stmt in self.instrument(generated, node):
                last_index = max((k for k, s in enumerate(result) if not isinstance(s, Declare | Alloc)), default=None)
                last = None if last_index is None else result[last_index]
                if isinstance(stmt, If) and isinstance(last, If) and self._has_same_guard(last, stmt):
                    result.pop(last_index or 0)
                    result.append(replace(last, then=(*last.then, *stmt.then)))
                else:
                    result.append(stmt)
        return tuple(result)

    def _has_same_guard(self, first: If, second: If) -> bool:
        has_no_else = not first.otherwise and not second.otherwise
        return (
            has_no_else and first.condition is second.condition and self.scop.parameters.is_invariant(first.condition)
        )

    def _generate_contraction(
        self, loop: ScheduleLoop, state: LoopNestState, dependences: list[Dependence], in_parallel_loop: bool
    ) -> Block:
        """Generate the nest of `loop`, which has contraction roles, as a `Contraction` inside its invariant guards."""
        self.nest = nest = GeneratedNest.from_loop(loop)
        loops = self._generate_loop(loop, state, dependences, in_parallel_loop)
        self.nest = None
        if nest.parts.update not in nest.bodies:
            return loops
        try:
            return self._wrap_in_contraction(nest, loops, state.context)
        except (AssertionError, NotAffineError) as error:
            text = f"internal error: {loop.name} is not packed ({summarize_internal_error(error)})"
            emit_remarks(Remark(loops[-1].location, "illegal", text))
            return loops

    def _wrap_in_contraction(self, nest: GeneratedNest, loops: Block, context: isl.Set) -> Block:
        match loops:
            case (If(condition, inner, ()) as guard,):
                inner_context = self._extend_context(context, condition)
                return (replace(guard, then=self._wrap_in_contraction(nest, inner, inner_context)),)
        return (build_contraction(self.scop, nest, loops, context),)

    def _generate_loop(
        self, loop: ScheduleLoop, state: LoopNestState, dependences: list[Dependence], in_parallel_loop: bool
    ) -> Block:
        scop, var = self.scop, Var(self.name_generator(loop.name), INT)
        members = [scop.statements[name] for name in loop.statements]
        sign = -1 if not self.nest and all(s.is_decreasing(loop.schedule[s.name]) for s in members) else 1
        domains = {
            s.name: state.domains[s.name] & s.space.to_set(op("eq", loop.schedule[s.name], var * sign)) for s in members
        }
        ranges = [values for domain in domains.values() if not (values := domain.params()).is_empty()]
        if not ranges:
            return ()
        loop_bounds = compute_bounds(var, ranges, state.context, scop.parameters)
        step, residue = compute_stride(var, ranges, scop.parameters)
        constant_range = loop_bounds.find_constant_range()
        first, stop = (
            (loop_bounds.minimum, loop_bounds.exclusive_upper)
            if sign > 0
            else (loop_bounds.maximum, loop_bounds.minimum - 1)
        )
        first = align_start(first, step * sign, residue, state.context, self.root_space)
        single_value = constant_range[0] if constant_range and constant_range[1] == 1 else None
        if self.nest:
            single_value = self.nest.record_loop(loop, var, single_value)
        in_bounds = op("eq", var, single_value) if single_value else make_range_condition(var, first, stop, step * sign)
        iterator_values = {
            s.name: s.solve_for_iterator(loop.schedule[s.name] - var * sign, state.iterator_values[s.name])
            for s in members
        }
        inner_state = LoopNestState(domains, iterator_values, self._extend_context(state.context, in_bounds))
        inner_dependences = dependences if loop.jam > 1 else filter_not_carried(dependences, loop.schedule)
        body = self.generate_block(
            loop.body, loop, inner_state, inner_dependences, in_parallel_loop or loop.is_threaded
        )
        generated = substitute_block(body, {var: single_value}) if single_value else ()
        if body and not single_value:
            self.induction_variables.add(var)
            generated = self._finalize_loop(
                loop, For(var, first, stop, body, step * sign, location=members[-1].location), dependences
            )
        return generated

    def _extend_context(self, context: isl.Set, condition: Expr) -> isl.Set:
        """Intersect `context` with `condition`.

        Conjuncts with many piecewise operations are omitted, because their piece counts multiply.
        """
        simple_conjuncts = (
            conjunct
            for conjunct in _split_conjunction(condition)
            if _count_piecewise_ops(conjunct) <= tuning.MAX_CONTEXT_PIECEWISE_OPERATIONS
        )
        return (context & self.root_space.to_set(all_of(*simple_conjuncts)).params()).coalesce()

    def _finalize_loop(self, loop: ScheduleLoop, for_stmt: For, dependences: list[Dependence]) -> Block:
        """Hoist invariant guards out of `for_stmt`, and apply the kind and the unroll-and-jam factor of `loop`."""
        guard, (*declarations, last) = TRUE, for_stmt.body
        body = for_stmt.body
        if (
            isinstance(last, If)
            and not last.otherwise
            and last.likelihood is Likelihood.UNKNOWN
            and all(isinstance(s, Declare | Alloc) for s in declarations)
        ):
            conditions = list(_split_conjunction(last.condition))
            invariant = [
                c
                for c in conditions
                if self.scop.parameters.is_invariant(c) and for_stmt.var not in collect_variables(c)
            ]
            guarded_body = _wrap_in_guard(all_of(*(c for c in conditions if c not in invariant)), last.then)
            guard, body = all_of(*invariant), (*declarations, *guarded_body)
        generated = self._apply_loop_kind(loop, replace(for_stmt, body=body), dependences)
        if loop.jam > 1 and isinstance(generated[0], For) and self._may_jam(loop, for_stmt.step, dependences):
            generated = unroll_and_jam(generated[0], loop.jam, self.induction_variables, self.name_generator)
        return _wrap_in_guard(guard, generated)

    def _may_jam(self, loop: ScheduleLoop, step: int, dependences: list[Dependence]) -> bool:
        """Return whether unroll-and-jam of `loop` is legal at `step`.

        The legality check assumes a unit step. With a larger one, a jammed group spans longer dependence distances.
        """
        return abs(step) == 1 or not find_jam_violation(self.scop, loop, dependences, step)

    def _apply_loop_kind(self, loop: ScheduleLoop, for_stmt: For, dependences: list[Dependence]) -> Block:
        """Copy the kind of `loop` to `for_stmt`, and record its reductions or, if it is serial, hoist allocations."""
        if not (loop.is_threaded or loop.kind is LoopKind.VECTOR):
            hoisted = [
                s for s in for_stmt.body if isinstance(s, Alloc) and _is_reusable(s.buffer, for_stmt) and loop.jam == 1
            ]
            return (
                *hoisted,
                replace(for_stmt, kind=loop.kind, body=tuple(stmt for stmt in for_stmt.body if stmt not in hoisted)),
            )
        accumulators = (
            self.storage_mappings[array].array if array in self.storage_mappings else array
            for array in find_carried_reductions(loop, dependences)
        )
        return (replace(for_stmt, kind=loop.kind, reduces=frozenset(accumulators)),)

    def _generate_statement(self, statement: ScopStatement, state: LoopNestState, in_parallel_loop: bool) -> Block:
        domain, parameters = state.domains[statement.name], self.scop.parameters
        guard_set = domain.params().gist_params(state.context)
        if guard_set.is_empty():
            return ()
        iterator_values = dict(state.iterator_values[statement.name])
        for position, var in enumerate(statement.iterators):
            if var not in iterator_values:
                iterator_values[var] = parameters.to_expr(
                    domain.lexmin_pw_multi_aff().get_pw_aff(position).gist_params(state.context)
                )
        body = self._instantiate_body(statement, iterator_values, in_parallel_loop)
        if self.nest:
            self.nest.bodies[statement.name], self.nest.domains[statement.name] = body, domain.params()
        return _wrap_in_guard(TRUE if guard_set.plain_is_universe() else parameters.to_condition(guard_set), body)

    def _find_expanded_scalars(self, statement: ScopStatement) -> set[Load]:
        """Return the array elements that hold the privatized scalars which `statement` writes."""
        elements = (
            self.storage_mappings[store.buffer](store.index)
            for store in collect_stores(statement.body)
            if self.scop.temporaries.get(store.buffer) == len(store.index) and store.buffer in self.storage_mappings
        )
        return {element for element in elements if isinstance(element, Load)}

    def _instantiate_body(
        self, statement: ScopStatement, iterator_values: Mapping[Var, Expr], in_parallel_loop: bool
    ) -> Block:
        body = redirect_accesses(statement.body, self.storage_mappings)
        if statement.assignment is None:
            body = if_convert_arg_reductions(body, self._find_expanded_scalars(statement))
        body = substitute_block(body, iterator_values)
        if statement.assignment is None:
            body = clone_block(body, self.name_generator, keep_loop_variables=True)
        return self.lower_opaque(body, in_parallel_loop) if statement.has_loops else body


class _MarkerGenerator(_LoopGenerator):
    """Generates the same loops for `verify_loops`, with a marker in place of each statement."""

    def _instantiate_body(
        self, statement: ScopStatement, iterator_values: Mapping[Var, Expr], in_parallel_loop: bool
    ) -> Block:
        return (make_marker(statement, [iterator_values[var] for var in statement.iterators]),)

    def _wrap_in_contraction(self, nest: GeneratedNest, loops: Block, context: isl.Set) -> Block:
        return loops


def _define_unwritten_scalar(mapping: StorageMapping, array: Buffer, users: Sequence[ScopStatement]) -> Block:
    """Return an initialization if `array` became a scalar that none of `users` writes, as an empty array does."""
    declaration = mapping.declaration
    if not isinstance(declaration, Declare) or any(array in get_effects(*user.body).writes for user in users):
        return ()
    return (Assign(declaration.var, const(0, declaration.var.type), location=users[0].location),)


def _wrap_in_guard(condition: Expr, body: Block) -> Block:
    return body if condition is TRUE or not body else (If(condition, body, location=body[0].location),)


def _count_piecewise_ops(value: Expr) -> int:
    return sum(1 for node in collect_nodes(value) if isinstance(node, Op) and node.name in ("min", "max", "select"))


def _split_conjunction(condition: Expr) -> Iterator[Expr]:
    """Yield the operands of nested `and` operations in `condition`.

    Unlike `split_conjuncts`, do not split a short-circuit `select`, whose first operand may guard a load.
    """
    if isinstance(condition, Op) and condition.name == "and":
        for part in condition.args:
            yield from _split_conjunction(part)
    else:
        yield condition


def _is_reusable(array: Buffer, loop: For) -> bool:
    """Return whether all iterations of `loop` should share one allocation of `array`.

    Constant-size arrays are on the stack, so they are not hoisted.
    """
    sizes = get_effects(Alloc(array)).reads
    return not all(isinstance(size, Const) for size in array.shape) and sizes.isdisjoint(get_effects(loop).writes)

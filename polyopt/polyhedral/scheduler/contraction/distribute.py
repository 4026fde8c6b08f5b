"""Distribute a contraction into its own nest, and annotate that nest for register tiling.

    for i:                            for i, j:               # annotated as a contraction
        for j: C[i, j] *= beta            C[i, j] *= beta
        for k, j:                         for k:
            C[i, j] += ...                    C[i, j] += ...

The initialization and the elementwise consumers are fused into the nest as its prologue and epilogue, so that the
accumulators stay in registers.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from polyopt.analysis.contraction import ContractionDims, is_loop_free, match_contraction_updates
from polyopt.ir import Assign, Const, Expr, Load, Var, op
from polyopt.ir.expr import to_terms
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import collect_variables, substitute_expr
from polyopt.polyhedral.contraction_roles import find_contraction_roles
from polyopt.polyhedral.dependences import Dependence, drop_reductions, filter_by_statements
from polyopt.polyhedral.legality import find_subtree_violation
from polyopt.polyhedral.schedule_tree import (
    ContractionRoles,
    ScheduleLoop,
    ScheduleTree,
    get_leaves,
    is_pinned,
    replace_node,
    restrict_tree,
)
from polyopt.polyhedral.scheduler.contraction.elimination_steps import find_reachable_statements
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement

_FreeLoopValues = Mapping[Var, Expr]
"""The value of each free iterator of a contraction, as an expression over the iterators of some statement."""


def is_polyhedron(domain: isl.Set) -> bool:
    """Return whether `domain` is one convex set without integer divisions."""
    pieces = domain.coalesce().get_basic_sets()
    return len(pieces) == 1 and not pieces[0].dim(isl.dim_type.div)


@dataclass(frozen=True)
class _ContractionNest:
    """A contraction, with the statements that run before and after each reduction."""

    update: ScopStatement
    dims: ContractionDims
    values: Mapping[str, _FreeLoopValues]
    prologue: tuple[str, ...] = ()
    epilogue: tuple[str, ...] = ()

    @property
    def free_iterators(self) -> list[Var]:
        return list(self.values[self.update.name])

    def build_loop(self) -> ScheduleLoop:
        """Return the nest, with the free loops outside the reduction loops."""
        body: ScheduleTree = (self.update.name,)
        for var in reversed([var for var in self.update.iterators if var in self.dims.reduction]):
            body = (ScheduleLoop(get_base_name(var.name), {self.update.name: var}, body),)
        body = (*self.prologue, *body, *self.epilogue)
        for var in reversed(self.free_iterators):
            body = (
                ScheduleLoop(
                    get_base_name(var.name), {name: values[var] for name, values in self.values.items()}, body
                ),
            )
        assert isinstance(body[0], ScheduleLoop)
        return body[0]


def isolate_contraction(scop: Scop, update: ScopStatement, loop: ScheduleLoop, dims: ContractionDims) -> Scop | None:
    """Distribute `update` out of `loop` and fuse its prologue and epilogue with it. Return None if that is illegal."""
    enclosing = scop.get_outer_loops(loop)
    siblings = enclosing[-1].body if enclosing else scop.tree
    dependences = scop.get_uncarried_dependences(*siblings)
    free = [var for var in update.iterators if var in (*dims.batch, *dims.rows, *dims.columns)]
    nest = _ContractionNest(update, dims, {update.name: {var: var for var in free}})
    if not (candidate := _extract_nest(scop, siblings, loop, nest, dependences)):
        return None
    candidates = [candidate]
    movable = [
        name for name in get_leaves(siblings) if not has_pinned_loop(scop.enclosing_loops[name][len(enclosing) :])
    ]
    position = movable.index(update.name)
    for name in (*movable[position + 1 :], *reversed(movable[:position])):
        is_consumer = movable.index(name) > position
        extended = _fuse_statement(scop, nest, scop.statements[name], enclosing, is_consumer)
        if extended and (candidate := _extract_nest(scop, siblings, loop, extended, dependences)):
            nest = extended
            candidates.append(candidate)
    for nest, before, new_loop, after in reversed(candidates):
        if roles := find_contraction_roles(scop, new_loop, enclosing, dependences):
            tree = (*before, replace(new_loop, contraction=roles), *after)
            if enclosing:
                tree = replace_node(scop.tree, enclosing[-1], (replace(enclosing[-1], body=tree),))
            return scop.replace_tree(tree).add_remark(update.name, "contraction", _describe_nest(nest))
    return None


def has_pinned_loop(path: Sequence[ScheduleLoop]) -> bool:
    """Return whether `path` has a pinned loop or a contraction."""
    return any(loop.pinned or loop.contraction for loop in path)


def _extract_nest(
    scop: Scop, siblings: ScheduleTree, loop: ScheduleLoop, nest: _ContractionNest, dependences: list[Dependence]
) -> tuple[_ContractionNest, ScheduleTree, ScheduleLoop, ScheduleTree] | None:
    """Return `nest`, the nodes of `siblings` that precede it, its loop, and the other nodes. Return None if illegal."""
    new_loop, members = nest.build_loop(), set(nest.values)
    for var in nest.free_iterators:
        values = {name: free_values[var] for name, free_values in nest.values.items()}
        if any(dep.find_carried(values) for dep in filter_by_statements(dependences, members)):
            return None
    position, predecessors = siblings.index(loop), set()
    for name in members:
        predecessors |= find_reachable_statements(drop_reductions(dependences), name, backward=True)
    first = {*get_leaves(siblings[:position]), *predecessors} - members
    pinned_groups = [set(get_leaves([node])) for node in siblings if is_pinned(node)]
    last = set(get_leaves(siblings)) - first - members
    if any(names & first and names & last for names in pinned_groups if names.isdisjoint(members)):
        return None
    before, after = restrict_tree(siblings, first), restrict_tree(siblings, last)
    tree = (*before, replace(new_loop, contraction=ContractionRoles()), *after)
    return None if find_subtree_violation(scop, tree, dependences) else (nest, before, new_loop, after)


def _fuse_statement(
    scop: Scop, nest: _ContractionNest, statement: ScopStatement, enclosing: Sequence[ScheduleLoop], is_consumer: bool
) -> _ContractionNest | None:
    """Return `nest` extended by `statement`, or None unless that has exactly one instance per result element."""
    if not is_loop_free(statement.body) or not (is_consumer or _is_initializer(statement, nest)):
        return None
    producers = [nest.update.name, *nest.epilogue] if is_consumer else [nest.update.name]
    for values in _match_producer_accesses(scop, nest, producers, statement):
        results = _map_to_results(statement, enclosing, values)
        if not results.is_injective() or not is_polyhedron(statement.domain):
            continue
        others = [_map_to_results(scop.statements[name], enclosing, nest.values[name]).range() for name in nest.values]
        if others[0].is_subset(results.range()) and all(results.range().is_equal(other) for other in others[1:]):
            extended = replace(nest, values={**nest.values, statement.name: values})
            if is_consumer:
                return replace(extended, epilogue=(*nest.epilogue, statement.name))
            return replace(extended, prologue=(statement.name, *nest.prologue))
    return None


def _is_initializer(statement: ScopStatement, nest: _ContractionNest) -> bool:
    """Return whether `statement` only initializes all accumulators of `nest`."""
    accumulators = [update.target for update in match_contraction_updates(nest.update.body)]
    stores = [stmt.target for stmt in statement.body if isinstance(stmt, Assign)]
    arrays = [[target.buffer for target in side if isinstance(target, Load)] for side in (accumulators, stores)]
    return (
        not nest.prologue
        and len(statement.body) == len(stores) == len(accumulators)
        and arrays[0] == arrays[1]
        and all(
            [index for index in a.children if isinstance(index, Const)]
            == [index for index in b.children if isinstance(index, Const)]
            for a, b in zip(accumulators, stores, strict=True)
        )
    )


def _match_producer_accesses(
    scop: Scop, nest: _ContractionNest, producers: Sequence[str], statement: ScopStatement
) -> Iterator[_FreeLoopValues]:
    """Yield the values of the free iterators at which one of `producers` writes the element `statement` accesses."""
    for producer in (scop.statements[name] for name in producers):
        for written in (access for access in producer.accesses if access.writes):
            for access in statement.arrays.get(written.array, ()):
                iterator_values: dict[Var, Expr] = {}
                for producer_subscript, subscript in zip(written.index, access.index, strict=True):
                    iterators = [var for var in collect_variables(producer_subscript) if var in producer.iterators]
                    if len(iterators) == 1 and abs(sign := to_terms(producer_subscript).get(iterators[0], 0)) == 1:
                        iterator_values[iterators[0]] = (subscript - (producer_subscript - iterators[0] * sign)) * sign
                free_values = nest.values[producer.name]
                if any(
                    var in producer.iterators and var not in iterator_values
                    for var in collect_variables(*free_values.values())
                ):
                    continue
                values = {var: substitute_expr(value, iterator_values) for var, value in free_values.items()}
                if all(statement.space.is_affine_condition(op("le", 0, value)) for value in values.values()):
                    yield values


def _map_to_results(statement: ScopStatement, enclosing: Sequence[ScheduleLoop], values: _FreeLoopValues) -> isl.Map:
    """Return the map from instances of `statement` to the schedule of the `enclosing` loops, followed by `values`."""
    axes = [*(loop.schedule[statement.name] for loop in enclosing), *values.values()]
    return statement.space.to_map(axes).intersect_domain(statement.domain)


def _describe_nest(nest: _ContractionNest) -> str:
    def format_names(iterators: Sequence[Var]) -> str:
        return ", ".join(get_base_name(var.name) for var in iterators)

    dims = nest.dims
    fused = [text for text, part in (("its initialization", nest.prologue), ("its epilogue", nest.epilogue)) if part]
    description = (
        f"rows {format_names(dims.rows)}; columns {format_names(dims.columns)}; "
        f"reduction over {format_names(dims.reduction)}"
    )
    return f"{description}; fused with {' and '.join(fused)}" if fused else description

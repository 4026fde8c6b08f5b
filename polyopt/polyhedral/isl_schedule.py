"""Convert schedules to and from isl objects, and run isl's scheduler, a variant of the Pluto algorithm."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import islpy as isl

from polyopt.analysis.isl_conversion import (
    IN,
    OUT,
    PARAM,
    SET,
    from_isl_ast,
    limit_isl_operations,
    list_maps,
    to_union_map,
)
from polyopt.errors import IllegalTransformError
from polyopt.ir import Const, Expr, LoopKind
from polyopt.ir.expr import make_linear_sum
from polyopt.ir.names import get_base_name
from polyopt.polyhedral.legality import build_schedule_map, is_injective_schedule
from polyopt.polyhedral.name_resolution import get_iterator_names, get_size_names, make_unique_name
from polyopt.polyhedral.schedule_tree import (
    ScheduleLoop,
    ScheduleNode,
    ScheduleTree,
    get_leaves,
    map_tree,
    restrict_tree,
)
from polyopt.polyhedral.scheduler.stride_model import get_innermost_iterator, get_tile_sizes
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.target import tuning


def _rename_parameters[Points: (isl.Set, isl.Map)](points: Points, get_new_name: Callable[[str], str]) -> Points:
    """Rename the parameters of `points` in two passes, since a new name may be the old name of another parameter."""
    old = list(points.get_var_dict(PARAM).items())
    for names in ([f"'{old_name}" for old_name, _ in old], [get_new_name(old_name) for old_name, _ in old]):
        for new, (_, (_, position)) in zip(names, old, strict=True):
            points = points.set_dim_name(PARAM, position, new)
    return points


@dataclass(frozen=True)
class IslNameMapping:
    """Translates the isl objects of `scop` between internal names and the names in the user's source."""

    scop: Scop

    @cached_property
    def _sizes(self) -> dict[str, Expr]:
        return {name: size for size, name in get_size_names(self.scop).items()}

    def to_user_names[Points: (isl.Set, isl.Map)](self, points: Points) -> Points:
        """Return `points` with the user's names for its parameters."""
        names, values = get_size_names(self.scop), self.scop.parameters.values
        return _rename_parameters(points, lambda name: names.get(values[name], name))

    def to_internal_names[Points: (isl.Set, isl.Map)](self, points: Points) -> Points:
        """Return `points` with internal parameter names. Raise `IllegalTransformError` for an unknown parameter."""
        points = points.drop_unused_params()
        if unknown := [name for name in points.get_var_dict(PARAM) if name not in self._sizes]:
            raise IllegalTransformError(f"no size {unknown[0]!r}; available sizes: {', '.join(self._sizes) or 'none'}")
        return _rename_parameters(points, lambda name: self.scop.parameters.get_name(self._sizes[name]))

    def export_instances(self, statement: ScopStatement, points: isl.Set) -> isl.Set:
        """Return `points`, a set of instances of `statement`, with the user's names."""
        for position, name in enumerate(get_iterator_names(statement).values()):
            points = points.set_dim_name(SET, position, name)
        return self.to_user_names(points.set_tuple_name(statement.name))

    def export_relation(self, statement: ScopStatement, relation: isl.Map, target: str | None = None) -> isl.Map:
        """Return `relation`, a map from instances of `statement`, with the user's names. `target` names its range."""
        for position, name in enumerate(get_iterator_names(statement).values()):
            relation = relation.set_dim_name(IN, position, name)
        relation = relation.set_tuple_name(IN, statement.name)
        return self.to_user_names(relation.set_tuple_name(OUT, target) if target else relation)

    def export_domain(self, names: Iterable[str]) -> isl.UnionSet:
        """Return the union of the domains of the statements `names`."""
        members = (self.scop.statements[name] for name in names)
        parts = (isl.UnionSet.from_set(self.export_instances(member, member.domain)) for member in members)
        return reduce(isl.UnionSet.union, parts, isl.UnionSet("{}"))

    def export_schedule(self, tree: ScheduleTree) -> isl.Schedule:
        """Convert `tree` to an isl schedule tree, in which perfectly nested loops form one band."""
        parts = list(map(self._export_node, tree))
        return reduce(isl.Schedule.sequence, parts) if parts else isl.Schedule.from_domain(self.export_domain(()))

    def _export_node(self, node: ScheduleNode) -> isl.Schedule:
        if isinstance(node, str):
            return isl.Schedule.from_domain(self.export_domain([node]))
        band = [node]
        while len(band[-1].body) == 1 and isinstance(inner := band[-1].body[0], ScheduleLoop):
            band.append(inner)
        members = (self.scop.statements[name] for name in node.statements)
        partial_schedule = isl.MultiUnionPwAff.from_union_map(
            to_union_map(self.export_relation(statement, build_schedule_map(statement, band)) for statement in members)
        )
        band_node = self.export_schedule(band[-1].body).insert_partial_schedule(partial_schedule).get_root().child(0)
        for position, loop in enumerate(band):
            band_node = band_node.band_member_set_coincident(position, loop.is_threaded or loop.kind is LoopKind.VECTOR)
        return band_node.get_schedule()


def parse_isl_schedule(text: str) -> isl.Schedule | isl.UnionMap:
    """Parse `text` as an isl schedule tree or union map."""
    try:
        return isl.Schedule(text) if "domain" in text.partition(":")[0].split("[")[0] else isl.UnionMap(text)
    except isl.Error:
        raise IllegalTransformError(f"isl cannot parse {text!r} as a schedule tree or a union map") from None


def flatten_schedule(schedule: isl.Schedule | isl.UnionMap | isl.Map | isl.BasicMap) -> dict[str, isl.Map]:
    """Return the schedule map of each statement in `schedule`, by statement name."""
    if not isinstance(schedule, isl.Schedule | isl.UnionMap | isl.Map | isl.BasicMap):
        raise TypeError(f"schedule must be an isl.Schedule, an isl.UnionMap or a str, not {schedule!r}")
    try:
        maps = list_maps(schedule.get_map() if isinstance(schedule, isl.Schedule) else isl.UnionMap(str(schedule)))
    except isl.Error:
        raise IllegalTransformError(
            "extension nodes are not supported; use pack or accumulate to add copy statements"
        ) from None
    by_statement = {str(schedule_map.get_tuple_name(IN)): schedule_map for schedule_map in maps}
    if len(by_statement) < len(maps):
        raise IllegalTransformError(
            "a schedule must map all instances of a statement to timestamps of the same dimension"
        )
    return by_statement


def import_isl_schedule(scop: Scop, schedule_maps: Mapping[str, isl.Map]) -> ScheduleTree:
    """Return the tree that runs instances in the lexicographic order of `schedule_maps`.

    Instances with equal timestamps keep their order in `scop.tree`.
    """
    if schedule_maps.keys() != scop.statements.keys():
        raise IllegalTransformError(f"a schedule must name each of {', '.join(scop.statements)} once")
    name_mapping = IslNameMapping(scop)
    values = {
        name: _to_schedule_vector(scop.statements[name], name_mapping.to_internal_names(schedule_maps[name]))
        for name in get_leaves(scop.tree)
    }
    return _build_tree(scop, values, ())


def _to_schedule_vector(statement: ScopStatement, schedule_map: isl.Map) -> list[Expr]:
    """Convert `schedule_map` to one expression per schedule dimension."""
    schedule_map = schedule_map.flatten_domain().flatten_range().reset_tuple_id(IN)
    has_same_rank = schedule_map.dim(IN) == len(statement.iterators)
    covers_domain = has_same_rank and statement.domain.is_subset(schedule_map.domain())
    if covers_domain and not schedule_map.is_single_valued():
        schedule_map = schedule_map.intersect_domain(statement.domain)
    if not covers_domain or not schedule_map.is_single_valued():
        raise IllegalTransformError(
            f"a schedule must map every instance of {_format_instance(statement)} to exactly one timestamp"
        )
    function = isl.PwMultiAff.from_map(schedule_map)
    return [_to_expr(statement, function.get_pw_aff(k).gist(statement.domain)) for k in range(schedule_map.dim(OUT))]


def _to_expr(statement: ScopStatement, value: isl.PwAff) -> Expr:
    iterators = {f"'{position}": var for position, var in enumerate(statement.iterators)}
    for position, name in enumerate(iterators):
        value = value.set_dim_id(IN, position, isl.Id(name))
    value = value.coalesce().move_dims(PARAM, value.dim(PARAM), IN, 0, len(iterators)).project_domain_on_params()
    build = isl.AstBuild.from_context(isl.Set.universe(value.get_domain_space()))
    expr = from_isl_ast(build.expr_from_pw_aff(value), {**statement.space.parameters.values, **iterators})
    return make_linear_sum((expr, 1))


def _build_tree(scop: Scop, values: Mapping[str, Sequence[Expr]], enclosing: tuple[ScheduleLoop, ...]) -> ScheduleTree:
    if not any(values.values()):
        is_finished = len(values) == 1 and all(
            is_injective_schedule(scop.statements[name], enclosing) for name in values
        )
        return tuple(values) if is_finished else _restore_inner_loops(scop, list(values), enclosing)
    heads = {name: vector[0] if vector else make_linear_sum() for name, vector in values.items()}
    tails = {name: vector[1:] for name, vector in values.items()}
    constants = {name: head.value for name, head in heads.items() if isinstance(head, Const)}
    if len(constants) == len(heads):
        groups = ({s: tails[s] for s in tails if constants[s] == time} for time in sorted(set(constants.values())))
        return tuple(node for group in groups for node in _build_tree(scop, group, enclosing))
    loop = ScheduleLoop(
        make_unique_name(_choose_loop_name(scop, heads), (outer.name for outer in enclosing)), heads, (), pinned=True
    )
    return (replace(loop, body=_build_tree(scop, tails, (*enclosing, loop))),)


def _restore_inner_loops(scop: Scop, names: list[str], enclosing: tuple[ScheduleLoop, ...]) -> ScheduleTree:
    """Return the loops of `scop.tree` around the statements `names`, except those that `enclosing` already has."""

    def restore_node(node: ScheduleNode) -> ScheduleTree:
        if isinstance(node, str):
            return (node,)
        is_redundant = any(all(outer.schedule[s] is node.schedule[s] for s in node.statements) for outer in enclosing)
        name = make_unique_name(node.name, (outer.name for outer in enclosing))
        return node.body if is_redundant else (ScheduleLoop(name, node.schedule, node.body),)

    return map_tree(restrict_tree(scop.tree, names), restore_node)


def _choose_loop_name(scop: Scop, schedule: Mapping[str, Expr]) -> str:
    name, var = next(
        ((name, var) for name, v in schedule.items() if (var := get_innermost_iterator(scop.statements[name], v))),
        ("", None),
    )
    if var is None:
        return "step"
    base_name = get_base_name(var.name)
    return f"{base_name}_tile" if get_tile_sizes(scop.statements[name], schedule[name]) else base_name


@contextmanager
def _limit_schedule_coefficients(max_coefficient: int) -> Iterator[None]:
    """Set isl's scheduler option `max_coefficient` inside the block. Other users of islpy share the context."""
    context = isl.DEFAULT_CONTEXT
    previous = context.get_schedule_max_coefficient()
    context.set_schedule_max_coefficient(max_coefficient)
    try:
        yield
    finally:
        context.set_schedule_max_coefficient(previous)


def run_isl_scheduler(scop: Scop, tile: int = 0) -> Scop:
    """Return `scop` with the schedule that isl computes, unchecked. A nonzero `tile` tiles its permutable bands."""
    name_mapping = IslNameMapping(scop)
    relations = (name_mapping.export_relation(dep.source, dep.relation, dep.sink.name) for dep in scop.dependences)
    dependences = to_union_map(relations).coalesce()
    constraints = isl.ScheduleConstraints.on_domain(name_mapping.export_domain(scop.statements)).set_context(
        name_mapping.to_user_names(scop.context)
    )
    with (
        _limit_schedule_coefficients(tuning.ISL_MAX_SCHEDULE_COEFFICIENT),
        limit_isl_operations(tuning.ISL_OPERATION_LIMIT),
    ):
        schedule = (
            constraints.set_validity(dependences)
            .set_proximity(dependences)
            .set_coincidence(dependences)
            .compute_schedule()
        )

    def tile_band(node: isl.ScheduleNode) -> isl.ScheduleNode:
        is_band = isl.schedule_node_type(node.get_type()).name == "band"
        if not is_band or node.band_n_member() < 2 or not node.band_get_permutable():
            return node
        band = node.band_get_partial_schedule()
        return node.insert_partial_schedule(band.scale_down_val(isl.Val(tile)).floor())

    schedule = schedule.map_schedule_node_bottom_up(tile_band) if tile else schedule
    return scop.replace_tree(import_isl_schedule(scop, flatten_schedule(schedule)))


def parse_instance_sets(scop: Scop, name: str, texts: Iterable[str]) -> list[isl.Set]:
    """Parse `texts` as disjoint sets of instances of the statement `name`."""
    statement, parts = scop.statements[name], list[isl.Set]()
    for text in texts:
        try:
            part = isl.Set(text)
        except isl.Error:
            raise IllegalTransformError(f"isl cannot parse {text!r} as a set") from None
        if part.is_params() or part.dim(SET) != len(statement.iterators) or part.get_tuple_name() not in (name, None):
            raise IllegalTransformError(f"{text} is not a set of {_format_instance(statement)}")
        parts.append(IslNameMapping(scop).to_internal_names(part.flatten().reset_tuple_id()))
        if any(not (statement.domain & parts[-1]).is_disjoint(other) for other in parts[:-1]):
            raise IllegalTransformError(f"{text} overlaps an earlier part; the parts must be disjoint")
    return parts


def _format_instance(statement: ScopStatement) -> str:
    return f"{statement.name}[{', '.join(get_iterator_names(statement).values())}]"

"""Build the `Contraction` statement of a nest, from its roles and the instances that loop generation computed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import islpy as isl

from polyopt.analysis.contraction import ContractionDims, match_contraction_updates, split_operands
from polyopt.ir import Alloc, Assign, Block, Const, Declare, Expr, If, Load, Op, Stmt, Var, op
from polyopt.ir.contraction import Contraction, ContractionUpdate
from polyopt.ir.effects import get_effects
from polyopt.ir.traversal import substitute_block, substitute_expr
from polyopt.polyhedral.contraction_domain import Polyhedron, build_contraction_domain, remove_implied_divisions
from polyopt.polyhedral.contraction_roles import ContractionNest, split_contraction_nest
from polyopt.polyhedral.schedule_tree import ContractionRoles, ScheduleLoop
from polyopt.polyhedral.scop import Scop
from polyopt.transforms.scalar_replacement import find_constant_elements


@dataclass
class GeneratedNest:
    """What loop generation computes for the nodes of one annotated nest."""

    parts: ContractionNest
    roles: ContractionRoles
    variables: dict[ScheduleLoop, Var] = field(default_factory=dict)
    single_values: dict[Var, Expr] = field(default_factory=dict)
    """The value of each loop that has one iteration and is therefore not generated, outermost first."""
    bodies: dict[str, Block] = field(default_factory=dict)
    domains: dict[str, isl.Set] = field(default_factory=dict)
    """For each statement, the values of the induction variables, which are isl parameters, at which it runs."""
    declarations: list[Stmt] = field(default_factory=list)
    """The temporaries that are local to the nest."""

    @classmethod
    def from_loop(cls, nest: ScheduleLoop) -> GeneratedNest:
        """Return an empty record for `nest`, which is annotated as a contraction."""
        parts = split_contraction_nest(nest)
        assert parts and nest.contraction and nest.contraction.rows, f"the roles of the loop {nest.name} are outdated"
        return cls(parts, nest.contraction)

    def has_role(self, loop: ScheduleLoop) -> bool:
        """Return whether `loop` is a dimension of the contraction. The other loops have one iteration."""
        return self.parts.loops.index(loop) in chain.from_iterable(self.roles)

    def record_loop(self, loop: ScheduleLoop, var: Var, single_value: Expr | None) -> Expr | None:
        """Record that `var` scans `loop`. Return `single_value`, or None if the loop has a role and must be kept."""
        self.variables[loop] = var
        if single_value is None or self.has_role(loop):
            return None
        self.single_values[var] = single_value
        return single_value


def build_contraction(scop: Scop, nest: GeneratedNest, loops: Block, context: isl.Set) -> Contraction:
    """Return the contraction that is equivalent to `loops`, the code of `nest`, which runs where `context` holds."""
    parts = nest.parts
    variables = [nest.variables[loop] for loop in parts.loops]
    single_values: dict[Var, Expr] = {}
    for var, value in nest.single_values.items():
        single_values[var] = substitute_expr(value, single_values)
    scalars = _create_element_scalars(nest)

    def get_body(*names: str) -> Block:
        block = tuple(chain.from_iterable(nest.bodies[name] for name in names))
        return substitute_block(substitute_block(block, scalars), single_values)

    def build_polyhedron(name: str, loop_variables: Sequence[Var]) -> Polyhedron:
        points = remove_implied_divisions(nest.domains[name])
        condition = substitute_expr(scop.parameters.to_condition(points, context), single_values)
        return Polyhedron.from_condition([var for var in loop_variables if var not in single_values], condition)

    dims = _resolve_roles(nest, variables)
    update_points, result_points = build_polyhedron(parts.update, variables), None
    if parts.result_depth:
        result_points = build_polyhedron((*parts.prologue, *parts.epilogue)[0], variables[: parts.result_depth])
    updates = match_contraction_updates(get_body(parts.update))
    targets = [update.target for update in updates]
    operands = split_operands(updates, dims.rows, dims.columns)
    assert operands, f"the roles of the loop {parts.loops[0].name} do not fit {parts.update}"
    epilogue = get_body(*parts.epilogue)
    if epilogue:
        declared = (stmt for stmt in nest.declarations if isinstance(stmt, Declare))
        epilogue = (*(stmt for stmt in declared if stmt.var not in targets), *epilogue)
    contraction = Contraction(
        body=loops,
        batch=dims.batch,
        rows=dims.rows,
        columns=dims.columns,
        reduction=dims.reduction,
        domain=build_contraction_domain(update_points, result_points, dims),
        accumulator_type=targets[0].type,
        left=operands[0],
        right=operands[1],
        updates=tuple(
            ContractionUpdate(
                u.target, u.operator, u.operand, u.allow_reassociation, u.has_order_dependent_ties(scop.math)
            )
            for u in updates
        ),
        initial_values=tuple(stmt.value for stmt in get_body(*parts.prologue) if isinstance(stmt, Assign)),
        epilogue=epilogue,
        location=loops[-1].location,
    )
    return _restrict_to_upper_triangle(contraction) if _is_symmetric(contraction) else contraction


def _resolve_roles(nest: GeneratedNest, variables: Sequence[Var]) -> ContractionDims:
    """Return the roles of `nest` as `variables`. A generated loop without a role is a batch loop of one iteration."""
    batch, rows, columns, reduction = (tuple(variables[depth] for depth in group) for group in nest.roles)
    unit_loops = [
        var
        for loop, var in zip(nest.parts.loops, variables, strict=True)
        if not nest.has_role(loop) and var not in nest.single_values
    ]
    return ContractionDims((*unit_loops, *batch), rows, columns, reduction)


def _create_element_scalars(nest: GeneratedNest) -> Mapping[Expr, Expr]:
    """Map each element of the arrays that are local to `nest`, such as a complex sum, to a new scalar."""
    arrays = [stmt.buffer for stmt in nest.declarations if isinstance(stmt, Alloc)]
    if not arrays:
        return {}
    elements = find_constant_elements(tuple(chain.from_iterable(nest.bodies.values())), arrays)
    assert len(elements) == len(arrays), "a temporary of a contraction has a variable subscript"
    return {
        element: Var(f"{element.buffer.name}.part{index}", element.type)
        for index, element in enumerate(chain.from_iterable(elements.values()))
    }


def _is_symmetric(contraction: Contraction) -> bool:
    """Return whether swapping the row and column indices gives an identical sum, as in `X @ X.T`."""
    domain = contraction.domain
    if (
        domain.constraints
        or domain.result_constraints
        or len(contraction.updates) > 1
        or len(contraction.rows) + len(contraction.columns) > 2
    ):
        return False
    (row,), (column,), (update,) = contraction.rows, contraction.columns, contraction.updates
    if update.target in get_effects(*contraction.epilogue).writes or domain.box[row] != domain.box[column]:
        return False
    match contraction.initial_values, update.operand:
        case (Const(),), Op("mul" | "add", (a, b)):
            return substitute_expr(a, {row: column, column: row}) is b
    return False


def _restrict_to_upper_triangle(contraction: Contraction) -> Contraction:
    """Compute one triangle of the symmetric `contraction`. Each result also runs the epilogue of its transpose."""
    (row,), (column,), target = contraction.rows, contraction.columns, contraction.updates[0].target
    transposition = {row: column, column: row}
    transposed_target = substitute_expr(target, transposition)
    copy = (Assign(transposed_target, target),) if isinstance(transposed_target, Load) else ()
    mirror = If(op("lt", row, column), (*copy, *substitute_block(contraction.epilogue, transposition)))
    triangle = (column - row,)
    return replace(
        contraction,
        domain=replace(contraction.domain, constraints=triangle, result_constraints=triangle),
        epilogue=(mirror, *contraction.epilogue),
    )

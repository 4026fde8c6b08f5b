"""Exact conversion between integer IR expressions and isl objects.

Source names are never passed to isl: iterators are positional, and parameters are named `p0`, `p1`, ...
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce

import islpy as isl

from polyopt.ir import BOOL, FALSE, INT, ONE, TRUE, Const, Expr, For, Op, Var, all_of, any_of, const, op
from polyopt.ir.expr import make_max, make_min, to_terms
from polyopt.ir.traversal import collect_variables

PARAM, IN, OUT, SET = isl.dim_type.param, isl.dim_type.in_, isl.dim_type.out, isl.dim_type.set


class NotAffineError(Exception):
    """An expression has no exact piecewise quasi-affine form."""


class IslQuotaExceededError(Exception):
    """isl exceeded its operation limit."""


@contextmanager
def limit_isl_operations(max_operations: int) -> Iterator[None]:
    """Raise `IslQuotaExceededError` if isl exceeds `max_operations` inside the block. Other isl errors propagate.

    isl has one operation counter, so a nested block shares the quota of the outermost one.
    """
    context = isl.DEFAULT_CONTEXT
    is_outermost = context.get_max_operations() == 0
    try:
        if is_outermost:
            context.reset_operations()
            context.set_max_operations(max_operations)
        yield
    except isl.Error as error:
        if _is_quota_exhausted():
            raise IslQuotaExceededError(str(error)) from error
        raise
    finally:
        if is_outermost:
            context.set_max_operations(0)


def _is_quota_exhausted() -> bool:
    """Probe with one allocation, because isl may replace the quota error's message while it unwinds."""
    try:
        isl.Val.zero(isl.DEFAULT_CONTEXT)
    except isl.Error:
        return True
    return False


def to_union_map(maps: Iterable[isl.Map]) -> isl.UnionMap:
    """Return the union of `maps`."""
    return reduce(isl.UnionMap.add_map, maps, isl.UnionMap("{}"))


def list_maps(relation: isl.UnionMap) -> list[isl.Map]:
    """Return the maps in `relation`, one per space."""
    maps: list[isl.Map] = []
    relation.foreach_map(maps.append)
    return maps


def to_isl_val(number: int) -> isl.Val:
    """Return `number`, which may have any magnitude, as an isl value."""
    return isl.Val(number) if abs(number) < 2**62 else isl.Val(str(number))


class IslParameters:
    """The mapping between expressions and isl parameters. `is_invariant` selects the eligible expressions."""

    def __init__(self, is_invariant: Callable[[Expr], bool]) -> None:
        self.is_invariant = is_invariant
        self.names: dict[Expr, str] = {}
        self.values: dict[str, Expr] = {}

    def get_name(self, value: Expr) -> str:
        """Return the isl parameter name of `value`, and assign one on first use."""
        if value not in self.names:
            self.names[value] = f"p{len(self.names)}"
            self.values[self.names[value]] = value
        return self.names[value]

    def get_dimensions(self, values: isl.Set) -> list[tuple[int, Expr]]:
        """Return the position and the expression of each parameter of `values`, the last one first."""
        positions = reversed(range(values.dim(PARAM)))
        return [(position, self.values[str(values.get_dim_name(PARAM, position))]) for position in positions]

    def to_condition(self, parameter_set: isl.Set, context: isl.Set | None = None) -> Expr:
        """Return a test for membership in `parameter_set`, simplified under the assumption `context`."""
        if context is not None:
            parameter_set = parameter_set.gist_params(context)
        if parameter_set.is_empty():
            return FALSE
        parameter_set = parameter_set.coalesce()
        build = isl.AstBuild.from_context(isl.Set.universe(parameter_set.get_space()))
        return to_boolean(from_isl_ast(build.expr_from_set(parameter_set), self.values))

    def to_expr(self, value: isl.PwAff) -> Expr:
        """Return `value`, a function of the parameters, as an expression. It is unspecified outside the domain."""
        value = value.coalesce()
        return from_isl_ast(isl.AstBuild.from_context(value.domain().params()).expr_from_pw_aff(value), self.values)


class IterationSpace:
    """Converts expressions over `iterators` to isl. The iterators are the dimensions of the tuple `name`."""

    def __init__(self, parameters: IslParameters, iterators: Sequence[Var] = (), name: str | None = None) -> None:
        self.parameters, self.iterators = parameters, tuple(iterators)
        space = isl.Space.set_alloc(isl.DEFAULT_CONTEXT, 0, len(iterators))
        self.space = space.set_tuple_name(SET, name) if name else space
        self.universe = isl.Set.universe(self.space)
        self._zero = isl.Aff.zero_on_domain(isl.LocalSpace.from_space(self.space))
        self._values: dict[Expr, isl.PwAff] = {}
        self._sets: dict[Expr, isl.Set] = {}

    def to_map(self, values: Iterable[Expr]) -> isl.Map:
        """Return the map from the iterators to the `INT` expressions `values`. May raise `NotAffineError`."""
        axes = (isl.Map.from_pw_aff(self.to_pw_aff(value)) for value in values)
        return reduce(isl.Map.flat_range_product, axes, isl.Map.from_domain(self.universe))

    def to_pw_aff(self, node: Expr) -> isl.PwAff:
        """Return the `INT` expression `node` as a function of the iterators. May raise `NotAffineError`."""
        if node not in self._values:
            if node.type != INT:
                raise NotAffineError(node)
            affine_part, other_terms = self._zero, []
            for atom, scale in to_terms(node).items():
                if atom is ONE:
                    affine_part = affine_part.set_constant_val(to_isl_val(scale))
                elif atom in self.iterators:
                    affine_part = affine_part.set_coefficient_val(IN, self.iterators.index(atom), to_isl_val(scale))
                else:
                    other_terms.append(self._convert_atom(atom).scale_val(to_isl_val(scale)))
            self._values[node] = reduce(isl.PwAff.add, other_terms, isl.PwAff.from_aff(affine_part))
        return self._values[node]

    def _convert_atom(self, node: Expr) -> isl.PwAff:
        """Convert `node` to a quasi-affine function or, if it is invariant and not affine, to a parameter."""
        try:
            match node:
                case Op("floordiv" | "mod" as name, (a, Const(int(divisor)))) if divisor:
                    quotient = self.to_pw_aff(a if divisor > 0 else -a).scale_down_val(to_isl_val(abs(divisor))).floor()
                    return (
                        quotient
                        if name == "floordiv"
                        else self.to_pw_aff(a).sub(quotient.scale_val(to_isl_val(divisor)))
                    )
                case Op("truncdiv" | "truncmod" as name, (a, Const(int(divisor)) as b)) if divisor > 0:
                    return (isl.PwAff.tdiv_q if name == "truncdiv" else isl.PwAff.tdiv_r)(
                        self.to_pw_aff(a), self.to_pw_aff(b)
                    )
                case Op("min", (a, b)):
                    return self.to_pw_aff(a).min(self.to_pw_aff(b))
                case Op("max", (a, b)):
                    return self.to_pw_aff(a).max(self.to_pw_aff(b))
                case Op("abs", (a,)):
                    return self.to_pw_aff(a).max(self.to_pw_aff(-a))
                case Op("select", (condition, a, b)):
                    true_set = self.to_set(condition)
                    true_piece = self.to_pw_aff(a).intersect_domain(true_set)
                    return true_piece.union_add(self.to_pw_aff(b).subtract_domain(true_set))
                case Op("cast", (a,)) if a.type == BOOL:
                    return self.to_set(a).indicator_function()
        except NotAffineError:
            pass
        if not self.parameters.is_invariant(node) or not set(self.iterators).isdisjoint(collect_variables(node)):
            raise NotAffineError(node)
        space = self.space.add_dims(PARAM, 1).set_dim_name(PARAM, 0, self.parameters.get_name(node))
        return isl.PwAff.var_on_domain(isl.LocalSpace.from_space(space), PARAM, 0)

    def to_set(self, node: Expr) -> isl.Set:
        """Return the set of iterations in which the condition `node` is true. May raise `NotAffineError`."""
        if node not in self._sets:
            self._sets[node] = self._convert_condition(node)
        return self._sets[node]

    def _convert_condition(self, node: Expr) -> isl.Set:
        match node:
            case Const(truth):
                return self.universe if truth else isl.Set.empty(self.space)
            case Op("lt" | "le" | "eq" | "ne" as name, (a, b)) if a.type == INT:
                result: isl.Set = getattr(self.to_pw_aff(a), f"{name}_set")(self.to_pw_aff(b))
                return result
            case Op("and", (a, b)):
                return self.to_set(a).intersect(self.to_set(b))
            case Op("or", (a, b)):
                return self.to_set(a).union(self.to_set(b)).coalesce()
            case Op("not", (a,)):
                return self.to_set(a).complement().coalesce()
            case Op("select", (condition, a, b)):
                true_set = self.to_set(condition)
                return true_set.intersect(self.to_set(a)).union(self.to_set(b).subtract(true_set)).coalesce()
        raise NotAffineError(node)

    def is_affine_condition(self, condition: Expr) -> bool:
        """Return whether `to_set` can convert `condition`."""
        try:
            self.to_set(condition)
        except NotAffineError:
            return False
        return True

    def to_loop_domain(self, loop: For) -> isl.Set:
        """Return the constraint that `loop` places on its variable, which must be one of the iterators."""
        return self.to_set(make_range_condition(loop.var, loop.start, loop.stop, loop.step))


def make_range_condition(var: Expr, start: Expr, stop: Expr, step: int = 1) -> Expr:
    """Return `var in range(start, stop, step)`, with `min` and `max` bounds expanded so that the set is convex."""

    def expand_inequality(a: Expr, b: Expr, test: str) -> Expr:
        match a, b:
            case Op("max", args), _:
                return all_of(*(expand_inequality(arg, b, test) for arg in args))
            case _, Op("min", args):
                return all_of(*(expand_inequality(a, arg, test) for arg in args))
        return op(test, a, b)

    bounds = (expand_inequality(start, var, "le"), expand_inequality(var, stop, "lt"))
    if step < 0:
        bounds = (expand_inequality(var, start, "le"), expand_inequality(stop, var, "lt"))
    return all_of(*bounds, op("eq", (var - start) % abs(step), 0) if abs(step) > 1 else TRUE)


def to_boolean(value: Expr) -> Expr:
    """Return the truth value of the boolean or integer expression `value`."""
    if isinstance(value, Const):
        return TRUE if value.value else FALSE
    return value if value.type == BOOL else op("ne", value, 0)


_FROM_AST: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("and_", "and_then"), lambda *args: all_of(*map(to_boolean, args))),
    **dict.fromkeys(("or_", "or_else"), lambda *args: any_of(*map(to_boolean, args))),
    **dict.fromkeys(("cond", "select"), lambda test, a, b: op("select", to_boolean(test), a, b)),
    **dict.fromkeys(("div", "pdiv_q", "fdiv_q"), Expr.__floordiv__),
    **dict.fromkeys(("pdiv_r", "zdiv_r"), Expr.__mod__),
    "min": lambda *args: make_min(args),
    "max": lambda *args: make_max(args),
    "minus": Expr.__neg__,
    "add": Expr.__add__,
    "sub": Expr.__sub__,
    "mul": Expr.__mul__,
    "eq": lambda a, b: op("eq", a, b),
    "le": lambda a, b: op("le", a, b),
    "lt": lambda a, b: op("lt", a, b),
    "ge": lambda a, b: op("le", b, a),
    "gt": lambda a, b: op("lt", b, a),
}


def from_isl_ast(node: isl.AstExpr, names: Mapping[str, Expr]) -> Expr:
    """Convert the isl AST expression `node` to IR. `names` maps each identifier to an expression."""
    kind = isl.ast_expr_type(node.get_type()).name
    if kind == "id":
        return names[node.get_id().get_name()]
    if kind == "int":
        return const(node.get_val().to_python())
    args = (from_isl_ast(node.get_op_arg(index), names) for index in range(node.get_op_n_arg()))
    return _FROM_AST[isl.ast_expr_op_type(node.get_op_type()).name](*args)

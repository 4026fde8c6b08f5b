"""Loop versioning for subscripts that add a loaded offset to the induction variable, such as `x[t + delay[c]]`.

Such a sum wraps or may overflow, so range analysis cannot bound it. If a run-time test shows that the offset is in
the safe range, the sum is exact, and comparisons on it become loop bounds.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from polyopt.analysis.access_pattern import collect_unconditional_nodes
from polyopt.ir import FALSE, INT, Assign, Block, Const, Expr, For, Load, Op, Stmt, Var, all_of, cast, const, op
from polyopt.ir.effects import collect_symbols, get_effects, is_invariant
from polyopt.ir.expr import LinearForm, make_linear_form, to_terms
from polyopt.ir.traversal import (
    collect_expressions,
    collect_loads,
    collect_nodes,
    collect_variables,
    map_expressions,
    substitute_block,
    substitute_expr,
)
from polyopt.transforms.pass_context import LoweringContext

_MAX_OFFSET = 2**40
_MAX_SUM = 2**60


@dataclass
class OffsetVersioner:
    """Rewrites a loop body for the iterations at which all `conditions` hold and all `inequalities` are nonnegative."""

    loop: For
    context: LoweringContext
    build_nonempty_test: Callable[[], Expr]
    """Returns the condition that the current version of the body executes at least once."""
    preheader: list[Stmt] = field(default_factory=list)
    conditions: list[Expr] = field(default_factory=list)
    inequalities: list[Expr] = field(default_factory=list)
    """Each is the induction variable, or its negation, plus a loop invariant."""
    hoisted_offsets: dict[Expr, Expr] = field(default_factory=dict)

    def rewrite_body(self, body: Block) -> Block:
        """Return `body` with exact sums instead of the wrapping or checked sums that it evaluates unconditionally."""
        unconditional = collect_unconditional_nodes(body := self._forward_substitute(body))
        replacements: dict[Expr, Expr] = {}
        for node in collect_nodes(*collect_expressions(body)):
            if (
                node in unconditional
                and not is_invariant(node, self.loop)
                and (replacement := self._remove_overflow(node))
            ):
                replacements[node] = replacement
        replacements = {
            node: replacement
            for node, replacement in (replacements | self.hoisted_offsets).items()
            if replacement is not node
        }
        return map_expressions(body, lambda value: substitute_expr(value, replacements)) if replacements else body

    def assume_condition(self, condition: Expr) -> None:
        """Add `condition` to the versioning conditions. It must be loop-invariant and evaluated unconditionally."""
        self.conditions.append(self._hoist_guarded_value("passes", condition))

    def _forward_substitute(self, body: Block) -> Block:
        """Substitute the fixed-width integers in `body` that depend only on the induction variable and invariants."""
        modified, definitions, result = get_effects(*body).writes, dict[Var, Expr](), list[Stmt]()
        for stmt in body:
            definitions = {var: value for var, value in definitions.items() if var not in get_effects(stmt).writes}
            result += substitute_block((stmt,), definitions) if definitions else (stmt,)
            match result[-1]:
                case Assign(Var(type=type_) as var, value) if type_.kind in "iu":
                    definitions |= {var: value} if modified.isdisjoint(collect_symbols(value)) else {}
        return tuple(result)

    def _remove_overflow(self, node: Expr) -> Expr | None:
        """Return an overflow-free replacement for `node`, or None. Offsets in comparisons are only hoisted."""
        match node:
            case Op("cast", (source,)) if node.type == INT and source.type.is_integer:
                return self._build_exact_sum(source, *source.type.limits)
            case Op("add_overflows" | "sub_overflows", (a, b)) if a.type == INT:
                varying, invariant = (b, a) if is_invariant(a, self.loop) else (a, b)
                if is_invariant(invariant, self.loop) and self._build_exact_sum(varying, *INT.limits):
                    self._hoist_offset(invariant)
                    return FALSE
            case Op("lt" | "le", (a, b)) if a.type == INT and self.loop.var in to_terms(a - b):
                for atom in to_terms(a - b):
                    if (
                        collect_loads(atom)
                        and is_invariant(atom, self.loop)
                        and self._offset_loads.issuperset(collect_loads(atom))
                    ):
                        self._hoist_offset(atom)
        return None

    @cached_property
    def _offset_loads(self) -> set[Load]:
        """The loop-invariant loads in subscripts that depend on the induction variable."""
        indices = (index for access in collect_loads(*collect_expressions(self.loop.body)) for index in access.index)
        varying_indices = (index for index in indices if self.loop.var in collect_variables(index))
        return {access for access in collect_loads(*varying_indices) if is_invariant(access, self.loop)}

    def _build_exact_sum(self, value: Expr, low: int, high: int) -> Expr | None:
        """Return `value` as plus or minus the induction variable plus offsets, required to be in [`low`, `high`]."""
        var, coefficients = self.loop.var, dict(_decompose_sum(value, self.loop))
        if abs(sign := coefficients.pop(var, 0)) != 1 or not all(
            is_invariant(term, self.loop) for term in coefficients
        ):
            return None
        if sum(map(abs, coefficients.values())) > _MAX_SUM // _MAX_OFFSET:
            return None
        total = sum((self._hoist_offset(term) * coefficient for term, coefficient in coefficients.items()), var * sign)
        self.inequalities += [total - max(low, -_MAX_SUM), min(high, _MAX_SUM) - total]
        return total

    def _hoist_offset(self, value: Expr) -> Expr:
        """Return a scalar that holds the invariant `value`, or 0 if `value` is outside the safe range."""
        if value in self.hoisted_offsets.values() or (isinstance(value, Const) and abs(value.value) <= _MAX_OFFSET):
            return value
        if value not in self.hoisted_offsets:
            offset = self._hoist_guarded_value("offset", value)
            in_safe_range = all_of(op("le", -_MAX_OFFSET, offset), op("le", offset, _MAX_OFFSET))
            self.conditions.append(in_safe_range)
            self.hoisted_offsets[value] = self.context.create_temporary(
                self.preheader, "offset", op("select", in_safe_range, offset, 0)
            )
        return self.hoisted_offsets[value]

    def _hoist_guarded_value(self, name: str, value: Expr) -> Expr:
        """Evaluate `value` in the preheader, only if the body executes, and return the scalar that holds it."""
        return self.context.create_temporary(
            self.preheader, name, op("select", self.build_nonempty_test(), value, const(0, value.type))
        )


def _decompose_sum(value: Expr, loop: For) -> LinearForm:
    """Return a linear form whose exact value wraps to `value`."""
    match value:
        case _ if value.type == INT:
            return to_terms(value)
        case Op("cast", (source,)) if source.type == INT:
            return to_terms(source)
        case Const(number):
            return make_linear_form(constant=int(number))
        case Op("add" | "sub" as name, (a, b)) if not is_invariant(value, loop):
            return make_linear_form((_decompose_sum(a, loop), 1), (_decompose_sum(b, loop), 1 if name == "add" else -1))
    return to_terms(cast(value, INT))

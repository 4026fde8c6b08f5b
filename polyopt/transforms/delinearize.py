"""Delinearization: recover multidimensional subscripts from flat ones, so that they become affine.

    for i in range(m):                      guard: n <= ld
        for k in range(n):                  a.1 = view(a, 0, [rows, ld])
            ... a[i * ld + k] ...           ... a.1[i, k] ...

Guards keep every subscript except the outermost within its extent, so distinct subscripts of the view address
distinct elements. A flat loop over the whole array, `for i in range(m * ld)`, is split into a matching nest.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product

from polyopt.analysis.isl_conversion import NotAffineError
from polyopt.analysis.loop_scope import LoopScope, collect_access_scopes, walk_accesses
from polyopt.analysis.symbolic_bounds import SymbolicBounds
from polyopt.ir import (
    INT,
    ONE,
    TRUE,
    ZERO,
    Alloc,
    Bind,
    Block,
    Buffer,
    Expr,
    For,
    Function,
    Load,
    Op,
    Stmt,
    Var,
    all_of,
    op,
)
from polyopt.ir.effects import get_effects, is_scalar_invariant
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.names import NameGenerator
from polyopt.ir.polynomial import Polynomial
from polyopt.ir.traversal import (
    collect_nodes,
    get_operands,
    has_loop_break,
    map_expressions,
    map_statements,
    substitute_block,
    substitute_expr,
    walk_statements,
)
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning

_UNIT = Polynomial.from_expr(ONE)
_DIVISION_LOOP_LEVELS = {"floordiv": 0, "truncdiv": 0, "mod": 1, "truncmod": 1}
"""The loop of a split nest (0 is outer) whose variable equals this operation on the flat induction variable."""
_Uses = dict[Load, list[LoopScope]]
_GuardedSubscripts = dict[Load, tuple[list[Expr], list[Expr]] | None]
"""The delinearized subscripts of each access and their guards, or None if the access does not fit the layout."""


@dataclass(frozen=True)
class _StridedLayout:
    """A flat subscript equals `offset` plus the dot product of the new subscripts and `strides`, which ends in 1."""

    strides: tuple[Polynomial, ...]
    offset: Polynomial

    @property
    def extents(self) -> list[Expr]:
        """The extents of all axes except the first."""
        pairs = [(a, b, *divmod(a, b)) for a, b in zip(self.strides, self.strides[1:], strict=False)]
        return [a.expr // b.expr if remainder else quotient.expr for a, b, quotient, remainder in pairs]

    def split_subscript(self, flat: Expr) -> list[Expr]:
        """Split the subscript `flat` into one subscript per stride, by polynomial division."""
        remainder, subscripts = Polynomial.from_expr(flat) - self.offset, []
        for stride in self.strides:
            quotient, remainder = divmod(remainder, stride)
            subscripts.append(quotient.expr)
        return subscripts


def delinearize_accesses(function: Function) -> Function:
    """Replace flat arrays in `function` with multidimensional views, where its size hints satisfy the guards."""
    if not any(map(_has_scaled_subscript, walk_statements(function.body))):
        return function
    delinearizer = _Delinearizer(function)
    body = delinearizer.split_flat_loops(function.body)
    buffers = [p for p in function.params if isinstance(p, Buffer) and p not in function.unaligned]
    buffers += [stmt.buffer for stmt in walk_statements(body) if isinstance(stmt, Alloc)]
    for buffer in buffers:
        body = delinearizer.delinearize_buffer(buffer, body)
    guards = tuple(guard for guard in dict.fromkeys((*function.guards, *delinearizer.guards)) if guard is not TRUE)
    return replace(function, body=body, guards=guards)


def _has_scaled_subscript(stmt: Stmt) -> bool:
    subscripts = (index for load, _ in walk_accesses(stmt, LoopScope()) for index in load.index)
    return any(
        isinstance(node, Op) and node.name in ("mul", *_DIVISION_LOOP_LEVELS) for node in collect_nodes(*subscripts)
    )


class _Delinearizer:
    def __init__(self, function: Function) -> None:
        self.written = get_effects(*function.body).writes
        self.hints = function.hints
        self.name_generator = NameGenerator.from_function(function)
        self.ranges = SymbolicBounds(self.is_invariant, function.hints)
        self.guards: list[Expr] = []

    def is_invariant(self, value: Expr) -> bool:
        return is_scalar_invariant(value, self.written)

    def _find_strides(self, flat: Expr) -> list[Polynomial]:
        """Return the non-unit coefficients of the varying terms of `flat`, unless all have one constant coefficient."""
        scales = [
            scale
            for atom, scale in Polynomial.from_expr(flat).collect_coefficients(self.is_invariant).items()
            if atom is not ONE
        ]
        scales = list(dict.fromkeys(scale if scale.content > 0 else -scale for scale in scales))
        return [scale for scale in scales if scale != _UNIT and (len(scales) > 1 or scale.growth_order[0])]

    def split_flat_loops(self, body: Block) -> Block:
        """Split each loop of `body` whose trip count is a multiple of a row length into loops over rows and columns."""
        row_lengths: dict[Buffer, list[Polynomial]] = {}
        for load in collect_access_scopes(body):
            row_lengths.setdefault(load.buffer, []).extend(m for index in load.index for m in self._find_strides(index))

        def split_loop(stmt: Stmt) -> tuple[Stmt]:
            if not isinstance(stmt, For) or stmt.start is not ZERO or stmt.step != 1 or has_loop_break(stmt.body):
                return (stmt,)
            body_nodes = collect_nodes(
                *(e for s in walk_statements(stmt.body) for e in (*get_operands(s), getattr(s, "target", ZERO)))
            )
            quotients = [
                n for n in body_nodes if isinstance(n, Op) and n.name in _DIVISION_LOOP_LEVELS and n.args[0] is stmt.var
            ]
            lengths = [Polynomial.from_expr(node.args[1]) for node in quotients if self.is_invariant(node.args[1])]
            lengths += [
                row for n in body_nodes if isinstance(n, Load) and stmt.var in n.index for row in row_lengths[n.buffer]
            ]
            total = Polynomial.from_expr(stmt.stop)
            divisors = [
                row for row in lengths if row and row.growth_order[0] and row != total and not divmod(total, row)[1]
            ]
            row = max(divisors, key=lambda row: row.growth_order, default=None)
            guard = (
                row
                and self.is_invariant(stmt.stop)
                and self.ranges.synthesize_guard(op("le", 0, row.expr), LoopScope())
            )
            if not row or not guard:
                return (stmt,)
            self.guards.append(guard)
            loop_vars = stmt.var, Var(self.name_generator(stmt.var.name), INT)
            self.written |= {loop_vars[1]}
            replacements: dict[Expr, Expr] = {
                n: loop_vars[_DIVISION_LOOP_LEVELS[n.name]] for n in quotients if Polynomial.from_expr(n.args[1]) == row
            }
            inner = substitute_block(stmt.body, replacements | {stmt.var: loop_vars[0] * row.expr + loop_vars[1]})
            inner = split_loop(replace(stmt, var=loop_vars[1], stop=row.expr, body=inner))
            return (replace(stmt, stop=divmod(total, row)[0].expr, body=inner),)

        return map_statements(body, split_loop)

    def delinearize_buffer(self, buffer: Buffer, body: Block) -> Block:
        """Rewrite the accesses to `buffer` in `body`, with one view if possible, or else one per set of strides."""
        uses = {load: scopes for load, scopes in collect_access_scopes(body).items() if load.buffer is buffer}
        axis = next((a for a in range(len(buffer.shape)) if any(self._find_strides(u.index[a]) for u in uses)), None)
        if axis is None:
            return body
        groups: dict[frozenset[Polynomial], _Uses] = {}
        for load, scopes in uses.items():
            groups.setdefault(frozenset(self._find_strides(load.index[axis])), {})[load] = scopes
        unstrided_uses = groups.pop(frozenset(), {})
        guard_count = len(self.guards)
        strided_uses = {load: scopes for group in groups.values() for load, scopes in group.items()}
        common_view = self._create_view(buffer, axis, strided_uses, unstrided_uses)
        views = (
            [common_view]
            if common_view or len(groups) == 1
            else [self._create_view(buffer, axis, g, {}) for g in groups.values()]
        )
        already_affine = not any(scale.growth_order[0] for scales in groups for scale in scales)
        if already_affine and not (common_view and len(common_view[1]) == len(uses)):
            # The subscripts are already affine, and aliasing views would make dependence analysis less precise.
            del self.guards[guard_count:]
            return body
        for bind, loads in filter(None, views):
            body = map_expressions(body, lambda value, loads=loads: substitute_expr(value, loads))  # type: ignore[misc]
            body = _insert_after_definition(body, bind)
        return body

    def _create_view(
        self, buffer: Buffer, axis: int, uses: _Uses, unstrided_uses: _Uses
    ) -> tuple[Bind, dict[Expr, Expr]] | None:
        """Return a view that splits `axis` of `buffer`, and the replacements for `uses`. Return None if none fits.

        The subscripts of `unstrided_uses` contain no stride. They use the view if that needs no additional guard.
        """
        for layout in self._generate_layouts({load.index[axis]: scopes for load, scopes in uses.items()}):
            subscripts = {load: self._fit_subscript(layout, load.index[axis], scopes) for load, scopes in uses.items()}
            positive = self.ranges.synthesize_guard(
                all_of(*(op("lt", 0, s.expr) for s in layout.strides[1:-1])), LoopScope()
            )
            box_guard = all(subscripts.values()) and self._build_box_guard(buffer, axis, layout, uses, subscripts)
            if positive and box_guard:
                break
        else:
            return None
        self.guards += [
            positive,
            box_guard,
            *(guard for guarded in subscripts.values() if guarded for guard in guarded[1]),
        ]
        for load, scopes in unstrided_uses.items():
            guarded = self._fit_subscript(layout, load.index[axis], scopes)
            guarded_scopes = [LoopScope(scope.loops, (*scope.conditions, *self.guards)) for scope in scopes]
            implied = guarded and self._fit_subscript(layout, load.index[axis], guarded_scopes)
            subscripts[load] = implied if implied and all(guard is TRUE for guard in implied[1]) else None
        step, offset, row = buffer.strides[axis], layout.offset.expr, layout.strides[0].expr
        shape = (buffer.shape[axis] - offset + row - 1) // row, *layout.extents
        strides = tuple(stride.expr * step for stride in layout.strides)
        view = Buffer(
            self.name_generator(buffer.name),
            buffer.type,
            _replace_axis(buffer.shape, axis, shape),
            _replace_axis(buffer.strides, axis, strides),
        )
        loads: dict[Expr, Expr] = {
            old: view[_replace_axis(old.index, axis, new[0])] for old, new in subscripts.items() if new
        }
        return Bind(view, buffer, offset * step), loads

    def _build_box_guard(
        self, buffer: Buffer, axis: int, layout: _StridedLayout, uses: _Uses, guarded_subscripts: _GuardedSubscripts
    ) -> Expr | None:
        """Return a guard that the last element of the accesses' bounding box is within `buffer`, or None.

        Parallel loops may update the whole bounding box of the elements that they write.
        """
        if buffer not in self.written or evaluate_expr(buffer.shape[axis], self.hints) is None:
            return TRUE
        corner = layout.offset.expr
        for position, (stride, extent) in enumerate(zip(layout.strides, (None, *layout.extents), strict=True)):
            subscripts = [
                (guarded[0][position], scope)
                for use, guarded in guarded_subscripts.items()
                if guarded
                for scope in uses[use]
            ]
            try:
                corner += self.ranges.compute_min_max(subscripts)[1] * stride.expr
            except NotAffineError:
                if extent is None:
                    return self.ranges.synthesize_guard(
                        op("eq", (buffer.shape[axis] - corner) % stride.expr, 0), LoopScope()
                    )
                corner += (extent - 1) * stride.expr
        guard = op("lt", corner, buffer.shape[axis])
        return None if evaluate_expr(guard, self.hints) is False else guard

    def _generate_layouts(self, uses: dict[Expr, list[LoopScope]]) -> Iterator[_StridedLayout]:
        """Yield candidate layouts for the subscripts in `uses`, starting with the highest rank."""
        all_strides = list(dict.fromkeys(scale for flat in uses for scale in self._find_strides(flat)))
        factors: dict[Polynomial, int] = {}
        for scale in (scale for scale in all_strides if scale.growth_order[0]):
            factors[scale.primitive] = math.gcd(factors.get(scale.primitive, 0), scale.content)
        scaled = [primitive * Polynomial.from_expr(ONE * factor) for primitive, factor in factors.items()]
        constant_strides = [scale for scale in all_strides if not scale.growth_order[0]]
        offsets = [
            Polynomial.from_expr(flat).collect_coefficients(self.is_invariant).get(ONE, Polynomial()) for flat in uses
        ]
        common_offset = Polynomial(
            tuple(t for t in offsets[0].terms if t[0] and all(t in access_offset.terms for access_offset in offsets))
        )
        candidates = (
            [*scaled, *constant_strides],
            scaled,
            factors,
            *_drop_diagonal_strides([*scaled, *constant_strides]),
            *_drop_diagonal_strides(scaled),
        )
        for choice in dict.fromkeys(map(tuple, candidates)):
            strides = (*sorted(choice, key=self._estimate_stride, reverse=True), _UNIT)
            for offset in dict.fromkeys((common_offset, Polynomial())) if choice else ():
                yield _StridedLayout(strides, offset)
            with suppress(NotAffineError):
                yield from [self._shift_origin(_StridedLayout(strides, common_offset), uses)] if choice else []

    def _estimate_stride(self, stride: Polynomial) -> tuple[int, float, int]:
        """Return a sort key for the magnitude of `stride`."""
        return stride.growth_order[0], evaluate_expr(stride.expr, self.hints) or 0, stride.growth_order[1]

    def _shift_origin(self, layout: _StridedLayout, uses: dict[Expr, list[LoopScope]]) -> _StridedLayout:
        """Move the origin of `layout` to the minimum subscripts, which are negative for an interior pointer."""
        offset = layout.offset
        for axis, stride in enumerate(layout.strides):
            minimum, _ = self.ranges.compute_min_max(
                (layout.split_subscript(flat)[axis], s) for flat, ss in uses.items() for s in ss
            )
            offset += Polynomial.from_expr(minimum) * stride
        return _StridedLayout(layout.strides, offset)

    def _fit_subscript(
        self, layout: _StridedLayout, flat: Expr, scopes: list[LoopScope]
    ) -> tuple[list[Expr], list[Expr]] | None:
        """Return the subscripts of `flat` in `layout` and their guards, or None if they may exceed the extents.

        `i * n + n - 1` splits as `[i + 1, -1]`, and becomes `[i, n - 1]` by borrowing from the outer subscript.
        """
        index, guards = layout.split_subscript(flat), list[Expr]()
        for axis, extent in reversed(list(enumerate(layout.extents, 1))):
            exact = not divmod(layout.strides[axis - 1], layout.strides[axis])[1]
            for carry in (0, 1, -1) if exact else (0,):
                adjusted = index[axis] + extent * carry
                scope_guards = [
                    self.ranges.synthesize_guard(all_of(op("le", 0, adjusted), op("lt", adjusted, extent)), s)
                    for s in scopes
                ]
                if all(scope_guards) and self._is_affine(adjusted, scopes):
                    index[axis - 1 : axis + 1] = index[axis - 1] - carry, adjusted
                    guards += filter(None, scope_guards)
                    break
            else:
                return None
        if not self._is_affine(index[0], scopes):
            return (index, guards) if not layout.offset and not self._find_strides(index[0]) else None
        scope_guards = [self.ranges.synthesize_guard(op("le", 0, index[0]), scope) for scope in scopes]
        return (index, [*guards, *filter(None, scope_guards)]) if all(scope_guards) else None

    def _is_affine(self, value: Expr, scopes: list[LoopScope]) -> bool:
        return all(self.ranges.is_affine(value, scope) for scope in scopes)


def _drop_diagonal_strides(strides: list[Polynomial]) -> Iterator[tuple[Polynomial, ...]]:
    """Yield subsets of `strides` that have one stride per leading monomial.

    The diagonal access `a[k * n + k]` has the coefficient `n + 1`, which is not an axis stride.
    """
    groups: dict[object, list[Polynomial]] = {}
    for stride in sorted(strides, key=lambda stride: (len(stride.terms), stride.growth_order)):
        groups.setdefault(stride.terms[0][0], []).append(stride)
    return islice(product(*groups.values()), tuning.MAX_STRIDE_CANDIDATES)


def _replace_axis(axes: tuple[Expr, ...], axis: int, replacement: Sequence[Expr]) -> tuple[Expr, ...]:
    return *axes[:axis], *replacement, *axes[axis + 1 :]


def _insert_after_definition(body: Block, bind: Bind) -> Block:
    """Insert `bind` after the allocation of its source, or at the start of `body` if the source is a parameter."""
    if Alloc(bind.source) not in walk_statements(body):
        return bind, *body
    return map_statements(body, lambda stmt: (stmt, bind) if stmt == Alloc(bind.source) else (stmt,))

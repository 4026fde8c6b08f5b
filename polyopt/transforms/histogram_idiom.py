"""Histogram idiom recognition: replace one pass over the data per label with a single pass that fills a table.

for c in range(k):                      for i in range(n):
    total = 0.0                             if 0 <= label[i] < k: table[label[i]] += x[i]
    for i in range(n):          ->      for c in range(k):
        if label[i] == c:                   total = 0.0
            total += x[i]                   total += table[c]
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from polyopt.analysis.alias import AliasAnalysis
from polyopt.analysis.loop_info import build_loop_nest
from polyopt.analysis.reductions import find_accumulators
from polyopt.analysis.value_range.flow_facts import FlowFacts
from polyopt.ir import (
    F32,
    F64,
    FALSE,
    INT,
    TRUE,
    ZERO,
    Alloc,
    Assign,
    Block,
    Buffer,
    Check,
    Expr,
    For,
    Function,
    If,
    Load,
    Op,
    Stmt,
    Var,
    all_of,
    cast,
    make_buffer,
    op,
)
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.expr import to_terms
from polyopt.ir.names import NameGenerator
from polyopt.ir.reductions import ReductionUpdate, get_reduction_identity, match_reduction_update
from polyopt.ir.traversal import (
    collect_loads,
    collect_loop_variables,
    collect_nodes,
    collect_operands,
    get_operands,
    has_loop_break,
    map_blocks,
    map_statements,
    substitute_block,
    substitute_expr,
    walk_statements,
)
from polyopt.transforms.redirect_accesses import redirect_accesses
from polyopt.transforms.simplify.rewriter import ExprRewriter


def recognize_histograms(function: Function) -> Function:
    """Rewrite the per-label reductions in `function` as a scatter into a table, followed by table lookups."""
    name_generator, aliases = NameGenerator.from_function(function), AliasAnalysis(function)

    def visit_statement(stmt: Stmt) -> Block:
        if (
            not isinstance(stmt, For)
            or stmt.step != 1
            or not collect_loop_variables(stmt.body)
            or has_loop_break(stmt.body)
        ):
            return (stmt,)
        rewriter = _HistogramRewriter(stmt, function, name_generator, aliases)
        body = rewriter.rewrite_block(stmt.body)
        return (*rewriter.prologue, replace(stmt, body=body)) if rewriter.prologue else (stmt,)

    tests = (node for stmt in walk_statements(function.body) for node in collect_nodes(*get_operands(stmt)))
    if not any(isinstance(node, Op) and node.name == "eq" and collect_loads(node) for node in tests):
        return function
    return replace(function, body=map_statements(function.body, visit_statement))


class _HistogramRewriter:
    """Rewrites the body of one loop over labels, and collects the code that fills the tables in `prologue`."""

    def __init__(self, loop: For, function: Function, name_generator: NameGenerator, aliases: AliasAnalysis) -> None:
        self.loop, self.math, self.name_generator, self.aliases = loop, function.math, name_generator, aliases
        self.written = get_effects(loop).writes
        self.private = {stmt.buffer for stmt in walk_statements(loop.body) if isinstance(stmt, Alloc)}
        self.masks: dict[Symbol, Callable[[tuple[Expr, ...]], Expr]] = {}
        self.prologue: list[Stmt] = []

    def rewrite_block(self, block: Block) -> Block:
        """Rewrite the reduction nests in `block`.

        A nest is hoisted only past conditions on scalars that the loop assigns. Any other condition may be what keeps
        its accesses in bounds.
        """
        result: list[Stmt] = []
        for position, stmt in enumerate(block):
            reads_only_loop_scalars = all(
                isinstance(name, Var) and name in self.written
                for operand in get_operands(stmt)
                for name in collect_symbols(operand)
            )
            if (
                isinstance(stmt, If)
                and reads_only_loop_scalars
                and self.loop.var not in collect_symbols(stmt.condition)
            ):
                result.append(map_blocks(stmt, self.rewrite_block))
            elif any(not isinstance(s, Assign | Alloc | For | If) for s in walk_statements([stmt])):
                if not (isinstance(stmt, Check) and reads_only_loop_scalars):
                    return (*result, *block[position:])
                result.append(stmt)
            else:
                result += (self._rewrite_nest(stmt) if isinstance(stmt, For) else None) or (stmt,)
        return tuple(result)

    def _is_invariant(self, names: frozenset[Symbol]) -> bool:
        """Return whether the loop writes none of `names`, directly or through an alias."""
        return not self.aliases.may_conflict(names, self.written)

    def _record_mask(self, nest: For) -> None:
        """Record the private array that `nest` defines elementwise from the label and loop-invariant values, if any."""
        *levels, last = walk_statements([nest])
        if not (isinstance(last, Assign) and isinstance(target := last.target, Load) and target.buffer in self.private):
            return
        ranges = [(s.var, s.start, s.stop, s.step) if isinstance(s, For) else None for s in levels]
        covers_buffer = ranges == [
            (var, ZERO, size, 1) for var, size in zip(target.index, target.buffer.shape, strict=True)
        ]
        writers = [
            stmt
            for stmt in walk_statements(self.loop.body)
            if isinstance(stmt, Assign) and target.buffer in get_effects(stmt).writes
        ]
        if (
            covers_buffer
            and len(writers) == 1
            and self._is_invariant(collect_symbols(last.value) - {self.loop.var, *collect_loop_variables([nest])})
        ):
            self.masks[target.buffer] = lambda index: substitute_expr(
                last.value, dict(zip(target.index, index, strict=True))
            )

    def _rewrite_nest(self, original: For) -> Block | None:
        """Return the table lookups that replace `original`, or None if it is not a per-label reduction."""
        (nest,) = redirect_accesses((original,), self.masks)
        self._record_mask(original)
        if any(isinstance(stmt, Assign) and not match_reduction_update(stmt) for stmt in walk_statements([nest])):
            return None
        updates_by_name, written = find_accumulators((nest,)), get_effects(nest).writes - collect_loop_variables([nest])
        updates = [update for group in updates_by_name.values() for update in group]
        label = self._match_label_test(nest)
        if (
            label is None
            or updates_by_name.keys() != written
            or not all(update.may_reorder(self.math) for update in updates)
        ):
            return None
        if not all(
            isinstance(a, Var) or (a in self.private and self._is_invariant(get_effects(Alloc(a)).reads))
            for a in updates_by_name
        ):
            return None
        test, key = label
        negated_test = op("ne", *test.children)
        matching_nest = substitute_block((nest,), {test: TRUE, negated_test: FALSE})
        external_reads = get_effects(*matching_nest).reads - written
        inputs = (external_reads | collect_symbols(key)) - collect_loop_variables([nest])
        bounds = collect_symbols(self.loop.start) | collect_symbols(self.loop.stop)
        if not self._is_invariant(inputs | bounds) or not _is_noop_block(
            substitute_block((nest,), {test: FALSE, negated_test: TRUE})
        ):
            return None
        tables = {array: self._allocate_table(array, group[0].operator) for array, group in updates_by_name.items()}
        self.prologue.append(
            If(op("lt", self.loop.start, self.loop.stop), self._build_scatter(matching_nest, key, tables))
        )
        return tuple(
            stmt for array, group in updates_by_name.items() for stmt in self._build_gather(group[0], tables[array])
        )

    def _match_label_test(self, nest: Stmt) -> tuple[Expr, Expr] | None:
        """Return the only equality test of the induction variable against data in `nest`, and its solution."""
        all_nodes = collect_nodes(*collect_operands([nest]))
        var = self.loop.var
        tests = [
            node for node in all_nodes if isinstance(node, Op) and node.name == "eq" and var in collect_nodes(node)
        ]
        if len(tests) != 1 or tests[0].args[0].type != INT:
            return None
        if any(
            isinstance(node, Op) and node.name == "select" and tests[0] in collect_nodes(*node.args[1:])
            for node in all_nodes
        ):
            return None
        difference = tests[0].args[0] - tests[0].args[1]
        sign = to_terms(difference).get(var, 0)
        key = var - difference * sign
        return (tests[0], key) if abs(sign) == 1 and collect_loads(key) and var not in collect_nodes(key) else None

    def _allocate_table(self, array: Symbol, operator: str) -> Buffer:
        """Allocate one copy of the accumulator `array` per label, initialized to the identity of `operator`."""
        shape = op("max", self.loop.stop - self.loop.start, 0), *(array.shape if isinstance(array, Buffer) else ())
        table = make_buffer(
            self.name_generator("table"), F64 if array.type == F32 and operator == "add" else array.type, shape
        )
        self.prologue += [
            Alloc(table),
            *self._build_nest(shape, lambda index: Assign(table[index], get_reduction_identity(operator, table.type))),
        ]
        return table

    def _build_nest(self, shape: tuple[Expr, ...], build_statement: Callable[[tuple[Expr, ...]], Stmt]) -> Block:
        index = tuple(Var(self.name_generator("e"), INT) for _ in shape)
        return (build_loop_nest(index, shape, replace(build_statement(index), location=self.loop.location)),)

    def _build_scatter(self, block: Block, key: Expr, tables: dict[Symbol, Buffer]) -> Block:
        """Redirect each reduction update in `block` to the row of its table in `tables` for the label `key`."""
        is_in_range = all_of(op("le", self.loop.start, key), op("lt", key, self.loop.stop))

        def visit_statement(stmt: Stmt) -> Iterator[Stmt]:
            if not isinstance(stmt, Assign) or not (update := match_reduction_update(stmt)):
                yield stmt
                return
            element = tables[update.symbol][(key - self.loop.start, *update.target.children)]
            value = op(update.operator, element, cast(update.operand, element.type))
            yield If(is_in_range, (replace(stmt, target=element, value=value),), location=stmt.location)

        return map_statements(block, visit_statement)

    def _build_gather(self, update: ReductionUpdate, table: Buffer) -> Block:
        """Build the statements that combine the current label's row of `table` into the accumulator of `update`."""

        def combine_element(index: tuple[Expr, ...]) -> Stmt:
            target = update.symbol[index] if isinstance(update.symbol, Buffer) else update.symbol
            value = cast(table[(self.loop.var - self.loop.start, *index)], target.type)
            return Assign(target, op(update.operator, target, value))

        return self._build_nest(table.shape[1:], combine_element)


def _is_noop_block(block: Block) -> bool:
    """Return whether every update in `block` is unreachable or has its operator's identity as the operand."""

    def is_false(condition: Expr) -> bool:
        is_conjunction = isinstance(condition, Op) and condition.name == "and"
        return condition is FALSE or (is_conjunction and any(map(is_false, condition.children)))

    def is_noop(stmt: Stmt) -> bool:
        match stmt:
            case For(body=body):
                return _is_noop_block(body)
            case If(condition, then, otherwise):
                return (is_false(condition) or _is_noop_block(then)) and _is_noop_block(otherwise)
        update = match_reduction_update(stmt)
        if update is None:
            return False
        value, neutral = update.operand, get_reduction_identity(update.operator, update.target.type)
        if isinstance(value, Op) and value.name == "select" and is_false(value.args[0]):
            value = value.args[2]
        if not value.type.is_float:
            value = ExprRewriter(Counter(), late=False, math="strict")(value, FlowFacts())
        return value is neutral or (not value.type.is_float and evaluate_expr(value, {}) == evaluate_expr(neutral, {}))

    return all(map(is_noop, block))

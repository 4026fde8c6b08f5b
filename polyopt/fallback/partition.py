"""Partition a function into an interpreted driver and outlined functions, which are compiled as separate kernels.

    def f(a, b):                          def f(a, b):
        for i in range(len(a)):               m = outlined0(a)           def outlined0(a):
            a[i, i] += 1                      x = np.linalg.solve(m, b)      for i in range(len(a)):
        m = a @ a.T                           return x                           a[i, i] += 1
        x = np.linalg.solve(m, b)                                            m = a @ a.T
        return x                                                             return m

An outlined function takes its live-in variables and returns its live-out variables, so it is specialized on their
values at its first call. If it contains another unsupported construct, it is partitioned recursively.
A blocked statement is one that the driver must interpret. Every set of blocked statements gives a correct partition.
"""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from types import CodeType

from polyopt.errors import Location
from polyopt.fallback.outline import HOOKS_NAME, OutlinedRegion, build_function_def, parse_statements
from polyopt.frontend.python.interpreter import liveness
from polyopt.frontend.python.interpreter.liveness import Names
from polyopt.runtime.bind_arguments import get_parameter_names

HOT_ITERATIONS = 1000
_MAX_OPTIONAL_OUTPUTS = 4

_FRAME_INSPECTING_NAMES = {"locals", "vars", "eval", "exec", "dir", "_getframe", "currentframe", "breakpoint"}
_COMPILABLE = (
    ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.For | ast.While | ast.If | ast.With
    | ast.Return | ast.Break | ast.Continue | ast.Pass | ast.Assert | ast.Raise
)  # fmt: skip
_MUTABLE = ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp | ast.SetComp
_OPERATION = ast.BinOp | ast.Compare | ast.Call | ast.AugAssign

_COUNT_ITERATION = f"""\
{HOOKS_NAME}iterations += 1
if {HOOKS_NAME}iterations == {HOT_ITERATIONS}:
    {HOOKS_NAME}.warn_hot_loop({{line}})
"""


@dataclass(frozen=True)
class PartitionedFunction:
    """The syntax trees of a driver and of the outlined functions that it calls."""

    driver: ast.FunctionDef
    """Takes one positional argument per parameter of the original function."""
    outlined_functions: tuple[ast.FunctionDef, ...]
    has_loops: bool
    """Whether the driver contains an interpreted loop."""


def list_statements(tree: ast.FunctionDef) -> list[ast.stmt]:
    """Return the statements of `tree`, including nested blocks but excluding nested scopes."""
    return [node for node in liveness.iterate_scope_nodes(*tree.body) if isinstance(node, ast.stmt)]


def find_blocked_statements(tree: ast.FunctionDef, locations: Iterable[Location]) -> frozenset[int]:
    """Return the indices in `list_statements(tree)` of the innermost statements that contain `locations`."""

    def contains_location(stmt: ast.stmt, location: Location) -> bool:
        if not location.column:
            return stmt.lineno <= location.line <= (stmt.end_lineno or 0)
        return (
            (stmt.lineno, stmt.col_offset)
            <= (location.line, location.column - 1)
            < (stmt.end_lineno, stmt.end_col_offset)
        )

    all_statements = list_statements(tree)
    innermost = set()
    for location in locations:
        enclosing = {stmt for stmt in all_statements if contains_location(stmt, location)}
        innermost |= {
            stmt for stmt in enclosing if len(enclosing.intersection(liveness.iterate_scope_nodes(stmt))) == 1
        }
    return frozenset(position for position, stmt in enumerate(all_statements) if stmt in innermost)


def partition_function(tree: ast.FunctionDef, code: CodeType, blocked: frozenset[int]) -> PartitionedFunction:
    """Partition `tree`, which is modified in place, around the statements whose indices are in `blocked`.

    `code` is the code object of `tree`.
    """
    partitioner = _Partitioner(tree, code, blocked)
    names = get_parameter_names(code)
    body = partitioner.partition_block(
        tree.body, _VariableState(frozenset(names), frozenset(names), partitioner.captured, partitioner.captured)
    )
    driver = build_function_def(tree.name, names, [*parse_statements(f"{HOOKS_NAME}iterations = 0", tree), *body], tree)
    _DriverInstrumenter(code).generic_visit(driver)
    return PartitionedFunction(
        ast.fix_missing_locations(driver), tuple(partitioner.outlined_functions), partitioner.has_loops
    )


@dataclass(frozen=True)
class _VariableState:
    """The dataflow facts about the variables of a block."""

    bound: Names
    """The variables that are definitely bound at the start of the block."""
    maybe_bound: Names
    """The variables that may be bound at the start of the block."""
    live: Names
    """The variables that are live at any exit of the block."""
    always_live: Names
    """The variables that must stay current, because a closure or the code after a suppressed exception reads them."""


class _Partitioner:
    def __init__(self, tree: ast.FunctionDef, code: CodeType, blocked: frozenset[int]) -> None:
        self.name = tree.name
        self.outlined_functions: list[ast.FunctionDef] = []
        self.has_loops = False
        self.locals = frozenset(code.co_varnames + code.co_cellvars)
        self.captured = frozenset(code.co_cellvars) & liveness.find_mentioned_names(*liveness.find_closures(*tree.body))
        self.nonlocal_names = liveness.find_nonlocal_names(liveness.iterate_scope_nodes(*tree.body))
        self.volatile = self.locals & liveness.find_nonlocal_names(ast.walk(tree))
        inspects_frame = not _FRAME_INSPECTING_NAMES.isdisjoint(code.co_names)
        self.blocked = {
            stmt for position, stmt in enumerate(list_statements(tree)) if inspects_frame or position in blocked
        }

    def partition_block(self, block: Sequence[ast.stmt], context: _VariableState) -> list[ast.stmt]:
        """Return the driver statements for `block`, with each profitable compilable region replaced by a call."""
        live: list[Names] = []
        needed = context.live
        for stmt in reversed(block):
            live.insert(0, needed | (context.live if liveness.has_loop_jump(stmt) else context.always_live))
            needed = liveness.compute_live_before([stmt], live[0])
        result: list[ast.stmt] = []
        start = 0
        while start < len(block):
            region = self._find_longest_region(block[start:], live[start:], context)
            consumed = region or [block[start]]
            start += len(consumed)
            region_context = replace(context, live=live[start - 1])
            context = replace(
                region_context,
                bound=region_context.bound | liveness.find_killed_names(consumed),
                maybe_bound=region_context.maybe_bound | liveness.find_mentioned_names(*consumed),
                live=context.live,
            )
            if region:
                result += self._outline_region(region, region_context) if _is_profitable(region) else region
            else:
                result.append(self._partition_nested_blocks(consumed[0], region_context))
        return result

    def _find_longest_region(
        self, block: Sequence[ast.stmt], live: Sequence[Names], context: _VariableState
    ) -> list[ast.stmt]:
        """Return the longest prefix of `block` that can be outlined without exceeding `_MAX_OPTIONAL_OUTPUTS`."""
        length, maybe_unbound, bound, always_live = 0, frozenset[str](), context.bound, context.always_live
        for position, stmt in enumerate(block):
            written = liveness.find_stored_names(stmt)
            is_compound = hasattr(stmt, "body")
            if not self._may_compile(stmt) or (is_compound and written & always_live):
                break
            bound |= liveness.find_killed_names([stmt])
            maybe_unbound = (maybe_unbound | written) - bound
            if len(maybe_unbound & live[position]) <= _MAX_OPTIONAL_OUTPUTS:
                length = position + 1
            if written & always_live or isinstance(stmt, ast.Return):
                break
        return list(block[:length])

    def _may_compile(self, stmt: ast.stmt) -> bool:
        """Return whether `stmt` may be outlined. Lists and dicts are created in the driver to preserve identity."""
        inner = [node for node in liveness.iterate_scope_nodes(stmt) if isinstance(node, ast.stmt)]
        return (
            all(isinstance(node, _COMPILABLE) and node not in self.blocked for node in inner)
            and not (isinstance(stmt, ast.Assign) and isinstance(stmt.value, _MUTABLE))
            and not (liveness.has_loop_jump(stmt) or liveness.find_closures(stmt))
            and not any(
                isinstance(node, ast.NamedExpr | ast.withitem) and liveness.find_stored_names(node)
                for node in ast.walk(stmt)
            )
            and not (
                liveness.find_stored_names(stmt) & self.nonlocal_names
                or liveness.find_mentioned_names(stmt) & self.volatile
            )
        )

    def _outline_region(self, region: list[ast.stmt], context: _VariableState) -> list[ast.stmt]:
        """Outline `region`, and return the statements that call the outlined function."""
        assigned, killed = liveness.find_stored_names(*region), liveness.find_killed_names(region)
        outputs = frozenset[str]() if isinstance(region[-1], ast.Return) else assigned & context.live
        inputs = self.locals & (
            liveness.compute_live_before(region, frozenset()) | (outputs & context.bound) - killed
        ) - (assigned - context.maybe_bound)
        optional = sorted(outputs - killed - inputs)
        flags = {name: self._get_unused_name(f"{HOOKS_NAME}has_{name}") for name in optional}
        outlined = OutlinedRegion(region, sorted(inputs), sorted(outputs.difference(optional)), flags)
        self.outlined_functions.append(outlined.build_definition(self.name))
        return outlined.build_call(len(self.outlined_functions) - 1)

    def _get_unused_name(self, name: str) -> str:
        return self._get_unused_name(f"{name}_") if name in self.locals else name

    def _partition_nested_blocks(self, stmt: ast.stmt, context: _VariableState) -> ast.stmt:
        """Keep `stmt` in the driver, and partition its nested blocks."""
        self.has_loops |= any(isinstance(node, liveness.Loop) for node in liveness.iterate_scope_nodes(stmt))
        header = [child for child in ast.iter_child_nodes(stmt) if not isinstance(child, ast.stmt)]
        context = replace(
            context,
            maybe_bound=context.maybe_bound
            | liveness.find_mentioned_names(*[stmt] if isinstance(stmt, liveness.Loop) else header),
        )
        match stmt:
            case ast.If():
                stmt.body = self.partition_block(stmt.body, context)
                stmt.orelse = self.partition_block(stmt.orelse, context)
            case ast.For() | ast.While():
                targets = liveness.find_stored_names(stmt.target) if isinstance(stmt, ast.For) else frozenset()
                body_context = replace(
                    context,
                    bound=context.bound | targets,
                    live=context.live | liveness.compute_live_before([stmt], context.live),
                )
                stmt.body = self.partition_block(stmt.body, body_context)
                stmt.orelse = self.partition_block(stmt.orelse, context)
            case ast.With():
                stmt.body = self.partition_block(
                    stmt.body, replace(context, always_live=context.always_live | context.live)
                )
        return stmt


def _is_profitable(region: Sequence[ast.stmt]) -> bool:
    """Return whether `region` has a loop or enough operations to justify compilation.

    A single call of a helper needs no outlining, because the helper is compiled as a separate kernel.
    """
    nodes = list(liveness.iterate_scope_nodes(*region))
    return (
        any(isinstance(n, liveness.Loop | liveness.Comprehension) for n in nodes)
        or sum(1 for n in nodes if isinstance(n, _OPERATION)) > 2
    )


class _DriverInstrumenter(ast.NodeTransformer):
    """Instruments a driver to count loop iterations, and to pass each callee to the hook that compiles it."""

    def __init__(self, code: CodeType) -> None:
        self.function_name = code.co_name

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, liveness.Scope):
            return node
        self.generic_visit(node)
        if isinstance(node, liveness.Loop):
            node.body[:0] = parse_statements(_COUNT_ITERATION.format(line=node.lineno), node)
        elif isinstance(node, ast.Call) and liveness.find_mentioned_names(node.func).isdisjoint(
            (HOOKS_NAME, self.function_name, "super")
        ):
            hook = ast.Attribute(ast.Name(HOOKS_NAME, ast.Load()), "resolve_callee", ast.Load())
            node.func = ast.Call(hook, [node.func], [])
        return node

"""Desugar lambdas, generator reductions and loops over Cartesian products into simpler statements.

The new trees are cached, because the decisions of earlier lowering attempts are keyed by syntax node.
"""

import ast
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from polyopt.frontend.python.interpreter.liveness import SyntaxLiveness
from polyopt.frontend.python.library.registry import LibraryFunction
from polyopt.frontend.python.semantics import compensated_sum
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import Value


def _fill_locations(tree: ast.AST, origin: ast.AST) -> None:
    """Copy the source location of `origin` to each node of `tree` that has none."""
    for node in ast.walk(tree):
        if not hasattr(node, "lineno"):
            ast.copy_location(node, origin)


def _build_load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _build_assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _build_call(lowering: Callable[..., Value], *args: ast.expr) -> ast.expr:
    entry: Any = LibraryFunction(lowering.__name__, lowering)
    return ast.Call(ast.Constant(entry), list(args), [])


def _build_function(name: str, args: ast.arguments, body: list[ast.stmt], origin: ast.AST) -> ast.FunctionDef:
    _fill_locations(tree := ast.FunctionDef(name, args, body, []), origin)
    return tree


@lru_cache(maxsize=1024)
def convert_lambda(node: ast.Lambda) -> ast.FunctionDef:
    """Return a `def` that is equivalent to the lambda `node`."""
    return _build_function("lambda", node.args, [ast.Return(node.body)], node)


def reject_walrus(comprehension: ast.expr) -> None:
    """Raise `LoweringError` if `comprehension` contains an assignment expression."""
    if any(isinstance(node, ast.NamedExpr) for node in ast.walk(comprehension)):
        raise LoweringError("`:=` in a comprehension", "write a loop")


@lru_cache(maxsize=1024)
def build_reduction_function(items: ast.GeneratorExp | ast.ListComp, name: str) -> ast.FunctionDef:
    """Return a function of the first iterable of `items` that computes its `sum`, `any` or `all`, as `name` selects."""
    reject_walrus(items)
    total, inner = "_total.", list[ast.stmt]()
    if name == "sum":
        compensation = "_lost."
        start = [_build_assign(total, ast.Constant(0)), _build_assign(compensation, ast.Constant(0.0))]
        end = ast.Return(_build_call(compensated_sum.apply_compensation, _build_load(total), _build_load(compensation)))
        state = ast.Tuple([ast.Name(total, ast.Store()), ast.Name(compensation, ast.Store())], ast.Store())
        inner.append(
            ast.Assign(
                [state],
                _build_call(compensated_sum.add_compensated, _build_load(total), _build_load(compensation), items.elt),
            )
        )
    else:
        start, end = [], ast.Return(ast.Constant(name == "all"))
        exit_condition = items.elt if name == "any" else ast.UnaryOp(ast.Not(), items.elt)
        inner.append(ast.If(exit_condition, [ast.Return(ast.Constant(name == "any"))], []))
    for generator in reversed(items.generators):
        for test in reversed(generator.ifs):
            inner = [ast.If(test, inner, [])]
        iterable = _build_load(FIRST_ITERABLE) if generator is items.generators[0] else generator.iter
        inner = [ast.For(generator.target, iterable, inner, [])]
    parameters = ast.arguments([], [ast.arg(FIRST_ITERABLE)], None, [], [], None, [])
    return _build_function(name, parameters, [*start, *inner, end], items)


FIRST_ITERABLE = "_items."
"""The parameter of a reduction function. As in Python, the first iterable is evaluated in the enclosing scope."""


def _has_break(block: Sequence[ast.stmt]) -> bool:
    for stmt in block:
        inner = [*getattr(stmt, "orelse", ()), *(stmt.body if isinstance(stmt, ast.If | ast.With) else ())]
        if isinstance(stmt, ast.Break) or _has_break(inner):
            return True
    return False


@lru_cache(maxsize=1024)
def build_nested_loops(loop: ast.For, depth: int, liveness: SyntaxLiveness) -> tuple[ast.For, list[str]]:
    """Convert `loop` over a product of `depth` factors to a loop nest. Return it and the factors' variable names."""
    if _has_break(loop.body) or not depth:
        raise LoweringError("`break` in a loop over a product, or a product with no factors", "write nested loops")
    sources, items = ([f"_{role}.{loop.lineno}.{level}" for level in range(depth)] for role in ("factor", "i"))
    body = [ast.Assign([loop.target], ast.Tuple(list(map(_build_load, items)), ast.Load())), *loop.body]
    for source, item in zip(reversed(sources), reversed(items), strict=True):
        body = [nest := ast.For(ast.Name(item, ast.Store()), _build_load(source), body, [])]
    nest.orelse = loop.orelse
    _fill_locations(nest, loop)
    liveness.substitute_loop(loop, nest)
    return nest, sources

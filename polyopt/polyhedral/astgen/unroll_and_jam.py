"""Unroll a loop and merge the copies of its inner loops.

for i in range(n):                 for i in range(0, n - n % 2, 2):
    for j in range(m):                 for j in range(m):
        y[j] += a[i, j]                    y[j] += a[i, j]
                                           y[j] += a[i + 1, j]
                                   for i in range(n - n % 2, n): ...
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import groupby

from polyopt.analysis.loop_info import compute_loop_extent
from polyopt.ir import Block, For, If, LoopKind, Stmt, Var, op
from polyopt.ir.names import NameGenerator
from polyopt.ir.traversal import (
    collect_loop_variables,
)
from polyopt.transforms.clone import clone_block
from polyopt.transforms.unroll import copy_iterations


def unroll_and_jam(loop: For, factor: int, mergeable: Container[Var], name_generator: NameGenerator) -> Block:
    """Return `loop` unrolled by `factor`, followed by a remainder loop.

    Copies of an inner loop are fused only if its variable is in `mergeable` and their bounds are equal.
    """
    step_size = abs(loop.step)
    trip_count = op("max", compute_loop_extent(loop) + step_size - 1, 0) // step_size
    remainder_start = loop.start + trip_count // factor * (factor * loop.step)
    copies = [
        clone_block(copy, name_generator, keep_loop_variables=True) for copy in copy_iterations(loop, loop.var, factor)
    ]
    main = replace(loop, stop=remainder_start, step=loop.step * factor, body=_fuse_copies(copies, mergeable))
    return main, replace(loop, start=remainder_start, kind=LoopKind.SERIAL, reduces=frozenset())


def _fuse_copies(copies: Sequence[Block], mergeable: Container[Var]) -> Block:
    """Concatenate `copies` of a loop body, fusing the inner loops over `mergeable` variables and their guards."""

    def can_fuse(row: tuple[Stmt, ...]) -> bool:
        match row[0]:
            case For(var, start, stop):
                return var in mergeable and all(isinstance(s, For) and (s.start, s.stop) == (start, stop) for s in row)
            case If(condition, then, ()):
                has_same_condition = all(isinstance(s, If) and s.condition is condition for s in row)
                return has_same_condition and any(var in mergeable for var in collect_loop_variables(then))
        return False

    result: list[Stmt] = []
    for is_fusible, rows in groupby(zip(*copies, strict=True), can_fuse):
        if not is_fusible:
            result += [stmt for copy in zip(*rows, strict=True) for stmt in copy]
            continue
        for row in rows:
            if inner := [stmt for stmt in row if isinstance(stmt, For)]:
                reduces = frozenset().union(*(stmt.reduces for stmt in inner))
                result.append(replace(inner[0], body=_fuse_copies([s.body for s in inner], mergeable), reduces=reduces))
            else:
                branches = [stmt for stmt in row if isinstance(stmt, If)]
                result.append(replace(branches[0], then=_fuse_copies([s.then for s in branches], mergeable)))
    return tuple(result)

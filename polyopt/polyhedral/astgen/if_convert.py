"""If-convert an argmin or argmax whose scalars the schedule has expanded into arrays.

After loop interchange, the innermost loop updates many independent argmax states. Their elements are private, so they
can be stored unconditionally, which is faster than a masked store:

    if x[k, j] > best[j]:            ->      index[j] = k if x[k, j] > best[j] else index[j]
        best[j] = x[k, j]                    best[j] = x[k, j] if x[k, j] > best[j] else best[j]
        index[j] = k
"""

from collections.abc import Set
from dataclasses import replace

from polyopt.analysis.reductions import find_arg_reduction_key
from polyopt.ir import Assign, Block, If, Load, Stmt, op
from polyopt.ir.traversal import collect_stores, map_statements


def if_convert_arg_reductions(body: Block, expanded_scalars: Set[Load]) -> Block:
    """Return `body` with selects for each argmin or argmax whose state includes one of `expanded_scalars`."""

    def visit_statement(stmt: Stmt) -> Block:
        if not isinstance(stmt, If) or not collect_stores(stmt.then):
            return (stmt,)
        if (key := find_arg_reduction_key(stmt, expanded_scalars)) is None:
            return (stmt,)
        updates = [update for update in stmt.then if isinstance(update, Assign)]
        # The condition reads the key, so the key is assigned last.
        updates.sort(key=lambda update: update.target is key)
        return tuple(replace(u, value=op("select", stmt.condition, u.value, u.target)) for u in updates)

    return map_statements(body, visit_statement) if expanded_scalars else body

"""Dead store elimination: a table that is initialized and then computed needs only its border initialized.

If the two nests are fused, the initialization is nearly free. This pass handles nests that another strategy pinned.
"""

from polyopt.polyhedral.primitives.inline_contract import remove_dead_instances
from polyopt.polyhedral.schedule_tree import is_pinned
from polyopt.polyhedral.scop import Scop
from polyopt.target import tuning


def apply_dead_store_elimination(scop: Scop) -> Scop:
    """Remove the dead instances of each initialization in `scop` whose array a pinned nest overwrites."""
    for name, statement in list(scop.statements.items()):
        if statement.assignment is None or len(statement.accesses) > 1 or len(statement.iterators) < 2:
            continue
        (store,) = statement.accesses
        pinned_writers = [
            writer
            for writer in scop.get_writers(store.array)
            if any(map(is_pinned, scop.enclosing_loops[writer.name][:1]))
        ]
        if pinned_writers and statement not in pinned_writers and not store.reads:
            trimmed = remove_dead_instances(scop, name)
            if 0 < len(trimmed.statements.keys() - scop.statements.keys()) <= tuning.MAX_INITIALIZATION_PARTS:
                scop = trimmed.add_remark(
                    pinned_writers[0].name,
                    "storage",
                    f"line {statement.location.line} initializes only the elements that are not overwritten",
                )
    return scop

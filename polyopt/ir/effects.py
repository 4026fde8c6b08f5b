"""Read and write sets of expressions and statements."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import lru_cache

from polyopt.ir.expr import Buffer, Expr, Load, Var
from polyopt.ir.gpu import Atomic, IfShufflesSupported
from polyopt.ir.stmt import Assign, Bind, Block, Call, Check, For, If, Return, ReturnedView, Stmt, VectorStore
from polyopt.ir.traversal import (
    collect_calls,
    collect_loads,
    collect_nodes,
    collect_operands,
    collect_variables,
    get_child_blocks,
    get_direct_writes,
    get_operands,
    walk_statements,
)

Symbol = Var | Buffer


@dataclass(frozen=True)
class Effects:
    """The symbols that a sequence of statements reads and writes."""

    reads: frozenset[Symbol]
    """An access to a buffer also reads the variables in its shape and strides."""
    writes: frozenset[Symbol]
    """Includes loop variables, and buffers that are allocated or bound."""
    upward_exposed: frozenset[Var]
    """Scalars that may be read before they are written."""
    killed: frozenset[Var]
    """Scalars that are written on every path that reaches the end."""

    @property
    def symbols(self) -> frozenset[Symbol]:
        return self.reads | self.writes


@lru_cache(maxsize=1 << 12)
def get_layout_variables(buffer: Buffer) -> frozenset[Symbol]:
    """Return the variables in the shape and strides of `buffer`."""
    return frozenset(collect_variables(*buffer.shape, *buffer.strides))


@lru_cache(maxsize=1 << 14)
def collect_symbols(value: Expr) -> frozenset[Symbol]:
    """Return the variables and buffers that `value` reads, including the layout variables of those buffers."""
    symbols: set[Symbol] = set()
    for node in collect_nodes(value):
        if isinstance(node, Var):
            symbols.add(node)
        elif isinstance(node, Load):
            symbols |= {node.buffer, *get_layout_variables(node.buffer)}
    return frozenset(symbols)


def is_scalar_invariant(value: Expr, written: Container[Symbol]) -> bool:
    """Return whether `value` reads neither memory nor a scalar in `written`."""
    return all(isinstance(symbol, Var) and symbol not in written for symbol in collect_symbols(value))


def is_invariant(value: Expr, loop: For) -> bool:
    """Return whether `loop` writes no symbol that `value` reads."""
    return collect_symbols(value).isdisjoint(get_effects(loop).writes)


def collect_loaded_buffers(block: Block) -> set[Buffer]:
    """Return the buffers whose elements `block` or its callees may load. `Effects.reads` also has those only named."""
    loaded = {load.buffer for load in collect_loads(*collect_operands(block))}
    return loaded.union(*(call.read_buffers for call in collect_calls(block)))


def may_raise(block: Iterable[Stmt]) -> bool:
    """Return whether `block` contains a check, or a call that may raise."""
    return any(isinstance(s, Check) or (isinstance(s, Call) and s.may_raise) for s in walk_statements(block))


def get_effects(*block: Stmt) -> Effects:
    """Return the effects of executing the statements of `block` in order."""
    if len(block) == 1:
        return _get_statement_effects(block[0])
    reads: set[Symbol] = set()
    writes: set[Symbol] = set()
    upward_exposed: set[Var] = set()
    killed: set[Var] = set()
    for stmt_effects in map(_get_statement_effects, block):
        reads |= stmt_effects.reads
        writes |= stmt_effects.writes
        upward_exposed |= stmt_effects.upward_exposed - killed
        killed |= stmt_effects.killed
    return Effects(frozenset(reads), frozenset(writes), frozenset(upward_exposed), frozenset(killed))


def _get_statement_effects(stmt: Stmt) -> Effects:
    """Return the effects of `stmt`, which are cached on the immutable statement."""
    cached: Effects | None = vars(stmt).get("_effects")
    if cached is None:
        cached = vars(stmt)["_effects"] = _compute_effects(stmt)
    return cached


def _compute_effects(stmt: Stmt) -> Effects:
    reads: set[Symbol] = set().union(*map(collect_symbols, get_operands(stmt)))
    match stmt:
        case VectorStore("scatter_add", _, base):
            reads |= collect_symbols(base)
        case Assign(Load(buffer)) | Atomic(Load(buffer)) | VectorStore(base=Load(buffer)):
            reads |= get_layout_variables(buffer)
        case Bind(_, source):
            reads.add(source)
        case Return(values):
            reads |= {value.buffer for value in values if isinstance(value, ReturnedView)}
        case Call():
            # An array that the callee ignores counts as read, so that it stays defined.
            reads |= stmt.read_buffers | (stmt.buffers - stmt.written_buffers)
            reads.update(*map(get_layout_variables, stmt.buffers))
    definitions = get_direct_writes(stmt)
    nested_effects = [get_effects(*block) for block in get_child_blocks(stmt)]
    upward_exposed = {symbol for symbol in reads if isinstance(symbol, Var)}
    upward_exposed |= {var for nested in nested_effects for var in nested.upward_exposed if var not in definitions}
    if isinstance(stmt, (If, IfShufflesSupported)):
        killed = nested_effects[0].killed & nested_effects[1].killed
    elif nested_effects:
        killed = frozenset()
    else:
        killed = frozenset(symbol for symbol in definitions if isinstance(symbol, Var))
    writes = frozenset(definitions).union(*(nested.writes for nested in nested_effects))
    return Effects(
        frozenset(reads.union(*(nested.reads for nested in nested_effects))), writes, frozenset(upward_exposed), killed
    )

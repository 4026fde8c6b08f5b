"""Traversal and substitution. Expressions are traversed iteratively, and each shared node is visited once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from polyopt.ir.contraction import Contraction
from polyopt.ir.expr import Buffer, Expr, Load, Op, Var, make_linear_sum
from polyopt.ir.gpu import Atomic, Discard, IfShufflesSupported, Launch, OnHost, SharedAlloc, Shuffle
from polyopt.ir.stmt import (
    Alloc,
    Assign,
    Bind,
    Block,
    Break,
    Call,
    Check,
    Declare,
    For,
    If,
    MapZeroPages,
    Return,
    ReturnedView,
    Stmt,
    VectorStore,
    While,
)
from polyopt.ir.types import INT

_BRANCHES = (If, IfShufflesSupported)
_SINGLE_BLOCK_STATEMENTS = (For, While, OnHost, Contraction)


def collect_nodes(*roots: Expr) -> list[Expr]:
    """Return the distinct nodes of `roots` in postorder: operands precede their users."""
    order: dict[Expr, None] = {}
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        node, is_expanded = pending.pop()
        if node in order:
            continue
        if is_expanded or not node.children:
            order[node] = None
        else:
            pending.append((node, True))
            pending += [(child, False) for child in reversed(node.children)]
    return list(order)


def collect_loads(*roots: Expr) -> list[Load]:
    """Return the distinct loads in `roots`, in postorder."""
    return [node for node in collect_nodes(*roots) if isinstance(node, Load)]


def collect_variables(*roots: Expr) -> list[Var]:
    """Return the distinct variables in `roots`, in postorder."""
    return [node for node in collect_nodes(*roots) if isinstance(node, Var)]


def replace_children(node: Expr, children: tuple[Expr, ...]) -> Expr:
    """Return `node` with `children` as its operands. `INT` sums are restored to canonical form."""
    if children == node.children:
        return node
    if isinstance(node, Load):
        return Load(node.buffer, children, node.type)
    assert isinstance(node, Op)
    rebuilt = Op(node.name, children, node.type)
    return make_linear_sum((rebuilt, 1)) if node.type == INT and node.name in ("add", "sub", "neg", "mul") else rebuilt


def transform_expr(root: Expr, visit: Callable[[Expr], Expr]) -> Expr:
    """Rebuild `root` bottom-up, applying `visit` to each node after its operands have been replaced."""
    results: dict[Expr, Expr] = {}
    for node in collect_nodes(root):
        results[node] = visit(replace_children(node, tuple(results[child] for child in node.children)))
    return results[root]


def substitute_expr(root: Expr, replacements: Mapping[Expr, Expr] | Mapping[Var, Expr]) -> Expr:
    """Apply `replacements` to `root` simultaneously. Substituted values are not traversed again."""
    results: dict[Expr, Expr] = {}
    for node in collect_nodes(root):
        replacement = replacements.get(node)  # type: ignore[call-overload]
        results[node] = replacement or replace_children(node, tuple(results[child] for child in node.children))
    return results[root]


def get_child_blocks(stmt: Stmt) -> tuple[Block, ...]:
    """Return the blocks that `stmt` contains directly."""
    if isinstance(stmt, _BRANCHES):
        return stmt.then, stmt.otherwise
    return (stmt.body,) if isinstance(stmt, _SINGLE_BLOCK_STATEMENTS) else ()


def map_blocks(stmt: Stmt, transform: Callable[[Block], Block]) -> Stmt:
    """Return `stmt` with `transform` applied to each of its child blocks."""
    if isinstance(stmt, _BRANCHES):
        return replace(stmt, then=transform(stmt.then), otherwise=transform(stmt.otherwise))
    return replace(stmt, body=transform(stmt.body)) if isinstance(stmt, _SINGLE_BLOCK_STATEMENTS) else stmt


def walk_statements(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Yield every statement of `block` at any depth, in source order."""
    for stmt in block:
        yield stmt
        for inner in get_child_blocks(stmt):
            yield from walk_statements(inner)


def contains_statement(block: Iterable[Stmt], *kinds: type[Stmt]) -> bool:
    """Return whether `block` contains an instance of one of `kinds` at any depth."""
    return any(isinstance(stmt, kinds) for stmt in walk_statements(block))


def collect_stores(block: Iterable[Stmt]) -> list[Load]:
    """Return the array elements that `block` assigns at any depth, outside callees. A `VectorStore` has its base."""
    stores = []
    for stmt in walk_statements(block):
        match stmt:
            case Assign(Load() as element) | Atomic(Load() as element) | VectorStore(base=element):
                stores.append(element)
    return stores


def collect_calls(block: Iterable[Stmt]) -> list[Call]:
    """Return the calls and kernel launches in `block` at any depth."""
    return [stmt for stmt in walk_statements(block) if isinstance(stmt, Call)]


def map_statements(block: Block, visit: Callable[[Stmt], Iterable[Stmt]]) -> Block:
    """Rebuild `block` bottom-up, replacing each statement with the statements that `visit` returns for it."""
    return tuple(new for stmt in block for new in visit(map_blocks(stmt, lambda inner: map_statements(inner, visit))))


def replace_contractions_with_loops(block: Block) -> Block:
    """Replace each `Contraction` in `block` with its equivalent loops."""
    return map_statements(block, lambda stmt: stmt.body if isinstance(stmt, Contraction) else (stmt,))


def get_operands(stmt: Stmt) -> tuple[Expr, ...]:
    """Return the expressions that `stmt` itself evaluates, excluding the stored target and its child blocks."""
    match stmt:
        case Assign(target, value) | Atomic(target, value) | Shuffle(target, value):
            return *target.children, value
        case VectorStore(_, mask, base, value, addressing):
            return mask, *base.index, value, *addressing
        case For(_, start, stop):
            return start, stop
        case If(condition) | While(condition):
            return (condition,)
        case Check(condition, values=values):
            return condition, *values
        case Alloc(buffer) | SharedAlloc(buffer):
            return *buffer.shape, *buffer.strides
        case Bind(buffer, _, offset):
            return offset, *buffer.shape, *buffer.strides
        case Return(values):
            return tuple(
                e for v in values for e in ((v.offset, *v.shape, *v.strides) if isinstance(v, ReturnedView) else (v,))
            )
        case Call(_, arguments):
            scalars = tuple(argument for argument in arguments if isinstance(argument, Expr))
            return (stmt.block_count, *scalars) if isinstance(stmt, Launch) else scalars
    return ()


def collect_operands(block: Iterable[Stmt]) -> list[Expr]:
    """Return the operands of every statement of `block` at any depth."""
    return [value for stmt in walk_statements(block) for value in get_operands(stmt)]


def map_operands(stmt: Stmt, transform: Callable[[Expr], Expr]) -> Stmt:
    """Return `stmt` with `transform` applied to its operands. Buffer shapes and strides are not changed."""

    def transform_all(values: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(map(transform, values))

    def transform_result(returned: Expr | ReturnedView) -> Expr | ReturnedView:
        if not isinstance(returned, ReturnedView):
            return transform(returned)
        offset = transform(returned.offset)
        return ReturnedView(returned.buffer, offset, transform_all(returned.shape), transform_all(returned.strides))

    match stmt:
        case Assign(Load(buffer, index, type_), value) | Atomic(Load(buffer, index, type_), value):
            return replace(stmt, target=Load(buffer, transform_all(index), type_), value=transform(value))
        case Assign(_, value) | Shuffle(_, value):
            return replace(stmt, value=transform(value))
        case VectorStore(_, mask, Load(buffer, index, type_), value, addressing):
            base = Load(buffer, transform_all(index), type_)
            return replace(
                stmt, mask=transform(mask), base=base, value=transform(value), addressing=transform_all(addressing)
            )
        case For(_, start, stop):
            return replace(stmt, start=transform(start), stop=transform(stop))
        case If(condition) | While(condition):
            return replace(stmt, condition=transform(condition))
        case Check(condition, values=values):
            return replace(stmt, condition=transform(condition), values=transform_all(values))
        case Bind(offset=offset):
            return replace(stmt, offset=transform(offset))
        case Return(values):
            return replace(stmt, values=tuple(map(transform_result, values)))
        case Call(_, arguments):
            call = replace(stmt, arguments=tuple(transform(a) if isinstance(a, Expr) else a for a in arguments))
            return replace(call, block_count=transform(call.block_count)) if isinstance(call, Launch) else call
    return stmt


def map_expressions(block: Block, transform: Callable[[Expr], Expr]) -> Block:
    """Apply `transform` to every operand and assignment target in `block`, at any depth."""

    def transform_target[T: Expr](target: T, *kinds: type[T]) -> T:
        new_target = transform(target)
        assert isinstance(new_target, kinds)
        return new_target

    def transform_statement(stmt: Stmt) -> tuple[Stmt]:
        match stmt:
            case Assign(target, value):
                return (replace(stmt, target=transform_target(target, Var, Load), value=transform(value)),)
            case Atomic(element, value):
                return (replace(stmt, target=transform_target(element, Load), value=transform(value)),)
            case Shuffle(var, value):
                return (replace(stmt, target=transform_target(var, Var), value=transform(value)),)
            case Contraction(epilogue=epilogue):
                return (replace(stmt.map_expressions(transform), epilogue=map_expressions(epilogue, transform)),)
            case MapZeroPages(result):
                return (replace(stmt, result=transform_target(result, Var)),)
            case Call(results=results):
                stmt = replace(stmt, results=tuple(transform_target(result, Var) for result in results))
        return (map_operands(stmt, transform),)

    return map_statements(block, transform_statement)


def substitute_block(block: Block, replacements: Mapping[Expr, Expr] | Mapping[Var, Expr]) -> Block:
    """Apply `replacements` throughout `block`, including the layouts of the buffers that it allocates."""
    resized = {}
    for stmt in walk_statements(block):
        if isinstance(stmt, (Alloc, SharedAlloc)):
            old = stmt.buffer
            shape, strides = (
                tuple(substitute_expr(e, replacements) for e in axes) for axes in (old.shape, old.strides)
            )
            resized[old] = Buffer(old.name, old.type, shape, strides)
    block = map_expressions(block, lambda value: substitute_expr(value, replacements))
    return replace_buffers(block, {old: new for old, new in resized.items() if old is not new})


def replace_buffers(block: Block, replacements: Mapping[Buffer, Buffer]) -> Block:
    """Replace every reference in `block` to a key of `replacements` with its value, a buffer of the same rank."""

    def get_replacement(buffer: Buffer) -> Buffer:
        return replacements.get(buffer, buffer)

    def rewrite_load(node: Expr) -> Expr:
        return Load(get_replacement(node.buffer), node.index, node.type) if isinstance(node, Load) else node

    def rewrite_statement(stmt: Stmt) -> tuple[Stmt]:
        match stmt:
            case Alloc(buffer) | SharedAlloc(buffer) | Discard(buffer):
                return (replace(stmt, buffer=get_replacement(buffer)),)
            case VectorStore(base=Load(buffer, index, type_)):
                return (replace(stmt, base=Load(get_replacement(buffer), index, type_)),)
            case MapZeroPages(_, buffers):
                return (replace(stmt, buffers=tuple(map(get_replacement, buffers))),)
            case Bind(buffer, source):
                return (replace(stmt, buffer=get_replacement(buffer), source=get_replacement(source)),)
            case Return(values):
                views = (
                    replace(v, buffer=get_replacement(v.buffer)) if isinstance(v, ReturnedView) else v for v in values
                )
                return (replace(stmt, values=tuple(views)),)
            case Call(_, arguments):
                arguments = tuple(get_replacement(a) if isinstance(a, Buffer) else a for a in arguments)
                return (replace(stmt, arguments=arguments),)
        return (stmt,)

    if not replacements:
        return block
    return map_statements(map_expressions(block, lambda value: transform_expr(value, rewrite_load)), rewrite_statement)


def get_defined_symbol(stmt: Stmt) -> Var | Buffer | None:
    """Return the variable or buffer that `stmt` itself writes or declares, or None.

    The result is None for `Call` and `MapZeroPages`, which write several. `get_direct_writes` covers every statement.
    """
    match stmt:
        case Assign(Load(buffer)) | VectorStore(base=Load(buffer)) | Alloc(buffer) | Bind(buffer):
            return buffer
        case Assign(Var() as var) | Declare(var) | For(var) | Shuffle(var):
            return var
        case Atomic(Load(buffer)) | SharedAlloc(buffer) | Discard(buffer):
            return buffer
    return None


def get_direct_writes(stmt: Stmt) -> tuple[Var | Buffer, ...]:
    """Return the variables and buffers that `stmt` writes or declares, excluding its child blocks."""
    if isinstance(stmt, Call):
        return *stmt.results, *sorted(stmt.written_buffers, key=lambda buffer: buffer.name)
    if isinstance(stmt, MapZeroPages):
        return stmt.result, *stmt.buffers
    symbol = get_defined_symbol(stmt)
    return (symbol,) if symbol else ()


def has_loop_break(block: Iterable[Stmt]) -> bool:
    """Return whether `block` contains a `Break` that exits its enclosing loop."""
    return any(
        isinstance(stmt, Break)
        or (not isinstance(stmt, For | While) and any(map(has_loop_break, get_child_blocks(stmt))))
        for stmt in block
    )


def collect_loop_variables(block: Iterable[Stmt]) -> set[Var]:
    """Return the induction variables of the `For` loops in `block`, at any depth."""
    return {stmt.var for stmt in walk_statements(block) if isinstance(stmt, For)}


def collect_expressions(block: Block) -> list[Expr]:
    """Return every operand and assignment target of `block`, at any depth."""
    operand_values = collect_operands(block)
    return operand_values + [stmt.target for stmt in walk_statements(block) if isinstance(stmt, Assign)]

"""Def-use sets and live-variable analysis on Python syntax. Uses are overapproximated, and kills underapproximated."""

import ast
from collections.abc import Iterable, Iterator, Sequence

Names = frozenset[str]
Loop = ast.For | ast.While
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
_CONSUMERS = ("sum", "min", "max", "any", "all", "tuple", "list", "sorted")
"""The builtins that exhaust a generator expression before they return."""


def iterate_scope_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """Yield every node under `roots`, excluding the contents of nested functions and classes."""
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, Scope):
            pending += reversed(list(ast.iter_child_nodes(node)))


def find_mentioned_names(*roots: ast.AST) -> Names:
    """Return a superset of the names that `roots` use or bind in any way."""
    fields = ("id", "name", "asname", "rest")
    names = (getattr(node, field, None) for root in roots for node in ast.walk(root) for field in fields)
    return frozenset(name.partition(".")[0] for name in names if isinstance(name, str))


def find_nonlocal_names(nodes: Iterable[ast.AST]) -> Names:
    """Return the names that `global` and `nonlocal` statements among `nodes` declare."""
    return frozenset(name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names)


def find_read_names(*roots: ast.AST | None) -> Names:
    """Return the variables that are read or deleted anywhere in `roots`, including nested scopes."""
    read_names: set[str] = set()
    pending: list[tuple[ast.AST, Names]] = [(root, frozenset()) for root in roots if root]
    while pending:
        node, shadowed = pending.pop()
        match node:
            case ast.Name(name, ast.Load() | ast.Del()) | ast.AugAssign(ast.Name(name)) if name not in shadowed:
                read_names.add(name)
            case ast.Nonlocal(names):
                read_names.update(names)
        if isinstance(node, Comprehension):
            pending.append((node.generators[0].iter, shadowed))
            shadowed |= find_target_names(*(generator.target for generator in node.generators))
        pending += [(child, shadowed) for child in ast.iter_child_nodes(node)]
    return frozenset(read_names)


def find_stored_names(*roots: ast.AST) -> Names:
    """Return the variables that are assignment or loop targets in `roots`, excluding nested scopes."""
    nodes = list(iterate_scope_nodes(*roots))
    private = {name for node in nodes if isinstance(node, ast.comprehension) for name in ast.walk(node.target)}
    return frozenset(
        n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store) and n not in private
    )


def find_assigned_names(*nodes: ast.AST) -> Names:
    """Return the names that `nodes` may bind or delete, excluding nested scopes."""
    names = set(find_stored_names(*nodes))
    for node in iterate_scope_nodes(*nodes):
        match node:
            case ast.Name(name, ast.Del()) | ast.FunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.alias(name, alias):
                names.add(alias or name.partition(".")[0])
            case ast.Attribute(ast.Name(name), "shape", ast.Store()):
                names.add(name)
    return frozenset(names)


def find_modified_names(*nodes: ast.AST) -> Names:
    """Return the names that `nodes` assign, or whose lists they append to."""
    appended = set()
    for node in iterate_scope_nodes(*nodes):
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"))):
                appended.add(name)
    return find_assigned_names(*nodes) | appended


def find_target_names(*targets: ast.AST) -> Names:
    """Return the plain names among the assignment `targets`, including nested tuples and lists."""
    names: set[str] = set()
    for target in targets:
        match target:
            case ast.Name(name):
                names.add(name)
            case ast.Tuple(items) | ast.List(items):
                names |= find_target_names(*items)
    return frozenset(names)


def find_killed_names(block: Sequence[ast.stmt]) -> Names:
    """Return the variables that are assigned on every path out of `block`, except `return` and exceptions."""
    killed_names: set[str] = set()
    for stmt in block:
        match stmt:
            case ast.Assign(targets):
                killed_names |= find_target_names(*targets)
            case ast.AugAssign(target) | ast.AnnAssign(target, value=ast.expr()):
                killed_names |= find_target_names(target)
            case ast.If(_, body, orelse):
                killed_names |= find_killed_names(body) & find_killed_names(orelse)
        if has_loop_jump(stmt):
            break
    return frozenset(killed_names)


def has_loop_jump(node: ast.AST) -> bool:
    """Return whether `node` contains a `break` or `continue` of an enclosing loop."""
    if isinstance(node, ast.expr | Scope):
        return False
    inner = node.orelse if isinstance(node, Loop) else ast.iter_child_nodes(node)
    return isinstance(node, ast.Break | ast.Continue) or any(map(has_loop_jump, inner))


def find_closures(*roots: ast.AST) -> list[ast.AST]:
    """Return the nested scopes in `roots` that may run after the statement that contains them."""
    nodes = list(iterate_scope_nodes(*roots))
    consumed = {
        node.args[0]
        for node in nodes
        if isinstance(node, ast.Call) and node.args and getattr(node.func, "id", "") in _CONSUMERS
    }
    return [n for n in nodes if isinstance(n, Scope) or (isinstance(n, ast.GeneratorExp) and n not in consumed)]


def is_last_before_return(function: ast.FunctionDef, stmt: ast.For | ast.While) -> bool:
    """Return whether `stmt` is followed in `function` only by a `return` of plain variables."""
    match function.body[-2:]:
        case [last, ast.Return() as result] if last is stmt and not stmt.orelse:
            return all(isinstance(part, ast.Return | ast.Tuple | ast.Name | ast.Load) for part in ast.walk(result))
    return False


def is_infinite_loop(node: ast.stmt) -> bool:
    """Return whether `node` is a `while` loop whose condition is a true constant."""
    return isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and bool(node.test.value)


class SyntaxLiveness:
    """The live variables after each statement of a function, and at the boundaries of its loops."""

    def __init__(self, captured: Names = frozenset(), *, may_suppress_exceptions: bool = False) -> None:
        self.captured = captured
        """The variables that closures read, which are live everywhere."""
        self._may_suppress_exceptions = may_suppress_exceptions
        """Whether a `with` statement may suppress an exception, and so skip the assignments in its body."""
        self.after: dict[ast.stmt, Names] = {}
        self.head: dict[ast.stmt, Names] = {}
        """Live at each loop's header, before its exit test."""
        self.inside: dict[ast.stmt, Names] = {}
        """Live at the start of each loop's body."""
        self.exit: dict[ast.stmt, Names] = {}
        """Live at each loop's exit, before its `else` block."""

    @classmethod
    def from_function(cls, function: ast.FunctionDef) -> SyntaxLiveness:
        """Analyze `function` for the front end, which supports no context manager that suppresses exceptions."""
        nested = (node for stmt in function.body for node in ast.walk(stmt))
        liveness = cls(find_read_names(*(node for node in nested if isinstance(node, ast.FunctionDef | ast.Lambda))))
        liveness.analyze_block(function.body, frozenset(), frozenset(), frozenset())
        return liveness

    def substitute_loop(self, old: ast.For, new: ast.For) -> None:
        """Analyze the loop `new`, which is lowered instead of `old` and has the same `else` block."""
        self.after[new] = self.after[old]
        self._analyze_loop(new, self.after[old], self.exit[old])

    def analyze_block(self, block: Sequence[ast.stmt], live: Names, at_break: Names, at_continue: Names) -> Names:
        """Return the variables live before `block`, given those `live` after it and at the targets of its jumps."""
        for stmt in reversed(block):
            self.after[stmt] = live = live | self.captured
            live = self._analyze_statement(stmt, live, at_break, at_continue)
        return live | self.captured

    def _analyze_statement(self, stmt: ast.stmt, live: Names, at_break: Names, at_continue: Names) -> Names:
        match stmt:
            case ast.Break():
                return at_break
            case ast.Continue():
                return at_continue
            case ast.Return() | ast.Raise():
                return find_read_names(stmt)
            case ast.Assign(targets):
                return (live - find_target_names(*targets)) | find_read_names(stmt)
            case ast.AnnAssign(target, _, value) if value:
                return (live - find_target_names(target)) | find_read_names(target, value)
            case ast.If(test, then, otherwise):
                return find_read_names(test).union(
                    *(self.analyze_block(arm, live, at_break, at_continue) for arm in (then, otherwise))
                )
            case ast.With(items, body):
                live_before = find_read_names(*items) | self.analyze_block(body, live, at_break, at_continue)
                return live_before | live if self._may_suppress_exceptions else live_before
            case ast.For() | ast.While():
                return self._analyze_loop(stmt, live, self.analyze_block(stmt.orelse, live, at_break, at_continue))
        if has_loop_jump(stmt):
            live |= at_break | at_continue
        return live | find_read_names(stmt)

    def _analyze_loop(self, loop: ast.For | ast.While, live: Names, live_at_end: Names) -> Names:
        self.exit[loop] = live | live_at_end
        head = self.head.get(loop, frozenset()) | (frozenset() if is_infinite_loop(loop) else live_at_end)
        while True:
            inside = self.analyze_block(loop.body, head, live, head)
            if isinstance(loop, ast.For):
                inside = (inside - find_target_names(loop.target)) | find_read_names(loop.target)
            else:
                inside |= head | find_read_names(loop.test)
            if inside <= head:
                break
            head |= inside
        self.head[loop], self.inside[loop] = head, inside
        return head | find_read_names(loop.iter if isinstance(loop, ast.For) else None)


def compute_live_before(block: Sequence[ast.stmt], live: Names) -> Names:
    """Return the variables live before `block`, which may be any Python code, given those `live` at all its exits."""
    return SyntaxLiveness(may_suppress_exceptions=True).analyze_block(block, live, live, live)

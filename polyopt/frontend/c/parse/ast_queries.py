"""Queries on pycparser ASTs: assigned objects, the position of a region, and liveness after it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from pycparser import c_ast

LOOPS = (c_ast.For, c_ast.While, c_ast.DoWhile)
BLOCKS = (c_ast.Compound, c_ast.Case, c_ast.Default)
INCREMENTS = {"++": 1, "p++": 1, "--": -1, "p--": -1}


def walk_nodes(*roots: c_ast.Node | None) -> Iterator[c_ast.Node]:
    """Yield the nodes of `roots` in preorder, without the member names of member accesses."""
    pending = [root for root in reversed(roots) if root is not None]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed([node.name] if isinstance(node, c_ast.StructRef) else list(node))


def get_items(node: c_ast.Node | None) -> list[c_ast.Node]:
    """Return the items of the block, comma expression or declaration list `node`; otherwise `node` itself."""
    match node:
        case c_ast.Compound():
            return list(node.block_items or ())
        case c_ast.Case() | c_ast.Default():
            return list(node.stmts)
        case c_ast.ExprList():
            return list(node.exprs)
        case c_ast.DeclList():
            return list(node.decls)
    return [] if node is None else [node]


def get_identifier(node: c_ast.Node | None) -> str | None:
    """Return the name of `node` if it is an identifier, or else None."""
    return node.name if isinstance(node, c_ast.ID) else None


def get_base_name(node: c_ast.Node | None) -> str | None:
    """Return the name of the base variable of the lvalue `node`, such as `a` for `a[i].x`."""
    while isinstance(node, c_ast.ArrayRef | c_ast.StructRef):
        node = node.name
    return get_identifier(node)


def uses_name(name: str, *roots: c_ast.Node | None) -> bool:
    """Return whether the identifier `name` occurs in `roots`."""
    return any(get_identifier(node) == name for node in walk_nodes(*roots))


def get_assignment_target(node: c_ast.Node) -> c_ast.Node | None:
    """Return the lvalue that `node` itself assigns, increments or decrements, or None."""
    if isinstance(node, c_ast.Assignment):
        return node.lvalue
    return node.expr if isinstance(node, c_ast.UnaryOp) and node.op in INCREMENTS else None


def match_increment(assignment: c_ast.Node) -> tuple[int, c_ast.Node | None] | None:
    """Return the sign and the amount (None for 1) that `assignment` adds to its variable, or None."""
    if isinstance(assignment, c_ast.UnaryOp):
        return INCREMENTS[assignment.op], None
    name, value = get_identifier(assignment.lvalue), assignment.rvalue
    if assignment.op in ("+=", "-="):
        return (1 if assignment.op == "+=" else -1), value
    if assignment.op == "=" and isinstance(value, c_ast.BinaryOp) and value.op in "+-":
        if get_identifier(value.left) == name:
            return (1 if value.op == "+" else -1), value.right
        if get_identifier(value.right) == name and value.op == "+":
            return 1, value.left
    return None


def split_conjuncts(test: c_ast.Node) -> list[c_ast.Node]:
    """Return the operands of the `&&` chain `test`."""
    is_and = isinstance(test, c_ast.BinaryOp) and test.op == "&&"
    return split_conjuncts(test.left) + split_conjuncts(test.right) if is_and else [test]


def iter_nonlocal_effects(roots: Sequence[c_ast.Node | None], local_names: frozenset[str]) -> Iterator[c_ast.Node]:
    """Yield the calls in `roots`, and the assignments to objects neither declared there nor in `local_names`."""
    for root in filter(None, roots):
        pending = [root]
        while pending:
            node = pending.pop()
            if isinstance(node, c_ast.Compound | c_ast.For):
                statements = get_items(node.init) if isinstance(node, c_ast.For) else get_items(node)
                loop_nodes = [node.cond, node.next, node.stmt] if isinstance(node, c_ast.For) else []
                yield from iter_nonlocal_effects(statements + loop_nodes, local_names)
                continue
            if isinstance(node, c_ast.Decl):
                local_names |= {node.name}
            if isinstance(node, c_ast.FuncCall) or (
                get_assignment_target(node) and get_identifier(get_assignment_target(node)) not in local_names
            ):
                yield node
            pending += node


def iter_free_identifiers(nodes: Sequence[c_ast.Node | None], local_names: frozenset[str]) -> Iterator[c_ast.ID]:
    """Yield the identifiers that the consecutive `nodes` use without declaring them, other than `local_names`."""
    for node in filter(None, nodes):
        if isinstance(node, c_ast.ID) and node.name not in local_names:
            yield node
        elif isinstance(node, c_ast.For):
            yield from iter_free_identifiers([*get_items(node.init), node.cond, node.next, node.stmt], local_names)
        elif isinstance(node, c_ast.Decl):
            yield from iter_free_identifiers([node.type], local_names)
            local_names |= {node.name}
            yield from iter_free_identifiers([node.init], local_names)
        else:
            yield from iter_free_identifiers(
                [node.name] if isinstance(node, c_ast.StructRef) else list(node), local_names
            )


def find_address_taken_names(*roots: c_ast.Node | None) -> set[str]:
    """Return the names of the variables and members whose address is taken in `roots`."""
    operands = (node.expr for node in walk_nodes(*roots) if isinstance(node, c_ast.UnaryOp) and node.op == "&")
    return {
        name
        for operand in operands
        if (name := get_identifier(operand) or get_identifier(getattr(operand, "field", None)))
    }


def has_escaping_jump(node: c_ast.Node | None, jump_type: type[c_ast.Node]) -> bool:
    """Return whether a `break`, `continue` or `return` of `jump_type` transfers control out of `node`."""
    jump_targets = {c_ast.Break: (*LOOPS, c_ast.Switch), c_ast.Continue: LOOPS}.get(jump_type, ())
    pending = [node] if node else []
    while pending:
        if isinstance(child := pending.pop(), jump_type):
            return True
        pending += () if isinstance(child, jump_targets) else child
    return False


@dataclass(frozen=True)
class RegionSite:
    """The position of a region in the AST of its function, between the marker pragmas `first` and `last`."""

    function: c_ast.FuncDef
    ancestors: tuple[c_ast.Node, ...]
    """The nodes from the function body down to the block that contains the region."""
    first: c_ast.Pragma
    statements: tuple[c_ast.Node, ...]
    last: c_ast.Pragma

    def iter_visible_declarations(self) -> Iterator[c_ast.Node]:
        """Yield the local declarations that are in scope at the start of the region, outermost first."""
        for node, child in zip(self.ancestors, (*self.ancestors[1:], self.first), strict=True):
            preceding = get_items(node.init) if isinstance(node, c_ast.For) else []
            if isinstance(node, BLOCKS):
                preceding = get_items(node)[: get_items(node).index(child)]
            for item in preceding:
                while isinstance(item, c_ast.Label):
                    item = item.stmt
                yield from (
                    declaration
                    for declaration in getattr(item, "stmts", [item])
                    if isinstance(declaration, c_ast.Decl | c_ast.Typedef)
                )

    @cached_property
    def modified_before(self) -> set[str]:
        """The names of the variables that may be assigned before the region starts."""
        nodes = list(walk_nodes(self.function.body))
        is_in_loop = any(isinstance(node, LOOPS) for node in self.ancestors)
        preceding = nodes if is_in_loop else nodes[: nodes.index(self.first)]
        return {
            name for node in preceding if (name := get_identifier(get_assignment_target(node)))
        } | find_address_taken_names(self.function.body)

    def is_referenced_after(self, name: str) -> bool:
        """Return whether the rest of the enclosing block refers to the variable or typedef `name`."""
        block = get_items(self.ancestors[-1])
        following = walk_nodes(*block[block.index(self.last) :])
        return any(get_identifier(node) == name or name in getattr(node, "names", ()) for node in following)

    def is_live_before(self, name: str, statements: Sequence[c_ast.Node]) -> bool:
        """Return whether the variable `name` is live before `statements`, which are the last ones of the region."""
        use = _classify_first_use(name, statements)
        return self.is_live_out(name) if use is None else use

    def is_live_out(self, name: str) -> bool:
        """Return whether the local variable `name` may be read after the region before it is assigned."""
        if any(isinstance(node, c_ast.Switch) for node in self.ancestors):
            return True
        if any(isinstance(node, c_ast.Goto) for node in walk_nodes(self.function)):
            return True
        may_jump = False
        for node, child in reversed(list(zip(self.ancestors, (*self.ancestors[1:], self.last), strict=True))):
            if isinstance(node, c_ast.Compound):
                following = get_items(node)[get_items(node).index(child) + 1 :]
                use = _classify_first_use(name, following)
                if use or (use is False and not may_jump):
                    return use
                may_jump = may_jump or any(
                    has_escaping_jump(statement, kind)
                    for statement in following
                    for kind in (c_ast.Break, c_ast.Continue)
                )
            elif isinstance(node, LOOPS) and (
                uses_name(name, node.cond, getattr(node, "next", None)) or _classify_first_use(name, [node.stmt])
            ):
                return True
        return False


def _classify_first_use(name: str, statements: Sequence[c_ast.Node]) -> bool | None:
    """Return True if `statements` may read `name` before a write, False if they always write it first, else None."""
    is_unconditional = True
    for node in statements:
        match node:
            case c_ast.Assignment(op="=") if get_identifier(node.lvalue) == name:
                use: bool | None = uses_name(name, node.rvalue)
            case c_ast.Compound() | c_ast.ExprList() | c_ast.DeclList():
                use = _classify_first_use(name, get_items(node))
            case c_ast.For() | c_ast.While():
                use = _classify_first_use(name, get_items(getattr(node, "init", None)))
                if use is None and (uses_name(name, node.cond, getattr(node, "next", None))):
                    use = True
                use = (_classify_first_use(name, [node.stmt]) or None) if use is None else use
            case c_ast.If():
                arms = (_classify_first_use(name, get_items(arm)) for arm in (node.iftrue, node.iffalse))
                use = uses_name(name, node.cond) or any(arms) or None
            case c_ast.Decl() if node.name == name and not uses_name(name, node):
                return None
            case _:
                use = uses_name(name, node) or None
        if use or (use is False and is_unconditional):
            return use
        is_unconditional = (
            is_unconditional
            and not has_escaping_jump(node, c_ast.Break)
            and not has_escaping_jump(node, c_ast.Continue)
        )
    return None


def locate_region(function: c_ast.FuncDef, region_index: int) -> RegionSite | None:
    """Return the site of region `region_index` in `function`, or None unless both markers are in the same block."""

    def search_node(node: c_ast.Node, ancestors: tuple[c_ast.Node, ...]) -> RegionSite | None:
        statements = get_items(node) if isinstance(node, BLOCKS) else []
        markers = [statement.string.strip() if isinstance(statement, c_ast.Pragma) else "" for statement in statements]
        if f"polyopt begin {region_index}" in markers and f"polyopt end {region_index}" in markers:
            first, last = markers.index(f"polyopt begin {region_index}"), markers.index(f"polyopt end {region_index}")
            return RegionSite(
                function, (*ancestors, node), statements[first], tuple(statements[first + 1 : last]), statements[last]
            )
        return next(filter(None, (search_node(child, (*ancestors, node)) for child in node)), None)

    return search_node(function.body, ())

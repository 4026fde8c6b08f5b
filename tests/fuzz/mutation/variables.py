"""Mutations that move values between scalars, temporary arrays and inline expressions."""

import ast
import copy

import numpy as np

from fuzz.mutation.editor import (
    InapplicableError,
    find_names,
    format_dtype,
    get_range,
    get_subscripts,
    get_target,
    is_number,
    is_range,
    parse_expression,
    substitute,
    transform_nodes,
)


def choose_expression(editor, sites):
    """Return one of `sites`, a numeric or array subexpression of its statement, and that expression's value."""
    site = editor.choose(s for s in sites if get_target(s.statement) or isinstance(s.statement, ast.Return))
    root = site.statement.value or ast.Pass()
    kinds = ast.BinOp | ast.Call | ast.Subscript | ast.Compare | ast.IfExp
    node = editor.choose(node for node in (root, *ast.walk(root)) if isinstance(node, kinds))
    value = site.evaluate(node)
    if not is_number(value) and not isinstance(value, np.ndarray):
        raise InapplicableError
    return site, node, value


def replace_expression(site, old, new_text):
    transform_nodes(site.statement, lambda node: parse_expression(new_text) if node is old else None)


def plan_array(editor, loops, value):
    """Return source text that allocates an element like `value` per iteration of `loops`, and that accesses it."""
    if not is_number(value):
        raise InapplicableError
    extents = []
    for loop in loops:
        start, stop, step = map(ast.unparse, get_range(loop.statement))
        extents.append(f"{start} + 1" if step.startswith("-") else stop)
    name, allocator = editor.create_name("buffer"), editor.choose(["empty", "empty", "zeros"])
    allocation = f"{name} = np.{allocator}(({', '.join(extents)},), {format_dtype(value)})"
    return allocation, f"{name}[{', '.join(loop.statement.target.id for loop in loops)}]"


def store_in_array(editor):
    """`y = f(e)` becomes `buffer[i] = e; y = f(buffer[i])`."""
    site, node, value = choose_expression(editor, [site for site in editor.sites if site.loops])
    first = editor.choose(range(len(site.loops)))
    allocation, element = plan_array(editor, site.loops[first : first + editor.choose([1, 2, 3])], value)
    store = f"{element} = {ast.unparse(node)}"
    replace_expression(site, node, element)
    site.insert_before(store)
    editor.choose(site.loops[: first + 1]).insert_before(allocation)


def expand_scalar(editor):
    """A scalar that a loop assigns becomes `buffer[i]`."""
    site = editor.choose_site(lambda site: site.loops and isinstance(get_target(site.statement), ast.Name))
    name, value = get_target(site.statement).id, site.evaluate(site.statement.value)
    loops = site.loops[: editor.choose(range(len(site.loops))) + 1][-editor.choose([1, 2]) :]
    allocation, element = plan_array(editor, loops, value)
    substitute(loops[-1].statement, name, element)
    loops[0].insert_before(allocation)


def accumulate_in_scalar(editor):
    """`for k: a[i] += e` becomes `total = a[i]; for k: total += e; a[i] = total`."""

    def is_invariant_store(site, loop):
        target = get_target(site.statement)
        stored = find_names(loop.statement, context=ast.Store)
        return isinstance(target, ast.Subscript) and set(stored).isdisjoint(find_names(target))

    site, loop = editor.choose((s, loop) for s in editor.sites for loop in s.loops if is_invariant_store(s, loop))
    element, name = ast.unparse(get_target(site.statement)), editor.create_name("total")
    previous = loop.block[loop.index - 1] if loop.index else None
    body = substitute(loop.statement, element, name), f"{element} = {name}"
    if isinstance(previous, ast.Assign) and ast.unparse(previous.targets[0]) == element:
        previous.targets = [ast.Name(name)]
        loop.replace_with(*body)
    else:
        loop.replace_with(f"{name} = {element}", *body)


def inline_value(editor):
    """Remove an assignment to a variable or to a local array's element, and repeat its value at each use."""
    site = editor.choose_site(lambda site: isinstance(site.statement, ast.Assign) and len(site.block) > 1)
    statement = copy.deepcopy(site.statement)  # `transform_nodes` edits the original too.
    target, value = statement.targets[0], statement.value
    match target:
        case ast.Name(name):
            for later in site.block[site.index + 1 :]:
                substitute(later, name, ast.unparse(value))
        case ast.Subscript(ast.Name(name)) if name in find_names(site.function, context=ast.Store):
            transform_nodes(site.function, lambda node: _inline_element(node, target, value))
        case _:
            raise InapplicableError
    site.replace_with()


def _inline_element(node, target, value):
    is_load = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)
    if not is_load or ast.unparse(node.value) != target.value.id:
        return None
    subscripts = dict(zip(map(ast.unparse, get_subscripts(target)), get_subscripts(node), strict=False))
    return transform_nodes(
        copy.deepcopy(value), lambda n: copy.deepcopy(subscripts.get(n.id)) if isinstance(n, ast.Name) else None
    )


def reuse_scalar(editor):
    """A variable takes the name of one whose last use precedes its first."""
    function = editor.choose_site(lambda site: is_range(site.statement)).function
    lines = {name: [] for name in find_names(function, context=ast.Store)}
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and node.id in lines:
            lines[node.id].append(node.lineno)
    counters = {node.target.id for node in ast.walk(function) if is_range(node)}
    pairs = [(a, b) for a in lines for b in lines if max(lines[a]) < min(lines[b])]
    earlier, later = editor.choose((a, b) for a, b in pairs if (a in counters) == (b in counters))
    substitute(function, later, earlier)


def split_statement(editor):
    """Name a subexpression, or turn `x = a + b` into `x = a; x += b`."""
    site, node, _ = choose_expression(editor, editor.sites)
    statement = site.statement
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.BinOp) and editor.flip_coin():
        target, value = statement.targets[0], statement.value
        site.replace_with(ast.Assign([target], value.left), ast.AugAssign(target, value.op, value.right))
    else:
        name = editor.create_name("value")
        definition = f"{name} = {ast.unparse(node)}"
        replace_expression(site, node, name)
        site.insert_before(definition)


def merge_statements(editor):
    """`x = a; x += b` becomes `x = a + b`, and `x += b` alone becomes `x = x + b`."""
    site = editor.choose_site(lambda site: isinstance(site.statement, ast.AugAssign))
    update, previous = site.statement, site.block[site.index - 1] if site.index else None
    if isinstance(previous, ast.Assign) and ast.unparse(previous.targets[0]) == ast.unparse(update.target):
        previous.value = ast.BinOp(previous.value, update.op, update.value)
        site.replace_with()
    else:
        site.replace_with(ast.Assign([update.target], ast.BinOp(update.target, update.op, update.value)))


def extract_helper(editor):
    """Move an expression, or up to three statements, into a new function."""
    name = editor.create_name("helper")
    if editor.flip_coin():
        site, node, _ = choose_expression(editor, editor.sites)
        call = f"{name}({', '.join(variable for variable in find_names(node) if variable in site.local_values)})"
        body = [ast.Return(node)]
        replace_expression(site, node, call)
    else:
        site = editor.choose(editor.sites)
        body = site.block[site.index : site.index + editor.choose([1, 2, 3])]
        call = f"{name}({', '.join(variable for variable in find_names(*body) if variable in site.local_values)})"
        site.replace_with(count=len(body))
        outputs = ", ".join(
            variable for variable in find_names(*body, context=ast.Store) if variable in find_names(site.function)
        )
        site.insert_before(f"{outputs} = {call}" if outputs else call)
        body += ast.parse(f"return {outputs}").body
    (helper,) = ast.parse(f"def {call}: pass").body
    helper.body = body
    editor.tree.body.insert(0, helper)

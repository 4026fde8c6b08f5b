"""Mutations that restructure loops."""

import ast
import copy

from fuzz.mutation.editor import InapplicableError, find_names, get_range, is_range, parse_expression, substitute
from fuzz.mutation.variables import plan_array


def split_loop(editor):
    """Loop fission. Scalars that cross the split go through temporary arrays."""
    site = editor.choose_site(lambda site: site.index and site.loops and site.block is site.loops[-1].statement.body)
    loop, first, second = site.loops[-1], site.block[: site.index], site.block[site.index :]
    counters = {node.target.id for statement in second for node in ast.walk(statement) if is_range(node)}
    crossing = [n for n in find_names(*first, context=ast.Store) if n in find_names(*second) and n not in counters]
    arrays = {name: plan_array(editor, [loop], site.evaluate(ast.Name(name))) for name in crossing}
    for name, (_, element) in arrays.items():
        first += ast.parse(f"{element} = {name}").body
        if editor.flip_coin():
            second = [substitute(statement, name, element) for statement in second]
        else:
            second[:0] = ast.parse(f"{name} = {element}").body
    halves = [ast.For(loop.statement.target, loop.statement.iter, body) for body in (first, second)]
    loop.replace_with(*(allocation for allocation, _ in arrays.values()), *halves)


def merge_loops(editor):
    """Fuse a loop with the next one of its block. The statements between them move before both."""
    site, following = editor.choose(
        (site, following)
        for site in editor.sites
        for following in editor.sites
        if is_range(site.statement) and is_range(following.statement)
        if following.block is site.block and 0 < following.index - site.index <= 3
    )
    first, second = site.statement, following.statement
    first.body += [substitute(statement, second.target.id, first.target.id) for statement in second.body]
    site.replace_with(*site.block[site.index + 1 : following.index], first, count=following.index - site.index + 1)


def interchange_loops(editor):
    site = editor.choose_site(lambda s: is_range(s.statement) and [*map(is_range, s.statement.body)] == [True])
    outer, inner = site.statement, site.statement.body[0]
    outer.target, inner.target, outer.iter, inner.iter = inner.target, outer.target, inner.iter, outer.iter


def change_range(editor):
    """Reverse a loop, split its range, or shift its counter."""
    site = editor.choose_site(lambda site: is_range(site.statement))
    loop = site.statement
    start, stop, step = (f"({ast.unparse(bound)})" for bound in get_range(loop))
    if step != "(1)":
        raise InapplicableError
    match editor.choose(["reverse", "split", "shift"]):
        case "reverse":
            loop.iter = parse_expression(f"range({stop} - 1, {start} - 1, -1)")
        case "split":
            middle = editor.choose([f"min({start} + 1, {stop})", f"({start} + {stop}) // 2"])
            second_loop = ast.For(loop.target, parse_expression(f"range({middle}, {stop})"), copy.deepcopy(loop.body))
            loop.iter = parse_expression(f"range({start}, {middle})")
            site.replace_with(loop, second_loop)
        case "shift":
            loop.body = [substitute(statement, loop.target.id, f"{loop.target.id} - 1") for statement in loop.body]
            loop.iter = parse_expression(f"range({start} + 1, {stop} + 1)")


def swap_statements(editor):
    site = editor.choose_site(lambda site: site.index + 1 < len(site.block))
    site.replace_with(site.block[site.index + 1], site.statement, count=2)

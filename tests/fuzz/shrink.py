"""Reduce a failing program. Each attempt costs a compilation, so the largest reductions are tried first."""

import ast
from dataclasses import replace


def shrink_program(program, is_failing, attempts=80):
    """Return the smallest reduction of `program` found that satisfies `is_failing`. Its parameters are unchanged."""
    tried, position = {program.source}, 0
    while attempts:
        candidates = list(_generate_reductions(program.source))
        untried = [(k, text) for k, text in enumerate(candidates) if text not in tried]
        if not untried:
            break
        position, text = next((pair for pair in untried if pair[0] >= position), untried[0])
        tried.add(text)
        attempts -= 1
        if is_failing(candidate := replace(program, source=text)):
            program = candidate
    return program


def _generate_reductions(source):
    """Yield `source` with one statement removed, one branch replaced by its body, or one operation by an operand."""
    tree = ast.parse(source)
    blocks = [
        b
        for node in ast.walk(tree.body[0])
        for b in (getattr(node, f, 0) for f in ("body", "orelse"))
        if isinstance(b, list)
    ]
    for block in blocks:
        original = list(block)
        for k, stmt in enumerate(original):
            if isinstance(stmt, ast.Return) or ".shape[" in ast.unparse(stmt).partition("\n")[0]:
                continue
            for replacement in ([], *([stmt.body] if isinstance(stmt, ast.If | ast.While) else [])):
                block[:] = original[:k] + replacement + original[k + 1 :]
                if block and _are_names_defined(tree):
                    yield ast.unparse(tree)
        block[:] = original
    for node in ast.walk(tree):
        for field in ("value", "left", "right") if not isinstance(node, ast.Subscript) else ():
            if isinstance(old := getattr(node, field, None), ast.BinOp | ast.IfExp | ast.Call) and not _is_in_subscript(
                old, tree
            ):
                for part in _get_operands(old):
                    setattr(node, field, part)
                    yield ast.unparse(tree)
                setattr(node, field, old)


def _get_operands(node):
    match node:
        case ast.BinOp(a, _, b) | ast.IfExp(_, a, b):
            return a, b
        case ast.Call(ast.Attribute(ast.Name("np"), name), [inner]) if name[-1].isdigit():
            return [ast.Call(node.func, [part], []) for part in _get_operands(inner)]
        case ast.Call(ast.Attribute(ast.Name("np")) | ast.Name(), args):
            return [arg for arg in args if not isinstance(arg, ast.Constant | ast.Tuple | ast.Attribute)]
        case ast.Call(ast.Attribute(owner)):
            return [owner]
    return []


def _is_in_subscript(node, tree):
    """Return whether `node` is in a subscript or loop bound. These are preserved, so that C programs stay in bounds."""
    roots = (
        n.slice if isinstance(n, ast.Subscript) else n.iter
        for n in ast.walk(tree)
        if isinstance(n, ast.Subscript | ast.For)
    )
    return any(node is inner for root in roots for inner in ast.walk(root))


def _are_names_defined(tree):
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    bound = {name.id for name in names if isinstance(name.ctx, ast.Store)} | {arg.arg for arg in tree.body[0].args.args}
    return all(name.id in bound or name.id in ("np", "range", "min", "max", "abs") for name in names)

"""Mutations between explicit loops and array expressions."""

import ast
import copy
import textwrap

import numpy as np

from fuzz.mutation.editor import (
    InapplicableError,
    find_names,
    format_dtype,
    get_range,
    get_subscripts,
    get_target,
    is_range,
    parse_expression,
    substitute,
    transform_nodes,
)

_MAX_ITERATIONS = 20_000


def convert_loop_to_slices(editor):
    """`for i in range(1, n): a[i] = b[i - 1]` becomes `a[1:n] = b[0:n - 1]`, and an accumulation becomes `np.sum`."""
    site = editor.choose_site(lambda site: is_range(site.statement) and all(map(get_target, site.statement.body)))
    loop, counter = site.statement, site.statement.target.id
    start, stop, step = get_range(loop)

    def convert_subscript(subscript):
        if counter not in find_names(subscript) or any(isinstance(n, ast.Subscript) for n in ast.walk(subscript)):
            return transform_nodes(subscript, convert_node)
        first, second = (site.evaluate(subscript, **{counter: value}) for value in (0, site.evaluate(step)))
        if not isinstance(first, int):
            raise InapplicableError
        lower, upper = (substitute(copy.deepcopy(subscript), counter, ast.unparse(end)) for end in (start, stop))
        return ast.Slice(lower, upper, None if second - first == 1 else ast.Constant(second - first))

    def convert_node(node):
        if counter not in find_names(node):
            return node
        match node:
            case ast.Subscript(array):
                return ast.Subscript(array, ast.Tuple(list(map(convert_subscript, get_subscripts(node)))))
            case ast.Name():
                return ast.Call(parse_expression("np.arange"), loop.iter.args)
            case ast.Call(ast.Attribute(ast.Name("math"), name)):
                node.func = parse_expression(f"np.{name}")
            case ast.Call(ast.Name("min" | "max" as name), [_, _]):
                node.func = parse_expression(f"np.{name}imum")
            case ast.IfExp(test, body, orelse):
                return transform_nodes(ast.Call(parse_expression("np.where"), [test, body, orelse]), convert_node)
        return None

    statements = []
    for statement in copy.deepcopy(loop.body):
        is_reduction = isinstance(statement, ast.AugAssign) and counter not in find_names(statement.target)
        statements.append(transform_nodes(statement, convert_node))
        if is_reduction:
            statement.value = ast.Call(parse_expression("np.sum"), [statement.value])
    site.replace_with(*statements)


def convert_slices_to_loops(editor):
    """An assignment of an array expression becomes a loop nest. Sums and matrix products get a scalar accumulator."""
    site = editor.choose_site(lambda site: get_target(site.statement))
    statement, target = site.statement, get_target(site.statement)
    allocates = isinstance(statement, ast.Assign) and isinstance(target, ast.Name)
    result = site.evaluate(statement.value if allocates else target)
    dtype = format_dtype(result)
    if np.size(result) > _MAX_ITERATIONS:
        raise InapplicableError
    scalarizer, body = _Scalarizer(site), []
    counters = [editor.create_name("index") for _ in range(np.ndim(result))]
    value = scalarizer.convert_expression(statement.value, counters, body)
    if not scalarizer.extents:
        raise InapplicableError
    before, after = scalarizer.prologue, []
    if allocates and counters:
        name = editor.create_name("array")
        shape = ", ".join(scalarizer.extents.get(counter, "1") for counter in counters)
        before.append(f"{name} = np.empty(({shape},), {dtype})")
        element, after = f"{name}[{', '.join(counters)}]", [f"{target.id} = {name}"]
    else:
        element = scalarizer.load_element(target, counters) if counters else ast.unparse(target)
    if isinstance(statement, ast.AugAssign):
        body.append(ast.unparse(ast.AugAssign(parse_expression(element), statement.op, parse_expression(value))))
    else:
        body.append(f"{element} = {value}")
    site.replace_with(*before, scalarizer.format_nest(counters, body), *after)


class _Scalarizer:
    def __init__(self, site):
        self.site, self.create_name = site, site.editor.create_name
        self.prologue = []
        self.extents = {}
        """Source text for the extent of each counter."""

    def format_nest(self, counters, body):
        text = "\n".join(body)
        for counter in reversed(counters):
            text = f"for {counter} in range({self.extents.get(counter, 1)}):\n{textwrap.indent(text, '    ')}"
        return text

    def convert_expression(self, node, counters, body):
        """Return source for the element of `node` at `counters`, with broadcasting. Reductions append to `body`."""
        rank = self._get_rank(node)
        counters = counters[max(len(counters) - rank, 0) :]
        if len(counters) != rank:
            raise InapplicableError

        def convert_operand(operand):
            return parse_expression(self.convert_expression(operand, counters, body))

        match node:
            case ast.BinOp(left, ast.MatMult(), right) if {self._get_rank(left), self._get_rank(right)} <= {1, 2}:
                inner, inner_body, split = self.create_name("index"), [], self._get_rank(left) - 1
                a = self.convert_expression(left, [*counters[:split], inner], inner_body)
                b = self.convert_expression(right, [inner, *counters[split:]], inner_body)
                return self._emit_accumulation(node, f"({a}) * ({b})", [inner], inner_body, body)
            case ast.Call(ast.Attribute(ast.Name("np"), "sum" | "mean"), [operand]):
                return self._convert_reduction(node, operand, counters, body)
            case ast.Call(ast.Attribute(operand, "sum" | "mean"), []):
                return self._convert_reduction(node, operand, counters, body)
            case ast.BinOp(left, operator, right) if not isinstance(operator, ast.MatMult):
                return ast.unparse(ast.BinOp(convert_operand(left), operator, convert_operand(right)))
            case ast.UnaryOp(operator, operand):
                return ast.unparse(ast.UnaryOp(operator, convert_operand(operand)))
            case ast.Compare(left, operators, [right]):
                return ast.unparse(ast.Compare(convert_operand(left), operators, [convert_operand(right)]))
            case ast.Call(ast.Attribute(ast.Name("np"), "where"), [test, a, b]):
                return ast.unparse(ast.IfExp(*map(convert_operand, (test, a, b))))
            case ast.Call(function, args, []) if isinstance(self.site.evaluate(function), np.ufunc):
                return ast.unparse(ast.Call(function, list(map(convert_operand, args))))
        return self.load_element(node, counters) if counters else ast.unparse(node)

    def _get_rank(self, node):
        value = self.site.evaluate(node)
        return value.ndim if isinstance(value, np.ndarray) else 0

    def _convert_reduction(self, call, operand, counters, body):
        options = {keyword.arg: self.site.evaluate(keyword.value) for keyword in call.keywords}
        rank, axis = self._get_rank(operand), options.get("axis")
        reduced = range(rank) if axis is None else np.atleast_1d(axis) % rank
        inner = {int(position): self.create_name("index") for position in reduced}
        outer = iter(c for position, c in enumerate(counters) if not (options.get("keepdims") and position in inner))
        inner_body = []
        term = self.convert_expression(
            operand, [inner.get(position) or next(outer) for position in range(rank)], inner_body
        )
        total = self._emit_accumulation(call, term, list(inner.values()), inner_body, body)
        count = " * ".join(self.extents.get(counter, "1") for counter in inner.values()) or "1"
        return total if call.func.attr == "sum" else f"{total} / ({count})"

    def _emit_accumulation(self, node, term, counters, inner_body, body):
        total, dtype = self.create_name("total"), format_dtype(self.site.evaluate(node))
        body.append(f"{total} = {'0.0' if dtype == 'np.float64' else f'{dtype}(0)'}")
        body.append(self.format_nest(counters, [*inner_body, f"{total} += {term}"]))
        return total

    def load_element(self, node, counters):
        shape = self.site.evaluate(node).shape
        if not self._is_basic_slice(node) and not isinstance(node, ast.Name):
            name = self.create_name("operand")
            self.prologue.append(f"{name} = {ast.unparse(node)}")
            node = ast.Name(name)
        for axis, counter in enumerate(counters):
            if shape[axis] != 1:
                self.extents.setdefault(counter, f"{ast.unparse(node)}.shape[{axis}]")
        indices = iter(counter if extent != 1 else "0" for counter, extent in zip(counters, shape, strict=True))
        if isinstance(node, ast.Name):
            return f"{node.id}[{', '.join(indices)}]"
        subscripts = []
        for subscript in get_subscripts(node):
            match subscript:
                case ast.Constant(None):
                    next(indices)
                case ast.Slice(lower):
                    subscripts.append(f"{next(indices)} + ({ast.unparse(lower)})" if lower else next(indices))
                case _:
                    subscripts.append(ast.unparse(subscript))
        return f"{node.value.id}[{', '.join([*subscripts, *indices])}]"

    def _is_basic_slice(self, node):
        """Return whether `node` subscripts a variable with only unit-stride slices, integers and None."""
        if not (isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name) and self._get_rank(node.value)):
            return False
        return all(
            not subscript.step
            if isinstance(subscript, ast.Slice)
            else isinstance(self.site.evaluate(subscript), int | None)
            for subscript in get_subscripts(node)
        )

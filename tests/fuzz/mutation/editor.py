"""Utilities for mutations: statement sites in a syntax tree, evaluation of expressions at a site, and substitution."""

import ast
import itertools
import math
import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np


class InapplicableError(Exception):
    """The mutation does not fit the selected statement."""


@dataclass(frozen=True)
class Site:
    """The statement `block[index]` of `function`."""

    editor: Editor
    function: ast.FunctionDef
    block: list
    index: int
    loops: tuple[Site, ...]
    """The enclosing loops over a `range`, outermost first."""

    @property
    def statement(self):
        return self.block[self.index]

    def replace_with(self, *parts, count=1):
        """Replace `count` statements. Each of `parts` is a statement or source text."""
        statements = [
            statement for part in parts for statement in (ast.parse(part).body if isinstance(part, str) else [part])
        ]
        self.block[self.index : self.index + count] = statements

    def insert_before(self, text):
        self.replace_with(text, count=0)

    @cached_property
    def local_values(self):
        """The function's variables when the statement is first reached. Read this before editing the tree."""
        self.insert_before("raise StopIteration(locals())")
        try:
            self.editor.original.interpret(self.editor.tree)
        except StopIteration as stop:
            return stop.value
        finally:
            del self.block[self.index]
        raise InapplicableError

    def evaluate(self, expression, **overrides):
        namespace = {**self.editor.original.namespace, "np": np, "math": math}
        exec(self.editor.module_code, namespace)
        namespace |= self.local_values | overrides
        try:
            with warnings.catch_warnings(action="ignore"):
                return eval(ast.unparse(expression), namespace)
        except Exception as error:
            raise InapplicableError from error


class Editor:
    def __init__(self, original, source, rng):
        self.original, self.rng, self.tree = original, rng, ast.parse(source)
        self.module_code = compile(self.tree, original.name, "exec")
        self._source, self._numbers = source, itertools.count()
        self.sites = [site for function in self.tree.body for site in self._find_sites(function, function.body, ())]

    def _find_sites(self, function, block, loops):
        for index, statement in enumerate(block):
            yield (site := Site(self, function, block, index, loops))
            if isinstance(statement, ast.For | ast.While | ast.If):
                yield from self._find_sites(function, statement.body, (*loops, site) if is_range(statement) else loops)
                yield from self._find_sites(function, statement.orelse, loops)

    def choose(self, options):
        if not (options := list(options)):
            raise InapplicableError
        return self.rng.choice(options)

    def choose_site(self, predicate):
        return self.choose(filter(predicate, self.sites))

    def flip_coin(self):
        return self.rng.random() < 0.5

    def create_name(self, prefix):
        return next(name for number in self._numbers if (name := f"{prefix}{number}") not in self._source)


def is_range(statement):
    match statement:
        case ast.For(ast.Name(), ast.Call(ast.Name("range"), args), orelse=[]):
            return not any(isinstance(arg, ast.Starred) for arg in args)
    return False


def get_range(loop):
    """Return the start, stop and step of `loop`, as expressions."""
    args = loop.iter.args
    return (ast.Constant(0), args[0], ast.Constant(1)) if len(args) == 1 else (*args, ast.Constant(1))[:3]


def parse_expression(text):
    return ast.parse(text, mode="eval").body


def get_subscripts(access):
    return access.slice.elts if isinstance(access.slice, ast.Tuple) else [access.slice]


def get_target(statement):
    """Return the target of the plain or augmented assignment `statement`, or None."""
    match statement:
        case ast.Assign([target]) | ast.AugAssign(target):
            return target
    return None


def find_names(*roots, context=ast.expr_context):
    """Return the identifiers in `roots` that occur with the given `context`, in a deterministic order."""
    nodes = (node for root in roots for node in ast.walk(root))
    return list(dict.fromkeys(n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, context)))


def transform_nodes(root, visit):
    """Replace each node for which `visit` returns a node, top-down and in place. Return the new root."""

    class Transformer(ast.NodeTransformer):
        def visit(self, node):
            return visit(node) or self.generic_visit(node)

    return Transformer().visit(root)


def substitute(root, old_text, new_text):
    """Replace the variable or subscript expression `old_text` with `new_text`, in place. Return the new root."""

    def visit(node):
        is_match = isinstance(node, ast.Name | ast.Subscript) and ast.unparse(node) == old_text
        if not is_match:
            return None
        replacement = parse_expression(new_text)
        if isinstance(node.ctx, ast.Store) and isinstance(replacement, ast.Attribute):
            raise InapplicableError  # The mutant would modify a module of this process, as in `np.inf = x`.
        return replacement

    return transform_nodes(root, visit)


def is_number(value):
    return isinstance(value, int | float | complex | np.number | np.bool_)


def format_dtype(value):
    if not is_number(value) and not isinstance(value, np.ndarray):
        raise InapplicableError
    return f"np.{np.asarray(value).dtype.name}"

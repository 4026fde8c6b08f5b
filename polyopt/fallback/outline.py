"""Function outlining: extract a sequence of statements into a function, and generate the call that replaces it."""

import ast
import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from polyopt.frontend.python.interpreter import liveness

HOOKS_NAME = "_polyopt_"
"""The free variable that holds a driver's run-time hooks, and the prefix of all generated variable names."""

_CALL_TEMPLATE = f"""\
try:
    {HOOKS_NAME}values = ({{inputs}})
except NameError:
    {HOOKS_NAME}values = None
if {HOOKS_NAME}values is None:
    pass
else:
    {HOOKS_NAME}values = {HOOKS_NAME}.outlined_kernels[{{number}}](*{HOOKS_NAME}values)
    if {HOOKS_NAME}values[0]:
        return {HOOKS_NAME}values[1]
    {HOOKS_NAME}values, {{outputs}} = {HOOKS_NAME}values
"""
"""The original statements replace `pass`. They run if an input is unbound."""


@dataclass(frozen=True)
class OutlinedRegion:
    """A sequence of statements to outline.

    The outlined function returns `(True, result)` where the original function returns, and else `(False, *outputs)`.
    """

    statements: list[ast.stmt]
    inputs: Sequence[str]
    outputs: Sequence[str]
    optional_outputs: dict[str, str]
    """The outputs that may be unbound, each with the name of its flag. Each is returned as a tuple of 0 or 1 items."""

    def build_definition(self, name: str) -> ast.FunctionDef:
        """Return the definition of the outlined function, named `name`."""
        module = ast.Module(copy.deepcopy(self.statements), [])
        for node in list(liveness.iterate_scope_nodes(module)):
            if isinstance(node, ast.Return):
                node.value = ast.Tuple([ast.Constant(True), node.value or ast.Constant(None)], ast.Load())
            for field in ("body", "orelse"):
                if isinstance(block := getattr(node, field, None), list):
                    block[:] = [new for stmt in block for new in (stmt, *self._build_flag_assignments(stmt, stmt))]
            if isinstance(node, ast.For):
                node.body[:0] = self._build_flag_assignments(node.target, node.body[0])
        flag_initializers = "".join(f"{flag} = False\n" for flag in self.optional_outputs.values())
        body = parse_statements(flag_initializers, self.statements[0]) + module.body
        if not isinstance(self.statements[-1], ast.Return):
            # An unsupported output blocks the last statement, so recursive partitioning makes progress.
            body += parse_statements(
                _format_returns(["False", *self.outputs], list(self.optional_outputs.items())), self.statements[-1]
            )
        return build_function_def(name, self.inputs, body, self.statements[0])

    def build_call(self, number: int) -> list[ast.stmt]:
        """Return the driver statements that call the outlined function with index `number` and unpack its outputs."""
        text = _CALL_TEMPLATE.format(
            inputs=_format_name_list(self.inputs),
            outputs=_format_name_list([*self.outputs, *self.optional_outputs.values()]),
            number=number,
        )
        text += "".join(f"    if {flag}: {name}, = {flag}\n" for name, flag in self.optional_outputs.items())
        call = parse_statements(text, self.statements[0])
        assert isinstance(call[1], ast.If)
        call[1].body = self.statements
        return call

    def _build_flag_assignments(self, node: ast.AST, anchor: ast.stmt) -> list[ast.stmt]:
        """Return the statements that set the flags of the optional outputs that `node` assigns."""
        names = liveness.find_stored_names(node) if not hasattr(node, "body") else frozenset()
        return parse_statements(
            "".join(f"{flag} = True\n" for name, flag in self.optional_outputs.items() if name in names), anchor
        )


def _format_returns(values: list[str], optional: list[tuple[str, str]], indent: str = "") -> str:
    """Return source code with one `return` statement for each combination of the flags in `optional`."""
    if not optional:
        return f"{indent}return ({_format_name_list(values)})\n"
    (name, flag), *remaining = optional
    present = _format_returns([*values, f"({name},)"], remaining, indent + " ")
    return f"{indent}if {flag}:\n{present}{_format_returns([*values, '()'], remaining, indent)}"


def _format_name_list(names: Iterable[str]) -> str:
    return "".join(f"{name}, " for name in names)


def build_function_def(name: str, parameters: Iterable[str], body: list[ast.stmt], anchor: ast.stmt) -> ast.FunctionDef:
    """Return a function definition with `name`, `parameters` and `body`, at the source location of `anchor`."""
    (tree,) = parse_statements(f"def {name}({_format_name_list(parameters)}): pass", anchor)
    assert isinstance(tree, ast.FunctionDef)
    tree.body = body
    return ast.fix_missing_locations(tree)


def parse_statements(text: str, anchor: ast.stmt) -> list[ast.stmt]:
    """Parse `text`, and locate every node at the first character of `anchor` for tracebacks and diagnostics."""
    module = ast.parse(text)
    for node in ast.walk(module):
        if "lineno" in node._attributes:
            vars(node).update(lineno=anchor.lineno, end_lineno=anchor.lineno, col_offset=anchor.col_offset)
            vars(node).update(end_col_offset=anchor.col_offset + 1)
    return module.body

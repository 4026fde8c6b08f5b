"""Create kernels from source text, for environments in which Python does not retain the source."""

import ast
import math  # noqa: TID251 (for the user's namespace)
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np  # noqa: TID251 (for the user's namespace)

from polyopt.api.kernel import Kernel
from polyopt.options import Options
from polyopt.support.source_text import register_source_text


def from_source(text: str, namespace: Mapping[str, Any] | None = None, **options: Any) -> Kernel[..., Any]:
    """Execute `text` as a module, and return its last function as a kernel with the `options` of `jit`.

    The module's globals are a copy of `namespace`, plus `np` and `math`.
    """
    text = textwrap.dedent(text)
    filename = register_source_text(text)
    tree = ast.parse(text, filename)
    function_names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    if not function_names:
        raise ValueError("from_source requires text with a top-level def")
    scope = {"__name__": "polyopt.from_source", "np": np, "math": math, **(namespace or {})}
    exec(compile(tree, filename, "exec", dont_inherit=True), scope)
    func = scope[function_names[-1]]
    return Kernel(func, (func.options if isinstance(func, Kernel) else Options())._replace(**options))

"""Random calls of the library's entries, sampled from a pool of values for each parameter name."""

import cmath
import itertools
import math
from dataclasses import dataclass
from inspect import Parameter

import numpy as np
from evaluation import get_outcome

import polyopt
from polyopt.frontend.python.library.registry import ATTRIBUTES
from polyopt.frontend.python.semantics import ufunc_scalar

DTYPES = ["f8", "f8", "f4", "i8", "i4", "u1", "?", "c16", "i1", "c8", "u8"]
SHAPES = [(), (3,), (3,), (2, 3), (3, 3), (3, 2), (2, 3, 3), (3, 2, 2), (3, 1, 2), (1, 3), (0, 3), (2, 2, 2, 2)]
_NAMESPACE = {"np": np, "math": math, "cmath": cmath, "itertools": itertools}


@dataclass(frozen=True)
class ArrayPool:
    """Arrays in any memory order. Without `shapes`, most of those in one call have the same shape."""

    dtypes: tuple[str, ...] = tuple(DTYPES)
    shapes: tuple[tuple[int, ...], ...] = ()
    values: tuple[float, ...] = (-2.5, -1, 0, 0.5, 1, 1.75, 2, 3, 200)


ARRAY, VECTOR = ArrayPool(), ArrayPool(shapes=((3,),))
INDEX_ARRAY = ArrayPool(("i8", "i4", "u1"), ((3,), (2, 3), (3, 2), (3, 3)), (0, 0, 1, 1, 1, -1))
OUTPUT = sentinel("OUTPUT")
"""An array with the shape of the call's result."""

INTEGER = ["0", "1", "2", "-1", "3", "np.int32(2)"]
REAL = [*INTEGER, "0.5", "-2.5", "np.float32(1.5)", "True", "300"]
NUMBER = [*REAL, "1j", "np.uint8(200)"]
OPERAND = [*[ARRAY] * 40, *NUMBER, "[1, 2.5, 3]"]
FLAG = ["True", "False"]
AXIS = ["0", "0", "1", "-1", "2", "None", "(0, 1)", "(-1,)", "()", "[0]"]
DTYPE = [*(f"np.{np.dtype(name).name}" for name in DTYPES), "float", "int", "'f4'", "None"]
SHAPE = ["3", "(2, 3)", "(3, 2)", "(2, 3, 3)", "(3, 1, 2)", "(-1,)", "(3, -1)", "()", "(0, 2)"]
SEQUENCE = ["(1, 2.5)", "[3, 1]", "range(3)", VECTOR]
ARRAY_TUPLE = [(ARRAY, ARRAY), (ARRAY, ARRAY, ARRAY), (ARRAY,)]
SUBSCRIPT = ["0:3", "1:3, :2", "0:1:3j", ":4:2, 0:1:2j"]


def _share_pool(parameter_names, pool):
    return dict.fromkeys(parameter_names.split(), pool)


POOLS = {
    **_share_pool(
        "a a1 a2 A arr array ary b condition dst f m object prototype src v val values x x1 x2 xi y z", OPERAND
    ),
    **_share_pool("a_min a_max min max fill_value", [*OPERAND, *NUMBER, "None", "None"]),
    **_share_pool("initial value nan left right ddof dx rtol atol spacing", [*NUMBER, "None"]),
    **_share_pool("start stop step start_or_stop", [*REAL[:-1], "None"]),
    **_share_pool("N M k n num offset axis1 axis2 decimals minlength bins", [*INTEGER, "None"]),
    **_share_pool("keepdims copy endpoint sparse rowvar bias optimize", [*FLAG, *FLAG, "None"]),
    **_share_pool("axis source destination", AXIS),
    **_share_pool("dtype int_type type1 type2", DTYPE),
    **_share_pool("shape dimensions", SHAPE),
    **_share_pool("arrays arrays_ tup", ARRAY_TUPLE),
    **_share_pool("reps shift window_shape", ["1", "2", "(1, 1)", "(2, 1)", "(1, 2, 1)", "-1"]),
    **_share_pool("xp fp p", [VECTOR]),
    "args": [ArrayPool(("i8", "u1"), ((3,), (2,)))],
    "axes": ["None", "1", "0", "(1, 0)", "(2, 0, 1)", "(0, 1)", "([0], [1])"],
    "constant_values": [*NUMBER, "(1, 2.5)", "((-1, 2), (3, 300))", "((-1, 2),)", "None"],
    "indexing": ["'xy'", "'ij'", "'ji'"],
    "indices": [INDEX_ARRAY, INDEX_ARRAY, "1", "7", "[0, 7]"],
    "indices_or_sections": ["1", "3", "[1]", "(1, 2)"],
    "key": SUBSCRIPT,
    "mode": ["'full'", "'same'", "'valid'", "None"],
    "operands": [ARRAY],
    "ord": ["None", "0", "1", "2", "3", "-1", "np.inf", "-np.inf", "'fro'"],
    "order": ["'C'", "'F'", "'F'", "'A'", "'K'", "'f'", "None"],
    "out": [*[OUTPUT] * 10, (OUTPUT,), "None"],
    "pad_width": ["1", "(0, 2)", "((1, 0), (0, 1))", "0"],
    "range": ["(0, 2)", "(-1.5, 300)", "(2, 1)", "None"],
    "repeats": ["0", "1", "2", "[1, 0, 2]"],
    "side": ["'left'", "'right'"],
    "subscripts": [
        f"'{text}'"
        for text in [
            "ij->ji",
            "ii->i",
            "ijk->ki",
            "ij,jk",
            "ij,jk->ki",
            "ij,j",
            "...j,...j",
            "ij,ij->ij",
            "ijk,lk->lji",
            "ij,jk,kl",
            "...,...",
        ]
    ],
    "ufunc": ["np.add", "np.add", "np.multiply", "np.maximum", "np.logical_or", "np.bitwise_xor", "np.negative"],
    "weights": [ARRAY, ARRAY, VECTOR, "None"],
    "where": [*[ArrayPool(("?",), values=(0, 1))] * 6, ARRAY, "True", "False", "1", "None"],
}
"""The values of a parameter: source text, arrays, or tuples of those."""

_SCALAR_POOLS = {
    **_share_pool("a b x y z base exp real imag number first others element value rel_tol abs_tol", REAL[:-1]),
    **_share_pool("n start stop step ndigits repeat shape bounds", INTEGER),
    **_share_pool("iterable iterables sequence", SEQUENCE),
    "classes": ["int", "(float, np.ndarray)"],
    "key": SUBSCRIPT,
    "strict": FLAG,
}
_SPECIFIC_POOLS = {
    # NumPy crashes on a comparison with where= and a Python int that the other operand's dtype cannot hold.
    **{(f"np.{name}", "x"): [*[ARRAY] * 6, "2", "0.5", "True"] for name in ufunc_scalar.COMPARISONS},
    ("len", "x"): SEQUENCE,
    ("np.bincount", "x"): [ArrayPool(("i8", "u1", "?"), ((3,),), (0, 1, 2, 4))],
    ("np.bincount", "weights"): [VECTOR, VECTOR, "None"],
    ("np.fill_diagonal", "val"): NUMBER,
    ("np.linalg.cholesky", "a"): [ARRAY, "np.array([[4.0, 1.0], [1.0, 3.0]]).T"],
    ("np.pad", "mode"): ["'constant'", "'constant'", "'edge'", "'wrap'", "'reflect'", "'symmetric'"],
    ("np.result_type", "values"): [*DTYPE, *NUMBER, ARRAY],
    ("a.reshape", "shape"): [*SHAPE, "3", "-1"],
}
_TEMPLATES = {
    **dict.fromkeys(("np.empty", "np.ndarray", "np.empty_like"), "result = {}; result[...] = 1; return result"),
    **dict.fromkeys(("np.dtype", "a.dtype", "np.result_type", "np.promote_types"), "return np.zeros(1, {})"),
    **dict.fromkeys(("np.finfo", "np.iinfo"), "return {}.max"),
    **dict.fromkeys(("range", "enumerate", "zip", "reversed", "tuple", "list"), "return [item for item in {}]"),
    **dict.fromkeys(("slice", "np.s_"), "return np.arange(6).reshape(3, 2)[{}]"),
    **dict.fromkeys(
        ("itertools.product", "np.ndindex"),
        "total = 0.0\n    for items in {}:\n        total = 2 * total + items[-1]\n    return total",
    ),
}
"""Function bodies for the calls whose results cannot be returned or compared directly."""


def get_pool(entry, parameter_name):
    """Return the values for `parameter_name` of `entry`. Raise `KeyError` if no pool is defined."""
    is_scalar = entry.lower.__module__.endswith((".builtins", ".math_module"))
    return _SPECIFIC_POOLS.get((entry.name, parameter_name)) or (_SCALAR_POOLS if is_scalar else POOLS)[parameter_name]


def create_array(rng, shape, dtype, values=ARRAY.values):
    """Return a random array that is dense in any axis order, or sliced, reversed or broadcast."""
    permutation = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2, -1]) if rng.random() < 0.4 else 1 for _ in shape]
    block = np.zeros([shape[axis] * abs(steps[axis]) for axis in permutation], dtype)
    samples = np.reshape(rng.choices(values, k=block.size), block.shape)
    block[...] = abs(samples) if block.dtype.kind == "u" else samples.astype(int if block.dtype.kind == "i" else float)
    if block.dtype.kind == "c":
        block.imag = np.reshape(rng.choices(values, k=block.size), block.shape) / 64
    array = block.transpose(np.argsort(permutation))[(*(slice(None, None, step) for step in steps), ...)]
    if array.size > 1 and rng.random() < 0.1:
        return np.broadcast_to(array.take([0], rng.randrange(array.ndim)), shape)
    return array


class RandomCall:
    """A random call of `entry` that passes `parameter`, the required parameters and some of the others."""

    def __init__(self, entry, parameter, rng):
        self.entry, self._rng, self._shape = entry, rng, rng.choice(SHAPES)
        self.arrays, self._output_name = {}, None
        self._texts = {
            name: [self._draw_value(get_pool(entry, name)) for _ in range(self._draw_count(candidate))]
            for name, candidate in entry.signature.parameters.items()
            if candidate is parameter or candidate.default is candidate.empty or rng.random() < 0.25
        }
        self._positional_count = rng.choice([0, 1, 2, 9])
        if self._output_name:
            self._create_output()
        self.text = self._format_function(self._texts)

    def __str__(self):
        arrays = (f"{name}: {array.dtype}{array.shape} {array.strides}" for name, array in self.arrays.items())
        return f"{self.text.partition('\n')[2].strip()}  # {', '.join(arrays)}"

    def get_numpy_outcome(self, text=None):
        namespace = dict(_NAMESPACE)
        exec(text or self.text, namespace)
        return get_outcome(namespace["call"], *(array.copy() for array in self.arrays.values()))

    def create_function(self):
        return polyopt.from_source(self.text, _NAMESPACE).py_func

    def _draw_count(self, parameter):
        return self._rng.choice([1, 1, 2, 2, 3]) if parameter.kind is Parameter.VAR_POSITIONAL else 1

    def _draw_value(self, pool):
        rng, value, name = self._rng, self._rng.choice(pool), f"array{len(self.arrays)}"
        if isinstance(value, tuple):
            return f"({''.join(f'{self._draw_value([item])}, ' for item in value)})"
        if value is OUTPUT:
            self._output_name, self.arrays[name] = name, np.zeros(())
            return name
        if isinstance(value, str):
            return value
        shape = rng.choice(value.shapes or [*[self._shape] * 6, self._shape[1:], rng.choice(SHAPES)])
        self.arrays[name] = create_array(rng, shape, rng.choice(value.dtypes), value.values)
        return rng.choice([*[name] * 6, f"np.copy({name})"])

    def _create_output(self):
        texts = {name: texts for name, texts in self._texts.items() if name not in ("out", "where")}
        result = self.get_numpy_outcome(self._format_function(texts))
        result = np.zeros(self._shape) if isinstance(result, Exception) else np.asarray(result)
        dtype = result.dtype if result.dtype.kind in "biufc" and self._rng.random() < 0.4 else self._rng.choice(DTYPES)
        shape = (2, *result.shape) if self._rng.random() < 0.05 else result.shape
        self.arrays[self._output_name] = create_array(self._rng, shape, dtype)

    def _format_function(self, texts):
        positional, keywords, has_gap = [], [], False
        has_varargs = any(
            candidate.kind is candidate.VAR_POSITIONAL for candidate in self.entry.signature.parameters.values()
        )
        owner, _, member = self.entry.name.partition(".")
        positional_count = max(self._positional_count, 1 if owner in ("a", "ufunc") or self.entry.subscripted else 0)
        for index, (name, parameter) in enumerate(self.entry.signature.parameters.items()):
            if name not in texts:
                has_gap = True
            elif parameter.kind is parameter.KEYWORD_ONLY:
                keywords.append(f"{name}={texts[name][0]}")
            elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD and not has_varargs:
                if has_gap or index >= positional_count:
                    keywords.append(f"{name}={texts[name][0]}")
                else:
                    positional += texts[name]
            else:
                positional += texts[name]
        callee = f"({positional.pop(0)}).{member}" if owner in ("a", "ufunc") else self.entry.name
        arguments = ", ".join([*positional, *keywords])
        suffix = f"[{arguments}]" if self.entry.subscripted else f"({arguments})"
        expression = callee if self.entry in ATTRIBUTES.values() else callee + suffix
        body = _TEMPLATES.get(self.entry.name, "return {}").format(expression)
        return f"def call({', '.join(self.arrays)}):\n    {body}\n"

"""Random programs that mix Python numbers and NumPy scalars of several dtypes in branches and loops."""

import random

import numpy as np

_DTYPES = ["uint8", "int8", "int32", "int64", "float32", "float64", "bool"]
_CONSTANTS = ["0", "0", "1", "2", "-1", "128", "300", "0.0", "0.0", "0.1", "-2.5", "True", "n", "s"]
_OPERATORS = ["+", "+", "+", "-", "-", "*", "*", "/", "//", "%"]
_VARIABLES = ["x", "y", "z"]


class _Generator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.indices = []

    def make_element(self):
        return f"{self.rng.choice('ab')}[{self.rng.choice(self.indices or ['0', '1'])}]"

    def make_operand(self):
        options = [*_VARIABLES * 2, *(self.make_element() for _ in range(3)), *self.rng.sample(_CONSTANTS, 3)]
        return self.rng.choice(options + self.indices[-1:])

    def make_condition(self):
        return self.rng.choice(
            [
                f"{self.make_element()} > 1",
                f"{self.make_operand()} {self.rng.choice(['<', '>=', '=='])} {self.make_operand()}",
                f"{self.rng.choice(self.indices or ['n'])} > 1",
                f"isinstance({self.rng.choice(_VARIABLES)}, {self.rng.choice(['int', 'float'])})",
            ]
        )

    def make_expression(self, depth):
        if not depth:
            return self.make_operand()
        left, right = self.make_expression(depth - 1), self.make_operand()
        return self.rng.choice(
            [
                *[f"({left} {self.rng.choice(_OPERATORS)} {right})"] * 6,
                f"{self.rng.choice(['min', 'max'])}({left}, {right})",
                f"{self.rng.choice(['min', 'max'])}({right}, {left})",
                f"({left} if {self.make_condition()} else {right})",
                f"({left} {self.rng.choice(['and', 'or', '<'])} {right})",
                f"choose({self.make_condition()}, {left}, {right})",
                f"({left}, {right})[int({self.make_element()} > 1)]",
                self.rng.choice([f"{function}({left})" for function in ("abs", "-", "float", "int")]),
                left,
            ]
        )

    def make_statement(self, depth):
        choice, target = self.rng.random(), self.rng.choice(_VARIABLES)
        if depth and choice < 0.3:
            self.indices.append(index := f"i{depth}")
            lines = [f"for {index} in range({self.rng.choice(['n', 'len(a)'])}):", *self.make_block(depth - 1)]
            self.indices.pop()
            return lines
        if depth and choice < 0.5:
            otherwise = ["else:", *self.make_block(depth - 1)] if choice < 0.4 else []
            return [f"if {self.make_condition()}:", *self.make_block(depth - 1), *otherwise]
        if self.indices and choice > 0.93:
            return [f"if {self.make_condition()}:", f"    {self.rng.choice(['break', 'continue'])}"]
        if choice > 0.87:
            return [f"x, y = y, {self.make_expression(1)}"]
        if choice > 0.75:
            return [f"{target} += {self.make_operand()}"]
        return [f"{target} = {self.make_expression(self.rng.choice([1, 1, 2]))}"]

    def make_block(self, depth, count=None):
        return [f"    {line}" for _ in range(count or self.rng.randint(1, 2)) for line in self.make_statement(depth)]


def generate_program(seed):
    """Return the source of `kernel(a, b, n, s)`, which returns its variables and the results of type tests on them."""
    generator = _Generator(seed)
    lines = [
        "def kernel(a, b, n, s):",
        "    def choose(condition, first, second):",
        "        if condition:",
        "            return first",
        "        return second",
        *(f"    {name} = {generator.rng.choice(_CONSTANTS)}" for name in _VARIABLES),
        *generator.make_block(2, count=3),
        "    return x, y, z, isinstance(x, np.generic), isinstance(y, int), isinstance(z, np.float32)",
    ]
    return "\n".join(lines)


def generate_calls(seed):
    """Return argument tuples for the kernel of `generate_program(seed)`."""
    rng = np.random.default_rng(seed)
    dtypes = rng.choice(_DTYPES, 2)
    values = np.array([0, 0, 1, 1.5, 2, 3, 100, 127, -1, -7])
    return [
        (*(rng.choice(values, 4).astype(int if "int" in dtype else float).astype(dtype) for dtype in dtypes), n, 0.3)
        for n in (3, 3, 4, 2, 0)
    ]

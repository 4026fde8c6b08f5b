"""Random small programs: nested control flow over scalars, and arrays that are aliased, swapped and rebound."""

import random

import numpy as np

INTS, FLOATS, ARRAYS = ["p", "q"], ["s", "t"], ["a", "b", "c"]


class ProgramGenerator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.uses_array_statements = self.rng.random() < 0.7

    def choose_option(self, *options):
        option = self.rng.choice(options)
        return option() if callable(option) else option

    def generate_integer(self, loop_variables):
        def choose_name():
            return self.choose_option(*INTS, "n", *loop_variables, *loop_variables)

        return self.choose_option(
            choose_name,
            choose_name,
            str(self.rng.randint(-2, 4)),
            f"{choose_name()} + 1",
            f"{choose_name()} - {choose_name()}",
            f"({choose_name()} + 1) % n1",
            f"min({choose_name()}, 3)",
            f"int(keys[{choose_name()} % 4])",
            f"{choose_name()} // 2",
            f"len({self.choose_array()}) - 1",
        )

    def choose_array(self):
        return self.choose_option(*ARRAYS)

    def generate_float(self, loop_variables):
        def generate_element():
            array, wrapped_index = self.choose_array(), f"({self.generate_integer(loop_variables)}) % 2"
            return f"{array}[{self.choose_option(wrapped_index, self.generate_integer(loop_variables), '0', '-1')}]"

        name = self.choose_option(*FLOATS)
        return self.choose_option(
            generate_element,
            f"{name} + {generate_element()}",
            f"{name} * 0.5",
            "1.5",
            f"max({name}, {generate_element()})",
            f"{self.choose_array()}.sum()",
        )

    def generate_condition(self, loop_variables):
        def generate_comparison():
            return self.choose_option(
                f"{self.generate_integer(loop_variables)} < {self.generate_integer(loop_variables)}",
                f"({self.generate_integer(loop_variables)}) % 2 == 0",
                f"{self.generate_float(loop_variables)} > 0.6",
                "n > 2",
            )

        return self.choose_option(
            generate_comparison,
            generate_comparison,
            f"{generate_comparison()} and {generate_comparison()}",
            f"{generate_comparison()} or not {generate_comparison()}",
        )

    def generate_array_statement(self, loop_variables):
        x, y, z = self.rng.sample(ARRAYS, 3)
        return self.choose_option(
            f"{x}, {y} = {y}, {x}",
            f"{x}, {y}, {z} = {y}, {z}, {x}",
            f"{x} = {y}",
            f"{x} = {x} * 0.5 + {y}",
            f"{x} = {y} + 1",
            f"{x} = np.roll({x}, 1) + 1",
            f"{x}, {y} = {y}, {x}[::-1] + {y}",
            f"{x} = {x}.copy()",
            f"{x} = {x}[::-1]",
            f"{x} += {y}",
            f"{x} = -{x} if {self.generate_condition(loop_variables)} else {y} * 2",
            f"{x}[1:] = {y}[:-1]",
            f"{x}[:] = {y}[::-1] * 0.5",
            f"{x} = helper({y}, {self.generate_integer(loop_variables)})",
            f"{x}[{x} > 1] = t",
            f"{x} = {y} if {self.generate_condition(loop_variables)} else {z}",
            f"s += {x}[{self.generate_integer(loop_variables)}:{self.generate_integer(loop_variables)}].sum()",
        )

    def generate_assignment(self, loop_variables):
        if self.uses_array_statements and self.rng.random() < 0.5:
            return self.generate_array_statement(loop_variables)
        return self.choose_option(
            f"{self.choose_option(*INTS)} = {self.generate_integer(loop_variables)}",
            f"{self.choose_option(*INTS)} += 1",
            "p, q = q, p",
            f"{self.choose_option(*FLOATS)} = {self.generate_float(loop_variables)}",
            f"s += {self.generate_float(loop_variables)}",
            "s, t = t, s",
            f"{self.choose_array()}[({self.generate_integer(loop_variables)}) % 3] = "
            f"{self.generate_float(loop_variables)}",
            f"q = search({self.choose_array()}, t) + p",
            f"t = s if {self.generate_condition(loop_variables)} else 2.0",
        )

    def generate_block(self, depth, loop_variables, in_loop):
        lines = [
            line
            for _ in range(self.rng.randint(1, 3))
            for line in self.generate_statement(depth, loop_variables, in_loop)
        ]
        return [f"    {line}" for line in lines]

    def generate_statement(self, depth, loop_variables, in_loop):
        kind = (
            self.choose_option("simple", "simple", "if", "for", "for", "while", "jump")
            if depth
            else self.choose_option("simple", "simple", "jump")
        )
        if kind == "jump":
            loop_jumps = ["break", "continue"] * 2 if in_loop else []
            jump = self.choose_option(*loop_jumps, "return p, s, a")
            return [
                f"if {self.generate_condition(loop_variables)}:",
                f"    {self.generate_assignment(loop_variables)}",
                f"    {jump}",
            ]
        if kind == "simple":
            return [self.generate_assignment(loop_variables)]
        otherwise = (
            ["else:", *self.generate_block(depth - 1, loop_variables, in_loop)] if self.rng.random() < 0.25 else []
        )
        if kind == "if":
            return [
                f"if {self.generate_condition(loop_variables)}:",
                *self.generate_block(depth - 1, loop_variables, in_loop),
                *otherwise,
            ]
        name = f"i{depth}"
        body = self.generate_block(depth - 1, [*loop_variables, name], True)
        if kind == "while":
            return [f"{name} = 0", f"while {name} < n:", f"    {name} += 1", *body, *otherwise]
        values = self.choose_option(
            "range(n)", "range(n)", "range(1, n + 2, 2)", "range(n, 0, -1)", "(0, 2)", "range(3)", "range(p % 4)"
        )
        return [f"for {name} in {values}:", *body, *otherwise]


HELPERS = """
def search(values, level):
    for position in range(len(values)):
        if values[position] > level:
            return position
    return -1

def helper(values, count):
    if count > 2:
        return values
    for _ in range(count):
        values = values * 0.5 + values[::-1]
    return values
"""


def generate_program(seed):
    """Return a module's source whose last function accepts `generate_arguments(seed)`.

    For an even `seed`, that function calls the kernel, so that the kernel is inlined.
    """
    generator = ProgramGenerator(seed)
    start = [
        "p, q, s, t, n1 = 0, 1, 0.0, 0.5, n + 1",
        generator.choose_option("c = a + 1", "c = a", "a, c = a.copy(), b * 2"),
    ]
    result = generator.choose_option("q, t, b", "p, s, a, b, c", "s, t, c") if seed % 2 else "q, t, b"
    body = [*(f"    {line}" for line in start), *generator.generate_block(3, [], False), f"    return {result}"]
    outer = [] if seed % 2 else ["def outer(a, b, keys, n):", "    return kernel(a, b, keys, n)"]
    return "\n".join([HELPERS, "def kernel(a, b, keys, n):", *body, *outer])


def generate_arguments(seed):
    rng = np.random.default_rng(seed)
    return [
        (rng.random(size), rng.random(size), rng.integers(-2, 4, 4), n) for size, n in ((6, 4), (6, 5), (7, 1), (5, 0))
    ]

"""Seeded random IR functions that use every kind of statement, and arguments for them."""

import random

import numpy as np

from polyopt.ir import (
    BOOL,
    F64,
    I8,
    INT,
    ZERO,
    Alloc,
    Assign,
    Bind,
    Break,
    Check,
    For,
    Function,
    If,
    Return,
    ReturnedView,
    Var,
    While,
    cast,
    const,
    make_buffer,
    op,
)  # fmt: skip

N, K = Var("n", INT), Var("k", INT)
A, B, SMALL = make_buffer("a", F64, (N,)), make_buffer("b", F64, (N,)), make_buffer("small", I8, (N,))
TEMPORARY, TRIPLE, POINTER = make_buffer("t", F64, (N,)), make_buffer("triple", F64, (3,)), make_buffer("p", F64, (N,))
SCALARS = {
    INT: [Var("u", INT), Var("v", INT), K],
    F64: [Var("x", F64), Var("y", F64), Var("z", F64)],
    I8: [Var("w", I8)],
    BOOL: [Var("flag", BOOL)],
}
_INTEGER_OPERATIONS = (
    "add",
    "add",
    "sub",
    "mul",
    "min",
    "max",
    "floordiv",
    "mod",
    "truncdiv",
    "truncmod",
    "and",
    "shr",
)
_OPERATIONS = {
    INT: _INTEGER_OPERATIONS,
    I8: _INTEGER_OPERATIONS,
    F64: ("add", "add", "sub", "mul", "div", "max"),
    BOOL: ("and", "or"),
}


def generate_arguments(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([0, 1, 2, 3, 5, 6]))
    floats = [rng.choice([0.0, -0.0, 1.0, 2.5, -3.0, 0.1, 7.0, np.inf], n) for _ in range(2)]
    return *floats, rng.choice([0, 1, 2, -1, 127, -128], n).astype(np.int8), int(rng.integers(-3, 7))


class RandomFunctionGenerator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.loop_variables, self.valid_indices, self.loop_depth, self.recent_values = [], [], 0, []
        self.uses_bind = self.rng.random() < 0.3
        self.arrays = [A, B, TEMPORARY, POINTER] if self.uses_bind else [A, B, TEMPORARY]

    def generate_function(self):
        initializers = [
            Assign(var, const(1, type_)) for type_, group in SCALARS.items() for var in group if var is not K
        ]
        fills = [For(i := Var("f", INT), ZERO, b.shape[0], (Assign(b[i], const(2, F64)),)) for b in (TEMPORARY, TRIPLE)]
        setup = [Alloc(TEMPORARY), Alloc(TRIPLE), *fills]
        if self.uses_bind:
            setup.append(Bind(POINTER, A, ZERO))
        return Function(
            "f",
            (A, B, SMALL, K),
            (*initializers, *setup, *self.generate_block(3, 6), self.generate_return()),
            math="strict",
        )

    def generate_return(self):
        choices = [
            *(var for group in SCALARS.values() for var in group),
            ReturnedView(TEMPORARY, ZERO, (N,), (const(1),)),
        ]
        return Return(tuple(self.rng.sample(choices, self.rng.randint(0, 4))))

    def generate_element(self, type_):
        """Return an element of `type_` and its in-bounds condition, which is None if it is always in bounds."""
        array = SMALL if type_ == I8 else self.rng.choice(self.arrays)
        if type_ == F64 and self.rng.random() < 0.15:
            return TRIPLE[self.rng.randrange(3)], None
        if self.valid_indices and self.rng.random() < 0.7:
            return array[self.rng.choice(self.valid_indices)], None
        index = self.generate_value(INT, 1)
        return array[index], op("and", op("le", 0, index), op("lt", index, N))

    def generate_value(self, type_, depth=2):
        rng, sample = self.rng, self.rng.random()
        reusable = [
            e
            for e, loop_variables in self.recent_values[-6:]
            if e.type == type_ and set(loop_variables) <= set(self.loop_variables)
        ]
        if reusable and rng.random() < 0.15:
            return rng.choice(reusable)
        if type_ == BOOL and sample < 0.7:
            operand_type = rng.choice([INT, INT, INT, F64, I8])
            value = op(
                rng.choice(["lt", "le", "eq", "ne"]), *(self.generate_value(operand_type, depth - 1) for _ in range(2))
            )
        elif depth <= 0 or sample < 0.3:
            return self.generate_leaf(type_)
        elif sample < 0.38:
            value = op(
                "select",
                self.generate_value(BOOL, 1),
                self.generate_value(type_, depth - 1),
                self.generate_value(type_, depth - 1),
            )
        elif sample < 0.48:
            value = cast(self.generate_value(rng.choice([INT, I8, BOOL]), depth - 1), type_)
        elif rng.random() < 0.1:
            value = op("not" if type_ == BOOL else rng.choice(["neg", "abs"]), self.generate_value(type_, depth - 1))
        else:
            value = op(
                rng.choice(_OPERATIONS[type_]),
                self.generate_value(type_, depth - 1),
                self.generate_value(type_, depth - 1),
            )
        self.recent_values.append((value, list(self.loop_variables)))
        return value

    def generate_leaf(self, type_):
        sample = self.rng.random()
        if sample < 0.3:
            return const(self.rng.choice([0, 1, 1, 2, 3, 4, -1]), type_)
        if sample < 0.7 and type_ in (F64, I8):
            load, in_bounds = self.generate_element(type_)
            return op("select", in_bounds, load, 0) if in_bounds else load
        return self.rng.choice([N, *self.loop_variables] if type_ == INT and sample < 0.75 else SCALARS[type_])

    def generate_block(self, depth, max_length=3):
        generators = (
            [self.generate_assignment] * 4 + [self.generate_store] * 4 + [self.generate_exit, self.generate_increment]
        )
        if depth > 0:
            for generator in (self.generate_for, self.generate_elementwise_loop, self.generate_branch):
                generators += [generator, generator]
            generators.append(self.generate_while)
        return tuple(s for _ in range(self.rng.randint(1, max_length)) for s in self.rng.choice(generators)(depth - 1))

    def generate_assignment(self, depth):
        if self.uses_bind and self.rng.random() < 0.2:
            return (Bind(POINTER, self.rng.choice([A, B, TEMPORARY]), ZERO),)
        var = self.rng.choice(SCALARS[self.rng.choice([INT, INT, F64, F64, F64, I8, BOOL])])
        return (Assign(var, self.generate_value(var.type)),)

    def generate_increment(self, depth):
        var = self.rng.choice([*SCALARS[INT], *SCALARS[I8]])
        return (Assign(var, var + cast(self.generate_value(INT, 1), var.type)),)

    def generate_store(self, depth):
        target, in_bounds = self.generate_element(self.rng.choice([F64, F64, F64, I8]))
        value = self.generate_value(target.type)
        store = Assign(target, target + value if self.rng.random() < 0.4 else value)
        if not in_bounds:
            return (store,)
        return (If(in_bounds, (store,)),) if self.rng.random() < 0.8 else (Check(in_bounds, "IndexError", ""), store)

    def generate_exit(self, depth):
        exits = [
            Check(self.generate_value(BOOL), "ValueError", ""),
            self.generate_return(),
            *([Break(), Break()] if self.loop_depth else []),
        ]
        return (If(self.generate_value(BOOL), (self.rng.choice(exits),)),)

    def generate_branch(self, depth):
        return (
            If(
                self.generate_value(BOOL),
                self.generate_block(depth, 2),
                self.generate_block(depth, 2) if self.rng.random() < 0.5 else (),
            ),
        )

    def generate_for(self, depth, bounds=None, body=None):
        i = Var(f"i{len(self.loop_variables)}", INT)
        random_bounds = self.generate_value(INT, 1), self.generate_value(INT, 1), self.rng.choice([1, 1, 2, -1, -2])
        start, stop, step = bounds or self.rng.choice(
            [random_bounds, (ZERO, N, 1), (const(1), N, 2), (ZERO, const(3), 1)]
        )
        saved = self.loop_variables, self.valid_indices
        self.loop_variables = [*self.loop_variables, i]
        self.valid_indices = (
            [*self.valid_indices, i, N - 1 - i]
            if (start, stop, step) != random_bounds and stop is N
            else self.valid_indices
        )
        self.loop_depth += 1
        loop = For(i, start, stop, body(i) if body else self.generate_block(depth), step)
        self.loop_variables, self.valid_indices = saved
        self.loop_depth -= 1
        return (loop,)

    def generate_elementwise_loop(self, depth):
        def generate_body(i):
            source = self.rng.choice(self.arrays)[i] if self.rng.random() < 0.5 else self.generate_value(F64, 1)
            return (Assign(self.rng.choice(self.arrays)[i], source),)

        if self.rng.random() < 0.2 and not self.loop_variables:
            return self.generate_concatenation(depth)
        return self.generate_for(depth, (const(1 if self.rng.random() < 0.2 else 0), N, 1), generate_body)

    def generate_concatenation(self, depth):
        """Return statements that concatenate two arrays into a new one, and a loop that reads it."""
        concatenated, i = make_buffer(f"joined{self.rng.randrange(10**9)}", F64, (2 * N,)), Var("i0", INT)
        copy_loops = (
            For(i, ZERO, N, (Assign(concatenated[i + k * N], self.rng.choice(self.arrays)[i]),)) for k in (0, 1)
        )
        reader = self.generate_for(
            depth, (ZERO, N, 1), lambda i: (Assign(self.rng.choice(self.arrays)[i], concatenated[2 * i]),)
        )
        return (
            Alloc(concatenated),
            next(copy_loops),
            *self.generate_store(0)[: 2 * self.rng.randrange(2)],
            next(copy_loops),
            *reader,
        )

    def generate_while(self, depth):
        remaining = Var(f"left{self.loop_depth}", INT)
        self.loop_depth += 1
        body = Assign(remaining, remaining - 1), *self.generate_block(depth)
        self.loop_depth -= 1
        return Assign(remaining, const(3)), While(op("and", op("lt", 0, remaining), self.generate_value(BOOL)), body)

"""Small IR functions with calls, and a transformation that outlines random statements into callees."""

import random
from dataclasses import replace

from polyopt.ir import (
    F64,
    INT,
    ZERO,
    Alloc,
    Assign,
    Bind,
    Buffer,
    Call,
    Check,
    For,
    Function,
    If,
    Module,
    Return,
    Var,
    const,
    make_buffer,
    op,
)
from polyopt.ir.effects import get_effects
from polyopt.ir.traversal import collect_loop_variables, contains_statement, has_loop_break, map_statements

N, M, K, INDEX = (Var(name, INT) for name in "nmki")
X, Y = Var("x", F64), Var("y", F64)
A, B = make_buffer("a", F64, (N,)), make_buffer("b", F64, (N,))
SOURCE, TARGET = make_buffer("source", F64, (M,)), make_buffer("target", F64, (M,))

SQUARE = Function("square", (X,), (Return((X * X,)),))
COPY = Function("copy", (SOURCE, TARGET), (For(INDEX, ZERO, M, (Assign(TARGET[INDEX], SOURCE[INDEX]),)),))
REQUIRE_POSITIVE = Function(
    "require_positive", (X,), (Check(op("lt", 0, X), "ValueError", "{} is not positive", (X,)),)
)
FIND_NEGATIVE = Function(
    "find_negative",
    (SOURCE,),
    (For(INDEX, ZERO, M, (If(op("lt", SOURCE[INDEX], 0), (Return((INDEX,)),)),)), Return((const(-1),))),
)
SUM_SUFFIX = Function(
    "sum_suffix",
    (SOURCE, K),
    (
        If(op("le", M, K), (Return((const(0, F64),)),)),
        Call("require_positive", (SOURCE[K],)),
        Call("sum_suffix", (SOURCE, K + 1), (Y,)),
        Return((SOURCE[K] + Y,)),
    ),
)
MODULE = Module((SQUARE, COPY, REQUIRE_POSITIVE, FIND_NEGATIVE, SUM_SUFFIX))


def make_caller(*body, callees=(), **fields):
    """Return a function of the arrays `A` and `B` that may call `callees` and the functions of `MODULE`."""
    return Function("caller", (A, B), body, module=Module((*MODULE.functions, *callees)), **fields)


def outline_random_statements(function, seed):
    """Return `function` with some of its statements, at any depth, replaced by calls of new functions."""
    rng, callees = random.Random(seed), []

    def outline_statement(stmt):
        if rng.random() < 0.7 or has_loop_break([stmt]) or contains_statement([stmt], Alloc, Bind, Return):
            return (stmt,)
        effects, loop_variables = get_effects(stmt), collect_loop_variables([stmt])
        symbols = sorted(effects.symbols - loop_variables, key=lambda symbol: symbol.name)
        results = tuple(symbol for symbol in symbols if not isinstance(symbol, Buffer) and symbol in effects.writes)
        params = tuple(symbol for symbol in symbols if symbol not in effects.killed - effects.upward_exposed)
        callees.append(Function(f"outlined{len(callees)}", params, (stmt, Return(results)), math=function.math))
        return (Call(callees[-1].name, params, results),)

    body = map_statements(function.body, outline_statement)
    return replace(function, body=body, module=Module(tuple(callees)))

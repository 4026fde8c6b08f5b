"""Verify a scalar rule from its text: with z3 on integers and booleans, and by sampling on every type."""

import itertools
import math
import operator
import random

import numpy as np
import z3

from polyopt.ir import BOOL, F32, F64, I8, I32, I64, INT, U8, U64, Const, Op, Var, const
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.traversal import collect_nodes
from polyopt.rules.patterns import instantiate_pattern, parse_pattern

TYPES = (BOOL, I8, U8, I32, I64, U64, INT, F32, F64)
_NONLINEAR = ("abs", "mul", "pow", "floordiv", "mod", "truncdiv", "truncmod")


def list_edge_values(type_):
    if type_.is_float:
        info = np.finfo(type_.dtype)
        magnitudes = [0.0, 1.0, 2.0, 0.5, 3.0, 0.1, 2.5, info.max, info.tiny, info.smallest_subnormal, math.inf]
        return [const(sign * value, type_) for value in magnitudes for sign in (1, -1)] + [const(math.nan, type_)]
    low, high = type_.limits
    values = (low, low + 1, -3, -2, -1, 0, 1, 2, 3, 4, 7, 8, 63, 64, high - 1, high)
    return [const(value, type_) for value in dict.fromkeys(values) if low <= value <= high]


def generate_random_value(type_, rng):
    if type_.is_float:
        return const(rng.uniform(-2, 2) * 10 ** rng.randint(-3, 3), type_)
    return const(rng.randint(*type_.limits) >> rng.randrange(type_.bits), type_)


def _collect_pattern_variables(pattern):
    if isinstance(pattern, tuple):
        return set().union(*map(_collect_pattern_variables, pattern[1:]))
    return {pattern} if isinstance(pattern, str) else set()


def _instantiate_rule(rule, type_):
    """Yield the free variables, the condition and both sides of `rule` on `type_`, for edge values of its constants."""
    names = sorted(_collect_pattern_variables(parse_pattern(rule.before)))
    free = {name: Var(name, BOOL if name in "pq" else type_) for name in names if name not in "cd"}
    constant_names = [name for name in names if name in "cd"]
    choices = list(itertools.product(list_edge_values(type_), repeat=len(constant_names)))
    for constants in random.Random(0).sample(choices, min(len(choices), 24)):
        bindings = {**free, **dict(zip(constant_names, constants, strict=True))}
        sides = [
            instantiate_pattern(parse_pattern(text), bindings, type_, _fold_node)
            for text in (rule.when, rule.before, rule.after)
        ]
        if sides[0] is not const(False, BOOL):
            yield list(free.values()), *sides


def _fold_node(node):
    value = evaluate_expr(node, {})
    return node if value is None else Const(value, node.type)


def _is_overflow_free(value, bindings):
    """Return whether every `INT` in `value` fits in 64 bits under `bindings`, as the IR guarantees for programs."""
    for node in (node for node in collect_nodes(value) if node.type == INT):
        exact = {"abs": abs, "pow": pow}.get(getattr(node, "name", ""))
        result = exact(*(evaluate_expr(arg, bindings) for arg in node.args)) if exact else evaluate_expr(node, bindings)
        if result is None or not -(2**63) <= result < 2**63:
            return False
    return True


def _is_within_ulps(a, b, type_, ulps):
    if repr(a) == repr(b) or not ulps:
        return repr(a) == repr(b)
    with np.errstate(all="ignore"):
        return a != b and abs(a - b) <= ulps * float(np.spacing(type_.dtype.type(min(abs(a), abs(b)))))


def find_counterexample_by_sampling(rule):
    """Return a counterexample to `rule` among edge values and seeded random values, or None.

    A fast-math rule is tested only on values between 0.5 and 0.9.
    """
    rng, trial_count = random.Random(1), 0
    ulps = {"strict": 0, "default": 4, "fast": 2**14}[rule.math]
    for type_ in (t for t in TYPES if t.kind in rule.kinds):
        instances = list(_instantiate_rule(rule, type_))
        sample_count = 120 // max(len(instances), 1) + 2
        for free, when, before, after in instances:
            edges = list(itertools.product(*(list_edge_values(var.type) for var in free)))
            trials = rng.sample(edges, min(len(edges), sample_count * (5 if type_ == F64 else 1) // 2))
            trials += [[generate_random_value(var.type, rng) for var in free] for _ in range(sample_count // 8 + 1)]
            if rule.math == "fast":
                trials = [[const(rng.uniform(0.5, 0.9), type_) for _ in free] for _ in range(4)]
            for values in trials:
                bindings = {var: value.value for var, value in zip(free, values, strict=True)}
                if evaluate_expr(when, bindings) and _is_overflow_free(before, bindings):
                    trial_count += 1
                    a, b = evaluate_expr(before, bindings), evaluate_expr(after, bindings)
                    is_comparable = rule.math != "fast" or 1e-9 < abs(a) < 1e9
                    if before.type != after.type or (is_comparable and not _is_within_ulps(a, b, before.type, ulps)):
                        return f"{type_}: {before} is {a} but {after} is {b} at {bindings}"
    return None if trial_count else "no value satisfies the condition"


def find_counterexample_with_z3(rule):
    """Return a counterexample to `rule`, or None. Nonlinear rules are proved in 8 bits, and others at full width."""
    for type_ in (t for t in (BOOL, I8, U8, I64, U64, INT) if t.kind in rule.kinds):
        for _, when, before, after in _instantiate_rule(rule, type_):
            all_nodes = collect_nodes(when, before, after)
            is_nonlinear = any(isinstance(node, Op) and node.name in _NONLINEAR for node in all_nodes)
            bits = 8 if is_nonlinear else type_.bits
            if is_nonlinear and type_ in (I64, U64):
                break
            terms = {}
            for node in all_nodes:
                terms[node] = _to_z3_term(node, [terms[child] for child in node.children], bits)
            solver = z3.SolverFor("QF_BV")
            int_terms = (terms[node] for node in collect_nodes(before) if node.type == INT)
            solver.add(*(z3.And(-(2 ** (bits - 1)) <= term, term < 2 ** (bits - 1)) for term in int_terms))
            if type_ == INT and any(isinstance(n, Const) and abs(n.value) >= 2 ** (bits - 1) for n in all_nodes):
                continue
            solver.add(terms[when], terms[before] != terms[after])
            if solver.check() != z3.unsat:
                return f"{type_}: {before} is not {after} at {solver.model()}"
    return None


def _to_z3_term(node, args, bits):
    """Return `node` as a z3 term over `args`. An `INT` is wider than `bits`, so that its arithmetic is exact."""
    width = bits + 8 if node.type == INT else bits
    match node:
        case Const(value):
            return z3.BoolVal(value) if node.type == BOOL else z3.BitVecVal(value, width)
        case Var(name):
            return z3.Bool(name) if node.type == BOOL else z3.BitVec(name, width)
        case Op("cast"):
            return z3.If(args[0], z3.BitVecVal(1, width), z3.BitVecVal(0, width))
        case Op("pow", (_, Const(exponent))):
            return math.prod([args[0]] * exponent, start=z3.BitVecVal(1, width))
    kind = node.args[-1].type.kind
    return {**_SIGNED, **{"u": _UNSIGNED, "b": _LOGICAL}.get(kind, {})}[node.name](*args)


def _make_total_division(divide):
    return lambda a, b: z3.If(b == 0, b, divide(a, b))


def _floor_divide(a, b):
    return z3.If(z3.And(z3.SRem(a, b) != 0, (a < 0) != (b < 0)), a / b - 1, a / b)


_SIGNED = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", "lt", "le", "eq", "ne")},
    "and": operator.and_, "or": operator.or_, "not": operator.invert, "shl": operator.lshift, "shr": operator.rshift,
    "select": z3.If, "abs": lambda a: z3.If(a < 0, -a, a),
    "min": lambda a, b: z3.If(b < a, b, a), "max": lambda a, b: z3.If(a < b, b, a),
    "floordiv": _make_total_division(_floor_divide), "mod": _make_total_division(operator.mod),
    "truncdiv": _make_total_division(operator.truediv), "truncmod": _make_total_division(z3.SRem),
}  # fmt: skip
_UNSIGNED = {
    "lt": z3.ULT, "le": z3.ULE, "shr": z3.LShR, "abs": lambda a: a,
    "min": lambda a, b: z3.If(z3.ULT(b, a), b, a), "max": lambda a, b: z3.If(z3.ULT(a, b), b, a),
    "floordiv": _make_total_division(z3.UDiv), "mod": _make_total_division(z3.URem),
    "truncdiv": _make_total_division(z3.UDiv), "truncmod": _make_total_division(z3.URem),
}  # fmt: skip
_LOGICAL = {
    "and": z3.And, "or": z3.Or, "xor": z3.Xor, "not": z3.Not, "min": z3.And, "max": z3.Or,
    "lt": lambda a, b: z3.And(z3.Not(a), b), "le": z3.Implies,
}  # fmt: skip

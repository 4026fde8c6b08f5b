"""Random integer expressions and loop nests, with their values by brute-force evaluation."""

from itertools import product

from polyopt.ir import I8, I64, INT, U8, U64, Const, For, Var, cast, const, op
from polyopt.ir.evaluate import evaluate_operation

N, M, I, J = (Var(name, INT) for name in "nmij")  # noqa: E741
_SMALL_CENTERS = (-3, 0, 0, 2, 5)
_LARGE_CENTERS = (-(2**63), -(2**62), -(2**31) - 2, 62, 2**31 - 2, 2**32 - 2, 2**62 - 2, 2**63 - 4)
_BINARY_OPERATIONS = (
    "add", "sub", "mul", "min", "max", "floordiv", "mod", "truncdiv", "truncmod", "and", "or", "xor", "shl", "shr",
    "pow",
)  # fmt: skip


class IntegerOverflowError(Exception):
    """An `INT` operation overflows. Front ends exclude such inputs, so analyses may assume that they do not occur."""


def evaluate_exactly(node, bindings):
    """Return the value of `node` under `bindings`, or raise `IntegerOverflowError`."""
    if isinstance(node, Const):
        value = node.value
    elif isinstance(node, Var):
        value = bindings[node]
    else:
        operands = [evaluate_exactly(operand, bindings) for operand in node.args]
        if node.type == INT and node.name == "abs":
            value = abs(operands[0])
        elif node.type == INT and node.name == "pow" and abs(operands[0]) > 1:
            value = operands[0] ** min(max(operands[1], 0), 64)
        else:
            constants = tuple(const(value, operand.type) for value, operand in zip(operands, node.args, strict=True))
            value = evaluate_operation(node.name, constants, node.type).value
    if node.type == INT and not INT.limits[0] <= value <= INT.limits[1]:
        raise IntegerOverflowError
    return value


def evaluate_at_points(points, *nodes):
    """Return the values of `nodes` at each of `points` at which none of them overflows."""
    rows = []
    for point in points:
        try:
            rows.append(tuple(evaluate_exactly(node, point) for node in nodes))
        except IntegerOverflowError:
            continue
    return rows


def generate_constant(rng):
    return rng.choice(_LARGE_CENTERS if rng.random() < 0.25 else _SMALL_CENTERS) + rng.randrange(4)


def generate_expression(rng, variables, depth):
    """Return an `INT` expression of `variables` that may use every integer operation, in several types."""
    if not depth or rng.random() < 0.15:
        return const(generate_constant(rng)) if rng.random() < 0.25 else rng.choice(variables)
    a, b = (generate_expression(rng, variables, depth - 1) for _ in range(2))
    match rng.choice(["sum", "sum", "constant", "extremum", "binary", "binary", "unary", "select", "wrapping"]):
        case "sum":
            return a + b * rng.choice([-2, -1, 1, 3])
        case "constant":
            return op(rng.choice(["floordiv", "mod", "truncdiv", "truncmod", "shr"]), a, rng.choice([-3, 2, 3, 8]))
        case "extremum":
            return op(rng.choice(["min", "max"]), a, b)
        case "binary":
            return op(rng.choice(_BINARY_OPERATIONS), a, b)
        case "unary":
            return op(rng.choice(["abs", "not", "neg"]), a)
        case "select":
            return op("select", op(rng.choice(["lt", "le", "eq", "ne"]), a, rng.choice(variables)), a, b)
    type_ = rng.choice([I8, U8, I64, U64])
    a, b = cast(a, type_), cast(b, type_)
    name = rng.choice([*_BINARY_OPERATIONS, "abs", "not", "neg"])
    return cast(op(name, a, b) if name in _BINARY_OPERATIONS else op(name, a), INT)


class RandomNest:
    """Loops over `I` and `J` whose bounds depend on the arguments `N` and `M`, with a condition in the inner body."""

    def __init__(self, rng):
        centers = (rng.choice(_LARGE_CENTERS if rng.random() < 0.4 else _SMALL_CENTERS) for _ in range(2))
        self.argument_ranges = {var: (center, center + 3) for var, center in zip((N, M), centers, strict=True)}
        self.loops = []
        for var, outer_variables in ((I, [N, M]), (J, [N, M, I, I])):
            start = rng.choice([*outer_variables, const(0)]) + rng.randint(-2, 1)
            step = rng.choice([1, 1, 1, 2, -1, -3])
            stop = start + rng.randint(2, 4) * (1 if step > 0 else -1)
            if rng.random() < 0.4:
                stop = op("min" if step > 0 else "max", stop, rng.choice(outer_variables))
            self.loops.append(For(var, start, stop, (), step))
        operands = (generate_expression(rng, [N, M, I, J], 1) for _ in range(2))
        self.condition = op(rng.choice(["lt", "le", "le", "ne", "eq"]), *operands)
        arguments = product(*(range(low, high + 1) for low, high in self.argument_ranges.values()))
        self.iterations = [{N: n, M: m} for n, m in arguments]
        for loop in self.loops:
            self.iterations = [
                {**point, loop.var: index}
                for point in self.iterations
                for start, stop in evaluate_at_points([point], loop.start, loop.stop)
                for index in range(start, stop, loop.step)
            ]
        if len(self.iterations) > 24:
            self.iterations = [self.iterations[0], *rng.sample(self.iterations, 22), self.iterations[-1]]
        self.points = [point for point in self.iterations if evaluate_at_points([point], self.condition) == [(True,)]]
        """The iterations at which `condition` holds."""

    def declare_in(self, facts):
        """Record the loops and the condition in the `PathFacts` object `facts`, and return it."""
        for var, bounds in self.argument_ranges.items():
            facts.set_range(var, *bounds)
        for loop in self.loops:
            facts.add_loop(loop.var, loop.start, loop.stop, loop.step)
        facts.add_condition(self.condition)
        return facts

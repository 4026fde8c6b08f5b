"""Generate NumPy statements: slices, views, broadcasting, reductions and contractions.

A `shape` is a list of axes. An axis is a pair `(size, margin)`, and has the extent `size - margin`.
"""

from fuzz.program_builder import ArraySpec


def _choose_slice(builder, axis):
    margin = axis[1]
    start = builder.rng.randint(0, margin)
    return "::-1" if not margin and builder.flip_coin(0.1) else f"{start or ''}:{start - margin or ''}"


def generate_view(builder, shape, reuse_probability=0.7):
    """Return an expression for a view of an array, with the given `shape`."""
    if len(shape) == 2 and builder.flip_coin(0.15):
        return f"{generate_view(builder, shape[::-1], reuse_probability)}.T"
    sizes, subscripts = [size for size, _ in shape], [_choose_slice(builder, axis) for axis in shape]
    if len(shape) < 3 and builder.flip_coin(0.08):
        position = builder.rng.randint(0, len(shape))
        sizes.insert(position, "3")
        subscripts.insert(position, builder.choose("0", "-1", "1"))
    name = builder.choose_array("".join(sizes), reuse_probability=reuse_probability)
    return name if set(subscripts) == {":"} else f"{name}[{', '.join(subscripts)}]"


def generate_expression(builder, shape, depth=2):
    if not depth or builder.flip_coin(0.15):
        return generate_view(builder, shape, reuse_probability=0.5)
    return builder.choose(
        _generate_binary,
        _generate_binary,
        _generate_binary,
        _generate_broadcast,
        _generate_unary,
        _generate_rearrangement,
        _generate_reduction,
        _generate_contraction,
        _generate_library_call,
    )(builder, shape, depth - 1)


def _generate_binary(builder, shape, depth):
    a, b = generate_expression(builder, shape, depth), generate_expression(builder, shape, depth)
    if builder.kind != "c" and builder.flip_coin(0.2):
        return builder.choose(
            f"np.where({a} > {builder.choose_number()}, {b}, {builder.choose_number()})", f"(np.maximum({a}, {b}) + 0)"
        )
    return f"({a} {builder.choose('+', '+', '-', '*')} {b})"


def _generate_broadcast(builder, shape, depth):
    size, margin = shape[-1]
    options = [builder.choose_number(), f"np.arange(max({size} - {margin}, 0)).astype(np.{builder.family[0]})"]
    if len(shape) > 1:
        options = [None, *options]
    other = (
        builder.choose(*options)
        or builder.choose(
            lambda: generate_expression(builder, shape[1:], depth),
            lambda: f"{generate_expression(builder, shape[:-1], depth)}[..., None]",
        )()
    )
    return f"({generate_expression(builder, shape, depth)} {builder.choose('+', '-', '*')} {other})"


def _generate_unary(builder, shape, depth):
    a = generate_expression(builder, shape, depth)
    if builder.kind == "f" and builder.flip_coin(0.4):
        builder.mark_inexact()
        return builder.choose(f"np.exp(-np.abs({a}))", f"np.tanh({a})", f"np.cos({a})", f"((np.abs({a}) + 1) ** -1.5)")
    options_by_kind = {
        "f": [f"np.sqrt(np.abs({a}))", f"({a} / 3)"],
        "i": [f"({a} // 2)", f"({a} % 3)"],
        "c": [f"np.conj({a})"],
    }
    return builder.choose(
        f"(-{a})",
        f"({a} ** 2)",
        f"{a}.copy()",
        f"{a}.astype(np.{builder.choose(*builder.family)})",
        *options_by_kind[builder.kind],
    )


def _generate_rearrangement(builder, shape, depth):
    axis = builder.rng.randrange(len(shape))
    size, margin = shape[axis]
    style = builder.choose("roll", "flip", "cumsum", "diff", "join", "gather", "flat")
    if style == "diff" and margin:
        operand_shape = [*shape[:axis], (size, margin - 1), *shape[axis + 1 :]]
        return f"np.diff({generate_expression(builder, operand_shape, depth)}, axis={axis})"
    a = generate_expression(builder, shape, depth)
    if style == "join":
        split = builder.choose("1", "2", "-1")
        return f"np.concatenate(({a}[{split}:], {generate_view(builder, shape)}[:{split}]))"
    if style == "gather" and not shape[0][1]:
        return f"{a}[{builder.add_index_array(shape[0][0], shape[0][0])}]"
    if style == "flat":
        return f"{a}.ravel()[::-1].reshape({generate_view(builder, shape)}.shape)"
    if style == "cumsum":
        builder.mark_inexact()
        return f"np.cumsum({a}, axis={axis}).astype(np.{builder.family[0]})"
    return (
        f"np.flip({a}, {axis})"
        if style == "flip"
        else f"np.roll({a}, {builder.choose('1', '-1', '2', 'steps')}, {axis})"
    )


def _generate_library_call(builder, shape, depth):
    a, axis, conversion = (
        generate_expression(builder, shape, depth),
        builder.rng.randrange(len(shape)),
        f".astype(np.{builder.family[0]})",
    )
    leading_axes = ":, " * axis
    options = [
        f"np.pad({a}, 1)[{', '.join(builder.choose('2:', '1:-1', ':-2') for _ in shape)}]",
        f"np.repeat({a}, 2, axis={axis})[{leading_axes}{builder.choose('::2', '1::2', '::-2')}]",
        f"np.stack(({a}, {generate_view(builder, shape)}))[{builder.choose('0', '1', 'steps % 2')}]",
        f"(np.zeros_like({a}) + {a})",
    ]
    triangle = f"np.{builder.choose('triu', 'tril')}({a}, {builder.choose('0', '1', '-1')})"
    if len(shape) == 2:
        options.append(triangle)
    if builder.kind != "c":
        addend, arg_reduction = generate_view(builder, shape), builder.choose("argmax", "argmin")
        keys, bounded, mask = (generate_view(builder, shape) for _ in range(3))
        mask_reduction = builder.choose("any", "all", "sum")
        options += [
            f"np.clip({a}, 0, 1)",
            f"({addend} + np.{arg_reduction}({keys}, axis={axis}, keepdims=True)){conversion}",
            f"(({a} > 0) & ({bounded} < 2)){conversion}",
            f"({a} * ({mask} > 1).{mask_reduction}(axis={axis}, keepdims=True)){conversion}",
            f"np.maximum.accumulate({a} + 0, axis={axis}){conversion}",
        ]
    return builder.choose(*options)


def _generate_reduction(builder, shape, depth):
    builder.mark_inexact()
    names_by_kind = {"c": [], "i": ["max", "min"], "f": ["max", "min", "mean", "var"]}
    name = builder.choose("sum", "sum", *names_by_kind[builder.kind])
    if len(shape) == 3 or builder.flip_coin(0.4):
        a, axis = (
            generate_expression(builder, shape, depth),
            builder.choose(f"axis={builder.rng.randrange(len(shape))}, keepdims=True", ""),
        )
        return f"({generate_view(builder, shape)} - {a}.{name}({axis}).astype(np.{builder.family[0]}))"
    axis = builder.rng.randint(0, len(shape))
    operand = generate_expression(builder, [*shape[:axis], (builder.choose_shape(1), 0), *shape[axis:]], depth)
    return f"{operand}.{name}(axis={axis}).astype(np.{builder.family[0]})"


def _generate_contraction(builder, shape, depth):
    builder.mark_inexact()
    k = (builder.choose_shape(1), builder.choose(0, 0, 0, 1))
    if len(shape) == 1:
        matrix, vector = generate_expression(builder, [shape[0], k], depth), generate_expression(builder, [k], depth)
        return builder.choose(f"({matrix} @ {vector})", f"np.dot({vector}, {matrix}.T)")
    if len(shape) == 2 and builder.flip_coin(0.2):
        a, b = generate_expression(builder, shape[:1], depth), generate_expression(builder, shape[1:], depth)
        return f"np.outer({a}, {b})"
    a, b = generate_expression(builder, [*shape[:-1], k], depth), generate_expression(builder, [k, shape[-1]], depth)
    return builder.choose(
        f"({a} @ {b})", f"({a} @ {b})", f"np.einsum('{'lik'[-len(shape) :]},kj->{'lij'[-len(shape) :]}', {a}, {b})"
    )


def generate_array_statements(builder):
    sizes = builder.choose_shape(builder.choose(1, 2, 2, 2, 3))
    for _ in range(builder.choose(1, 2, 2, 3)):
        style = builder.choose("new", "new", "store", "store", "update", "view", "mask", "rows")
        is_full_size = style in ("new", "view", "rows") or builder.flip_coin(0.5)
        shape = [(size, 0 if is_full_size else builder.choose(0, 1, 2)) for size in sizes]
        if style in ("new", "view"):
            name = builder.create_name("t")
            if style == "view":
                builder.add_line(f"{name} = {generate_view(builder, shape)}")
            else:
                builder.add_line(f"{name} = {generate_expression(builder, shape)} + {builder.choose_number()}")
            builder.locals.append(ArraySpec(name, "", sizes))
        elif style == "mask" and builder.kind != "c":
            target = f"{generate_view(builder, shape)}[{generate_expression(builder, shape, 1)} > 1]"
            builder.add_line(f"{target} {builder.choose('=', '+=')} {builder.choose_number()}")
        elif style == "rows" and len(shape) > 1:
            a, b = builder.choose_array(sizes), builder.choose_array(sizes)
            with builder.open_block(f"for i in range(1, {sizes[0]})"):
                columns = builder.choose("", "", ", :i", ", i:")
                operator, factor, row = builder.choose("=", "+="), builder.choose_number(), builder.choose("i", "0")
                builder.add_line(f"{a}[i{columns}] {operator} {b}[i - 1{columns}] * {factor} + {a}[{row}{columns}]")
        else:
            target = generate_view(builder, shape)
            assignment = builder.choose("[...] =", "[:] =") if style == "store" else "[...] +="
            builder.add_line(f"{target}{assignment} {generate_expression(builder, shape)}")

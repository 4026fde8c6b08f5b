"""Generate the computations that scheduling strategies match, with random deviations that they must detect."""

from contextlib import ExitStack


def format_index(name, offset):
    if not offset:
        return name
    return f"{name} + {offset}" if offset > 0 else f"{name} - {-offset}"


def _format_slice(radius, offset):
    return f"{radius + offset or ''}:{offset - radius or ''}"


def generate_stencil(builder):
    """Generate sweeps in a time loop: double-buffered, swapped, in place or red-black, as loops or as slices."""
    shape = builder.choose_shape(builder.choose(1, 2, 2, 2, 3))
    names, radius = "ijk"[: len(shape)], builder.choose(1, 1, 1, 2)
    a = builder.choose_array(shape)
    b = (
        builder.choose_array(shape, excluded=[a])
        if builder.c_compatible or builder.flip_coin(0.7)
        else builder.add_temporary(shape)
    )
    style = builder.choose(
        "pair",
        "pair",
        "in place",
        "in place",
        "copy back",
        "red-black",
        "fields",
        "pair" if builder.c_compatible else "swap",
    )
    uses_slices = not builder.c_compatible and style != "red-black" and builder.flip_coin(0.4)

    def format_access(array, offsets):
        subscripts = (
            _format_slice(radius, offset) if uses_slices else format_index(i, offset)
            for i, offset in zip(names, offsets, strict=True)
        )
        return f"{array}[{', '.join(subscripts)}]"

    def emit_sweep(target, source, point_count, guard=None):
        center = [0] * len(shape)
        reads = [
            format_access(source, [builder.choose(0, builder.rng.randint(-radius, radius)) for _ in shape])
            for _ in range(point_count)
        ]
        source_term = format_access(builder.choose_array(shape), center)
        if builder.flip_coin(0.25):
            reads.append(source_term)
        value = (
            f"{builder.choose_number()} * ({builder.choose(' + ', ' + ', ' - ').join(reads)})"
            if point_count > 1
            else format_access(source, center)
        )
        with ExitStack() as stack:
            for i, size in () if uses_slices else zip(names, shape, strict=True):
                bounds = builder.choose(
                    *[f"{radius}, {size} - {radius}"] * 9, f"{size} - {radius + 1}, {radius - 1}, -1"
                )
                stack.enter_context(builder.open_block(f"for {i} in range({bounds})"))
            if guard:
                stack.enter_context(builder.open_block(f"if {guard}"))
            builder.add_line(f"{format_access(target, center)} {builder.choose('=', '=', '=', '+=')} {value}")
        if builder.flip_coin(0.1) and not builder.c_compatible:
            builder.add_line(
                builder.choose(f"{target}[:1] = {target}[-1:]", f"{target}[..., -1:] = {builder.choose_number()}")
            )

    with builder.open_block(f"for t in range({builder.choose('steps', 'steps', '1, steps', '2 * steps')})"):
        points = builder.rng.randint(2, 5)
        if style == "red-black":
            for color in "01":
                emit_sweep(a, a, points, f"({' + '.join(names)}) % 2 == {color}")
        else:
            emit_sweep(a if style == "in place" else b, a, points)
        if style == "swap":
            builder.add_line(f"{a}, {b} = {b}, {a}")
        elif style in ("pair", "copy back", "fields"):
            emit_sweep(a, b, 1 if style == "copy back" else points)
        if style == "fields":
            emit_sweep(builder.choose_array(shape), builder.choose(a, b), 2)


def generate_contraction(builder):
    """Generate a contraction with a random loop order, operators, triangular bounds, initializer and epilogue."""
    left, right, out = builder.choose(
        *[("ik", "kj", "ij")] * 6, ("lik", "lkj", "lij"), ("ikl", "klj", "ij"), ("ik", "k", "i")
    )
    size = {i: builder.choose_shape(1) for i in "ijkl"}
    if triangular := builder.flip_coin(0.3):
        size["i"] = size["j"] = size["k"] = builder.choose(*builder.sizes)

    def generate_element(axes, **options):
        axes = "".join(builder.rng.sample(axes, len(axes))) if builder.flip_coin(0.3) else axes
        return f"{builder.choose_array(''.join(size[i] for i in axes), **options)}[{', '.join(axes)}]"

    c = generate_element(out)
    excluded = [] if builder.flip_coin(0.15) else [c.partition("[")[0]]
    a, b = generate_element(left, excluded=excluded), generate_element(right, excluded=excluded)
    term = builder.choose(
        *[f"{a} * {b}"] * 4, f"{builder.choose_number()} * {a} * {b}", f"({a} - {b}) * ({a} - {b})", f"{a} * {b} + {b}"
    )
    scalar, open_loops = builder.flip_coin(0.3), []
    total = builder.create_name("v") if scalar else c
    update = builder.choose(*[f"{total} += {term}"] * 4, f"{total} -= {term}")
    if builder.kind != "c" and builder.flip_coin(0.2):
        update = (
            f"{total} = {builder.choose('min', 'max')}({builder.cast_value(total)}, {builder.cast_value(f'{a} + {b}')})"
        )

    def open_loops_over(stack, names):
        for i in names:
            bounds = size[i]
            if (
                triangular
                and i != "l"
                and (outer_loops := [j for j in open_loops if j != "l"])
                and builder.flip_coin(0.6)
            ):
                j = builder.choose(*outer_loops)
                bounds = builder.choose(j, f"{j} + 1", f"{j}, {size[i]}", f"{j} + 1, {size[i]}")
            stack.enter_context(builder.open_block(f"for {i} in range({bounds})"))
            open_loops.append(i)

    reduced = sorted(set(left) - set(out))
    with ExitStack() as outer:
        if not scalar and builder.flip_coin(0.6):
            open_loops_over(outer, builder.rng.sample([*out, *reduced], len(out) + len(reduced)))
            builder.add_line(update)
            return
        open_loops_over(outer, out)
        if scalar or builder.flip_coin(0.7):
            builder.add_line(
                f"{total} = {builder.cast_value(builder.choose('0', c, f'{c} * {builder.choose_number()}'))}"
            )
        with ExitStack() as inner:
            open_loops_over(inner, reduced)
            builder.add_line(update)
        if scalar or builder.flip_coin(0.4):
            operator = builder.choose("=", "=", "+=")
            epilogue = builder.choose("", f" * {builder.choose_number()}", f" + {generate_element(out[-1])}")
            builder.add_line(f"{c} {operator} {total}{epilogue}")


def generate_convolution(builder):
    n, m, width = (
        builder.choose_shape(1),
        builder.choose_shape(1),
        builder.choose("3", "3", "5", builder.choose_shape(1)),
    )
    image = builder.choose_array(n + m)
    out, weights = builder.choose_array(n + m, excluded=[image]), builder.choose_array(width + width)
    loops = [
        f"i in range({n} - {width} + 1)",
        f"j in range({m} - {width} + 1)",
        f"k in range({width})",
        f"l in range({width})",
    ]
    with ExitStack() as stack:
        for loop in builder.rng.sample(loops, 4) if builder.flip_coin(0.4) else loops:
            stack.enter_context(builder.open_block(f"for {loop}"))
        builder.add_line(f"{out}[i, j] += {image}[i + k, j + l] * {weights}[k, l]")


def generate_elimination(builder):
    """Generate in-place updates from earlier rows and columns, as in LU, Cholesky, substitution and Floyd-Warshall."""
    n = builder.choose(*builder.sizes)
    a = builder.choose_array(n + n)
    scale = "" if builder.kind == "i" else "0.125 * "
    pivot = f"{a}[i, j] += {a}[j, j]" if builder.kind == "i" else f"{a}[i, j] /= abs({a}[j, j]) + 2"
    style = builder.choose("left", "right", "paths" if builder.kind != "c" else "right")
    if style == "left":
        with builder.open_block(f"for i in range({n})"):
            for columns, inner in [("i", "j"), (f"i, {n}", "i")][: builder.choose(1, 2)]:
                with builder.open_block(f"for j in range({columns})"):
                    with builder.open_block(f"for k in range({inner})"):
                        builder.add_line(
                            f"{a}[i, j] -= {scale}{a}[i, k] * {a}[{builder.choose('k, j', 'k, j', 'j, k')}]"
                        )
                    if columns == "i":
                        builder.add_line(pivot)
        return
    first = "k + 1" if style == "right" and builder.flip_coin(0.8) else builder.choose("0", "0", "k")
    update = (
        f"{a}[i, j] - {scale}{a}[i, k] * {a}[k, j]" if style == "right" else f"min({a}[i, j], {a}[i, k] + {a}[k, j])"
    )
    rows, columns = (f"for {i} in range({first}, {n})" for i in "ij")
    with builder.open_block(f"for k in range({n})"), builder.open_block(rows), builder.open_block(columns):
        builder.add_line(f"{a}[i, j] = {update}")

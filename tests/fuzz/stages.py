"""Generate multistage pipelines, and loops with data-dependent control flow."""

from contextlib import ExitStack

from fuzz.program_builder import ArraySpec


def generate_pipeline(builder):
    """Generate stencil and pointwise stages that shrink an image through temporaries. Each reads any earlier stage."""
    shape = builder.choose_shape(builder.choose(1, 2, 2, 2, 3))
    names = "ijk"[: len(shape)]
    stages = [(builder.choose_array(shape), [0] * len(shape))]

    def generate_read(margins, uses_loops):
        name, source_margins = builder.choose(stages[-1], *stages)
        starts = [
            builder.rng.randint(0, margin - source_margin)
            for margin, source_margin in zip(margins, source_margins, strict=True)
        ]
        axes = zip(names, starts, margins, source_margins, strict=True)
        subscripts = (
            f"{i} + {start}" if uses_loops else f"{start}:{start - margin + source_margin or ''}"
            for i, start, margin, source_margin in axes
        )
        return f"{name}[{', '.join(subscripts)}]"

    for is_last in [False] * builder.choose(1, 2, 2, 3, 4) + [True]:
        margins, uses_loops = [before + builder.choose(0, 0, 1, 2) for before in stages[-1][1]], builder.flip_coin(0.3)
        total = f"({generate_read(margins, uses_loops)} + {generate_read(margins, uses_loops)})"
        factor, operator = builder.choose_number(), builder.choose("+", "-", "*")
        value = f"{total} * {factor} {operator} {generate_read(margins, uses_loops)}"
        if builder.kind == "f" and builder.flip_coin(0.3):
            value = f"np.sqrt(abs({value})) / 3"
        lengths = [f"max({size} - {margin}, 0)" for size, margin in zip(shape, margins, strict=True)]
        target = builder.choose_array(shape) if is_last else builder.create_name("t")
        if uses_loops and not is_last:
            builder.add_line(f"{target} = np.empty(({', '.join(lengths)},), np.{builder.family[0]})")
        with ExitStack() as stack:
            for i, length in zip(names, lengths, strict=True) if uses_loops else ():
                stack.enter_context(builder.open_block(f"for {i} in range({length})"))
            subscript = ", ".join(names if uses_loops else (f"{margin}:" for margin in margins))
            builder.add_line(f"{target}[{subscript}] = {value}" if uses_loops or is_last else f"{target} = {value}")
        stages.append((target, margins))
    if builder.flip_coin(0.2):
        builder.locals.append(ArraySpec(stages[1][0], "", "?"))


def generate_scratch_rows(builder):
    """Generate a row loop with a scratch array, which is privatizable unless a row reads the previous row's values."""
    n, m = builder.choose_shape(1), builder.choose_shape(1)
    a, out = builder.choose_array(n + m), builder.choose_array(n + m)
    scratch = builder.choose_array(m) if builder.c_compatible or builder.flip_coin(0.4) else builder.add_temporary(m)
    with builder.open_block(f"for i in range({n})"):
        if builder.flip_coin(0.8):
            builder.add_line(
                f"{'if ' + m + ' > 0: ' if not builder.c_compatible else ''}{scratch}[0] = {builder.choose_number()}"
            )
        with builder.open_block(f"for j in range({builder.choose('1', '1', '2')}, {m})"):
            earlier = f"{scratch}[{builder.choose('j - 1', 'j - 1', '0')}]"
            builder.add_line(
                f"{scratch}[j] {builder.choose('=', '=', '+=')} {a}[i, j] - {earlier} * {builder.choose_number()}"
            )
        with builder.open_block(f"for j in range({builder.choose(f'{m} - 2, -1, -1', f'{m} - 1')})"):
            builder.add_line(
                f"{out}[i, j] = {scratch}[j] + {builder.choose(out, a)}[i, j + 1] * {builder.choose_number()}"
            )


def generate_dynamic_programming(builder):
    """Generate a dynamic programming recurrence over neighbors or over intervals."""
    n, m = builder.choose_shape(1), builder.choose_shape(1)
    best = "max" if builder.kind != "c" else None

    def combine_candidates(a, b):
        return f"{best}({builder.cast_value(a)}, {builder.cast_value(b)})" if best else f"({a} + {b}) * 0.25"

    if builder.flip_coin(0.6):
        h, cost = builder.choose_array(n + m), f"({builder.choose_array(n)}[i] - {builder.choose_array(m)}[j])"
        with builder.open_block(f"for i in range(1, {n})"), builder.open_block(f"for j in range(1, {m} - 1)"):
            side = builder.choose("- 1", "- 1", "+ 1")
            builder.add_line(
                f"{h}[i, j] = {combine_candidates(f'{h}[i - 1, j {side}] + {cost}', f'{h}[i, j - 1] - {h}[i - 1, j]')}"
            )
            if builder.flip_coin(0.4):
                builder.accumulators.append(total := builder.create_name("s"))
                builder.add_line(f"{total} = {builder.cast_value(combine_candidates(total, f'{h}[i, j]'))}")
        return
    h = builder.choose_array(n + n)
    with builder.open_block(f"for i in range({n} - 1, -1, -1)"), builder.open_block(f"for j in range(i + 1, {n})"):
        builder.add_line(f"{h}[i, j] = {combine_candidates(f'{h}[i, j]', f'{h}[i + 1, j - 1] + 1')}")
        with builder.open_block(f"for k in range({builder.choose('i', 'i + 1')}, j)"):
            builder.add_line(f"{h}[i, j] = {combine_candidates(f'{h}[i, j]', f'{h}[i, k] + {h}[k + 1, j]')}")


def generate_irregular_loop(builder):
    """Generate an escape-time loop, ragged rows, a histogram, stream compaction or a running counter."""
    n, m = builder.choose_shape(1), builder.choose_shape(1)
    a, out, x, k = builder.choose_array(n), builder.choose_array(n), builder.create_name("v"), builder.create_name("k")
    format_magnitude = "abs({})".format if builder.kind != "i" else "({} & 7)".format
    style = builder.choose("escape", "ragged", "histogram", "compact", "counter")
    if style in ("compact", "counter"):
        builder.add_line(f"{k} = 0")
    with builder.open_block(f"for i in range({n})"):
        if style == "escape":
            builder.add_line(f"{x} = {builder.cast_value(f'{a}[i]')}")
            builder.add_line(f"{k} = 0")
            with builder.open_block(f"while {k} < {builder.choose('9', 'steps')} and {format_magnitude(x)} < 3"):
                builder.add_line(f"{x} = {builder.cast_value(f'{x} * {x} + {a}[i]')}")
                builder.add_line(f"{k} += 1")
            builder.add_line(f"{out}[i] = {builder.choose(k, x)}")
        elif style == "ragged":
            with builder.open_block(
                f"for j in range({builder.add_index_array(n, m)}[i], {builder.add_index_array(n, m)}[i])"
            ):
                builder.add_line(f"{out}[i] += {builder.choose_array(m)}[j] * {a}[{builder.add_index_array(m, n)}[j]]")
        elif style == "histogram":
            target = f"{builder.choose_array(m)}[{builder.add_index_array(n, m)}[i]]"
            builder.add_line(f"{target} {builder.choose('+=', '+=', '=')} {a}[i]")
        elif style == "compact":
            with builder.open_block(f"if {format_magnitude(f'{a}[i]')} > 1"):
                builder.add_line(f"{out}[{k}] = {a}[i]")
                builder.add_line(f"{k} += 1")
        else:
            with builder.open_block(f"for j in range({builder.choose('2', '5', 'i', m)})"):
                builder.add_line(f"{k} += {builder.choose('1', '2', 'j')}")
                builder.add_line(f"{out}[{builder.choose('i', f'{k} % {n}')}] += {k} & 63")

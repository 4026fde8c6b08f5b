"""Generate indirect accesses, with index arrays of every integer dtype and values that wrap or are out of range."""

_INDEX_DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "int64", "int64", "uint64")


def _choose_offset_array(builder, size):
    """Return an array of small integers. In an integer program it may be a data array, which is written or aliased."""
    return (
        builder.choose_array(size)
        if builder.kind == "i" and builder.flip_coin(0.3)
        else builder.add_index_array(size, "5", builder.choose(*_INDEX_DTYPES))
    )


def _read_element(builder, element):
    """Return an expression that reads `element` directly, through `int()`, or through a new variable."""
    value = builder.choose(element, element, f"int({element})")
    if builder.flip_coin(0.6):
        return value
    builder.add_line(f"{(name := builder.create_name('k'))} = {value}")
    return name


def generate_delays(builder):
    """Generate a loop nest that shifts each row by an offset from an array: `x[c, t + delay[c]]`."""
    rows, length = builder.choose_shape(1), builder.choose_shape(1)
    x, delay = builder.choose_array(rows + length), _choose_offset_array(builder, rows)
    out = builder.choose(
        f"{builder.choose_array(length)}[t]",
        f"{builder.choose_array(rows + length)}[c, t]",
        f"{builder.choose_array(rows)}[c]",
    )
    span = builder.choose(f"{length} - 8", f"{length} - 8", f"8, {length} - 8", length, f"{length} - 9, -1, -1")
    first, second = (f"for c in range({rows})", f"for t in range({span})")[:: builder.choose(1, 1, 1, -1)]
    with builder.open_block(first):
        shift = _read_element(builder, f"{delay}[c]") if first.startswith("for c") else f"{delay}[c]"
        with builder.open_block(second):
            other = f"{_choose_offset_array(builder, rows)}[c]" if builder.flip_coin(0.2) else "1"
            forms = (f"t - {shift}", f"{shift} - t", f"t + 2 * {shift}", f"t + {shift} - {other}", f"t * 2 + {shift}")
            index = _read_element(builder, builder.choose(*[f"t + {shift}"] * 4, *forms, f"(t + {shift}) % {length}"))
            index = f"min(max({index}, 0), {length} - 1)" if builder.flip_coin(0.1) else index
            test = builder.choose(
                "", "", "", f"0 <= {index} < {length}", f"{index} < {length}", f"t >= {shift}", f"{shift} > 1"
            )
            sides = (out, f"{x}[c, {index}]")[:: builder.choose(1, 1, 1, -1)]
            statement = f"{sides[0]} {builder.choose('=', '+=', '+=')} {sides[1]} * {builder.choose_number()}"
            builder.add_line(f"if {test}: {statement}" if test else statement)


def generate_knapsack(builder):
    """Generate a table in which each row reads the previous row, or itself, at an offset from an array."""
    items, capacity = builder.choose_shape(1), builder.choose_shape(1)
    weights, gain, is_flat = (
        _choose_offset_array(builder, items),
        f"{builder.choose_array(items)}[i]",
        builder.flip_coin(0.4),
    )
    table = builder.choose_array(capacity if is_flat else items + capacity)
    new, old = (f"{table}[", f"{table}[") if is_flat else (f"{table}[i, ", f"{table}[i - 1, ")
    with builder.open_block(f"for i in range(1, {items})"):
        weight = _read_element(builder, f"{weights}[i]")
        spans = (
            capacity,
            capacity,
            f"{capacity} - 1, -1, -1",
            f"{weight}, {capacity}",
            f"{capacity} - 1, int({weight}) - 1, -1",
        )
        with builder.open_block(f"for c in range({builder.choose(*spans)})"):
            without_item, with_item = f"{old}c]", f"{old}c - {weight}] + {gain}"
            best = (
                f"({without_item} + {with_item}) * 0.25"
                if builder.kind == "c"
                else f"max({builder.cast_value(without_item)}, {builder.cast_value(with_item)})"
            )
            with builder.open_block(
                f"if {builder.choose(f'{weight} <= c', f'{weight} <= c', f'c - {weight} >= 0', f'c > {weight}')}"
            ):
                builder.add_line(f"{new}c] = {best}")
            if not is_flat:
                with builder.open_block("else"):
                    builder.add_line(f"{new}c] = {without_item}")


def generate_score_table(builder):
    """Generate `table[a[i], b[j]]`, whose bounds checks are each invariant in one of the loops."""
    n, m, p, q = builder.choose_shape(4)
    a, b = (builder.add_index_array(size, extent, builder.choose(*_INDEX_DTYPES)) for size, extent in ((n, p), (m, q)))
    table, out = builder.choose_array(p + q), builder.choose_array(n + m)
    if builder.flip_coin(0.25):
        with builder.open_block(f"for i in range({n})"):
            builder.add_line(f"{a}[i] = {a}[i] {builder.choose('// 2', '+ 1', '* 0')}")
    with builder.open_block(f"for i in range({builder.choose('0', '1')}, {n})"):
        row = _read_element(builder, f"{a}[i{builder.choose('', '', ' - 1')}]")
        with builder.open_block(f"for j in range({builder.choose(m, m, f'1, {m}', f'min(i, {m})')})"):
            entry = f"{table}[{row}, {b}[j{builder.choose('', '', ' - 1')}]{builder.choose('', '', '', ' - 1')}]"
            test = builder.choose("", "", "", "i != j", f"{a}[i] != {b}[j]", f"{b}[j] < {q}")
            updates = (f"{entry} += {out}[i, j]", f"{out}[i, j] = {out}[i - 1, j - 1] + {entry}")
            statement = builder.choose(*updates, f"{out}[i, j] += {entry}")
            builder.add_line(f"if {test}: {statement}" if test else statement)
            if builder.flip_coin(0.1):
                builder.add_line(f"{b}[j] //= 2")

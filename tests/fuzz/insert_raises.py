"""Insert statements into a program's loops that raise for a few values of an array element."""

import re

_STORE = re.compile(r"( {8,})(\w+\[[^\[\]]*\]) [-+*]?= ")


def insert_raises(builder):
    """Test one or two of the elements that the loops in `builder` store, directly before or after the store."""
    stores = [(position, match) for position, line in enumerate(builder.lines) if (match := _STORE.match(line))]
    selected = builder.rng.sample(stores, min(len(stores), builder.choose(1, 1, 2)))
    for position, match in sorted(selected, key=lambda store: -store[0]):
        indent, element = match.groups()
        low = builder.rng.uniform(0.6, 1.9)
        test = f"{element} == 7" if builder.kind == "i" else f"{low:.3f} < {element}.real < {low + 0.004:.3f}"
        index = element.partition("[")[2][:-1]
        statement = builder.choose(
            f"if {test}: raise ValueError({position})",
            f"if {test}: raise ValueError({position}, ({index},))",
            f"if {test}: raise IndexError(f'{{({index},)}}')",
            f"assert not ({test})",
            f"inverse = 1 / (0 if {test} else 1)",
        )
        if ":" not in index:
            builder.lines.insert(position + builder.choose(0, 1), indent + statement)

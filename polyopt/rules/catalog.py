"""The catalog of all rules, and the reference tables that `python -m polyopt.rules.catalog` prints for the docs."""

from polyopt.rules.computed import COMPUTED_RULES
from polyopt.rules.patterns import Rule
from polyopt.rules.scalars import RULES_BY_CATEGORY

STATEMENT_RULES: dict[str, dict[str, tuple[str, str]]] = {
    "Bindings": {
        "substitute": ("both", "Propagates constants, copies, index arithmetic and (early) cheap values."),
        "single-use": ("early", "Substitutes a value into the only statement that reads it."),
        "merge-stores": ("early", "Merges two consecutive stores to one element."),
        "self-assignment": ("both", "Removes `x = x` and `a[i] = a[i]`."),
        "dead-binding": ("both", "Removes a scalar that is unused, or used only to update itself."),
        "common-value": ("late", "Assigns a common subexpression or a repeated load to a variable."),
    },
    "Branches": {
        "known-condition": ("both", "Folds a condition that an earlier branch, check or guard decides."),
        "passed-check": ("both", "Removes a check that cannot fail."),
        "constant-branch": ("both", "Replaces a branch on a constant with the taken arm."),
        "unreachable": ("both", "Removes code after a `return`, a `break` or a check that always fails."),
        "common-arms": ("both", "Moves the common prefix and suffix of both arms out of the branch."),
        "swap-arms": ("both", "Inverts a branch on `not p`, or one that has only an `else`."),
        "branch-to-check": ("both", "Merges a branch around a single check into the check's condition."),
        "branch-to-select": ("early", "Converts a small data-dependent branch to selects."),
        "empty-block": ("both", "Removes an empty `for` or `if`."),
        "unswitch": ("late", "Moves a branch on an invariant condition out of a small innermost loop."),
    },
    "Loops": {
        "zero-trip": ("both", "Removes a loop that has no iterations."),
        "one-trip": ("both", "Replaces a loop that has one iteration with its body."),
        "unroll": ("early", "Unrolls an innermost loop of up to four iterations, or a nest over a small array."),
        "invariant-loop": ("early", "Reduces a loop whose iterations are identical to one iteration."),
        "closed-form": ("early", "Replaces a polynomial induction variable with its closed form."),
        "hoist": ("late", "Moves an invariant load or expensive expression out of its loop."),
    },
    "Arrays": {
        "forward-copy": (
            "early",
            "Replaces a load from a fill, range, copy or concatenation with the source value.",
        ),
        "overwritten": ("early", "Removes stores that are overwritten before they can be observed."),
        "undefined-copy": ("early", "Removes a copy of an uninitialized array."),
        "array-to-scalars": ("early", "Replaces a small temporary that has constant subscripts with scalars."),
        "dead-array": ("both", "Removes a temporary that is never read, and its stores."),
    },
    'Sums and products, under `math="fast"`': {
        "refactor": (
            "early",
            "Cancels factors, extracts common factors or applies Horner's method, if that reduces the cost.",
        ),
        "reuse-product": ("early", "Reassociates `a*c*b/d` to reuse an earlier `a*b`."),
        "split-sum": (
            "early",
            "Moves invariant factors out of a sum, and splits a separable sum into a product of sums.",
        ),
        "merge-sums": ("early", "Accumulates the terms of a subtotal directly into the total."),
        "reciprocal": ("late", "Multiplies by the reciprocal of an invariant or repeated divisor."),
    },
}
"""The phase and the description of each statement-level rule, by category."""

_KIND_NAMES = {"b": "bool", "i": "fixed", "z": "int", "f": "float"}


def _format_table(title: str, header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = (header, ("---",) * len(header), *rows)
    cells = ("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
    return "\n".join([f"### {title}", "", *cells, ""])


def _format_requirements(rule: Rule) -> str:
    requirements = []
    if rule.when != "True":
        requirements.append(f"`{rule.when}`")
    if rule.eager:
        requirements.append(f"no load in `{rule.eager}`")
    if rule.phase != "both":
        requirements.append(f"{rule.phase} run")
    if rule.math != "strict":
        requirements.append(f"{rule.math} math")
    return "; ".join(requirements)


def format_rule_reference() -> str:
    """Return Markdown tables of all rules."""
    computed: dict[str, tuple[str, str]] = {rule.name: (rule.phase, rule.summary) for rule in COMPUTED_RULES}
    described = {"Computed scalar rules": computed, **STATEMENT_RULES}
    tables = [
        _format_table(title, ("Rule", "Run", "Effect"), [(name, *entry) for name, entry in rules.items()])
        for title, rules in described.items()
    ]
    for title, pattern_rules in RULES_BY_CATEGORY.items():
        rows: list[tuple[str, ...]] = []
        for rule in pattern_rules:
            types = ", ".join(name for kind, name in _KIND_NAMES.items() if kind in rule.kinds)
            rows.append((rule.name, types, f"`{rule.before}`", f"`{rule.after}`", _format_requirements(rule)))
        tables.append(_format_table(title, ("Rule", "Types", "Before", "After", "Needs"), rows))
    return "\n".join(tables)


if __name__ == "__main__":
    print(format_rule_reference(), end="")

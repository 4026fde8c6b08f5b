"""Resolve and generate the user-visible names of loops, arrays, iterators and size parameters."""

import keyword
import re
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from functools import lru_cache
from itertools import combinations, count, product
from typing import NamedTuple

from polyopt.analysis.isl_conversion import PARAM
from polyopt.errors import IllegalTransformError
from polyopt.ir import Expr, Var
from polyopt.ir.effects import Symbol
from polyopt.ir.names import get_base_name
from polyopt.ir.printer import format_expr
from polyopt.ir.traversal import collect_variables
from polyopt.polyhedral.schedule_tree import ScheduleLoop, iter_loops
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement

_QUALIFIED = re.compile(r"(?:(S\d+[a-z]*)\.)?(.*)", re.DOTALL)
_ISL_KEYWORDS = "min max mod floor ceil floord ceild and or not implies exists true false infty infinity nan rat"


class LoopRef(NamedTuple):
    """The loop at `depth` around `statement`. Unlike a `ScheduleLoop`, it stays valid when the tree is rebuilt."""

    statement: str
    depth: int

    def get_loop(self, scop: Scop) -> ScheduleLoop:
        """Return the referenced loop in `scop.tree`."""
        return scop.enclosing_loops[self.statement][self.depth]

    def get_path(self, scop: Scop) -> tuple[ScheduleLoop, ...]:
        """Return the enclosing loops in `scop.tree`, followed by the referenced loop."""
        return scop.enclosing_loops[self.statement][: self.depth + 1]

    def encloses(self, other: LoopRef, scop: Scop) -> bool:
        """Return whether this loop strictly encloses `other` in `scop.tree`."""
        return self.get_loop(scop) in other.get_path(scop)[:-1]


LoopPredicate = Callable[[Scop, LoopRef, LoopRef], bool]


def get_loop_ref(scop: Scop, loop: ScheduleLoop) -> LoopRef:
    """Return a reference to `loop`, a node of `scop.tree`."""
    return LoopRef(loop.statements[0], len(scop.get_outer_loops(loop)))


def are_nested(scop: Scop, a: LoopRef, b: LoopRef) -> bool:
    """Return whether one of `a` and `b` encloses the other."""
    return a.encloses(b, scop) or b.encloses(a, scop)


def are_siblings(scop: Scop, a: LoopRef, b: LoopRef) -> bool:
    """Return whether `a` and `b` are different loops with the same parent."""
    return a.get_loop(scop) is not b.get_loop(scop) and a.get_path(scop)[:-1] == b.get_path(scop)[:-1]


_REQUIREMENTS: dict[LoopPredicate, str] = {
    are_nested: "must be different loops that are nested in one another",
    are_siblings: "must be different loops directly inside the same loop; fuse their enclosing loops first",
}


def get_loop_label(scops: Sequence[Scop], scop: Scop, loop_ref: LoopRef) -> str:
    """Return the shortest name that identifies `loop_ref` among the loops of all `scops`."""
    name = loop_ref.get_loop(scop).name
    if sum(1 for other_scop in scops for loop in iter_loops(other_scop.tree) if loop.name == name) == 1:
        return name
    is_unique = sum(1 for loop in scop.enclosing_loops[loop_ref.statement] if loop.name == name) == 1
    return f"{loop_ref.statement}.{name if is_unique else loop_ref.depth}"


def find_loops(
    scops: Sequence[Scop], texts: Sequence[str], related: LoopPredicate = are_nested
) -> tuple[int, list[LoopRef]]:
    """Resolve the loop names `texts` to a scop index and loops that satisfy `related` pairwise.

    A name may match several loops if only one combination satisfies `related`.
    """
    choices = [_match_loops(scops, text) for text in texts]
    matches = []
    for scop_index, scop in enumerate(scops):
        scop_choices = [[loop_ref for index, loop_ref in candidates if index == scop_index] for candidates in choices]
        for loop_refs in product(*scop_choices):
            if all(related(scop, a, b) for a, b in combinations(loop_refs, 2)):
                matches.append((scop_index, list(loop_refs)))
    if len(matches) == 1:
        return matches[0]
    for text, candidates in zip(texts, choices, strict=True):
        if matches and len(candidates) > 1:
            raise IllegalTransformError(f"{text!r} is ambiguous; candidates:{_format_loop_list(scops, candidates)}")
    common_scops = set.intersection(*({scop_index for scop_index, _ in candidates} for candidates in choices))
    requirement = (
        _REQUIREMENTS[related] if common_scops else "are in different scops, and no primitive moves code between scops"
    )
    raise IllegalTransformError(f"{' and '.join(texts)} {requirement}")


def _split_qualified_name(scops: Sequence[Scop], text: str, kind: str) -> tuple[str | None, str]:
    if not isinstance(text, str):
        raise TypeError(f"{kind} must be given by name, as a str, not {text!r}")
    match = _QUALIFIED.fullmatch(text)
    assert match
    if match[1]:
        find_statement(scops, match[1])
    return match[1], match[2]


def _match_loops(scops: Sequence[Scop], text: str) -> list[tuple[int, LoopRef]]:
    statement, name = _split_qualified_name(scops, text, "a loop")
    candidates = [
        (scop_index, LoopRef(statement or loop.statements[0], len(scop.get_outer_loops(loop))))
        for scop_index, scop in enumerate(scops)
        for loop in iter_loops(scop.tree)
        if not statement or statement in loop.statements
    ]
    matches = [
        (scop_index, loop_ref)
        for scop_index, loop_ref in candidates
        if loop_ref.get_loop(scops[scop_index]).name == name or (statement and name == str(loop_ref.depth))
    ]
    if not matches:
        close_matches = get_close_matches(
            name, [loop_ref.get_loop(scops[scop_index]).name for scop_index, loop_ref in candidates], 1
        )
        hint = f" (did you mean {close_matches[0]!r}?)" if close_matches else ""
        others = (
            f"available loops:{_format_loop_list(scops, candidates)}"
            if candidates
            else "the program has no schedulable loop; see explain()"
        )
        raise IllegalTransformError(f"no loop {text!r}{hint}; {others}")
    return matches


def _format_loop_list(scops: Sequence[Scop], loop_refs: Iterable[tuple[int, LoopRef]]) -> str:
    def format_entry(scop: Scop, loop_ref: LoopRef) -> str:
        statement_names = loop_ref.get_loop(scop).statements
        lines = ", ".join(f"{name} (line {scop.statements[name].location.line})" for name in statement_names)
        return f"\n  {get_loop_label(scops, scop, loop_ref)!r}, around {lines}"

    return "".join(format_entry(scops[scop_index], loop_ref) for scop_index, loop_ref in loop_refs)


def find_statement(scops: Sequence[Scop], name: str) -> int:
    """Return the index of the scop that contains the statement `name`."""
    for scop_index, scop in enumerate(scops):
        if name in scop.statements:
            return scop_index
    available = ", ".join(name for scop in scops for name in scop.statements)
    raise IllegalTransformError(f"no statement {name!r}; available statements: {available or 'none'}")


def find_array(scops: Sequence[Scop], text: str, within: tuple[int, LoopRef] | None = None) -> tuple[int, Symbol]:
    """Resolve `text` to a scop index and an array. `"S1.tmp"` selects the `tmp` that `S1` accesses.

    If `within` is given, consider only the arrays that this loop accesses.
    """
    statement, name = _split_qualified_name(scops, text, "an array")
    users = [(scop_index, user) for scop_index, scop in enumerate(scops) for user in scop.statements.values()]
    if within:
        statement_names = within[1].get_loop(scops[within[0]]).statements
        users = [(scop_index, user) for scop_index, user in users if user.name in statement_names]
    candidates = {
        (n, a): user.name for n, user in reversed(users) if statement in (None, user.name) for a in user.arrays
    }
    matches = [key for key in candidates if get_base_name(key[1].name) == name]
    if len(matches) != 1 and (statement or not matches):
        matches = [key for key in candidates if key[1].name == name] or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = ", ".join(sorted(repr(f"{candidates[key]}.{key[1].name}") for key in matches))
        raise IllegalTransformError(f"{text!r} is ambiguous; candidates: {choices}")
    available = ", ".join(sorted({get_base_name(array.name) for _, array in candidates}))
    raise IllegalTransformError(f"no array {text!r} in these loops; they access {available or 'none'}")


def get_array_label(scops: Sequence[Scop], scop: Scop, array: Symbol, within: Sequence[str] = ()) -> str:
    """Return the shortest name that identifies `array`. A qualifying statement is taken from `within`, if given."""
    total_matches = sum(
        1
        for other_scop in scops
        for other in other_scop.users
        if get_base_name(other.name) == get_base_name(array.name)
    )
    user = next(user.name for user in scop.users[array] if user.name in within or not within)
    statement_matches = sum(
        1 for other in scop.statements[user].arrays if get_base_name(other.name) == get_base_name(array.name)
    )
    return (
        get_base_name(array.name)
        if total_matches == 1
        else f"{user}.{get_base_name(array.name) if statement_matches == 1 else array.name}"
    )


def make_unique_name(name_hint: str, used_names: Iterable[str]) -> str:
    """Return `name_hint`, with a numeric suffix if it is in `used_names`."""
    used = set(used_names)
    if name_hint not in used:
        return name_hint
    return next(name for number in count(2) if (name := f"{name_hint}{number}") not in used)


def to_isl_identifier(text: str) -> str:
    """Convert `text` to an identifier that is valid in both Python and isl."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII)
    name = name if name.isidentifier() else f"_{name}"
    is_reserved = keyword.iskeyword(name) or name.lower() in _ISL_KEYWORDS.split()
    return f"{name}_" if is_reserved else name


def assign_identifiers(
    name_hints: Iterable[tuple[Expr | Symbol, str]], used_names: Iterable[str] = ()
) -> dict[Expr | Symbol, str]:
    """Map each key in `name_hints` to a distinct identifier that is not in `used_names`."""
    names: dict[Expr | Symbol, str] = {}
    for key, name_hint in name_hints:
        names[key] = make_unique_name(to_isl_identifier(name_hint), (*used_names, *names.values()))
    return names


@lru_cache(maxsize=32)
def get_size_names(scop: Scop) -> dict[Expr, str]:
    """Return the user-visible name of each parameter of `scop`, and of each variable in those parameters."""
    users = scop.statements.values()
    relations = (access.relation.params() for user in users for access in user.accesses)
    spaces = (scop.context, *(user.domain for user in users), *relations)
    sizes = {scop.parameters.values[name] for space in spaces for name in space.get_var_dict(PARAM)}
    ordered = sorted({*sizes, *collect_variables(*sizes)}, key=lambda size: (not isinstance(size, Var), repr(size)))
    iterators = [to_isl_identifier(get_base_name(var.name)) for user in users for var in user.iterators]
    names = assign_identifiers(((size, format_expr(size, base_names=True)) for size in ordered), iterators)
    return {size: names[size] for size in ordered}


def get_iterator_names(statement: ScopStatement) -> dict[Var, str]:
    """Return the user-visible name of each iterator of `statement`."""
    names = assign_identifiers((var, get_base_name(var.name)) for var in statement.iterators)
    return {var: names[var] for var in statement.iterators}

"""Which nests get contraction roles, and the `Contraction` statements that loop generation builds from them."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from support import assert_matches_interpreter
from support.scheduled import collect_contractions, extract_single_scop, run_scheduler

import polyopt
from polyopt.ir import F32, INT, Const, Var, const
from polyopt.ir.effects import get_effects
from polyopt.ir.printer import format_expr, format_statement
from polyopt.ir.traversal import substitute_block, substitute_expr
from polyopt.ir.verifier import verify_function
from polyopt.polyhedral.astgen.generate_loops import generate_function_loops
from polyopt.polyhedral.contraction_roles import find_contraction_roles, update_contraction_roles


def make_matrices(dtype="f8"):
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape).astype(dtype) for shape in ((20, 30), (30, 40), (20, 40))]


LOOP_HEADERS = {"i": "for i in range(a.shape[0]):", "j": "for j in range(b.shape[1]):", "k": "for k in range(len(b)):"}


def format_nest(order, *lines):
    """Return the source of the loops in `order` around `lines`."""
    headers = [" " * depth + LOOP_HEADERS[name] for depth, name in enumerate(order)]
    return [*headers, *(" " * len(order) + line for line in lines)]


def define_function(lines):
    source = "\n ".join(["import numpy as np\ndef multiply(a, b, c):", *lines])
    return polyopt.from_source(source + "\n").py_func


SPELLINGS = {
    **{"".join(order): format_nest(order, "c[i, j] += a[i, k] * b[k, j]") for order in permutations("ijk")},
    "commuted": format_nest("ijk", "c[i, j] = b[k, j] * a[i, k] + c[i, j]"),
    "scalar": format_nest("ij", "s = c[i, j]", *format_nest("k", "s += a[i, k] * b[k, j]"), "c[i, j] = s"),
    "row slices": format_nest("ik", "c[i] += a[i, k] * b[k]"),
    "inner dot": format_nest("ij", "c[i, j] += a[i] @ b[:, j]"),
    "matmul": ["c += a @ b"],
    "dot": ["c += np.dot(a, b)"],
    "einsum": ["c += np.einsum('ik,kj->ij', a, b)"],
    "broadcast": ["c += (a[:, :, None] * b).sum(1)"],
}


@pytest.mark.parametrize("dtype", ["f8", "i8"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_equivalent_spellings_give_the_same_contraction(name, dtype):
    result = run_scheduler(define_function(SPELLINGS[name]), *make_matrices(dtype))
    (contraction,) = result.contractions
    (row,), (column,), (depth,) = contraction.rows, contraction.columns, contraction.reduction
    names = {row: Var("i", INT), column: Var("j", INT), depth: Var("k", INT)}
    operands = [format_expr(substitute_expr(value, names)) for value in (*contraction.left, *contraction.right)]
    assert operands == ["a[i, k]", "b[k, j]"]
    (update,) = contraction.updates
    assert (update.operator, update.operand.name) == ("add", "mul")
    assert set(update.operand.args) == {*contraction.left, *contraction.right}
    assert contraction.accumulator_type.dtype == dtype
    assert not contraction.batch and not contraction.domain.constraints
    assert len(result.nests) == 1 and not result.get_allocation_sizes(100)


def create_program(name="ijk"):
    func = define_function(SPELLINGS[name])
    return polyopt.jit(func).program(*make_matrices())


def format_tree(*lines):
    return "\n".join("    " * depth + line for depth, line in enumerate(lines))


def generate_contractions(program):
    return collect_contractions(generate_function_loops(program.scop_function))


VALID_TREES = {
    "source order": ("for i in serial(i, contraction=True):", "for j in serial(j):", "for k in serial(k):"),
    "reduction first": ("for k in serial(k, contraction=True):", "for j in serial(j):", "for i in serial(i):"),
    "reversed and shifted": (
        "for i in serial(-i, contraction=True):",
        "for j in serial(j + 3):",
        "for k in serial(-k):",
    ),
    "inside a tile loop": (
        "for t in parallel(i // 16):",
        "for i in serial(i, contraction=True):",
        "for j in serial(j):",
        "for k in serial(k):",
    ),
}
INVALID_TREES = {
    "no row loop": ("for i in serial(i):", "for j in serial(j, contraction=True):", "for k in serial(k):"),
    "skewed": ("for i in serial(i, contraction=True):", "for j in serial(i + j):", "for k in serial(k):"),
    "strided": ("for i in serial(2 * i, contraction=True):", "for j in serial(j):", "for k in serial(k):"),
    "jammed": ("for i in serial(i, jam=2, contraction=True):", "for j in serial(j):", "for k in serial(k):"),
    "inside a jammed loop": (
        "for t in serial(i // 16, jam=2):",
        "for i in serial(i, contraction=True):",
        "for j in serial(j):",
        "for k in serial(k):",
    ),
}


@pytest.mark.parametrize("name", [*VALID_TREES, *INVALID_TREES])
def test_written_annotation_is_kept_exactly_if_it_generates_a_contraction(name):
    program = create_program().reschedule(format_tree(*(VALID_TREES | INVALID_TREES)[name], "S0"))
    is_valid = name in VALID_TREES
    assert ("contraction=True" in str(program.scops[0].tree)) == is_valid
    assert bool(generate_contractions(program)) == is_valid
    assert ("not a supported contraction" in program.explain()) != is_valid
    assert_matches_interpreter(program.compile(), *make_matrices(), exact=True)


def test_epilogue_that_reduces_across_results_is_not_a_contraction():
    lines = format_nest("ij", *format_nest("k", "c[i, j] += a[i, k] * b[k, j]"), "total[j] += c[i, j]")
    func = define_function(["total = np.zeros(c.shape[1])", *lines, "return total"])
    program = polyopt.jit(func).program(*make_matrices())
    text = str(program.scops[-1].tree).replace("for i in serial(i)", "for i in serial(i, contraction=True)")
    assert "contraction=True" in text
    assert not generate_contractions(program.reschedule(text))


@pytest.mark.covers_pass("contraction_roles")
@pytest.mark.parametrize(
    ("line", "is_kept"), [("c[i, j] += a[i, k] * b[k, j]", True), ("c[i, j] -= c[0, 0] * a[i, k]", False)]
)
def test_stale_roles_are_recomputed_or_removed(line, is_kept):
    product, scop = (
        extract_single_scop(define_function(format_nest("ijk", text)), *make_matrices())
        for text in ("c[i, j] += a[i, k] * b[k, j]", line)
    )
    roles = find_contraction_roles(product, product.tree[0], [], product.dependences)
    stale_roles = roles._replace(rows=roles.columns, columns=roles.rows)
    (nest,) = update_contraction_roles(scop.replace_tree((replace(scop.tree[0], contraction=stale_roles),))).tree
    assert nest.contraction == (roles if is_kept else None)


def test_script_replays_to_the_same_contraction():
    program = create_program("matmul")
    optimized, namespace = program.optimize(), {}
    assert "contraction=True" in optimized.script()
    exec(optimized.script(), namespace)
    (expected,) = generate_contractions(optimized)
    assert generate_contractions(namespace["schedule"](program)) == [expected]


def test_failure_to_build_a_contraction_is_an_internal_error(monkeypatch):
    program = create_program().optimize()
    monkeypatch.setattr("polyopt.polyhedral.astgen.build_contraction.split_operands", lambda *args: None)
    monkeypatch.setenv("POLYOPT_DEBUG", "1")
    with pytest.raises(AssertionError, match="roles of the loop i"):
        generate_contractions(program)
    monkeypatch.setenv("POLYOPT_DEBUG", "0")
    assert "internal error: i is not packed" in program.explain()


@pytest.fixture(scope="module")
def product():
    """A function whose only statement is a contraction with a scalar accumulator and an epilogue."""
    return generate_function_loops(create_program("scalar").optimize().scop_function)


def test_contraction_has_the_effects_of_its_loops(product):
    (contraction,) = collect_contractions(product)
    assert get_effects(contraction) == get_effects(*contraction.body)


def test_printer_shows_roles_operands_and_types(product):
    assert format_statement(collect_contractions(product)[0], base_names=True) == (
        "with contraction(rows=[i], columns=[j], reduction=[k], left=[a[i, k]], right=[b[k, j]]):  # f64 x f64 into f64"
    )


def test_substitution_reaches_the_domain_and_the_loops(product):
    (contraction,) = collect_contractions(product)
    row_count = contraction.domain.get_extent(contraction.rows[0])
    (substituted,) = substitute_block((contraction,), {row_count: const(7)})
    assert isinstance(substituted.body[0].stop, Const)
    assert substituted.domain.get_extent(contraction.rows[0]) is substituted.body[0].stop


@pytest.mark.parametrize(
    ("make_changes", "message"),
    [
        (lambda c: {"rows": c.columns, "columns": c.rows}, "left operand depends on a column loop"),
        (lambda c: {"batch": c.rows}, "exactly one role"),
        (lambda c: {"accumulator_type": F32}, "must have type f32"),
        (lambda c: {"initial_values": ()}, "no initial value"),
    ],
)
def test_verifier_rejects_an_inconsistent_contraction(product, make_changes, message):
    verify_function(product)
    (contraction,) = collect_contractions(product)
    with pytest.raises(AssertionError, match=message):
        verify_function(replace(product, body=(replace(contraction, **make_changes(contraction)),)))

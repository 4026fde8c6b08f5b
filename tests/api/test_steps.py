"""Each scheduling primitive produces the documented loops, and each rejection states its reason."""

import re
from pathlib import Path

import islpy as isl
import numpy as np
import pytest
from support import assert_matches_interpreter
from support.loop_kernels import (
    KERNELS,
    back_substitution,
    blur,
    create_kernel_arguments,
    create_kernel_program,
    crossed,
    gemm,
    jacobi,
    lu,
    matmul,
    matvec,
    relax,
    replay_schedule_script,
    scratch,
    seidel,
)

import polyopt
from polyopt import IllegalTransformError
from polyopt.api.schedule_script import PRIMITIVE_TRANSLATORS


def get_loop_names(p):
    return re.findall(r"for (\w+) in", str(p))


def get_rejection_message(primitive, *args, **kwargs):
    with pytest.raises(IllegalTransformError) as caught:
        primitive(*args, **kwargs)
    return str(caught.value)


def assert_schedule_matches_interpreter(p, func):
    kernel = p.compile()
    assert_matches_interpreter(kernel, *create_kernel_arguments(func, 11))
    assert len(kernel._variants) == 1


def test_manual_matmul_schedule_matches_interpreter():
    p = create_kernel_program(matmul)
    before = str(p)
    q = p.interchange("j", "k").tile({"i": 4, "k": 4, "j": 8}).parallelize("i_tile").vectorize("j")
    assert get_loop_names(q) == ["i_tile", "k_tile", "j_tile", "i", "k", "j"]
    assert re.findall(r"for (\w+) .*# (parallel|vector)", str(q)) == [("i_tile", "parallel"), ("j", "vector")]
    assert str(p) == before and get_loop_names(p) == ["i", "j", "k"]
    packed = q.pack("B", "j_tile").unroll_and_jam("i", 2)
    assert "B_packed = empty([4, 8], f64)" in str(packed) and "jammed by 2" in str(packed)
    assert_schedule_matches_interpreter(packed, matmul)


def test_call_that_fails_guards_matches_interpreter():
    kernel = create_kernel_program(matmul).interchange("i", "k").compile()
    square = np.random.default_rng(0).random((5, 5))
    assert_matches_interpreter(kernel, square, square, square)
    assert isinstance(assert_matches_interpreter(kernel, square, square.copy(), np.zeros((4, 5))), IndexError)


def test_repeated_tiling_keeps_outer_tile_loop_parallel():
    q = create_kernel_program(matmul).parallelize("i").tile({"i": 8, "j": 8}).tile({"i": 2})
    assert get_loop_names(q) == ["i_tile", "j_tile", "i_tile2", "i", "j", "k"]
    assert re.findall(r"for (\w+) .*# parallel", str(q)) == ["i_tile"]


def test_imperfect_nests_are_distributed_and_scalars_expanded():
    q = create_kernel_program(matvec).interchange("i", "j")
    assert get_loop_names(q) == ["i", "j", "i", "i"] and "s[i] +=" in str(q)
    assert_schedule_matches_interpreter(q, matvec)


def test_ambiguous_loop_name_is_resolved_by_other_arguments():
    assert get_loop_names(create_kernel_program(gemm).interchange("k", "j")) == ["i", "j", "j", "k"]


def test_pack_layout_follows_innermost_loop():
    assert "B_packed[j, k]" in str(create_kernel_program(matmul).pack("B", "i"))


def test_accumulate_keeps_a_sum_in_a_scalar():
    q = create_kernel_program(matmul, math="strict").accumulate("C", "j")
    assert "C_local += " in str(q) and "C[i, j] = C_local" in str(q)


def test_split_divides_ascending_and_descending_ranges():
    assert re.findall(r"for i in (.*):", str(create_kernel_program(matmul).split("i", "N // 2"))) == [
        "range(N // 2)",
        "range(N // 2, N)",
    ]
    assert "range(i + 1, N)" in str(create_kernel_program(matmul).split("j", "i + 1"))
    q = create_kernel_program(back_substitution).split("i", 0)
    assert re.findall(r"for i in (.*):", str(q)) == ["range(N - 1, 0, -1)"] and "x[0] /=" in str(q)


def test_unroll_is_legal_where_unroll_and_jam_is_not():
    p = create_kernel_program(relax)
    assert "would now run first" in get_rejection_message(p.unroll_and_jam, "i", 2)
    assert_schedule_matches_interpreter(p.unroll("i", 2).unroll("j", 3), relax)


def test_fuse_and_contract_fold_temporary_to_three_rows():
    p = create_kernel_program(blur)
    assert "fuse them first" in get_rejection_message(p.contract, "rows")
    q = p.shift("S1.i", 1).fuse("S0.i", "S1.i").contract("rows")
    assert "rows = empty([3," in str(q) and "rows = empty([3," in str(q.optimize())
    assert "rows" not in str(p.inline("rows"))


@pytest.mark.parametrize(
    ("before", "loop"), [('tile({"i": 3})', "i_tile"), ('tile({"i": 3})', "i"), ('reverse("S0.j")', "i")]
)
def test_privatize_at_transformed_loops(before, loop):
    q = eval(f"p.{before}", {"p": create_kernel_program(scratch)}).privatize("x", loop).parallelize(loop)
    assert_schedule_matches_interpreter(q, scratch)
    assert "reads a value from outside" in get_rejection_message(
        create_kernel_program(jacobi).tile({"t": 2}).privatize, "x", "t_tile"
    )


def test_double_buffer_applies_to_generated_copy_statement():
    q = (
        create_kernel_program(back_substitution)
        .double_buffer("x", "S1", at="i")
        .double_buffer("S1d.x", "S1d", at="S1d.1")
    )
    assert_schedule_matches_interpreter(q, back_substitution)


def test_split_may_move_a_whole_statement():
    q = create_kernel_program(crossed).tile({"i": 4}).split("i", 3).fuse("S0.i", "S0a.i").split("i", 2)
    assert_schedule_matches_interpreter(q, crossed)


def test_illegal_interchange_message_names_conflict_and_fix():
    line = relax.__code__.co_firstlineno
    assert get_rejection_message(create_kernel_program(relax).interchange, "i", "j").splitlines() == [
        f"cannot interchange i and j in relax (loop_kernels.py:{line})",
        f"  line {line + 3} writes A[1, 2] at i=1, j=2",
        f"  line {line + 3} reads it later at i=2, j=1, which would now run first",
        '  skew("j", by="i") first makes this legal',
    ]


@pytest.mark.parametrize(
    ("func", "before", "step", "advice"),
    [
        (jacobi, "p", 'fuse("S0.i", "S1.i")', 'shift("S1.i", 1)'),
        (jacobi, 'p.shift("S1.i", 1).fuse("S0.i", "S1.i")', 'tile({"t": 4, "i": 4})', 'skew("i", by="t", factor=2)'),
        (seidel, "p", 'tile({"t": 4, "i": 4, "j": 4})', "skew("),
        (scratch, "p", 'parallelize("i")', 'privatize("x", "i")'),
    ],
)
def test_suggested_primitive_makes_transform_legal(func, before, step, advice):
    p = eval(before, {"p": create_kernel_program(func)})
    last = get_rejection_message(lambda: eval(f"p.{step}", {"p": p})).splitlines()[-1].strip()
    assert last.startswith(advice) and last.endswith(" first makes this legal")
    assert_schedule_matches_interpreter(
        eval(f"p.{last.removesuffix(' first makes this legal')}.{step}", {"p": p}), func
    )


def test_rejection_suggests_legal_alternatives():
    assert 'wavefront("i", "j")' in get_rejection_message(create_kernel_program(relax).parallelize, "j")
    assert '"t"' not in get_rejection_message(create_kernel_program(jacobi).reverse, "t")
    assert '"S0.i" can run in parallel' in get_rejection_message(create_kernel_program(jacobi).parallelize, "t")
    assert 'distribute("i", "S1", "S0") is legal' in get_rejection_message(
        create_kernel_program(crossed).distribute, "i"
    )
    assert 'math="strict"' in get_rejection_message(create_kernel_program(matmul, math="strict").parallelize, "k")
    assert "parallel, reduction" in str(create_kernel_program(matmul).parallelize("k"))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ('reverse("kk")', "did you mean 'k'"),
        ('reverse("j")', "'S0.j', around S0"),
        ('reverse("S7.j")', "available statements: S0, S1"),
        ('reverse("S0.k")', "no loop 'S0.k'"),
        ('interchange("i", "i")', "must be different loops"),
        ('fuse("i", "k")', "directly inside the same loop"),
        ('tile({"i": 0})', "must be from 1"),
        ('unroll("k", 10**6)', "must be from 1 to 64"),
        ('split("i", "k")', "not an affine expression for S0"),
        ('split("k", "j")', "only sizes and enclosing loops"),
        ('split("i", -1)', "on one side"),
        ('split("i", "__import__(1)")', "not an affine expression"),
        ('split("S0", "{ S0[i, j] : i < 2 }", "{ S0[i, j] : j < 2 }")', "overlaps an earlier part"),
        ('distribute("i", "S0")', "name each of S0, S1 once"),
        ('shift("k", 1, only="S0")', "not inside k"),
        ('pack("C", "k")', "use accumulate"),
        ('accumulate("A", "k")', "use pack"),
        ('pack("D", "k")', "they access A, B, C"),
        ('inline("C")', "used outside"),
        ('bind("i", "warp")', '"block" or "thread"'),
        ('reschedule("{ S0[i, j] -> [i, j] }")', "name each of S0, S1 once"),
        ('reschedule("{ S0[i, j] -> [0] : i > 0; S1[i, k, j] -> [1] }")', "exactly one timestamp"),
        ('reschedule("[Q] -> { S0[i, j] -> [Q]; S1[i, k, j] -> [1] }")', "no size 'Q'"),
        ('reschedule("{ S0[i, j] -> [1]; S1[i, k, j] -> [0] }")', "would now run first"),
        ('reschedule("{ nonsense")', "isl cannot parse"),
        ('reschedule("for i in serial(i):\\n S0\\n S1")', "a distinct iteration"),
        ('reschedule("for i in serial(i * i):\\n S0\\n S1")', "not an affine expression"),
        ('reschedule("for i in serial(i, jam=0):\\n S0\\n S1")', "jam cannot be 0"),
        ('reschedule("for i in range(i):\\n S0\\n S1")', "serial, parallel"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(step, message):
    assert message in get_rejection_message(lambda: eval(f"p.{step}", {"p": create_kernel_program(gemm)}))


@pytest.mark.parametrize("step", ["reverse(0)", 'tile(["i"])', 'tile({"i": 2.5})', "reschedule(3)", 'shift("i", "1")'])
def test_wrong_argument_types_raise_type_error(step):
    with pytest.raises(TypeError):
        eval(f"p.{step}", {"p": create_kernel_program(gemm)})


def test_a_gather_cannot_be_packed():
    def gather(a, at, out):
        for i in range(len(at)):
            for j in range(len(at)):
                out[i] += a[at[j]]

    assert "data-dependent" in get_rejection_message(
        polyopt.jit(gather).program("f64[M]", "i64[N]", "f64[N]").pack, "a", "i"
    )


def test_optimize_preserves_manual_schedule_and_adds_annotations():
    q = create_kernel_program(matmul).interchange("j", "k").tile({"k": 16, "j": 16}).pack("B", "j_tile")
    optimized = q.optimize()
    assert get_loop_names(optimized) == get_loop_names(q) and "B_packed" in str(optimized)
    assert "# parallel" in str(optimized) and "# vector" in str(optimized)


def test_optimize_does_not_block_pinned_loop_into_panels():
    assert "panel" in get_loop_names(create_kernel_program(lu).optimize()) and "panel" not in get_loop_names(
        create_kernel_program(lu).reverse("S0.i").optimize()
    )


def test_primitive_after_optimize_overrides_contraction():
    q = create_kernel_program(matmul).optimize()
    assert "contraction" in str(q) and "contraction" not in str(q.interchange("i", "j"))


@pytest.mark.parametrize("func", KERNELS, ids=lambda func: func.__name__)
def test_a_script_rebuilds_automatic_schedules(func):
    q = create_kernel_program(func).optimize()
    assert "optimize" not in q.script()
    assert replay_schedule_script(create_kernel_program(func), q.script()).source() == q.source()


def test_every_recorded_function_has_a_public_primitive():
    texts = (path.read_text() for path in Path(polyopt.__file__).parent.rglob("*.py"))
    recorded_names = {name for text in texts for name in re.findall(r"@record_transform\ndef (\w+)", text)}
    assert recorded_names == PRIMITIVE_TRANSLATORS.keys()


def test_script_copies_mutable_arguments():
    sizes = {"i": np.int64(4)}
    q = create_kernel_program(matmul).tile(sizes).skew("j", by="i")
    sizes["i"] = 9
    assert q.script() == 'def schedule(p):\n    p = p.tile({"i": 4})\n    p = p.skew("j", by="i")\n    return p'


def test_isl_objects_have_the_users_names():
    (s,) = create_kernel_program(relax).scops
    domain = isl.UnionSet("[N] -> { S0[i, j] : 1 <= i < N and 1 <= j < N - 1 }")
    assert s.domain.is_equal(domain)
    assert s.writes.is_equal(isl.UnionMap("{ S0[i, j] -> A[i, j] }").intersect_domain(domain))
    assert s.reads.is_equal(
        isl.UnionMap("{ S0[i, j] -> A[i - 1, j + 1]; S0[i, j] -> A[i, j - 1] }").intersect_domain(domain)
    )
    assert s.tagged_reads.n_map() == 2 and s.tagged_reads.domain_factor_domain().is_equal(s.reads)
    assert s.dependences.deltas().project_out_all_params().is_equal(isl.UnionSet("{ S0[1, -1]; S0[0, 1] }"))
    assert s.anti.is_empty() and s.output.is_empty()
    assert s.schedule.get_map().is_equal(isl.UnionMap("{ S0[i, j] -> [i, j] }"))


def test_dependences_are_exact_and_follow_the_schedule():
    (row,) = create_kernel_program(matmul).interchange("i", "k").scops[0].table
    assert (row.kind, row.array, row.distance) == ("reduction", "C", {"k": (1, 1), "j": (0, 0), "i": (0, 0)})
    distances = {
        (row.kind, row.array, row.source): row.distance for row in create_kernel_program(jacobi).scops[0].table
    }
    assert distances["flow", "y", "S0"] == {"t": (0, 0), "i": (-1, 1)} and distances["anti", "y", "S1"]["t"] == (1, 1)


def test_isl_keywords_and_unicode_names_round_trip():
    def awkward(exists):
        for floor in range(len(exists)):
            for é in range(len(exists)):
                exists[floor, é] += 1

    q = polyopt.jit(awkward).program("f64[mod,mod]").interchange("floor", "é")
    (s,) = q.scops
    assert isl.UnionMap(str(s.writes)).is_equal(s.writes)
    assert q.reschedule(str(s.schedule)).scops[0].schedule.get_map().is_equal(s.schedule.get_map())
    assert q.reschedule(s.tree).scops[0].tree == s.tree


def test_reschedule_accepts_schedule_edited_with_isl():
    p = create_kernel_program(matmul)
    band = p.scops[0].schedule.get_root().child(0)
    q = p.reschedule(band.band_tile(isl.MultiVal("{ [4, 4, 4] }")).get_schedule())
    assert get_loop_names(q) == ["i_tile", "j_tile", "k_tile", "i", "j", "k"]
    assert get_loop_names(p.reschedule(isl.UnionMap("{ S0[i, j, k] -> [k] }"))) == ["k", "i", "j"]
    assert str(replay_schedule_script(p, q.script())) == str(q)
    assert_schedule_matches_interpreter(q, matmul)


def test_isl_scheduler_makes_stencil_tileable():
    q = create_kernel_program(jacobi).reschedule().tile({"S0.0": 3, "S0.1": 4})
    assert_schedule_matches_interpreter(q, jacobi)

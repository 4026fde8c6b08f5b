"""Every vector helper compiles for every x86 instruction set, including those that this processor cannot run."""

import platform
import subprocess

import pytest
from support.standalone import COMPILERS, WARNINGS

from polyopt.emit.c import intrinsics, vectors
from polyopt.emit.c.function import CPrinter
from polyopt.ir import Function, Op, Type, Var
from polyopt.ir.ops import VECTOR_LOADS, VECTOR_STORES
from polyopt.target.cpu import Machine

COMPARISONS = ["lt", "le", "eq", "ne"]
FLOAT_OPERATIONS = ["muladd", "mulsub", "sqrt", "scale", "exponent", "rint", "floor", "ceil", "trunc"]
RESIZES = [
    *((name, kind, kind) for name in ("widen", "narrow") for kind in "bf"),
    *(("narrow", source, target) for source in "iu" for target in "iu"),
    ("widen", "i", "f"),
]


def define_all_helpers():
    printer = CPrinter(Function("f", (), ()), Machine())
    printer.portable = True
    for bits in (32, 64):
        mask = Type("b", bits).to_vector()
        vectors._use_vector_helper(printer, "prefix_mask", mask, mask, ["int64_t"])
        vectors._use_vector_helper(printer, "any_lane", mask, "bool", [mask])
        for kind in "iuf":
            vector = Type(kind, bits).to_vector()
            vectors._use_vector_helper(printer, "pin_register", vector, vector, [vector])
            vectors._use_reduction_helper(printer, "add", vector)
            for name in (*VECTOR_LOADS, *VECTOR_STORES):
                vectors._use_access_helper(printer, name, vector, Type(kind, bits))
            for name in [*COMPARISONS, "min", "max", *(FLOAT_OPERATIONS if kind == "f" else [])]:
                arity = {"muladd": 3, "mulsub": 3, "min": 2, "max": 2, "scale": 2}.get(name, 1)
                if name in COMPARISONS:
                    vectors._use_vector_helper(printer, name, vector, mask, [vector, vector])
                else:
                    vectors._use_vector_helper(printer, name, vector, vector, [vector] * arity)
    for element in (Type(kind, bits) for kind in "iu" for bits in (8, 16)):
        for name in (*VECTOR_LOADS, *VECTOR_STORES):
            vectors._use_access_helper(printer, name, Type(element.kind, 32).to_vector(), element)
    for (source, target), name in intrinsics.CONVERSIONS.items():
        vectors._use_vector_helper(printer, name, source, target, [source])
    for name, source_kind, target_kind in RESIZES:
        source_bits, target_bits = (32, 64) if name == "widen" else (64, 32)
        operand = Var("a", Type(source_kind, source_bits).to_vector())
        vectors._use_resize_helper(printer, Op(name, (operand, operand), Type(target_kind, target_bits).to_vector()))
    return printer.helpers.to_source()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the compilers target another architecture")
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("target", ["x86-64", "nehalem", "sandybridge", "haswell", "skylake-avx512"])
def test_helpers_compile(target, compiler):
    command = [compiler, *WARNINGS, f"-march={target}", "-fsyntax-only", "-xc", "-"]
    result = subprocess.run(command, input=define_all_helpers(), text=True, capture_output=True)
    assert result.returncode == 0, "\n".join(line for line in result.stderr.splitlines() if "error" in line)

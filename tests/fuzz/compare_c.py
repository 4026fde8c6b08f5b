"""Translate a C-compatible fuzz program to C, optimize its region, and compare that with the original C code."""

import ast
import ctypes
import random
import subprocess
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from fuzz import path_coverage
from fuzz.compare import compare_values
from fuzz.program_builder import SIZES
from fuzz.programs import generate_calls
from polyopt.aot.rewrite import rewrite_file
from polyopt.driver.c_files import read_c_file
from polyopt.toolchain import compile_c

_TYPES = {"float64": "double", "float32": "float", "uint32": "unsigned", "uint8": "unsigned char", "int32": "int"}
_SYMBOLS = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "/", ast.Mod: "%", ast.BitXor: "^",
    ast.BitAnd: "&", ast.BitOr: "|", ast.RShift: ">>", ast.Lt: "<", ast.Gt: ">", ast.LtE: "<=", ast.Eq: "==",
    ast.NotEq: "!=", ast.And: "&&",
}  # fmt: skip
_PRELUDE = "#include <math.h>\n#define min(a, b) ((b) < (a) ? (b) : (a))\n#define max(a, b) ((b) > (a) ? (b) : (a))\n"


class _CTranslator:
    """Randomly makes each array a VLA or a flat pointer, and declares induction variables in or before their loops."""

    def __init__(self, program):
        self.program, self.rng = program, random.Random(program.seed)
        self.arrays = {array.name: array for array in program.arrays}
        self.flat_arrays = {name for name in self.arrays if self.rng.random() < 0.3}
        self.index_type, self.declares_before_loop = self.rng.choice(["int", "int", "long"]), self.rng.random() < 0.4
        self.scalars = {}

    def format_function(self):
        *body, return_statement = ast.parse(self.program.source).body[0].body
        region = self.format_block(body)
        sizes = [f"int {name}" for name in (*SIZES, "steps")]
        arrays = [
            f"{_TYPES[a.dtype]} "
            + (f"*{a.name}" if a.name in self.flat_arrays else a.name + "".join(f"[{n}]" for n in a.shape))
            for a in self.program.arrays
        ]
        results = "".join(f"out[{k}] = {name.id};\n" for k, name in enumerate(return_statement.value.elts))
        declarations = "".join(f"{type_} {name} = 0;\n" for name, type_ in self.scalars.items())
        signature = f"void kernel({', '.join([*sizes, 'double alpha', 'double *out', *arrays])})"
        return f"{_PRELUDE}{signature} {{\n{declarations}#pragma scop\n{region}#pragma endscop\n{results}}}\n"

    def format_block(self, body):
        return "".join(map(self.format_statement, body))

    def format_statement(self, node):
        match node:
            case ast.For(ast.Name(i), ast.Call(args=bounds), body):
                texts = list(map(self.format_expression, bounds))
                start, stop, step = ("0", texts[0], "1") if len(texts) == 1 else (*texts, "1")[:3]
                test = f"{i} > {stop}" if step == "(-1)" else self.rng.choice([f"{i} < {stop}", f"{i} <= {stop} - 1"])
                increment = {"1": f"{i}++", "(-1)": f"--{i}"}.get(step, f"{i} += {step}")
                self.scalars |= {i: self.index_type} if self.declares_before_loop else {}
                type_ = "" if self.declares_before_loop else f"{self.index_type} "
                return f"for ({type_}{i} = {start}; {test}; {increment}) {{\n{self.format_block(body)}}}\n"
            case ast.While(test, body):
                return f"while ({self.format_expression(test)}) {{\n{self.format_block(body)}}}\n"
            case ast.If(test, body, else_body):
                text = f"if ({self.format_expression(test)}) {{\n{self.format_block(body)}}}"
                return f"{text} else {{\n{self.format_block(else_body)}}}\n" if else_body else f"{text}\n"
            case ast.Assign([target], value):
                if isinstance(target, ast.Name):
                    is_cast = isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute)
                    self.scalars.setdefault(target.id, _TYPES[value.func.attr] if is_cast else "int")
                return f"{self.format_expression(target)} = {self.format_expression(value)};\n"
            case ast.AugAssign(target, operator, value):
                return (
                    f"{self.format_expression(target)} {_SYMBOLS[type(operator)]}= {self.format_expression(value)};\n"
                )
        return f"{ast.unparse(node).replace('pass', '')};\n"

    def format_expression(self, node):
        match node:
            case ast.Subscript(ast.Name(name), index):
                first, *remaining = map(self.format_expression, index.elts if isinstance(index, ast.Tuple) else [index])
                if name not in self.flat_arrays:
                    return name + "".join(f"[{i}]" for i in (first, *remaining))
                for size, i in zip(self.arrays[name].shape[1:], remaining, strict=True):
                    first = f"({first} * {size} + {i})"
                return f"{name}[{first}]"
            case ast.BinOp(a, operator, b) | ast.Compare(a, [operator], [b]) | ast.BoolOp(operator, [a, b]):
                return f"({self.format_expression(a)} {_SYMBOLS[type(operator)]} {self.format_expression(b)})"
            case ast.BoolOp(_, [a, *remaining]):
                return f"({self.format_expression(a)} && {self.format_expression(ast.BoolOp(ast.And(), remaining))})"
            case ast.UnaryOp(_, a):
                return f"(-{self.format_expression(a)})"
            case ast.IfExp(test, a, b):
                return f"({self.format_expression(test)} ? {self.format_expression(a)} : {self.format_expression(b)})"
            case ast.Call(ast.Attribute(attr=name) | ast.Name(name), args):
                callee = f"({_TYPES[name]})" if name in _TYPES else name.replace("abs", "fabs")
                return f"{callee}({', '.join(map(self.format_expression, args))})"
        return ast.unparse(node)


def translate_to_c(program):
    return _CTranslator(program).format_function()


def compare_c_program(program):
    """Compare the optimized and the original C code of `program`, and return event counts. A mismatch raises."""
    text, machine = translate_to_c(program), path_coverage.create_machine(program.seed)
    with tempfile.TemporaryDirectory() as directory, path_coverage.record_compilations(machine) as compiled_functions:
        Path(directory, "kernel.c").write_text(text)
        file = read_c_file(Path(directory, "kernel.c"), math=program.math)
        if file.blockers:
            return Counter({f"unsupported: {file.blockers[0].construct}": 1})
        optimized, failures = rewrite_file.rewrite_c_file(file, machine)
        assert not failures, failures
        original = text.replace("void kernel", "void original").replace("#pragma", "//")
        library = _build_library(Path(directory), optimized.decode() + original)
    counts = Counter()
    # C has no empty arrays.
    nonempty_calls = [call for call in generate_calls(program, c_compatible=True) if 0 not in call.sizes.values()]
    for call in nonempty_calls:
        try:
            actual, expected = _call_function(library.kernel, call), _call_function(library.original, call)
            run_perturbed = partial(_call_function, library.original, call, noise=8)
            counts[compare_values(actual, expected, call, run_perturbed)] += 1
        except Exception as error:
            error.add_note(f"{call}\n{text}")
            raise
    values = {**nonempty_calls[0].sizes, "steps": nonempty_calls[0].steps}
    for annotated, lowered in compiled_functions if not nonempty_calls[0].overlap else ():
        counts.update(
            path_coverage.find_executed_paths(
                annotated, lowered, {v: values[v.name] for v in annotated.params if v.name in values}
            )
        )
    return counts


def _build_library(directory, text):
    toolchain = compile_c.get_toolchain()
    (directory / "both.c").write_text(text)
    command = [
        toolchain.compiler[0],
        *toolchain.flags,
        *toolchain.compiler[1:],
        "-w",
        "-shared",
        "-fPIC",
        "both.c",
        "-o",
        "both.so",
    ]
    process = subprocess.run([*command, *toolchain.libraries], cwd=directory, capture_output=True, text=True)
    assert not process.returncode, process.stderr
    return ctypes.CDLL(str(directory / "both.so"))


def _call_function(function, call, noise=0.0):
    args, memory = call.build_arguments(noise)
    out = np.zeros(16)
    arrays = (ctypes.c_void_p(array.ctypes.data) for array in (out, *args[: len(call.program.arrays)]))
    function(*(call.sizes[size] for size in SIZES), call.steps, ctypes.c_double(0.75), *arrays)
    return tuple(out), memory

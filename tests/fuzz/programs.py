"""Generate a whole program, and arguments for it, from a seed."""

import math
import random
import re
from dataclasses import dataclass, replace

import numpy as np

from fuzz.indirect_accesses import generate_delays, generate_knapsack, generate_score_table
from fuzz.insert_raises import insert_raises
from fuzz.nests import generate_nest
from fuzz.program_builder import SIZES, ProgramBuilder
from fuzz.slices import generate_array_statements
from fuzz.stages import generate_dynamic_programming, generate_irregular_loop, generate_pipeline, generate_scratch_rows
from fuzz.strategy_patterns import generate_contraction, generate_convolution, generate_elimination, generate_stencil

_LOOP_GENERATORS = (
    *[generate_nest] * 7,
    *[generate_stencil] * 3,
    *[generate_contraction] * 3,
    generate_convolution,
    generate_elimination,
    generate_scratch_rows,
    generate_dynamic_programming,
    generate_irregular_loop,
    generate_irregular_loop,
)
_NUMPY_GENERATORS = (*[generate_array_statements] * 9, *[generate_pipeline] * 3)
_INDIRECT_GENERATORS = (
    generate_delays,
    generate_delays,
    generate_delays,
    generate_knapsack,
    generate_knapsack,
    generate_score_table,
    generate_score_table,
    generate_irregular_loop,
)
LOOKUP_SEEDS = 10**6
"""The first seed of the programs with indirect accesses."""
RAISE_SEEDS = range(900_000, LOOKUP_SEEDS)
"""The seeds of the programs that raise for some values of their array elements."""
_MAX_ITERATIONS = 6000
"""The number of iterations that the interpreter executes in about the time of one compilation."""


def generate_program(seed, *, c_compatible=False):
    builder = ProgramBuilder(random.Random(seed), c_compatible=c_compatible)
    if c_compatible or seed in RAISE_SEEDS:
        generators = _LOOP_GENERATORS
    elif seed >= LOOKUP_SEEDS:
        generators = _INDIRECT_GENERATORS
    else:
        generators = _LOOP_GENERATORS + _NUMPY_GENERATORS
    for _ in range(builder.choose(1, 1, 1, 2, 2, 3)):
        generate = builder.choose(*generators)
        if generate is not generate_stencil and builder.flip_coin(0.12):
            with builder.open_block("for t in range(steps)"):
                generate(builder)
        else:
            if not c_compatible and builder.flip_coin(0.15):
                builder.add_temporary(builder.choose_shape(builder.choose(1, 2)))
            generate(builder)
    if seed in RAISE_SEEDS and not c_compatible:
        insert_raises(builder)
    return builder.build_program(seed)


@dataclass(frozen=True)
class FuzzCall:
    """A description of the arguments of one call."""

    program: object
    sizes: dict
    steps: int
    layouts: tuple
    overlap: tuple
    """The positions of two arrays that share memory and their offset in elements, or an empty tuple."""
    has_special_values: bool
    """Whether NaN, infinities, negative zeros and extreme integers occur."""
    has_invalid_index: bool = False
    """Whether an index array may hold one value that is out of range, or that makes a sum wrap."""

    def __str__(self):
        layouts = {
            a.name: f"{a.dtype}[{a.shape}] {layout}"
            for a, layout in zip(self.program.arrays, self.layouts, strict=True)
        }
        return (
            f"{self.sizes} steps={self.steps} overlap={self.overlap} has_special_values={self.has_special_values} "
            f"has_invalid_index={self.has_invalid_index} {layouts}"
        )

    def build_arguments(self, noise=0.0):
        """Return new arguments and their underlying memory including gaps. `noise` perturbs floats by that many ulp."""
        rng, noise_rng = np.random.default_rng(self.program.seed), np.random.default_rng(1)
        arrays, memory = [], []
        for position, (array, layout) in enumerate(zip(self.program.arrays, self.layouts, strict=True)):
            shape = [self.sizes.get(size) if size in SIZES else int(size) for size in array.shape]
            padding = self.overlap[2] if position in self.overlap[:2] else 0
            length = math.prod(shape) * (2 ** len(shape) if layout == "strided" else 1)
            elements = self._generate_values(array, length + padding, rng)
            if noise and elements.dtype.kind in "fc":
                elements *= 1 + noise * np.finfo(elements.dtype).eps * noise_rng.uniform(-1, 1, elements.size)
            if layout == "unaligned":
                elements = np.frombuffer(bytearray(b"\0" + elements.tobytes()), elements.dtype, offset=1)
            elements = memory[self.overlap[0]] if self.overlap and position == self.overlap[1] else elements
            memory.append(elements)
            start = padding if self.overlap and position == self.overlap[1] else 0
            arrays.append(_LAYOUTS[layout](elements[start : start + length], shape))
        scalars = {"alpha": 0.75, "steps": self.steps, **self.sizes}
        return (*arrays, *(scalars[name] for name in self.program.scalars)), memory

    def _generate_values(self, array, count, rng):
        dtype = np.dtype(array.dtype)
        if array.indexed_size:
            size = self.sizes.get(array.indexed_size) if array.indexed_size in SIZES else int(array.indexed_size)
            low = -size if self.has_special_values and dtype.kind == "i" else 0
            values = rng.integers(low, max(size, 1), count).astype(dtype)
            if self.has_invalid_index and count and rng.random() < 0.6:
                limits = np.iinfo(dtype)
                invalid_indices = (size, -size - 1, -1, limits.min, limits.max, limits.max - 3, 2**40, 2**40 + 1, 2**32)
                values[rng.integers(count)] = np.array(invalid_indices[rng.integers(len(invalid_indices))]).astype(
                    dtype
                )
            return values
        if dtype.kind in "iu":
            values, special_values = (
                rng.integers(-4 if dtype.kind == "i" else 0, 9, count),
                [np.iinfo(dtype).min, np.iinfo(dtype).max],
            )
        else:
            values, special_values = rng.uniform(-1.5, 2, count), [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 1.0]
            values = values + 1j * rng.uniform(-1, 1, count) if dtype.kind == "c" else values
        values = values.astype(dtype)
        if self.has_special_values and dtype.kind != "c":
            values = np.where(rng.random(count) < 0.1, rng.choice(np.array(special_values, dtype), count), values)
        return values


def _create_read_only_view(array):
    array = array.view()
    array.flags.writeable = False
    return array


_LAYOUTS = {
    "C": np.reshape,
    "unaligned": np.reshape,
    "Fortran": lambda memory, shape: memory.reshape(shape, order="F"),
    "reversed": lambda memory, shape: np.flip(memory.reshape(shape)),
    "strided": lambda memory, shape: memory.reshape([2 * n for n in shape])[(slice(None, None, 2),) * len(shape)],
    "read-only": lambda memory, shape: _create_read_only_view(memory.reshape(shape)),
    "broadcast": lambda memory, shape: np.broadcast_to(memory.reshape(shape)[:1], shape),
}


def generate_calls(program, *, c_compatible=False):
    """Yield a large call, one with a single long axis if the interpreter can afford it, a small one and a tiny one."""
    rng = random.Random(program.seed)
    unusual_layouts = (
        []
        if c_compatible or rng.random() < 0.65
        else ["Fortran", "Fortran", "reversed", "strided", "strided", "unaligned"]
    )
    if unusual_layouts and rng.random() < 0.25:
        unusual_layouts += ["read-only", "broadcast"]
    layouts = [rng.choice(["C"] * 4 + unusual_layouts) for _ in program.arrays]
    compatible_pairs = [
        (j, k) for k, b in enumerate(program.arrays) for j, a in enumerate(program.arrays[:k]) if _can_overlap(a, b)
    ]
    overlap = (
        (*rng.choice(compatible_pairs), rng.choice([0, 0, 1, 3])) if compatible_pairs and rng.random() < 0.12 else ()
    )
    if overlap:
        layouts[overlap[1]] = layouts[overlap[0]]
    depth = max(1, _get_loop_depth(program.source), *(len(a.shape) for a in program.arrays))
    largest = min(int(_MAX_ITERATIONS ** (1 / depth)) + 3, 150 if depth == 1 else 70)
    linear_sizes = [
        size
        for size in SIZES
        if max([_get_loop_depth(program.source, size), *(a.shape.count(size) for a in program.arrays)]) == 1
    ]
    for low, high in (largest * 2 // 3, largest), (4, largest), (4, max(largest // 2, 6)), (0, 3):
        sizes = {size: rng.randint(low, high) for size in SIZES}
        if (low, high) == (4, largest) and linear_sizes:
            sizes = {size: rng.randint(5, 8) for size in SIZES} | {rng.choice(linear_sizes): rng.randint(260, 560)}
        has_special_values = low == 4 and program.exact and not c_compatible and rng.random() < 0.5
        yield (
            call := FuzzCall(program, sizes, rng.randint(min(low, 2), 7), tuple(layouts), overlap, has_special_values)
        )
        if program.seed >= LOOKUP_SEEDS and low:
            yield replace(call, has_invalid_index=True)


def _can_overlap(a, b):
    return (a.dtype, a.shape, a.indexed_size, b.indexed_size) == (b.dtype, b.shape, "", "")


def _get_loop_depth(source, sizes=SIZES):
    """Return the maximum nesting depth of loops whose bounds use `sizes` or an induction variable."""
    indents, max_depth = [], 0
    for line in source.splitlines():
        indent = len(line) - len(line.lstrip())
        indents = [outer for outer in indents if outer < indent]
        if re.match(rf" *for \w in range.*\b[{sizes}ijkl]\b", line):
            indents.append(indent)
        max_depth = max(max_depth, len(indents))
    return max_depth

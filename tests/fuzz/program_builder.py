"""The builder of a random program: its parameters, its source lines and its random number generator."""

from contextlib import contextmanager
from dataclasses import dataclass

SIZES = "nmp"
FAMILIES = (
    ["float64"], ["float64"], ["float64"], ["float32"], ["float64", "float32"], ["int64"], ["int64"], ["int32"],
    ["uint8"], ["int16", "int32", "int64"], ["complex128"],
)  # fmt: skip
C_FAMILIES = (["float64"], ["float64"], ["float32"], ["float64", "float32"], ["uint32"], ["uint8", "uint32"])


@dataclass(frozen=True)
class ArraySpec:
    """An array variable. `shape` has a size letter or a digit for each axis.

    The elements of an index array are subscripts for an axis of extent `indexed_size`.
    """

    name: str
    dtype: str
    shape: str
    indexed_size: str = ""


@dataclass(frozen=True)
class FuzzProgram:
    seed: int
    source: str
    arrays: tuple[ArraySpec, ...]
    scalars: tuple[str, ...]
    """The parameters that follow the arrays."""
    math: str
    exact: bool
    """Whether all results must be bit-identical to the oracle's."""


class ProgramBuilder:
    def __init__(self, rng, *, c_compatible=False):
        """With `c_compatible`, generate only loops and subscripts that can be translated to C."""
        self.rng, self.c_compatible = rng, c_compatible
        self.family = rng.choice(C_FAMILIES if c_compatible else FAMILIES)
        self.kind = self.family[0][0].replace("u", "i")
        self.math = rng.choice(["strict", "strict", "default", "default", "default", "fast"])
        self.exact = self.kind == "i" or (self.kind == "f" and self.math == "strict")
        self.sizes = rng.choice(["n", "nm", "nm", "nmp", "nmp", "nm3"])
        self.arrays, self.locals, self.accumulators, self.lines = [], [], [], []
        self._depth, self._name_count = 1, 0
        self._reuse_bias = rng.choice([0, 0, 1])
        """1 to use as few arrays as possible, which creates many dependences."""

    def flip_coin(self, probability):
        return self.rng.random() < probability

    def choose(self, *options):
        return self.rng.choice(options)

    def choose_shape(self, rank):
        return "".join(self.rng.choices(self.sizes, k=rank))

    def create_name(self, prefix):
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def choose_array(self, shape, *, excluded=(), reuse_probability=0.7):
        """Return the name of an existing array of `shape` that is not in `excluded`, or of a new parameter."""
        candidates = [
            a.name
            for a in (*self.arrays, *self.locals)
            if (a.shape, a.indexed_size) == (shape, "") and a.name not in excluded
        ]
        if candidates and self.flip_coin(self._reuse_bias + reuse_probability + 0.1 * len(candidates)):
            return self.rng.choice(candidates)
        self.arrays.append(ArraySpec(self.create_name("a"), self.rng.choice(self.family), shape))
        return self.arrays[-1].name

    def add_index_array(self, size, indexed_size, dtype=None):
        """Add a parameter with `size` subscripts for an axis of extent `indexed_size`, and return its name."""
        dtype = dtype or ("int32" if self.c_compatible else self.choose("int64", "int32"))
        self.arrays.append(ArraySpec(self.create_name("ix"), dtype, size, indexed_size))
        return self.arrays[-1].name

    def add_temporary(self, shape):
        name = self.create_name("t")
        self.add_line(f"{name} = np.{self.choose('zeros', 'ones')}(({', '.join(shape)},), np.{self.family[0]})")
        self.locals.append(ArraySpec(name, self.family[0], shape))
        return name

    def choose_number(self):
        return (
            self.choose("1", "2", "3") if self.kind == "i" else self.choose("0.5", "0.25", "2.0", "0.3", "1", "alpha")
        )

    def cast_value(self, value):
        """Cast `value` to the program's widest dtype. A variable of constant type matches the interpreter exactly."""
        return f"np.{max(self.family)}({value})"

    def mark_inexact(self):
        """Record the use of an operation whose rounding no math mode specifies."""
        self.exact = self.exact and self.kind == "i"

    def add_line(self, text):
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def open_block(self, header):
        self.add_line(f"{header}:")
        self._depth += 1
        outer_locals = list(self.locals)
        yield
        self.locals = outer_locals
        self._depth -= 1

    def build_program(self, seed):
        header, scalars = [], ["alpha", "steps"]
        for size in SIZES:
            extents = [f"{a.name}.shape[{a.shape.index(size)}]" for a in self.arrays if size in a.shape]
            if extents and not self.c_compatible and self.flip_coin(0.85):
                header.append(f"{size} = {self.rng.choice(extents)}")
            elif size in self.sizes:
                scalars.append(size)
        header += [f"{total} = {self.cast_value(1)}" for total in self.accumulators]
        results = [
            name
            for name in (*self.accumulators, *(a.name for a in self.locals))
            if self.c_compatible or self.flip_coin(0.8)
        ]
        lines = [
            f"def kernel({', '.join([*(a.name for a in self.arrays), *scalars])}):",
            *(f"    {line}" for line in header),
            *self.lines,
            f"    return ({''.join(f'{name}, ' for name in results)})",
        ]
        return FuzzProgram(seed, "\n".join(lines) + "\n", tuple(self.arrays), tuple(scalars), self.math, self.exact)

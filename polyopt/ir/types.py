"""Scalar and vector types. Front ends lower a complex number to two reals, so later stages have no complex type."""

from dataclasses import dataclass
from typing import Any, Literal

from polyopt.support.unpatched_modules import np

TypeKind = Literal["b", "i", "u", "z", "f"]
_MIN_VECTOR_BYTES = 16


@dataclass(frozen=True)
class Type:
    """A scalar or vector type. Kinds `i` and `u` wrap on overflow. Kind `z` is an exact integer that fits in 64 bits.

    Vector types are scalable, as in LLVM, because exported C takes its vector width from the C compiler's target.
    A vector of kind `b` is a mask for lanes of width `bits`. Only the CPU back end creates vector types.
    """

    kind: TypeKind
    bits: int
    min_lanes: int = 1
    """The lane count on a target with 16-byte vectors, or 1 for a scalar. It scales with the vector width."""

    @property
    def vector(self) -> bool:
        return self.min_lanes > 1

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iuz"

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{'i' if self.kind == 'z' else self.kind}{self.bytes}")

    @property
    def limits(self) -> tuple[int, int]:
        """The minimum and maximum value of an integer or boolean type."""
        if self.kind == "b":
            return 0, 1
        if self.kind == "u":
            return 0, 2**self.bits - 1
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def to_vector(self, vector: bool = True) -> Type:
        """Return the vector type with this element type, or the scalar type if `vector` is false."""
        return Type(self.kind, self.bits, _MIN_VECTOR_BYTES // self.bytes if vector else 1)

    def with_kind(self, kind: TypeKind) -> Type:
        """Return the type of `kind` with the same bit width and lane count."""
        return Type(kind, self.bits, self.min_lanes)

    def count_lanes(self, vector_bytes: int) -> int:
        """Return the lane count of this vector type on a target whose vectors have `vector_bytes` bytes."""
        return self.min_lanes * vector_bytes // _MIN_VECTOR_BYTES

    def __repr__(self) -> str:
        if self.kind == "b" and self.vector:
            return f"b{self.bits}v"
        name = {"b": "bool", "z": "int"}.get(self.kind, f"{self.kind}{self.bits}")
        return f"{name}v" if self.vector else name


BOOL = Type("b", 8)
INT = Type("z", 64)
I8, I16, I32, I64 = (Type("i", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("u", bits) for bits in (8, 16, 32, 64))
F32, F64 = Type("f", 32), Type("f", 64)

ELEMENT_TYPES = (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F32, F64)
TYPE_BY_DTYPE = {type_.dtype: type_ for type_ in ELEMENT_TYPES}


def make_mask_type(bits: int) -> Type:
    """Return the type of a mask for vectors whose lanes have `bits` bits."""
    return Type("b", bits).to_vector()

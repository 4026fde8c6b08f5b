"""C types, with the sizes that the target compiler gives them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pycparser import c_ast

from polyopt.ir import BOOL, F32, F64, Type


@dataclass(frozen=True)
class Scalar:
    """An arithmetic type and its C name."""

    type_name: str
    type: Type
    """The IR type, of kind `b`, `i`, `u` or `f`."""

    @property
    def is_unsigned(self) -> bool:
        return self.type.kind == "u"


@dataclass(frozen=True)
class Array:
    """An array type. `extent` is None for `[]`."""

    element: CType
    extent: c_ast.Node | None = field(compare=False)


@dataclass(frozen=True)
class Pointer:
    """A pointer type. `is_restrict` is ignored in comparisons."""

    element: CType
    is_restrict: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Struct:
    """A structure type, identified by its tag."""

    tag: str | int
    """The tag, or a unique integer for an anonymous structure."""
    members: Sequence[c_ast.Decl] | None = field(compare=False)
    """None if the type specifier has only the tag."""


@dataclass(frozen=True)
class UnsupportedType:
    """A type that regions cannot use. `description` names it in error messages."""

    description: str


CType = Scalar | Array | Pointer | Struct | UnsupportedType

VOID = UnsupportedType("void")
FLOAT, DOUBLE = Scalar("float", F32), Scalar("double", F64)
C_INT, UNSIGNED = Scalar("int", Type("i", 32)), Scalar("unsigned int", Type("u", 32))
_RANKS = ("_Bool", "char", "short", "int", "long", "long long")


@dataclass(frozen=True)
class Target:
    """The implementation-defined properties of the integer types."""

    long_bits: int
    char_is_signed: bool

    @classmethod
    def from_macros(cls, predefined: Mapping[str, str]) -> Target:
        """Return the target that the compiler's `predefined` macros describe."""
        return cls(8 * int(predefined.get("__SIZEOF_LONG__", 8)), "__CHAR_UNSIGNED__" not in predefined)

    def get_char_test(self) -> str:
        """Return a C condition that holds if plain `char` has this target's signedness."""
        return "(char)-1 == -1" if self.char_is_signed else "(char)-1 == 255"

    @property
    def size_t(self) -> Scalar:
        """The type of a `sizeof` expression."""
        return self.get_integer_type("long", unsigned=True)

    def get_integer_type(self, rank: str, *, unsigned: bool = False) -> Scalar:
        """Return the integer type of `rank`, such as `"long long"`."""
        bits = {"char": 8, "short": 16, "int": 32, "long": self.long_bits, "long long": 64}[rank]
        return Scalar(f"unsigned {rank}" if unsigned else rank, Type("u" if unsigned else "i", bits))

    def resolve_specifiers(self, specifiers: Sequence[str]) -> CType:
        """Return the type for `specifiers`, such as `["long", "unsigned", "int"]`."""
        match sorted(set(specifiers) - {"signed", "unsigned", "int"}):
            case ["float"]:
                return FLOAT
            case ["double"]:
                return DOUBLE
            case ["_Bool"]:
                return Scalar("_Bool", BOOL)
            case ["char"] if len(specifiers) == 1:
                return Scalar("char", Type("i" if self.char_is_signed else "u", 8))
            case ["char"] if "signed" in specifiers:
                return Scalar("signed char", Type("i", 8))
            case [] | ["char"] | ["short"] | ["long"] as ranks:
                rank = "long long" if specifiers.count("long") == 2 else "".join(ranks) or "int"
                return self.get_integer_type(rank, unsigned="unsigned" in specifiers)
        return UnsupportedType(" ".join(specifiers))

    def get_common_type(self, left: Scalar, right: Scalar) -> Scalar:
        """Return the type of the usual arithmetic conversions of `left` and `right`."""
        if left.type.is_float or right.type.is_float:
            return DOUBLE if DOUBLE in (left, right) else FLOAT
        low, high = sorted(
            (promote_type(left), promote_type(right)),
            key=lambda ctype: (_RANKS.index(get_rank(ctype)), ctype.is_unsigned),
        )
        unsigned = high.is_unsigned or (low.is_unsigned and low.type.bits == high.type.bits)
        return self.get_integer_type(get_rank(high), unsigned=unsigned)


def get_rank(scalar: Scalar) -> str:
    """Return the name of the integer conversion rank of `scalar`."""
    return scalar.type_name.removeprefix("un").removeprefix("signed ")


def promote_type(scalar: Scalar) -> Scalar:
    """Return `scalar` after the integer promotions."""
    return C_INT if scalar.type.bits < 32 else scalar


def may_alias(left: Scalar, right: Scalar) -> bool:
    """Return whether the strict aliasing rule permits access to one object through both `left` and `right`."""
    return (
        left.type.bits == 8
        or right.type.bits == 8
        or (left.type.bits, left.type.is_float) == (right.type.bits, right.type.is_float)
    )

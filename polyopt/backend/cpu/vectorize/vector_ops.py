"""Constructors for vector expressions, for passes that generate explicit vector code."""

from polyopt.ir import INT, Expr, Load, Op, Type, const


def get_lane_count(type_: Type) -> Expr:
    """Return the number of elements of `type_` per vector, which is a constant to the C compiler."""
    return Op("lanes", (const(0, type_.to_vector(False)),), INT)


def get_register_count() -> Expr:
    """Return the number of vector registers, which is a constant to the C compiler."""
    return Op("vector_registers", (), INT)


def load_vector(first: Load) -> Load:
    """Return the contiguous vector that starts at `first`, at any alignment. It is also a valid assignment target."""
    return Load(first.buffer, first.index, first.type.to_vector())


def broadcast_scalar(value: Expr) -> Expr:
    """Return a vector with `value` in every lane."""
    return Op("broadcast", (value,), value.type.to_vector())


def reduce_lanes(operator: str, value: Expr) -> Expr:
    """Combine the lanes of `value` with the associative `operator`, in a fixed order."""
    return Op(f"reduce_{operator}", (value,), value.type.to_vector(False))


def subtract_product(total: Expr, a: Expr, b: Expr) -> Expr:
    """Return `muladd(-a, b, total)` as one instruction. GCC would negate `a` separately if it has other uses."""
    return Op("mulsub", (a, b, total), total.type)


def pin_to_register(value: Expr) -> Expr:
    """Return `value`, forced into a register. Otherwise GCC may reload a vector from memory for each use."""
    return Op("pin_register", (value,), value.type)


def attach_prefetch(value: Expr, element: Load) -> Expr:
    """Return `value`, with a prefetch of `element` as a side effect. Its subscripts may be out of bounds."""
    return Op("prefetch", (value, Load(element.buffer, element.index, value.type)), value.type)

"""The vector form of the operands of a contraction, which may be narrower than its accumulator.

An operand of the accumulator's type, or a boolean, has the accumulator's lanes. A narrower one has lanes of half that
width, so one of its vectors covers two accumulator vectors. It is combined in those lanes, and the result is widened.
"""

from collections.abc import Mapping

from polyopt.analysis.contraction import is_narrower_type
from polyopt.backend.cpu.vectorize import vector_ops
from polyopt.ir import BOOL, Expr, Op, Type, const, op


def get_lane_type(operand_type: Type, accumulator_type: Type) -> Type:
    """Return the type in which values of `operand_type` are packed and combined."""
    if is_narrower_type(operand_type, accumulator_type):
        return Type(operand_type.kind, accumulator_type.bits // 2)
    return accumulator_type


def get_vector_offset(vector_index: Expr, lane_type: Type, accumulator_type: Type) -> Expr:
    """Return the first column of the operand vector that covers the accumulator vector `vector_index` of a tile.

    Narrow vectors overlap, so that none extends past the tile: each has its accumulator in the upper half, except for
    the first.
    """
    first_index = vector_index if lane_type == accumulator_type else op("max", vector_index - 1, 0)
    return first_index * vector_ops.get_lane_count(accumulator_type)


def vectorize_operand(
    value: Expr, vector_values: Mapping[Expr, Expr], vector_index: Expr, accumulator_type: Type
) -> Expr:
    """Return `value` for the accumulator vector `vector_index`, given the `vector_values` of the packed operands.

    Booleans are packed as 0 and 1.
    """
    zero, one = (vector_ops.broadcast_scalar(const(number, accumulator_type)) for number in (0, 1))
    if value in vector_values:
        return op("ne", vector_values[value], zero) if value.type == BOOL else vector_values[value]
    assert isinstance(value, Op)
    args = [vectorize_operand(arg, vector_values, vector_index, accumulator_type) for arg in value.args]
    if value.name != "cast":
        result = op(value.name, *args)
        return _wrap_lanes(result, value.type) if value.type.is_integer else result
    if value.args[0].type == BOOL:
        return op("select", args[0], one, zero)
    return Op("widen", (args[0], op("min", vector_index, 1)), accumulator_type.to_vector())


def _wrap_lanes(vector: Expr, type_: Type) -> Expr:
    """Wrap each lane of `vector` to the range of `type_`, an integer type that is at most as wide as a lane."""
    excess_bits = vector.type.bits - type_.bits
    if not excess_bits:
        return vector
    if type_.kind == "u":
        return op("and", vector, type_.limits[1])
    return op("shr", op("shl", vector, excess_bits), excess_bits)

"""Lane masks: the value of a condition in each lane of one vector iteration."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from polyopt.ir import BOOL, Expr, Op, Type, const, op
from polyopt.ir.types import make_mask_type


@dataclass(frozen=True)
class LaneMask:
    """A mask that spans one or more vectors, its `parts`."""

    parts: tuple[Expr, ...]
    bits: int
    """The lane width."""

    def to_lane_bits(self, bits: int) -> LaneMask:
        """Return the equivalent mask for lanes of width `bits`."""
        return self if self.bits == bits else LaneMask(resize_lanes(self.parts, self.bits, make_mask_type(bits)), bits)

    def blend_values(self, a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, ...]:
        """Select the lanes of `a` where the mask is set, and those of `b` elsewhere."""
        return tuple(op("select", *parts) for parts in zip(self.to_lane_bits(a[0].type.bits).parts, a, b, strict=True))

    def blend_masks(self, a: LaneMask, b: LaneMask) -> LaneMask:
        """Select the lanes of the mask `a` where this mask is set, and those of `b` elsewhere."""
        return combine_masks("or", intersect_masks(self, a), intersect_masks(combine_masks("not", self), b))

    @property
    def any_lane(self) -> Expr:
        return Op("any_lane", (reduce(lambda a, b: op("or", a, b), self.parts),), BOOL)

    @property
    def unlikely_any_lane(self) -> Expr:
        return Op("unlikely", (self.any_lane,), BOOL)


def combine_masks(name: str, *masks: LaneMask) -> LaneMask:
    """Apply the logical operation `name` to `masks`, at the lane width of the last one."""
    bits = masks[-1].bits
    parts = zip(*(mask.to_lane_bits(bits).parts for mask in masks), strict=True)
    return LaneMask(tuple(Op(name, args, make_mask_type(bits)) for args in parts), bits)


def intersect_masks(a: LaneMask | None, b: LaneMask) -> LaneMask:
    """Return the lanes set in both `a` and `b`. An `a` of None means all lanes."""
    return combine_masks("and", a, b) if a else b


def resize_lanes(parts: Sequence[Expr], bits: int, target: Type) -> tuple[Expr, ...]:
    """Convert `parts`, with lanes of width `bits`, to half or twice as many vectors of type `target`."""
    if bits > target.bits:
        return tuple(Op("narrow", pair, target) for pair in zip(parts[::2], parts[1::2], strict=True))
    return tuple(Op("widen", (part, const(half)), target) for part in parts for half in (0, 1))

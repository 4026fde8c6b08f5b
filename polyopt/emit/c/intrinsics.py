"""Map each vector operation to the helper in `csrc/include/vector_*.h` that implements it."""

from polyopt.ir import F64, I64, Type

CONVERSIONS = {
    (I64.to_vector(), F64.to_vector()): "convert_to_float",
    (F64.to_vector(), I64.to_vector()): "convert_to_integer",
}
"""The conversions for which AVX has no instruction."""

_HELPER_NAMES = {
    "any_lane": "test_any_lane",
    "prefix_mask": "make_prefix_mask",
    "masked_load": "load_masked",
    "masked_store": "store_masked",
    "strided_load": "load_strided",
    "strided_store": "store_strided",
    "scalarized_store": "store_lanes",
    "gather": "gather_lanes",
}
_NARROW_HELPER_NAMES = _HELPER_NAMES | {"strided_load": "load_lanes", "strided_store": "store_lanes"}


def get_helper_name(operation: str, element: Type) -> str:
    """Return the name, without prefix and type suffix, of the helper for `operation` on elements of type `element`."""
    return (_HELPER_NAMES if element.bits >= 32 else _NARROW_HELPER_NAMES).get(operation, operation)

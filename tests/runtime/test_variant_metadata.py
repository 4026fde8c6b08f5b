"""The serialization of variant metadata, and its agreement with the C extension."""

import re
from pathlib import Path

import pytest

from polyopt.runtime.variant_metadata import (
    AccessKind,
    Expectation,
    FallbackMetadata,
    OverlapMode,
    PassingMode,
    Priority,
    ResultKind,
    VariantInput,
    VariantMetadata,
    deserialize_metadata,
    serialize_metadata,
)

INPUTS = (VariantInput(AccessKind.FUNCTION), VariantInput(AccessKind.GLOBAL, key="a", expectation=Expectation.ARRAY))


@pytest.mark.parametrize(
    "metadata",
    [
        VariantMetadata("key", INPUTS, ((1, PassingMode.WRITTEN),), (), 0, OverlapMode.EITHER, Priority.GENERAL),
        FallbackMetadata(INPUTS, frozenset({2}), is_cacheable=True),
    ],
)
def test_round_trip_preserves_values_and_enum_types(metadata):
    assert repr(deserialize_metadata(serialize_metadata(metadata))) == repr(metadata)


@pytest.mark.parametrize("enum", [AccessKind, Expectation, PassingMode, OverlapMode, ResultKind])
def test_enum_matches_the_c_extension(enum):
    source = "".join(path.read_text() for path in (Path(__file__).parents[2] / "csrc").glob("*.c"))
    c_enums = [dict(enumerate(body.split(", "))) for body in re.findall(r"(?m)^enum \{ (.*) \};", source)]
    assert {member.value: member.name for member in enum} in c_enums

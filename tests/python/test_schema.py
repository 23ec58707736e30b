"""The one check of stored JSON against the type that is to hold it."""

import dataclasses
from typing import Any, NamedTuple

import pytest

from overspill._base import schema


class Inner(NamedTuple):
    sizes: list[int]
    rate: float = 0.5


@dataclasses.dataclass
class Outer:
    parts: dict[str, Inner]
    best: Inner | None
    free: Any = dataclasses.field(default_factory=list)


def test_it_fills_defaults_and_passes_over_other_keys():
    given = {"parts": {"a": {"sizes": [1], "rate": 2}}, "best": {"sizes": []}, "note": 1}
    assert schema.parse(Outer, given) == Outer({"a": Inner([1], 2)}, Inner([], 0.5), [])
    assert schema.parse(Outer, {"parts": {}, "best": None, "free": "x"}) == Outer({}, None, "x")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parts": []}, '"parts" is malformed'),
        ({"parts": None}, '"parts" is malformed'),
        ({"parts": {"a": [[1]]}}, '"a" is malformed'),
        ({"best": {}}, '"sizes" is missing'),
        ({"best": {"sizes": [True]}}, '"sizes" is malformed'),
        ({"best": {"sizes": [1.0]}}, '"sizes" is malformed'),
        ({"best": {"sizes": [{}]}}, '"sizes" is malformed'),
        ({"best": {"sizes": {}}}, '"sizes" is malformed'),
        ({"best": {"sizes": [], "rate": "1"}}, '"rate" is malformed'),
    ],
)
def test_it_names_the_wrong_field(change, message):
    with pytest.raises(ValueError, match=message):
        schema.parse(Outer, {"parts": {}, "best": None} | change)

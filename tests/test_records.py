import pickle
from dataclasses import FrozenInstanceError, asdict, replace

import pytest

from cubinery._spec.record import Record


class Point(Record):
    x: int
    y: int = 2


def test_a_record_is_a_value():
    point = Point(x=1)
    assert point == Point(y=2, x=1) == pickle.loads(pickle.dumps(point)) != replace(point, y=3)
    assert len({point, Point(x=1), Point(x=2)}) == 2 and point != (1, 2)
    assert (repr(point), asdict(point)) == ("Point(x=1, y=2)", {"x": 1, "y": 2})
    with pytest.raises(FrozenInstanceError):
        point.x = 2


@pytest.mark.parametrize(("given", "named"), [({"y": 1}, "x"), ({"x": 1, "z": 1}, "z")])
def test_a_missing_or_unknown_field_is_named(given, named):
    with pytest.raises(TypeError, match=f": {named}$"):
        Point(**given)

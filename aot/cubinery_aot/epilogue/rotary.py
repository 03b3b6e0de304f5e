"""A QKV projection with the rotary embedding: an example of an epilogue on pairs. The default manifest builds it."""

from __future__ import annotations

from typing import Any

from cubinery_aot.epilogue import ColVector, RowVector, epilogue, math


@epilogue(position=ColVector("int32"), frequency=RowVector("fp32", per_pair=True))
def rotary(x: Any, position: Any, frequency: Any) -> Any:
    """Turns each pair of columns by the token's position times the pair's frequency, which is 0 for those of V."""
    even, odd = math.split_pairs(x)
    angle = position * frequency
    cos, sin = math.cos(angle), math.sin(angle)
    return math.join_pairs(even * cos - odd * sin, even * sin + odd * cos)

"""Fake tensors in place of the real ones among a kernel's arguments, which may lie in the host's memory."""

from __future__ import annotations

import copy
import re
from dataclasses import fields, is_dataclass
from typing import Any

from cutlass import cute
from cutlass.cute.runtime import from_dlpack, make_fake_tensor

#: Such as `?{i64 div=8}`, or a number.
_DIMENSION = re.compile(r"\?(?:\{(i64)? ?(?:div=(\d+))?\})?|(-?\d+)")


def faked(value: Any) -> Any:
    """The same value, if it holds no real tensor."""
    if hasattr(value, "_dlpack_data"):
        return _like(value)
    if hasattr(value, "__dlpack__"):
        # As the DSL takes an array that it is given bare.
        return _like(from_dlpack(value).mark_layout_dynamic())
    if isinstance(value, (tuple, list)):
        items = [faked(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if is_dataclass(value) and not isinstance(value, type):
        members = {field.name: faked(getattr(value, field.name)) for field in fields(value)}
        if any(member is not getattr(value, name) for name, member in members.items()):
            value = copy.copy(value)
            for name, member in members.items():
                object.__setattr__(value, name, member)
    return value


def _like(tensor: Any) -> Any:
    """What was marked as dynamic is stated only in the tensor's cache key, as in `gmem o (4,?):(?{i64},1)`."""

    def dimension(wide: str, divisibility: str, fixed: str) -> Any:
        return int(fixed) if fixed else cute.sym_int(64 if wide else 32, divisibility=int(divisibility or 1))

    layout = tensor.__cache_key__[2].partition(" o ")[2].split(":")
    shape, stride = (tuple(dimension(*it) for it in _DIMENSION.findall(part)) for part in layout)
    return make_fake_tensor(tensor.element_type, shape, stride, assumed_align=tensor._assumed_align)

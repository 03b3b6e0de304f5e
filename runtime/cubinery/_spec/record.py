"""Frozen records that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class, which takes `import cubinery` from 18 ms to 28 on Python
3.11. Here they are written once. A record is still a dataclass to `fields`, `replace` and `asdict`.

For the same reason a module with a `NamedTuple` does not postpone its annotations: each field's would be compiled.
"""

from __future__ import annotations

from dataclasses import MISSING, FrozenInstanceError, dataclass, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Record:
    """Its subclasses' fields are given by keyword, and their defaults are shared. `__post_init__` may check them."""

    if TYPE_CHECKING:
        _defaults: ClassVar[dict[str, Any]]
        _required: ClassVar[set[str]]
        _values: ClassVar[attrgetter]

    def __init_subclass__(cls) -> None:
        # Without one, `dataclass` would make a docstring from the class's signature.
        cls.__doc__ = cls.__doc__ or cls.__name__
        own = fields(dataclass(cls, init=False, repr=False, eq=False, kw_only=True))  # type: ignore[arg-type]
        cls._defaults = {field.name: field.default for field in own}
        cls._required = {field.name for field in own if field.default is MISSING}
        cls._values = attrgetter(*(field.name for field in own if field.compare))

    def __init__(self, **given: Any) -> None:
        state = self.__dict__
        state.update(self._defaults)
        state.update(given)
        if len(state) != len(self._defaults) or not self._required.issubset(given):
            wrong = (given.keys() - self._defaults) or self._required - given.keys()
            raise TypeError(f"{type(self).__name__} got unknown or lacks needed fields: {', '.join(sorted(wrong))}")
        self.__post_init__()

    def __post_init__(self) -> None:
        pass

    def without_defaults(self) -> dict[str, Any]:
        return {name: it for name, default in self._defaults.items() if (it := getattr(self, name)) != default}

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __eq__(self, other: object) -> bool:
        return self._values(self) == self._values(other) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._values(self))

    def __repr__(self) -> str:
        shown = (f"{field.name}={getattr(self, field.name)!r}" for field in fields(self) if field.repr)  # type: ignore[arg-type]
        return f"{type(self).__name__}({', '.join(shown)})"

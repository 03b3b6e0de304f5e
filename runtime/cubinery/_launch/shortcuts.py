"""The way from a repeated call on torch tensors to its launcher, without making the call's key.

Reading a tensor's metadata from Python, and hashing it, costs a microsecond. `TensorGuards`, with which `torch.compile`
recognises its inputs, compares the same things in a tenth of that: type, dtype, device, shape, strides and flags.
Filling in an operation's defaults costs as much again, so a shortcut takes the arguments as the caller wrote them.
A call that no shortcut takes goes the long way, to the same launcher.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from cubinery._device.arrays import is_torch, stream_handle
from cubinery._launch.launcher import Launcher
from cubinery._launch.summaries import ADDRESS_BITS, LOWEST_ADDRESS

#: From positional and keyword arguments. It launches and gives the results, or gives `None` if the call is not its own.
Shortcut = Callable[[tuple, dict], Any]


class _Spelling(NamedTuple):
    """All that a shortcut's code depends on. `x0`, `x1`, ... are what the caller gave, with a pair taken apart."""

    #: For each positional argument, how many it stands for.
    positional: tuple[int, ...]
    keywords: tuple[str, ...]
    #: For each `x`: "tensor", "number", "stream", or "fixed" if it must stay as it is.
    roles: tuple[str, ...]
    #: For each of the operation's values: the number of its `x`, or else "default" or "absent".
    sources: tuple[Any, ...]
    #: Places among those values and then the allocations.
    results: tuple[int, ...]


def make(
    launcher: Launcher, names: tuple[str, ...], values: tuple, arguments: tuple, keywords: dict
) -> Shortcut | None:
    """For calls like this one, which gave these `values` to the operation's `names`."""
    pairs = [argument if type(argument) is tuple else (argument,) for argument in arguments]
    given = [*((None, item) for pair in pairs for item in pair), *keywords.items()]
    tensors = [item for _, item in given if is_torch(item)]
    roles = tuple(_role(keyword, item, names) for keyword, item in given)
    sources = tuple(_source(name, value, given) for name, value in zip(names, values, strict=True))
    if None in sources or any(it.data_ptr() & ADDRESS_BITS for it in tensors) or not (check := _checker(tensors)):
        return None
    spelling = _Spelling(tuple(map(len, pairs)), tuple(keywords), roles, sources, launcher.result_places)
    scope: dict[str, Any] = {"check": check, "launch": launcher.launch, "stream_handle": stream_handle}
    scope["forward_ad"] = sys.modules["torch.autograd.forward_ad"]
    scope.update({f"default{at}": values[at] for at, source in enumerate(sources) if source == "default"})
    for i, (role, (_, item)) in enumerate(zip(roles, given, strict=True)):
        if role in ("number", "fixed"):
            scope.update({f"kind{i}": type(item), f"was{i}": item == 0 if role == "number" else item})
    exec(_code(spelling), scope)
    return scope["shortcut"]


def _role(keyword: str | None, item: Any, names: tuple[str, ...]) -> str:
    if is_torch(item):
        return "tensor"
    return "stream" if keyword == "stream" else "number" if keyword in names and item is not None else "fixed"


def _source(name: str, value: Any, given: list[tuple[str | None, Any]]) -> int | str | None:
    """`None` for a value that no shortcut can take, such as another library's array."""
    if type(value) in (int, float):
        return next((i for i, (keyword, _) in enumerate(given) if keyword == name), "default")
    if is_torch(value):
        return next((i for i, (_, item) in enumerate(given) if item is value), None)
    return "absent" if value is None else None


def _checker(tensors: list[Any]) -> Callable[..., bool] | None:
    """It keeps no tensor. It also refuses one that is passed twice, and another autocast or inference mode."""
    sizes, strides = [list(it.shape) for it in tensors], [list(it.stride()) for it in tensors]
    try:
        guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
        check = guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):  # torch does not promise this class.
        return None
    return check if check(*tensors) else None


@lru_cache(maxsize=256)
def _code(spelling: _Spelling) -> Any:
    return compile("\n    ".join(_lines(spelling)), "<shortcut>", "exec")


def _lines(spelling: _Spelling) -> Iterator[str]:
    positional, keywords, roles, sources, results = spelling
    x = (f"x{i}" for i in range(len(roles)))
    yield "def shortcut(arguments, keywords):"
    yield f"if len(keywords) != {len(keywords)}: return None"
    yield from (
        f"if type(arguments[{at}]) is not tuple: return None" for at, count in enumerate(positional) if count > 1
    )
    yield "try:"
    yield f"    {', '.join(next(x) if count == 1 else f'({next(x)}, {next(x)})' for count in positional)} = arguments"
    yield from (f"    {next(x)} = keywords[{keyword!r}]" for keyword in keywords)
    yield "except (KeyError, ValueError): return None"
    for i, role in enumerate(roles):
        if role == "number":
            yield f"if type(x{i}) is not kind{i} or (x{i} == 0) is not was{i}: return None"
        elif role == "fixed":
            yield f"if x{i} is not was{i} and (type(x{i}) is not kind{i} or x{i} != was{i}): return None"

    tensors = [i for i, role in enumerate(roles) if role == "tensor"]
    yield f"if forward_ad._current_level >= 0 or not check({', '.join(f'x{i}' for i in tensors)}): return None"
    for i in tensors:
        yield f"p{i} = x{i}.data_ptr()"
        yield f"if p{i} < {LOWEST_ADDRESS} or p{i} & {ADDRESS_BITS}: return None"

    given = ", ".join(
        f"default{at}" if source == "default" else f"{'p' if source in tensors else 'x'}{source}"
        for at, source in enumerate(sources)
        if source != "absent"
    )
    handle = "None"
    if "stream" in roles:
        handle = "None if x{0} is None else stream_handle(x{0})".format(roles.index("stream"))
    yield f"made = launch((), [{given}], {handle})"
    picked = (f"x{sources[at]}" if at < len(sources) else f"made[{at - len(sources)}]" for at in results)
    yield f"return {', '.join(picked)}"

"""The function that recognises later calls with one call's signature, and launches them.

It runs on every call, so it is generated: straight-line comparisons of the arguments as the caller wrote them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cubinery._device import arrays, driver, streams, torch_private
from cubinery._device.torch_private import imported_torch
from cubinery._launch.call import Call
from cubinery._launch.launcher import Launcher
from cubinery._launch.sizes import Size
from cubinery._plan.source import Scope
from cubinery.errors import ArgumentError

#: From positional and keyword arguments. It launches and gives the results, or gives `None` if the call is not its own.
PreparedCall = Callable[[tuple, dict], Any]
#: From a stream and the arrays' aligned addresses. It tests nothing, and launches and gives the results.
Unchecked = Callable[..., Any]

#: A lower address may be null, or only a view's offset into storage that was freed.
LOWEST_ADDRESS = 2**32
#: Each one that is tried in vain costs time.
_MOST_ALIKE = 64


def with_newest(prepared: PreparedCall, others: Sequence[PreparedCall]) -> tuple[PreparedCall, ...]:
    """The newest is tried first, since it is often the more general."""
    return (prepared, *others[: _MOST_ALIKE - 1])


def prepare(
    call: Call,
    launcher: Launcher,
    positional: Sequence[str],
    keywords: Sequence[str],
    *,
    pairs: Mapping[str, tuple[type, str]] | None = None,
    watched: Mapping[str, Sequence[float]] | None = None,
    results: Sequence[str] = (),
    hooks: Sequence[Callable[[], None]] = (),
) -> PreparedCall:
    """`pairs` has, for an argument that holds two values, its type and the second one's name.

    `watched` has, for a number, the values that the checks compared it with. `hooks` run before each launch.
    """
    writer = _Writer(call)
    x, share = writer.variables, writer.scope.name
    lines = [
        "(arguments, keywords):",
        f"if len(keywords) != {len(keywords)}: return None",
        "try:",
        f"    [{', '.join(x[name] for name in positional)}] = arguments",
        *(f"    {x[name]} = keywords[{share(name)}]" for name in keywords),
    ]
    for name, (kind, second) in (pairs or {}).items():
        lines += [
            f"    if type({x[name]}) is not {share(kind)}: return None",
            f"    {x[name]}, {x[second]} = {x[name]}",
        ]
    lines += ["except (KeyError, ValueError): return None", *writer.others(watched or {}), *writer.arrays()]
    lines += [f"if {share(imported_torch().is_grad_enabled)}(): {share(hook)}()" for hook in launcher.hooks]
    lines += [f"{share(hook)}()" for hook in hooks]

    lines.append(f"sizes = ({''.join(f'{writer.read(*read)}, ' for read in call.reads)})")
    launch = [*launcher.source(writer.scope, {name: writer.read(name, "value") for name in call.given}, x)]
    allocated = [name for name in results if name not in call.arrays]
    returned = (f"made[{allocated.index(name)}]" if name in allocated else x[name] for name in results)
    launch.append(f"return {', '.join(returned) or True}")
    prepared = writer.scope.define(lines + launch)
    prepared.parts = writer.scope, lines, [f"{x[name]}p" for name in call.arrays], launch
    return prepared


def unchecked(prepared: Any, arguments: tuple) -> Unchecked | None:
    """The launch alone, for the sizes of these arguments, if they are the prepared call's own. It must write none."""
    if "splits" not in vars(prepared):
        scope, recognition, addresses, launch = prepared.parts
        inner = [f"def launch(stream, {', '.join(addresses)}):", *(f"    {it}" for it in launch)]
        # The launch's first two lines test the guards on the sizes.
        prepared.splits = scope.define([*recognition, *launch[:2], *inner, "return launch"])
    return prepared.splits(arguments, {})


class _Writer:
    """Of the variable `x`, `xp` is the address and `xd` the description."""

    def __init__(self, call: Call) -> None:
        self.call, self.scope = call, Scope()
        self.variables = {name: f"x{i}" for i, name in enumerate(call.values)}
        #: The arrays that torch's own guard tests. Each other one is described anew.
        self._guarded: list[str] = []

    def read(self, name: str, part: str) -> str:
        x = self.variables[name]
        if name in self.call.numbers:
            return x
        if part in ("value", "bytes"):
            return f"{x}p" if part == "value" else f"{x}.nbytes"
        return f"{x}d.{part}" if name not in self._guarded else f"{x}.shape" if part == "shape" else f"{x}.stride()"

    def others(self, watched: Mapping[str, Sequence[float]]) -> Iterator[str]:
        call, share = self.call, self.scope.name
        for name, value in call.values.items():
            x, other_type = self.variables[name], f"type({self.variables[name]}) is not {share(type(value))}"
            if name in call.numbers:
                yield f"if {other_type}: return None"
                yield from [f"{x} = {share(arrays.number)}({x})"] * (type(value) not in (int, float))
                for special in watched.get(name, ()):
                    yield f"if {x} {'!=' if call.numbers[name] == special else '=='} {share(special)}: return None"
            elif name == "stream" and call.names_stream:
                yield f"if {x} is None: return None"
            elif name not in call.arrays:
                yield f"if {x} is not {share(value)} and ({other_type} or {x} != {share(value)}): return None"

    def arrays(self) -> Iterator[str]:
        call, share, x = self.call, self.scope.name, self.variables
        tensors = {name: call.values[name] for name in call.arrays if arrays.is_torch(call.values[name])}
        # The name under which each tensor first stands.
        firsts = {id(tensor): name for name, tensor in reversed(tensors.items())}
        names = sorted(firsts.values(), key=list(tensors).index)
        repeats = {name: firsts[id(tensor)] for name, tensor in tensors.items() if name not in names}
        fixed = {name: _fixed(call.arrays[name]) for name in call.arrays}
        for name, first in repeats.items():
            for ours, theirs in zip(fixed[first], fixed[name], strict=True):
                ours[:] = [own if own is not None else other for own, other in zip(ours, theirs, strict=True)]
        shapes, strides = ([fixed[name][part] for name in names] for part in (0, 1))
        if tensors and (check := torch_private.tensor_guard([tensors[name] for name in names], shapes, strides)):
            self._guarded = list(tensors)
            yield from (f"if {x[name]} is not {x[first]}: return None" for name, first in repeats.items())
            yield f"if not {share(check)}({', '.join(x[name] for name in names)}): return None"
        described = [name for name in call.arrays if name not in self._guarded]
        yield from (f"if type({x[name]}) is not {share(type(call.values[name]))}: return None" for name in described)

        if call.names_stream:
            yield f"stream = {share(streams.handle)}({x['stream']})"
        elif call.owner in tensors:
            yield f"stream = {share(torch_private.current_stream())}({call.device:d})"
        else:
            yield f"stream = {share(streams.current)}({x[call.owner] if call.owner else None})"
        if not call.arrays:
            yield f"if {share(driver.current_ordinal)}() != {call.device:d}: return None"
        if tensors:
            named = "".join(f"({share(name)}, {x[name]}), " for name in tensors)
            yield f"if {share(torch_private.forward_ad())}._current_level >= 0: {share(_expect_no_tangent)}({named})"
        for name, array in call.arrays.items():
            yield from (
                self._description(name, fixed[name]) if name in described else [f"{x[name]}p = {x[name]}.data_ptr()"]
            )
            if 0 not in array.shape:
                misaligned = f"{x[name]}p & {share((array.address & -array.address) - 1)}"
                freed = f"{x[name]}p < {LOWEST_ADDRESS} and not {share(arrays.has_memory)}({x[name]})"
                yield f"if {misaligned if name in described else f'{misaligned} or {freed}'}: return None"

    def _description(self, name: str, fixed: tuple[list, list]) -> Iterator[str]:
        x, array, share = self.variables[name], self.call.arrays[name], self.scope.name
        yield f"try: {x}d = {share(arrays.describe)}({share(name)}, {x}, stream, {name in self.call.written})"
        yield f"except {share(ArgumentError)}: return None"
        same = {f"{x}d.dtype": array.dtype, f"{x}d.device": array.device, f"len({x}d.shape)": len(array.shape)}
        for part, values in zip(("shape", "strides"), fixed, strict=True):
            same.update({f"{x}d.{part}[{axis}]": value for axis, value in enumerate(values) if value is not None})
        if arrays.is_torch(self.call.values[name]):
            same[f"{x}.requires_grad"] = self.call.values[name].requires_grad
        yield f"if {' or '.join(f'{text} != {share(value)}' for text, value in same.items())}: return None"
        yield f"{x}p = {x}d.address"


def _fixed(array: arrays.Array) -> tuple[list, list]:
    """The extents and the strides that a call must repeat, with `None` for the others."""
    shape = [None if isinstance(extent, Size) else extent for extent in array.shape]
    strides = zip(array.strides, shape, strict=True)
    return shape, [None if isinstance(stride, Size) or extent in (0, 1) else stride for stride, extent in strides]


def _expect_no_tangent(*tensors: tuple[str, Any]) -> None:
    for name, tensor in tensors:
        if imported_torch().autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            raise ArgumentError(f"{name} has a forward-mode tangent, which this call would drop. Detach it.")

"""Short races among the tilings that fit a call, which find the ones worth a long one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cubinery._store import tuning
from cubinery.errors import Error
from cubinery_aot.bench import race

#: From an input set, a call's positional and keyword arguments.
Arguments = Callable[..., tuple[tuple[Any, ...], dict[str, Any]]]

CALLS = 4
_ROUNDS, _ROUND_SECONDS = 2, 0.003
#: A tiling that is expected to take this many times as long as the best does not start.
_HOPELESS = 1.7


class Heat(NamedTuple):
    artifact: str
    label: str
    call: Callable[..., Any]
    microseconds: float


def caller(library: Any, op: str, arguments: Arguments) -> Callable[..., Any]:
    method = library[op] if ":" in op else getattr(library, op)

    def call(*inputs: Any) -> Any:
        positional, options = arguments(*inputs)
        return method(*positional, **options)

    return call


def heats(
    library: Any, op: str, arguments: Arguments, sets: Sequence[race.Inputs], back_to_back: bool = False
) -> list[Heat]:
    """The fastest first. Raises the library's miss if nothing fits."""
    positional, options = arguments(*sets[0])
    expected = library.explain(op, *positional, **options).microseconds
    if not expected:
        caller(library, op, arguments)(*sets[0])
    variants = {kernel.name: kernel.variant for index in library.indexes for kernel in index.kernels}
    starters: dict[str, str] = {}
    for name, time in expected.items():
        if time < _HOPELESS * min(expected.values()):
            starters.setdefault(tuning.label(variants[name]), name)
    calls = {label: caller(library.only(name), op, arguments) for label, name in starters.items()}
    results = race.race(
        calls, sets, rounds=_ROUNDS, round_seconds=_ROUND_SECONDS, calls=CALLS, back_to_back=back_to_back
    )
    timed = [(label, result) for label, result in results.items() if isinstance(result, race.Timing)]
    if not timed:
        raise Error(f"no tiling ran: {next(iter(results.values()))}")
    return sorted(
        (Heat(starters[it], it, calls[it], timing.microseconds) for it, timing in timed), key=lambda it: it[3]
    )

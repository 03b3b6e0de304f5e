"""Calling a user's own kernel: its arguments by its own names, and the choice among its variants."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cubinery import tracing
from cubinery._device import driver
from cubinery._device.arrays import stream_handle
from cubinery._launch import kernel, summaries
from cubinery._launch.caches import remember
from cubinery._launch.launcher import Launcher
from cubinery._launch.route import Route
from cubinery._spec import architectures
from cubinery._spec.user_variant import UserVariant, as_param
from cubinery._store.artifact import Index, IndexEntry
from cubinery._user.arguments import Checked, Parameters, Passed, check_number, members
from cubinery.errors import ArgumentError, NoKernelError

_MOST_LISTED = 8


class _Built(NamedTuple):
    folder: Index
    entry: IndexEntry
    variant: UserVariant


class _Choice(NamedTuple):
    """The variant for calls with one key."""

    built: _Built
    #: Places, among the call's addresses and numbers, of those on which a grid or a guard depends.
    deciding: list[int]
    #: Places of the integers that must be checked anew for each call.
    integers: list[tuple[int, Any]]
    launchers: dict[tuple, Launcher]


def find(indexes: Sequence[Index], name: str) -> UserKernel:
    found: dict[tuple[str, str], list[_Built]] = {}
    for index in indexes:
        for entry in index.kernels:
            if isinstance(entry.variant, UserVariant):
                for own in entry.entries:
                    found.setdefault((index.package, own), []).append(_Built(index, entry, entry.variant))
    matches = [key for key in found if name in (key[1], ":".join(key))]
    if len(matches) == 1:
        return UserKernel(name, found[matches[0]])
    names = ", ".join(":".join(key) for key in matches or found) or "none"
    if matches:
        raise ArgumentError(f"several packages have a kernel named {name!r}. Name one: {names}")
    raise NoKernelError(f"no kernel is named {name!r}. The entries with an `entry:` of their own are: {names}")


class UserKernel:
    """Call it as the kernel's host function, without the stream and the resident cluster count.

    Where several variants fit a call, add their params as keywords.
    """

    def __init__(self, name: str, variants: Sequence[_Built]) -> None:
        self._name, self._variants = name, variants
        self._parameters = Parameters(name, [it.entry.signature for it in variants if it.entry.signature])
        self._param_names = {param for it in variants for param in it.variant.params} - set(self._parameters.names)
        self._summaries = summaries.Summaries(self._parameters.leaves)
        self._choices: dict[tuple, _Choice] = {}

    def select(self, **params: Any) -> UserKernel:
        """The variants with these params. It serves where a param has the name of an argument."""
        return UserKernel(self._name, self._having(params))

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        if tracing.recordings and _diverts((arguments, keywords)):
            return
        launcher, values, given, stream = self._launcher(arguments, keywords)
        launcher.run(values, given, stream)

    def bind(self, *arguments: Any, **keywords: Any) -> Callable[[], None]:
        """Check a call once. The function returned launches it on the same tensors."""
        if tracing.recordings and _diverts((arguments, keywords)):
            return lambda: None
        launcher, values, given, stream = self._launcher(arguments, keywords, shared=False)
        return launcher.bind(values, given, stream)

    def _launcher(
        self, arguments: tuple, keywords: dict[str, Any], shared: bool = True
    ) -> tuple[Launcher, tuple, list[Any], int | None]:
        stream, params = None, {}
        if keywords:
            params = {name: as_param(keywords.pop(name)) for name in sorted(self._param_names.intersection(keywords))}
            if (stream := keywords.pop("stream", None)) is not None:
                stream = stream_handle(stream)
        values = self._parameters.flatten(arguments, keywords)
        try:
            options = (*params.items(), *(values[at] for at in self._parameters.selecting))
            key, given = self._summaries.summarise(values, options, stream)
            choice = self._choices.get(key)
        except summaries.Traced:
            raise ArgumentError(f"{self._name} is not a torch operator, so it cannot take fake tensors") from None
        except (TypeError, RuntimeError):
            self._choose(Passed(self._parameters.leaves, values, stream), params)
            raise
        if choice is None:
            choice = remember(self._choices, key, self._choose(Passed(self._parameters.leaves, values, stream), params))
        for at, argument in choice.integers:
            check_number(argument, given[at])
        decided = tuple([given[at] for at in choice.deciding])
        launcher = choice.launchers.get(decided) if shared else None
        if launcher is None:
            launcher = self._prepare(choice, Passed(self._parameters.leaves, values, stream))
            if shared:
                remember(choice.launchers, decided, launcher)
        return launcher, values, given, stream

    def _having(self, params: Mapping[str, Any]) -> list[_Built]:
        wanted = {name: as_param(value) for name, value in params.items()}.items()
        if found := [it for it in self._variants if all(item in it.variant.params.items() for item in wanted)]:
            return found
        raise NoKernelError(
            f"{self._name} has no variant with {_spell(params)}. It has:\n"
            + _listed([_spell(it.variant.params) for it in self._variants])
        )

    def _choose(self, passed: Passed, params: Mapping[str, Any]) -> _Choice:
        device, variants = driver.device(passed.device), self._having(params)
        runnable = [it for it in variants if architectures.runs_on(it.variant.arch, device.capability)]
        if not runnable:
            archs = ", ".join(sorted({it.variant.arch for it in variants}))
            gpu = architectures.name(device.capability)
            raise NoKernelError(f"{self._name} is built for {archs}, and the GPU is {gpu}. Add its arch to the entry.")
        fits: dict[str, tuple[_Built, Checked]] = {}
        reasons = {}
        for built in sorted(runnable, key=lambda it: it.variant.arch[-1]):
            assert built.entry.signature
            try:
                fits.setdefault(built.variant.params_json, (built, Checked(self._name, built.entry.signature, passed)))
            except ArgumentError as error:
                reasons[_spell(built.variant.params)] = str(error)
        if len(fits) > 1:
            each = [built.variant.params for built, _ in fits.values()]
            differing = [name for name in each[0] if any(other.get(name) != each[0][name] for other in each)]
            raise ArgumentError(
                f"{len(fits)} variants of {self._name} fit this call. Choose one by passing its params as keywords:\n"
                + _listed([_spell({name: one.get(name) for name in differing or one}) for one in each])
            )
        if not fits and len(set(reasons.values())) == 1:
            raise ArgumentError(*set(reasons.values()))
        if not fits:
            raise NoKernelError(
                f"no variant of {self._name} fits this call. Add one to its params, or change the call:\n"
                + _listed([f"{which}: {why}" for which, why in reasons.items()])
            )
        ((built, checked),) = fits.values()
        deciding = kernel.loaded(built.folder, built.entry, device).artifact.plan.deciding_inputs
        places = [at for at, name in enumerate(passed.given) if deciding.intersection((name, f"{name}.ptr"))]
        integers = [(passed.given.index(argument.name), argument) for argument in checked.integers]
        return _Choice(built, places, integers, {})

    def _prepare(self, choice: _Choice, passed: Passed) -> Launcher:
        built = choice.built
        assert built.entry.signature
        checked = Checked(self._name, built.entry.signature, passed)
        deciding = [passed.given[at] for at in choice.deciding]
        checked.fix(deciding)
        route = Route(passed.values, passed.device, {}, ())
        loaded = kernel.loaded(built.folder, built.entry, route.device)
        route.connect(loaded, checked.binding, passed.arrays, checked.scalars.keys() - deciding)
        return Launcher(route, route.fixed, {})


def _diverts(value: Any) -> bool:
    inner = members(value)
    return tracing.diverts(value) if inner is None else any(map(_diverts, inner.values()))


def _spell(params: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in params.items()) or "no params"


def _listed(lines: list[str]) -> str:
    lines = list(dict.fromkeys(lines))
    more = [f"and {len(lines) - _MOST_LISTED} more"] * (len(lines) > _MOST_LISTED)
    return "\n".join(f"  {line}" for line in [*lines[:_MOST_LISTED], *more])

"""Calling a user's own kernel: its arguments by its own names, and the choice among its variants."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cubinery import tracing
from cubinery._device import arrays, driver, torch_private
from cubinery._device.frameworks import is_dynamo_tracing
from cubinery._gemm import functions
from cubinery._gemm.dispatcher import Dispatcher
from cubinery._launch import guards, kernel
from cubinery._launch.call import Call, Describe
from cubinery._launch.launcher import Launcher
from cubinery._spec import architectures
from cubinery._spec.user_variant import UserVariant, as_param
from cubinery._store.artifact import Index, IndexEntry
from cubinery._user.arguments import Checked, Parameters
from cubinery.config import Config
from cubinery.errors import ArgumentError, ArtifactError, NoKernelError

_MOST_LISTED = 8


class Built(NamedTuple):
    folder: Index
    entry: IndexEntry
    variant: UserVariant


class RecordedKernelCall(tracing.RecordedCall):
    """A call of a user's kernel under `compile_only`. Its `op` is "user", and its sizes are 0."""

    kernel: str
    variant: UserVariant

    @property
    def entry(self) -> dict[str, str]:
        return self.variant.entry()

    def refusal(self, index: Index, gpu: tuple[int, int]) -> str | None:
        """Why this folder would not serve the call on a GPU of this compute capability."""
        call, scalars, params = self._problem
        try:
            find([index], self.kernel)._choose(call, scalars, params, gpu)
        except (ArgumentError, NoKernelError) as error:
            return str(error)
        return None


def find_any(library: Dispatcher, name: str, traced: Any = None) -> UserKernel | functions.FunctionCall:
    """What `library[name]` gives."""
    try:
        return find(library.indexes, name, traced)
    except (NoKernelError, ArtifactError) as error:
        # Under `trace` there may be no folder.
        if found := functions.find(library.indexes if isinstance(error, NoKernelError) else [], name, traced):
            return found
        raise


def find(indexes: Sequence[Index], name: str, traced: Any = None) -> UserKernel:
    """`traced` gives, for the params that `select` was given, what stands for the kernel while torch traces."""
    found: dict[tuple[str, str], list[Built]] = {}
    for index in indexes:
        for entry in index.kernels:
            if type(entry.variant) is UserVariant:
                for own in entry.entries:
                    found.setdefault((index.package, own), []).append(Built(index, entry, entry.variant))
    matches = [key for key in found if name in (key[1], ":".join(key))]
    if len(matches) == 1:
        return UserKernel(name, found[matches[0]], traced)
    names = ", ".join(":".join(key) for key in matches or found) or "none"
    if matches:
        raise ArgumentError(f"several packages have a kernel named {name!r}. Name one: {names}")
    missing = f"no kernel is named {name!r}. The entries with an `entry:` of their own are: {names}"
    fused = {own: None for _, entry, _ in functions.built(indexes) for own in entry.entries}
    missing += f". Those with a `function:` are: {', '.join(fused)}" * bool(fused)
    raise NoKernelError("\n".join([missing, *(index.needs_upgrade for index in indexes if index.unknown)]))


class UserKernel:
    """What `library[name]` gives for an entry with an `entry:`.

    Call it with the host function's arguments, by position or by name, without the stream and the count of resident
    clusters. `stream=` is as in `gemm`. It returns nothing. The variant is the one whose signature fits; if several do,
    add the params that differ as keywords.
    """

    def __init__(self, name: str, variants: Sequence[Built], traced: Any = None, selected: tuple = ()) -> None:
        self._name, self._variants, self._traced, self._selected = name, variants, traced, selected
        self._selections: dict[str, UserKernel] = {}
        self._parameters = Parameters(name, [it.entry.signature for it in variants if it.entry.signature])
        self._param_names = {param for it in variants for param in it.variant.params} - set(self._parameters.names)
        self._prepared: tuple[guards.PreparedCall, ...] = ()

    def select(self, **params: Any) -> UserKernel:
        """The kernel with only the variants that have these `params`, for one that has the name of an argument."""
        selected = (*self._selected, *params.items())
        if is_dynamo_tracing():
            return self._traced(selected)
        if (key := repr(params)) not in self._selections:
            self._selections[key] = UserKernel(self._name, self._having(params), self._traced, selected)
        return self._selections[key]

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        if is_dynamo_tracing():
            return self._traced(self._selected)(*arguments, **keywords)
        values, others = self._flatten(arguments, keywords)
        if not self._launch(values, others):
            self._traced(self._selected)(*arguments, **keywords, **others)

    def _launch(self, values: tuple, others: dict[str, Any]) -> bool:
        """False for tensors that have no memory."""
        for prepared in self._prepared:
            if prepared(values, others):
                return True
        if any(map(has_no_memory, values)):
            return False
        call, launcher = self._check(values, others)
        prepared = guards.prepare(call, launcher, self._parameters.leaves, list(others))
        launched = prepared(values, others)
        assert launched
        self._prepared = guards.with_newest(prepared, self._prepared)
        return True

    def bind(self, *arguments: Any, **keywords: Any) -> Callable[[], None]:
        """Check a call with these `arguments` and `keywords` once. The function returned repeats its launch."""
        if is_dynamo_tracing() or any(map(has_no_memory, self._named(arguments, keywords).values())):
            return self._traced(self._selected).bind(*arguments, **keywords)
        call, launcher = self._check(*self._flatten(arguments, keywords))
        return launcher.bind(call, None)

    def _named(self, arguments: tuple, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self._parameters.leaves, self._flatten(arguments, dict(keywords))[0], strict=True))

    def _may_write(self, leaf: str) -> bool:
        return any(not it.variant.writes or it.variant.lists_as_written(leaf) for it in self._variants)

    def _record(self, arguments: tuple, keywords: dict[str, Any], describe: Describe) -> None:
        """Checks a call on tensors that have no memory, for any GPU, and lists it."""
        values, params = self._flatten(arguments, keywords)
        problem = *self._describe(values, {"stream": 0}, describe), params
        variant, sizes = self._choose(*problem, None)[0].variant, dict.fromkeys("lmnk", 0)
        tracing.append(
            RecordedKernelCall(
                op="user", **sizes, config=Config(), _problem=problem, kernel=self._name, variant=variant
            )
        )

    def _flatten(self, arguments: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """A value for each leaf of the parameters; and the params and the stream."""
        others = {}
        if keywords:
            others = {name: as_param(keywords.pop(name)) for name in self._param_names.intersection(keywords)}
            if "stream" in keywords:
                others["stream"] = keywords.pop("stream")
        return self._parameters.flatten(arguments, keywords), others

    def _describe(self, values: tuple, others: dict[str, Any], describe: Describe) -> tuple[Call, dict[str, Any]]:
        """The call, and all its numbers."""
        named = dict(zip(self._parameters.leaves, values, strict=True))
        scalars = {name: number for name, value in named.items() if (number := arrays.number(value)) is not None}
        found = [name for name, value in named.items() if value is not None and name not in scalars]
        numbers = [name for name in scalars if name not in self._parameters.selecting]
        written = [name for name in found if all(it.variant.lists_as_written(name) for it in self._variants)]
        return Call({**named, **others}, found, numbers, written, describe), scalars

    def _check(self, values: tuple, others: dict[str, Any]) -> tuple[Call, Launcher]:
        """Every extent and integer is a size, so one check serves all calls that pass it in the same way."""
        call, scalars = self._describe(values, others, arrays.describe)
        for name, array in call.arrays.items():
            call.generalise(name, range(len(array.shape)), self._parameters.alignments[name])
        scalars.update({name: call.symbol(name) for name, number in call.numbers.items() if type(number) is int})

        device, params = driver.device(call.device), {name: it for name, it in others.items() if name != "stream"}
        built, checked = self._choose(call, scalars, params, device.capability)
        loaded, binding = kernel.loaded(built.folder, built.entry, device), checked.binding
        # An address or a float counts as a size too if a grid or a guard depends on it. An empty array may be null.
        deciding = loaded.artifact.plan.deciding_inputs
        floats = [name for name, number in call.numbers.items() if type(number) is float]
        binding.varying = [name for name in floats if name not in deciding]
        binding.fixed.update({name: call.symbol(name) for name in floats if name in deciding})
        for key, (name, _, _) in list(binding.addresses.items()):
            if key in deciding or 0 in call.arrays[name].shape:
                del binding.addresses[key]
                binding.fixed[key] = call.symbol(name)
        launcher = Launcher(call)
        connected = launcher.connect(loaded, lambda: binding)
        launcher.select = lambda: connected
        return call, launcher

    def _having(self, params: Mapping[str, Any]) -> list[Built]:
        wanted = {name: as_param(value) for name, value in params.items()}.items()
        if found := [it for it in self._variants if all(item in it.variant.params.items() for item in wanted)]:
            return found
        raise NoKernelError(
            f"{self._name} has no variant with {_spell(params)}. It has:\n"
            + _listed([_spell(it.variant.params) for it in self._variants])
        )

    def _choose(
        self, call: Call, scalars: Mapping[str, Any], params: Mapping[str, Any], gpu: tuple[int, int] | None
    ) -> tuple[Built, Checked]:
        """Without a compute capability, a variant of any architecture will do."""
        variants = self._having(params)
        runnable = [it for it in variants if not gpu or architectures.runs_on(it.variant.arch, gpu)]
        if gpu and not runnable:
            archs, own = ", ".join(sorted({it.variant.arch for it in variants})), architectures.name(gpu)
            raise NoKernelError(f"{self._name} is built for {archs}, and the GPU is {own}. Add its arch to the entry.")
        fits: dict[str, tuple[Built, Checked]] = {}
        reasons = {}
        for built in sorted(runnable, key=lambda it: architectures.precedence(it.variant.arch)):
            assert built.entry.signature
            try:
                checked = Checked(self._name, built.entry.signature, call, scalars)
                fits.setdefault(built.variant.params_json, (built, checked))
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
        return next(iter(fits.values()))


def has_no_memory(value: Any) -> bool:
    return arrays.is_torch(value) and (torch_private.is_fake(value) or tracing.diverts(value))


def _spell(params: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in params.items()) or "no params"


def _listed(lines: list[str]) -> str:
    lines = list(dict.fromkeys(lines))
    more = [f"and {len(lines) - _MOST_LISTED} more"] * (len(lines) > _MOST_LISTED)
    return "\n".join(f"  {line}" for line in [*lines[:_MOST_LISTED], *more])

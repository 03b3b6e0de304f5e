"""The private functions and classes of torch that the runtime uses, each with a public fallback where there is one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any


def imported_torch() -> Any:
    """For a caller that has one of its tensors. Dynamo must not meet `sys.modules`: see `frameworks`."""
    import torch

    return torch


def _find(path: str, fallback: Any = None) -> Any:
    try:
        return reduce(getattr, path.split("."), imported_torch())
    except AttributeError:
        return fallback


def current_stream() -> Callable[[int], int]:
    """From a device's number to a handle. Making a `Stream` object costs as much as the launch."""
    cuda = imported_torch().cuda
    return _find("_C._cuda_getCurrentRawStream", lambda device: cuda.current_stream(device).cuda_stream)


def empty_strided(dtype: Any, ordinal: int) -> Callable[[tuple, tuple], Any]:
    """From a shape and strides. Inductor's way skips the dispatcher, but serves only the current device."""
    torch = imported_torch()
    public = partial(torch.empty_strided, dtype=dtype, device=torch.device("cuda", ordinal))
    direct, current = _find("_C._dynamo.guards._empty_strided_cuda"), _find("_C._cuda_getDevice")
    if not (direct and current and torch.cuda.is_initialized()):
        return public
    return lambda shape, strides: direct(shape, strides, dtype) if current() == ordinal else public(shape, strides)


def increment_version() -> Callable[[Sequence[Any]], None]:
    """It tells autograd that these tensors were written."""
    return _find("_C._increment_version", imported_torch().autograd.graph.increment_version)


def forward_ad() -> Any:
    """While its `_current_level` is negative, no tensor has a tangent."""
    module = imported_torch().autograd.forward_ad
    return module if hasattr(module, "_current_level") else SimpleNamespace(_current_level=0)


def transforms_are_active() -> Callable[[], bool]:
    """Those of `torch.func`. Without it, a call refuses their tensors, which have no memory."""
    return _find("_C._are_functorch_transforms_active", lambda: False)


def dispatch_modes() -> Callable[[], int]:
    """How many are active, such as that of `make_fx`. Without it, every call is made for one to see."""
    return _find("_C._len_torch_dispatch_stack", lambda: 1)


def jit_tracer() -> Callable[[], Any]:
    """It is true under `torch.jit.trace`. Dynamo cannot follow it."""
    return _find("_C._get_tracing_state", imported_torch().jit.is_tracing)


def is_exporting() -> bool:
    """In torch 2.11, the public function is also true under `torch.compile`."""
    compiler = imported_torch().compiler
    flag = getattr(compiler, "_is_exporting_flag", None)
    return compiler.is_exporting() if flag is None else flag


def is_unhooked(module: Any) -> bool:
    """Whether calling a module is the same as calling its class's `forward`, but for the global hooks."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_global_hooks(home: Any) -> bool:
    """`home` is the module that defines `torch.nn.Module`."""
    return bool(
        home._global_forward_hooks
        or home._global_forward_pre_hooks
        or home._global_backward_hooks
        or home._global_backward_pre_hooks
    )


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the microseconds that it spends on `torch.func`. Not for dynamo."""
    return getattr(super(imported_torch().autograd.Function, function), "apply", function.apply)


def wrap_dispatch(operator: Any, wrap: Callable[[Any], Any]) -> None:
    """Python's calls of an operator go to `wrap(dispatch)`, if torch allows. That changes the operator's hash."""
    if callable(vars(operator).get("_op")):
        operator._op = wrap(operator._op)


def fake_classes() -> tuple[type, ...]:
    """Of what stands for a tensor while torch traces a program."""
    paths = "_subclasses.FakeTensor", "_subclasses.functional_tensor.FunctionalTensor"
    return tuple(filter(None, map(_find, paths)))


def is_fake(tensor: Any) -> bool:
    return isinstance(tensor, fake_classes()) or type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def tensor_guard(tensors: Sequence[Any], shapes: list[list], strides: list[list]) -> Callable[..., bool] | None:
    """The test with which `torch.compile` recognises its inputs; without it, the caller compares their attributes.

    It takes a tenth of that time, keeps no tensor, and passes any size that is `None`. It also refuses a tensor that is
    passed twice, and another autocast or inference mode.
    """
    try:
        guards = _find("_C._dynamo.guards.TensorGuards")
        check = guards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check
    except TypeError:
        return None
    return check if check(*tensors) else None


def constant_for_dynamo(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that its import of dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def traced_as(other: Callable[..., Any]) -> Callable[[Any], Any]:
    """Dynamo follows `other` in place of the decorated function. `substitute_in_graph` would need torch imported."""

    def decorate(function: Any) -> Any:
        function._torchdynamo_inline = other
        return function

    return decorate

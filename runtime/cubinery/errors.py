"""Everything that cubinery raises on purpose."""


class Error(Exception):
    """The base of all of cubinery's errors. Nothing falls back to a compiler or to another library."""


class ArgumentError(Error, ValueError):
    """A type, shape, stride, alignment, device or option breaks a rule. Nothing was launched. It is a `ValueError`."""


class NoKernelError(Error):
    """No kernel serves a valid call. The message has the nearest, why each does not fit, and the entry to add."""


class ArtifactError(Error):
    """An artifact folder is missing, damaged or of a newer format."""


class DriverError(Error):
    """The CUDA driver is absent, or refused a call."""


def gradient_refusal(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} requires a gradient, which this call would drop. Call it under torch.no_grad(), detach the tensor, "
        "or use the modules of cubinery.torch, which have gradients."
    )

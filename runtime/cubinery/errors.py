"""Everything that cubinery raises on purpose."""


class Error(Exception):
    """The base of all of cubinery's errors."""


class ArgumentError(Error, ValueError):
    """A call's arguments break a rule. Nothing was launched."""


class NoKernelError(Error):
    """The call is valid, but no artifact serves it."""


class ArtifactError(Error):
    """An artifact folder is missing, damaged or of a newer format."""


class DriverError(Error):
    """The CUDA driver is absent, or refused a call."""


def gradient_refusal(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} requires a gradient, which this call would drop. Call it under torch.no_grad(), detach the tensor, "
        "or use the modules of cubinery.torch, which have gradients."
    )

"""The gates in torch, for where no kernel applies them."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cubinery.errors import ArgumentError

_aten = torch.ops.aten

#: For each gate of the modules: the function of g, and from an incoming gradient and g, the gradient of g.
GATES = {
    "swiglu": (F.silu, _aten.silu_backward),
    "geglu": (partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")),
    "reglu": (F.relu, lambda grad, g: grad * (g > 0)),
    "glu": (torch.sigmoid, lambda grad, g: _aten.sigmoid_backward(grad, g.sigmoid())),
}
#: Experts can also have gpt-oss's.
EXPERT_GATES = (*GATES, "swiglu_oai")


def expect_gate(activation: str, known: Any = GATES) -> None:
    if activation not in known:
        raise ArgumentError(f"activation is {activation!r}; it must be one of {', '.join(known)}")


class Gate(NamedTuple):
    """As `gemm_gated` takes it."""

    activation: str
    gate_layout: str = "concat"
    limit: float | None = None

    @property
    def options(self) -> dict[str, Any]:
        options = {"activation": self.activation, "gate_layout": self.gate_layout}
        return options if self.limit is None else {**options, "limit": self.limit}

    @property
    def keys(self) -> tuple:
        """Of a variant with this gate."""
        return ("activation", self.activation), ("gate_layout", self.gate_layout)

    @property
    def terms(self) -> tuple:
        return () if self.limit is None else ("limit",)

    def in_torch(self, preact: Tensor) -> Tensor:
        g, u = preact.chunk(2, -1) if self.gate_layout == "concat" else (preact[..., ::2], preact[..., 1::2])
        if self.limit is not None:
            g, u = g.clamp(max=self.limit), u.clamp(-self.limit, self.limit)
        if self.activation == "swiglu_oai":
            return g * torch.sigmoid(1.702 * g) * (u + 1)
        return GATES[self.activation][0](g) * u

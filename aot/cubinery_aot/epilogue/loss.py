"""The epilogues of `cubinery.torch.linear_cross_entropy`.

The label's logit is kept apart from the others, so that one minus its probability is never a difference.
"""

from __future__ import annotations

from typing import Any

from cubinery_aot.epilogue import Column, ColVector, Matrix, Scalar, epilogue, math

_LOG2_E = math.log2(math.e)
_LABEL = {"label": ColVector("int32"), "column": Column()}


@epilogue(**_LABEL)
def statistics(x: Any, label: Any, column: Any) -> dict[str, Any]:
    return {
        "picked": math.row_sum(math.where(column == label, x, 0.0)),
        "others": math.row_logsumexp(math.where(column == label, -math.inf, x)),
    }


@epilogue(**_LABEL, cap=Scalar())
def capped_statistics(x: Any, label: Any, column: Any, cap: Any) -> dict[str, Any]:
    return statistics(cap * math.tanh(x / cap), label, column)


@epilogue(**_LABEL, shift=ColVector("fp32"))
def exponentials(x: Any, label: Any, column: Any, shift: Any, slope: Any = 1.0) -> dict[str, Any]:
    """The softmax before it is normalised. `largest` tells whether the shift kept it in range."""
    power = math.where(column == label, 0.0, math.exp2(x * _LOG2_E - shift * _LOG2_E))
    return {
        "out": power * slope,
        "picked": math.row_sum(math.where(column == label, x, 0.0)),
        "others": math.row_sum(power),
        "largest": math.row_max(x),
    }


@epilogue(**_LABEL, shift=ColVector("fp32"), cap=Scalar())
def capped_exponentials(x: Any, label: Any, column: Any, shift: Any, cap: Any) -> dict[str, Any]:
    bent = math.tanh(x / cap)
    return exponentials(cap * bent, label, column, shift, 1 - bent * bent)


@epilogue(scale=ColVector("fp32"), label_scale=ColVector("fp32"), label_weight=Matrix())
def input_gradient(x: Any, scale: Any, label_scale: Any, label_weight: Any) -> Any:
    return x * scale + label_scale * label_weight

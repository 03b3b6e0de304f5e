"""An epilogue of your own. kernels.yaml names it, and run.py calls it."""

from typing import Any

from cubinery_aot.epilogue import RowVector, Scalar, epilogue, math


@epilogue(bias=RowVector("bf16"), cap=Scalar("fp32"))
def soft_cap(x: Any, bias: Any, cap: Any) -> Any:
    return cap * math.tanh((x + bias) / cap)

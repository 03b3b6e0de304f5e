"""Write a GEMM's epilogue as one Python function. This module is public.

    @epilogue(bias=RowVector("bf16"), cap=Scalar("fp32"))
    def soft_cap(x, bias, cap):
        return cap * math.tanh((x + bias) / cap)

Importing it needs neither the DSL nor torch.
"""

from cubinery_aot.epilogue import math
from cubinery_aot.epilogue.definition import Column, ColVector, Epilogue, Matrix, Row, RowVector, Scalar, epilogue
from cubinery_aot.epilogue.values import EpilogueError

__all__ = [
    "ColVector",
    "Column",
    "Epilogue",
    "EpilogueError",
    "Matrix",
    "Row",
    "RowVector",
    "Scalar",
    "epilogue",
    "math",
]

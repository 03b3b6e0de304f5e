"""DeepGEMM's helpers, in the modules from which its users import them."""

from cubinery.compat.deep_gemm.utils import layout, math
from cubinery.compat.deep_gemm.utils.layout import *  # noqa: F403
from cubinery.compat.deep_gemm.utils.math import *  # noqa: F403

__all__ = [*layout.__all__, *math.__all__]

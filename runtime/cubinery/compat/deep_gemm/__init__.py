"""DeepGEMM's GEMM calls for Hopper, with its signatures and no compiler.

To serve code that imports it, also in the processes that an engine spawns, put a `deep_gemm.py` on `PYTHONPATH`:

    import sys, cubinery.compat.deep_gemm
    sys.modules["deep_gemm"] = cubinery.compat.deep_gemm

An FP8 operand is the pair `(values, scales)`. Each call writes `d`, and autograd does not see it. The scales' shapes
tell the recipe, and any strides will do. `compiled_dims` and `disable_ue8m0_cast` are accepted and change nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from cubinery._device import driver
from cubinery.compat.deep_gemm import utils
from cubinery.compat.deep_gemm.utils import *  # noqa: F403
from cubinery.config import Config
from cubinery.errors import ArgumentError
from cubinery.library import DEFAULT

Operand = Any
_RECIPES = (None, (1, 128, 128), (1, 1, 128), (1, 128), (128, 128))
#: What every call gets. DeepGEMM's kernels never split K, and the engines' deterministic modes count on that.
_options: dict[str, Any] = {"batch_invariant": True}
_settings: dict[str, Any] = {"tc_util": 100, "pdl": True, "compile_mode": 0}


def _all_sms() -> int:
    return driver.device(torch.cuda.current_device()).multiprocessors


def get_num_sms() -> int:
    """How many multiprocessors the calls may use."""
    return _options["config"].max_sms if "config" in _options else _all_sms()


def set_num_sms(num_sms: int) -> None:
    """Later calls leave the other multiprocessors free, as for communication. 0 means all."""
    if type(num_sms) is not int or not 0 <= num_sms <= _all_sms():
        raise ArgumentError(f"num_sms is {num_sms!r}; it must be from 0 to {_all_sms()}")
    _options.pop("config", None)
    if num_sms not in (0, _all_sms()):
        _options["config"] = Config(max_sms=num_sms)


def get_deterministic_algorithms() -> bool:
    """Whether calls are batch-invariant."""
    return _options["batch_invariant"]


def use_deterministic_algorithms(enabled: bool) -> None:
    """On at first: a row's bits do not depend on the other rows. Off, a call with few rows may split K."""
    _options["batch_invariant"] = bool(enabled)


def _setting(name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    def read() -> Any:
        """What was last set."""
        return _settings[name]

    def write(value: Any) -> None:
        """It changes nothing."""
        _settings[name] = value

    return read, write


# In mode 1 a call only compiles, so here it does nothing. SGLang's warm-up makes one for every number of tokens.
get_compile_mode, set_compile_mode = _setting("compile_mode")
set_compile_mode.__doc__ = "In a mode other than 0, calls do nothing, as there is nothing to compile."
# These change nothing: our launches always use programmatic dependent launch, and nothing is compiled.
get_tc_util, set_tc_util = _setting("tc_util")
get_pdl, set_pdl = _setting("pdl")
set_ignore_compile_dims = _setting("ignore_compile_dims")[1]
set_block_size_multiple_of = _setting("block_size_multiple_of")[1]


def _transposed(operand: Operand) -> Operand:
    return tuple(it.mT for it in operand) if isinstance(operand, (tuple, list)) else operand.mT


def _along_k(values: Tensor) -> Tensor:
    return values if values.stride(-1) == 1 else values.contiguous()


def _scaled(a: Operand, b: Operand, *recipes: Any) -> dict[str, Tensor]:
    """The operands of an FP8 call. Hopper multiplies only those that are contiguous in k, so others are copied."""
    for name, operand in (("a", a), ("b", b)):
        if not isinstance(operand, (tuple, list)) or len(operand) != 2:
            raise ArgumentError(f"{name} is of type {type(operand).__name__}; it must be the pair (values, scales)")
    for recipe in recipes:
        if (recipe and tuple(recipe)) not in _RECIPES:
            raise ArgumentError(f"the recipe is {recipe!r}; Hopper's are (1, 128, 128) and (1, 1, 128)")
    return {"a": _along_k(a[0]), "b": _along_k(b[0]), "a_scale": a[1], "b_scale": b[1]}


def _multiply(d: Tensor, c: Tensor | None, a: Tensor, b: Tensor, **options: Any) -> None:
    if _settings["compile_mode"]:
        return
    if torch.is_grad_enabled():
        with torch.no_grad():
            _multiply(d, c, a, b, **options)
        return
    if c is not None and d.dtype == torch.float32:
        # As in DeepGEMM, a sum is made in place.
        if c is not d and not c.is_set_to(d):
            d.copy_(c)
        options["add_to_output"] = True
    elif c is not None:
        options["c"] = c
    DEFAULT.gemm(a, b, out=d, **options, **_options)


def _contiguous_groups(layout: Tensor, is_prefix_sum: bool) -> dict[str, Tensor]:
    if not is_prefix_sum:
        return {"m_indices": layout}
    starts = utils.align(layout, utils.get_mk_alignment_for_contiguous_layout())
    return {"cu_seqlens_m": torch.nn.functional.pad(starts, (1, 0))}


def _each_depth(ks: Sequence[int] | None, d: Tensor, is_prefix_sum: bool) -> list[tuple[int, int]]:
    """Each group's range along k."""
    if is_prefix_sum or ks is None or d.dim() != 3 or len(ks) != len(d) or any(k < 0 or k % 128 for k in ks):
        raise ArgumentError(
            f"ks is {ks!r} and d has the shape {tuple(d.shape)}; on Hopper ks lists a multiple of 128 for each of "
            "d's matrices, without use_psum_layout"
        )
    return [(sum(ks[:group]), sum(ks[: group + 1])) for group in range(len(ks))]


def _with_layout(function: Callable[..., None], layout: str) -> Callable[..., None]:
    """An `nt` function's twin, whose A is `(k, m)` for a first letter t, and whose B is `(k, n)` for a second n."""

    def twin(a: Operand, b: Operand, *arguments: Any, **options: Any) -> None:
        function(
            _transposed(a) if layout[0] == "t" else a, _transposed(b) if layout[1] == "n" else b, *arguments, **options
        )

    twin.__name__ = twin.__qualname__ = function.__name__.replace("_nt", f"_{layout}")
    twin.__wrapped__, twin.__doc__ = function, f"`{function.__name__}` for the layout {layout}."  # type: ignore[attr-defined]
    return twin


# fmt: off
def fp8_gemm_nt(
    a: Operand, b: Operand, d: Tensor, c: Tensor | None = None, recipe: Any = None, recipe_a: Any = None,
    recipe_b: Any = None, compiled_dims: str = "nk", disable_ue8m0_cast: bool = False,
) -> None:
    """`d = c + a @ b.T`, of `(m, k)` and `(n, k)`."""
    _multiply(d, c, **_scaled(a, b, recipe, recipe_a, recipe_b))


def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    """`d = c + a @ b.T`. An A that is contiguous in m is copied, unless B is contiguous in n."""
    _multiply(d, c, _along_k(a) if b.stride(-1) == 1 else a, b)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Operand, b: Operand, d: Tensor, m_indices: Tensor | None = None, recipe: Any = None, recipe_a: Any = None,
    recipe_b: Any = None, compiled_dims: str = "nk", disable_ue8m0_cast: bool = False, use_psum_layout: bool = False,
    ensure_zero_padding: bool = True, expected_m_for_psum_layout: int | None = None, *,
    grouped_layout: Tensor | None = None,
) -> None:
    """`m_indices`, or in later releases `grouped_layout`, has each row's group, or with `use_psum_layout` each group's
    end. Groups start at multiples of 128 rows."""
    groups = _contiguous_groups(_either(m_indices, grouped_layout), use_psum_layout)
    _multiply(d, None, **_scaled(a, b, recipe, recipe_a, recipe_b), **groups)


def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor, b: Tensor, d: Tensor, m_indices: Tensor | None = None, compiled_dims: str = "nk",
    use_psum_layout: bool = False, ensure_zero_padding: bool = True, expected_m_for_psum_layout: int | None = None, *,
    grouped_layout: Tensor | None = None,
) -> None:
    """As `m_grouped_fp8_gemm_nt_contiguous`."""
    _multiply(d, None, a, b, **_contiguous_groups(_either(m_indices, grouped_layout), use_psum_layout))


def m_grouped_fp8_gemm_nt_masked(
    a: Operand, b: Operand, d: Tensor, masked_m: Tensor, expected_m: int, recipe: Any = None, recipe_a: Any = None,
    recipe_b: Any = None, compiled_dims: str = "nk", disable_ue8m0_cast: bool = False,
) -> None:
    """Of each `(m, k)` matrix of `a`, only the first `masked_m` rows."""
    _multiply(d, None, **_scaled(a, b, recipe, recipe_a, recipe_b), masked_m=masked_m, expected_m=expected_m)


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    """As `m_grouped_fp8_gemm_nt_masked`."""
    _multiply(d, None, a, b, masked_m=masked_m, expected_m=expected_m)


def k_grouped_fp8_gemm_nt_contiguous(
    a: Operand, b: Operand, d: Tensor, ks: Sequence[int] | None = None, ks_tensor: Tensor | None = None,
    c: Tensor | None = None, recipe: Any = (1, 1, 128), compiled_dims: str = "mn", use_psum_layout: bool = False, *,
    ks_cpu: Sequence[int] | None = None, grouped_layout: Tensor | None = None,
) -> None:
    """The values are flat: each group's `(m, ks[i])` matrix, one after another. The scales are `(m, sum(ks) / 128)`.

    Each group is a launch of its own. Later releases call `ks` `ks_cpu`, and `ks_tensor` `grouped_layout`.
    """
    spans, operands = _each_depth(ks or ks_cpu, d, use_psum_layout), _scaled(a, b, recipe)
    depth = sum(end - start for start, end in spans)
    for group, (start, end) in enumerate(spans):
        parts = {}
        for name, rows in zip("ab", d.shape[1:], strict=True):
            if (size := operands[name].numel()) != rows * depth:
                raise ArgumentError(f"{name} has {size} values; with d and ks it must have {rows * depth}")
            parts[name] = operands[name].view(-1)[rows * start : rows * end].view(rows, end - start)
            parts[f"{name}_scale"] = operands[f"{name}_scale"][:, start // 128 : end // 128]
        _multiply(d[group], None if c is None else c[group], **parts)


def k_grouped_fp8_gemm_tn_contiguous(
    a: Operand, b: Operand, d: Tensor, ks: Sequence[int] | None = None, ks_tensor: Tensor | None = None,
    c: Tensor | None = None, recipe: Any = (1, 1, 128), compiled_dims: str = "mn", use_psum_layout: bool = False, *,
    ks_cpu: Sequence[int] | None = None, grouped_layout: Tensor | None = None,
) -> None:
    """Of `(sum(ks), m)` and `(sum(ks), n)`, which are copied. Each group is a launch of its own."""
    spans, operands = _each_depth(ks or ks_cpu, d, use_psum_layout), _scaled(_transposed(a), _transposed(b), recipe)
    for group, (start, end) in enumerate(spans):
        units = {name: 128 if name.endswith("scale") else 1 for name in operands}
        parts = {name: operands[name][:, start // unit : end // unit] for name, unit in units.items()}
        _multiply(d[group], None if c is None else c[group], **parts)


def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor, b: Tensor, d: Tensor, ks: Sequence[int] | None = None, ks_tensor: Tensor | None = None,
    c: Tensor | None = None, compiled_dims: str = "mn", use_psum_layout: bool = False, *,
    ks_cpu: Sequence[int] | None = None, grouped_layout: Tensor | None = None,
) -> None:
    """Of `(sum(ks), m)` and `(sum(ks), n)`. Each group is a launch of its own."""
    for group, (start, end) in enumerate(_each_depth(ks or ks_cpu, d, use_psum_layout)):
        _multiply(d[group], None if c is None else c[group], a[start:end].T, b[start:end].T)
# fmt: on


def _either(m_indices: Tensor | None, grouped_layout: Tensor | None) -> Tensor:
    layout = grouped_layout if m_indices is None else m_indices
    if layout is None:
        raise TypeError("a contiguous grouped GEMM is missing the argument 'm_indices'")
    return layout


fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt = (_with_layout(fp8_gemm_nt, it) for it in ("nn", "tn", "tt"))
bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = (_with_layout(bf16_gemm_nt, it) for it in ("nn", "tn", "tt"))
m_grouped_fp8_gemm_nn_contiguous = _with_layout(m_grouped_fp8_gemm_nt_contiguous, "nn")
m_grouped_bf16_gemm_nn_contiguous = _with_layout(m_grouped_bf16_gemm_nt_contiguous, "nn")

# Other releases' names. FP4 operands are for Blackwell, in DeepGEMM too.
fp8_fp4_gemm_nt, fp8_fp4_gemm_nn, fp8_fp4_gemm_tn, fp8_fp4_gemm_tt = fp8_gemm_nt, fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked

__all__ = [*utils.__all__, *(name for name in dir() if "gemm_" in name or name.startswith(("get_", "set_", "use_")))]
__all__ = sorted(set(__all__))

#: They exist, as some libraries look for them before they use any GEMM.
_LACKING = (
    *("fp8_mqa_logits", "fp8_paged_mqa_logits", "fp8_fp4_mqa_logits", "fp8_fp4_paged_mqa_logits"),
    *("get_paged_mqa_logits_metadata", "fp8_gemm_nt_skip_head_mid", "einsum", "fp8_einsum", "tf32_hc_prenorm_gemm"),
    *("fp8_fp4_mega_moe", "bf16_mega_moe", "get_symm_buffer_for_mega_moe", "transform_weights_for_mega_moe"),
    *("cublaslt_gemm_nt", "cublaslt_gemm_nn", "cublaslt_gemm_tn", "cublaslt_gemm_tt"),
    *("get_mn_major_tma_aligned_packed_ue8m0_tensor", "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor"),
)


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name not in _LACKING:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def lacking(*arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(f"cubinery.compat.deep_gemm has no {name}: it has only DeepGEMM's Hopper GEMMs")

    return lacking

"""The pass that stands before each of DeepGEMM's GEMMs in a serving engine, as one Triton kernel."""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl

_ROWS = 16


@triton.jit
def _quantize(x, picks, out, scales, rows, k, ROWS: tl.constexpr, GATED: tl.constexpr):
    row, block = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(0)
    col = block * 128 + tl.arange(0, 128)[None, :]
    pick = tl.load(picks + row, mask=row < rows, other=-1)
    real = (pick >= 0)[:, None]
    if GATED:
        source = x + row[:, None].to(tl.int64) * (2 * k) + col
        gate = tl.load(source, mask=real, other=0).to(tl.float32)
        value = gate * tl.sigmoid(gate) * tl.load(source + k, mask=real, other=0).to(tl.float32)
    else:
        value = tl.load(x + pick[:, None].to(tl.int64) * k + col, mask=real, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(value), 1), 1e-10) / 448
    tl.store(out + row[:, None].to(tl.int64) * k + col, (value * (1 / scale)[:, None]).to(tl.float8e4nv), mask=real)
    tl.store(scales + block * rows + row, scale, mask=pick >= 0)


def quantize(x: torch.Tensor, picks: torch.Tensor, gated: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows that `picks` names, or with `gated` the SwiGLU of every row. Where a pick is -1, nothing is written."""
    rows, k = len(picks), x.shape[1] // (1 + gated)
    out, scales = x.new_empty(rows, k, dtype=torch.float8_e4m3fn), x.new_empty(k // 128, rows, dtype=torch.float32)
    _quantize[k // 128, triton.cdiv(rows, _ROWS)](x, picks, out, scales, rows, k, _ROWS, gated)
    return out, scales.T

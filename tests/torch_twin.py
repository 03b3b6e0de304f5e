"""A stand-in library in CPU torch, written apart from the reference in `verify`, and faults to plant in it."""

import itertools
import os
import time
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from cubinery.torch import PackedWeight
from cubinery_aot.verify import reference
from cubinery_aot.verify.session import Session

CPU = torch.device("cpu")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "e2m1": torch.uint8}
DTYPES |= {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "relu_sq": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "gelu_tanh_approx": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_erf": lambda x: x * torch.special.ndtr(x),
    "quick_gelu": lambda x: x / (1 + (-1.702 * x).exp()),
    "tanh": torch.tanh,
}
GATES = {"swiglu": "silu", "swiglu_oai": "quick_gelu", "reglu": "relu", "geglu": "gelu_tanh_approx"}


def numbers(tensor):
    if tensor.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        return tensor.float()
    codes = torch.stack((tensor.view(torch.uint8) % 16, tensor.view(torch.uint8) // 16), -1).flatten(-2)
    return torch.cat((E2M1, -E2M1))[codes.long()]


@dataclass
class Twin:
    fault: str = ""
    indexes: tuple = ()

    def only(self, name):
        """An artifact's name is the fault that it has."""
        return Twin(name)

    def explain(self, op, *args, **options):
        return SimpleNamespace(chosen="twin")

    def bind(self, op, *args, **options):
        return lambda: getattr(self, op)(*args, **options)

    def gemm(self, a, b, *, out=None, out_dtype=None, add_to_output=False, rounding="nearest", sr_seed=0, **options):
        x = self._x(a, b, **options)
        if add_to_output and self.fault != "overwrites":
            x += out
        if rounding == "stochastic" and self.fault != "nearest":
            noise = torch.randint(1 << 16, x.shape, generator=torch.Generator().manual_seed(int(sr_seed) % 2**32))
            noise = noise * 3 - (1 << 16) if self.fault == "too much noise" else noise
            x = torch.where(x.isfinite(), (x.view(torch.int32) + noise.int() & -65536).view(torch.float32), x)
        return self._store(x, out, out_dtype or self._half(a), options)

    def gemm_act(self, a, b, *, activation=None, out=None, out_dtype=None, preact_out=None, **options):
        x = self._x(a, b, **options)
        if preact_out is not None:
            self._store(x, preact_out, None, options)
        if self.fault == "rounds first":
            x = x.bfloat16().float()
        return self._store(ACTIVATIONS[activation](x), out, out_dtype or self._half(a), options)

    def gemm_gated(self, a, b, *, activation="swiglu", gate_layout="interleaved", out=None, preact_out=None, **options):
        x = self._x(a, torch.cat([half.float() for half in b], -2) if isinstance(b, tuple) else b, **options)
        if preact_out is not None:
            self._store(x, preact_out, None, options)
        g, u = x.chunk(2, -1) if gate_layout == "concat" else (x[..., ::2], x[..., 1::2])
        g = g.sigmoid() if activation == "glu" else ACTIVATIONS[GATES[activation]](g)
        return self._store(g * (u + 1 if activation == "swiglu_oai" else u), out, self._half(a), options)

    def gemm_sq_reduce(self, a, b, *, out=None, sum_sq_out=None, out_dtype=None, rowvec_scale=None, **options):
        x = self._x(a, b, **options)
        scaled = x if rowvec_scale is None else x * self._row(rowvec_scale, x, options.get("cu_seqlens_m"))
        summed = {"sums scaled": scaled, "sums rounded": x.bfloat16().float()}.get(self.fault, x)
        sum_sq = sum((part.square().sum(-1) for part in summed.split(32, -1)), x.new_zeros(x.shape[:-1]))
        out = self._store(scaled, out, out_dtype or self._half(a), options)
        return out, self._store(sum_sq, sum_sq_out, "fp32", options)

    def gemm_amax(self, a, b, sfa, sfb, *, out=None, amax_out=None, out_dtype="fp32", sf_vec_size=None, config=None):
        size = sf_vec_size or (16 if sfa.dtype == torch.float8_e4m3fn else 32)
        acc = self._scaled(a, sfa, size) @ self._scaled(b, sfb, size).mT
        out = self._store(acc, out, out_dtype, {})
        sizes = {"signed amax": acc, "amax after rounding": numbers(out).abs()}.get(self.fault, acc.abs())
        amax = torch.cat((sizes.flatten(), torch.zeros(1))).max()[None]
        if self.fault == "amax not reset":
            amax = amax.maximum(amax_out)
        return out, self._store(amax, amax_out, "fp32", {})

    def _scaled(self, operand, scales, size):
        values = numbers(operand)
        scales = (scales if scales.dtype == torch.float8_e4m3fn else scales.view(torch.float8_e8m0fnu)).float()
        r, s = torch.arange(values.shape[-2])[:, None], torch.arange(values.shape[-1]) // size
        factors = scales[:, r // 128, s // 4, r % 32, r % 128 // 32, s % 4]
        if self.fault == "reads scale padding":
            factors = factors + 0 * scales.sum()
        return values * (factors if values.dim() == 3 else factors[0])

    def _x(self, a, b, *, alpha=1.0, beta=1.0, c=None, cu_seqlens_m=None, cu_seqlens_k=None, a_idx=None, **options):
        if self.fault == "hangs":
            time.sleep(600)
        if self.fault == "dies":
            os._exit(7)
        if self.fault == "raises" and a.shape[-1] > 40:
            raise RuntimeError("planted")
        if self.fault == "reads padding":
            a = a.as_strided((*a.shape[:-1], a.shape[-1] + 1), a.stride())
            b = F.pad(b, (0, 1))
        a, b = a.float(), (b.dequantize() if isinstance(b, PackedWeight) else b).float()
        if self.fault == "drops the last of k":
            a, b = a[..., :-1], b[..., :-1]
        if a_idx is not None:
            dim = 0 if cu_seqlens_k is None else 1
            a = a.index_select(dim, a_idx.clamp(0, a.shape[dim] - 1))
        if cu_seqlens_m is not None:
            acc = torch.zeros(len(a), b.shape[1])
            for group, rows in enumerate(self._slices(cu_seqlens_m)):
                acc[rows] = a[rows] @ b[group].T
        elif cu_seqlens_k is not None:
            acc = torch.stack([a[:, ks] @ b[:, ks].T for ks in self._slices(cu_seqlens_k)])
            if self.fault == "masks by multiplying":
                acc += 0 * b[:, : int(cu_seqlens_k[-1])].sum(1)
        else:
            acc = a @ b.mT
        if self.fault == "accumulates in fp16":
            acc = acc.half().float()

        def vector(name, absent):
            if options.get(name) is None or self.fault == f"ignores {name}":
                return absent
            return self._row(options[name], acc, cu_seqlens_m) if "row" in name else options[name].float()[..., None]

        # Another order than the baseline's, as a kernel may choose.
        x = acc * (alpha * vector("rowvec_scale", 1) * vector("colvec_scale", 1))
        x += vector("colvec_bias", 0) + vector("rowvec_bias", 0)
        return x if c is None or (isinstance(beta, int | float) and beta == 0) else x + beta * c.float()

    def _row(self, vector, x, cu_seqlens_m):
        if cu_seqlens_m is None or vector.dim() == 1:
            return vector.float()[..., None, :] if x.dim() > 1 else vector.float()
        groups = torch.bucketize(torch.arange(len(x)), cu_seqlens_m[1:-1], right=True)
        return vector.float()[groups]

    def _slices(self, offsets):
        return [slice(max(start, 0), max(end, 0)) for start, end in itertools.pairwise(offsets.tolist())]

    def _half(self, a):
        return "fp16" if a.dtype == torch.float16 else "bf16"

    def _store(self, x, out, dtype, options):
        dtype = out.dtype if out is not None else DTYPES.get(dtype, dtype)
        if self.fault == "truncates":
            x = (x.view(torch.int32) & -65536).view(torch.float32)
        if self.fault == "one bad element":
            x = x.clone()
            x.view(-1)[-1] += 0.6
        if dtype == torch.uint8:
            # Of two values equally near, the one with the even code.
            distance = (x.abs().clamp(max=6)[..., None] - E2M1).abs().double() + torch.arange(8) % 2 * 1e-12
            codes = (distance.argmin(-1) + 8 * (x < 0)).byte()
            x = codes[..., ::2] + 16 * codes[..., 1::2]
        elif dtype.itemsize == 1:
            x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        if out is None:
            return x.to(dtype)
        rows = slice(None)
        if options.get("cu_seqlens_m") is not None and self.fault != "writes the tail":
            rows = slice(int(options["cu_seqlens_m"][-1]))
        if self.fault == "skips the last row":
            rows = slice(-1)
        out[rows] = x[rows].to(dtype)
        if self.fault == "stores 16 bytes":
            out.as_strided(
                (*out.shape[:-1], -out.shape[-1] % 8), out.stride(), out.storage_offset() + out.shape[-1]
            ).zero_()
        return out


def start():
    torch.set_num_threads(1)
    reference.FULL_SIZE = 96
    return Session(Twin(), CPU, "Twin GPU", (9, 0), multiprocessors=1, quick=True)


def cannot_start():
    raise RuntimeError("no context")

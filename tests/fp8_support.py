"""Block-scaled operands, and calls of DeepGEMM's signatures with what they must give. On any device."""

import itertools

import torch

from cubinery.compat import deep_gemm
from cubinery_aot.verify.block_scales import expanded

E4M3 = torch.float8_e4m3fn


def exact_operand(*shape, rows=1, shift=0, device="cpu"):
    """Small integers, and scales of 1, 2 or 4 times `2**shift`. So sums are exact in fp32, and have one right value."""
    *batch, count, k = shape
    values = torch.zeros(*batch, count, -(-k // 16) * 16, dtype=E4M3, device=device)[..., :k]
    exponents = torch.randint(3, (*batch, -(-count // rows), -(-k // 128)), device=device)
    return values.copy_(torch.randint(-2, 3, shape, device=device).float()), (exponents + shift).float().exp2()


def numbers(operand):
    if not isinstance(operand, tuple):
        return operand.double()
    values, scales = operand
    return values.double() * expanded(expanded(scales, values.shape[-1]), values.shape[-2], -2)


def assert_near(got, want):
    """Each element is within a rounding to bf16, of itself and of a typical element."""
    assert ((got - want).abs() <= 2**-8 * (want.abs() + want.square().mean().sqrt())).all()


class DeepGemmCases:
    """Operands are made as DeepGEMM's users make them: normal values, cast by the module's own helpers."""

    def __init__(self, device, fp8=True):
        self.device, self.fp8, self.kind = device, fp8, "fp8" if fp8 else "bf16"

    def operand(self, *shape, rows=1):
        x = torch.randn(shape, dtype=torch.bfloat16, device=self.device)
        if not self.fp8 or rows == 1:
            return deep_gemm.per_token_cast_to_fp8(x, False) if self.fp8 else x
        pairs = [deep_gemm.utils.per_block_cast_to_fp8(it, False) for it in x.view(-1, *shape[-2:])]
        return tuple(torch.stack(it) if len(shape) == 3 else it[0] for it in zip(*pairs, strict=True))

    def part(self, operand, *index):
        return tuple(it[index] for it in operand) if self.fp8 else operand[index]

    def stored(self, operand, transposed):
        if not transposed:
            return operand
        return tuple(it.mT.contiguous() for it in operand) if self.fp8 else operand.mT.contiguous()

    def out(self, *shape):
        return torch.full(shape, torch.nan, dtype=torch.bfloat16, device=self.device)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def dense(self, m, n, k, layout="nt", accumulates=False):
        a, b = self.operand(m, k), self.operand(n, k, rows=1 if accumulates else 128)
        d = torch.randn(m, n, device=self.device) * 32 if accumulates else self.out(m, n)
        want = numbers(a) @ numbers(b).T + (d if accumulates else 0)
        call = getattr(deep_gemm, f"{self.kind}_gemm_{layout}")
        call(self.stored(a, layout[0] == "t"), self.stored(b, layout[1] == "n"), d, c=d if accumulates else None)
        assert_near(d, want)

    def contiguous(self, sizes, n, k, order=None, layout="nt", use_psum_layout=False):
        """The rows that pad a group are computed too, and a last run of -1 is not."""
        order, padded = order or range(len(sizes)), [deep_gemm.align(it, 128) for it in sizes]
        starts = [0, *itertools.accumulate(padded)]
        a, b, d = (
            self.operand(starts[-1] + 100, k),
            self.operand(len(sizes), n, k, rows=128),
            self.out(starts[-1] + 100, n),
        )
        groups = [start + size for start, size in zip(starts, sizes, strict=False)]
        if not use_psum_layout:
            runs = ([group] * size + [-1] * (-size % 128) for group, size in zip(order, sizes, strict=True))
            groups = [*itertools.chain(*runs), *[-1] * 100]
        call = getattr(deep_gemm, f"m_grouped_{self.kind}_gemm_{layout}_contiguous")
        call(a, self.stored(b, layout[1] == "n"), d, self.integers(groups), use_psum_layout=use_psum_layout)
        for group, rows in zip(order, itertools.starmap(slice, itertools.pairwise(starts)), strict=True):
            assert_near(d[rows], numbers(self.part(a, rows)) @ numbers(self.part(b, group)).T)
        assert d[starts[-1] :].isnan().all()

    def masked(self, sizes, most, n, k):
        a, b, d = (
            self.operand(len(sizes), most, k),
            self.operand(len(sizes), n, k, rows=128),
            self.out(len(sizes), most, n),
        )
        call = getattr(deep_gemm, f"{self.kind}_m_grouped_gemm_nt_masked")
        call(a, b, d, self.integers(sizes), sum(sizes) // len(sizes))
        for group, size in enumerate(sizes):
            assert_near(d[group, :size], numbers(self.part(a, group, slice(size))) @ numbers(self.part(b, group)).T)
            assert d[group, size:].isnan().all()

    def k_grouped(self, m, n, ks, layout):
        a, b = ([self.operand(rows, k) for k in ks] for rows in (m, n))

        def joined(groups):
            if not self.fp8:
                return torch.cat(groups, 1).T.contiguous()
            values, scales = ([it.view(torch.uint8) for it, _ in groups], torch.cat([it for _, it in groups], 1))
            if layout == "nt":
                return torch.cat([it.flatten() for it in values]).view(E4M3), scales
            return torch.cat(values, 1).T.contiguous().view(E4M3), scales.T.contiguous()

        c = torch.randn(len(ks), m, n, device=self.device) * 32
        d = c.clone()
        getattr(deep_gemm, f"k_grouped_{self.kind}_gemm_{layout}_contiguous")(
            joined(a), joined(b), d, ks, self.integers(ks), d
        )
        for got, old, left, right in zip(d, c, a, b, strict=True):
            assert_near(got, old + numbers(left) @ numbers(right).T)

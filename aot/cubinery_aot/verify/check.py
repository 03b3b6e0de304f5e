"""Runs one case and judges what it wrote.

The bound: in each 64x64 block, no element's error against the float64 reference exceeds twice the baseline's largest
error there, plus one rounding step of the output. The baseline is the same formula in torch: a tensor-core product
with fp32 output, the epilogue in fp32, then the cast. So that luck does not decide:

- The baseline always computes whole blocks, and the call is cut out of them (see `data`).
- Its operands are padded until cuBLAS uses tensor cores and does not split K (see `reference`).
- Its largest error counts as at least one fp32 step of the block's largest value. On a tiny K it can be exact by
  chance, where any other order of the same fp32 operations would round.

Outputs of 8 bits or fewer, and stochastic ones, are held to the baseline's error before its cast, which is stricter:
the error after it would let nearly any value pass. A user's function gets that bound for `x`, and `functions` carries
it through the steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from cubinery._spec.formats import BITS
from cubinery._spec.variant import Variant
from cubinery_aot.epilogue.program import ROW, Program
from cubinery_aot.verify import block_scales, formats, functions, reference
from cubinery_aot.verify.buffers import box
from cubinery_aot.verify.call import Call
from cubinery_aot.verify.cases import Case
from cubinery_aot.verify.data import BLOCK, draw
from cubinery_aot.verify.functions import Bounded


def check(library: Any, variant: Variant, case: Case, device: torch.device, **options: Any) -> list[str]:
    """What is wrong with the library's answer. `options` are added to the call."""
    data = draw(variant, case, device)
    call = Call(variant, case, data)
    call.run(library, **options)

    exact_x, exact_out = reference.epilogue(variant, data, reference.exact_product(variant, data))
    baseline_x, baseline_out = reference.epilogue(variant, data, reference.baseline_product(variant, data))
    if variant.function:
        problems = list(_function(call, exact_x, baseline_x))
    elif "preact" in data.inputs:
        problems = list(_derivative(call, exact_x, baseline_x))
    elif "out_scale" in call.outputs:
        problems = list(_quantized(call, "out", exact_out, _slack(exact_out, baseline_out)))
    else:
        problems = list(_matrix(call, "out", exact_out, baseline_out, variant.operation.columns))
    if "preact_out" in call.outputs:
        problems += _matrix(call, "preact_out", exact_x, baseline_x)
    if "sum_sq_out" in call.outputs:
        problems += _sum_sq(call, exact_x, baseline_x)
    if "amax_out" in call.outputs:
        problems += _amax(call, exact_x, baseline_x)
    for name, buffer in call.outputs.items():
        if damage := buffer.damage():
            problems.append(f"{name}: {damage}")
        if variant.ragged_axis == "m" and case.tail and not buffer.unwritten()[-case.tail :].all():
            problems.append(f"{name}: written at or past row {sum(case.groups)}, where the last group ends")
        if variant.masked and not buffer.unwritten().reshape(call.l, case.m, -1)[call.hidden_rows].all():
            problems.append(f"{name}: written in rows beyond masked_m")
    return [*problems, f"the call: {_arguments(call)}"] if problems else []


def _slack(exact: torch.Tensor, baseline: torch.Tensor) -> torch.Tensor:
    """For each element, twice the baseline's largest error in its block."""
    l, m, n = exact.shape

    def largest(x: torch.Tensor) -> torch.Tensor:
        return x.abs().reshape(l, m // BLOCK, BLOCK, n // BLOCK, BLOCK).amax(4, keepdim=True).amax(2, keepdim=True)

    error = torch.maximum(largest(baseline - exact), formats.step(largest(exact), "fp32"))
    return (2 * error).expand(-1, -1, BLOCK, -1, BLOCK).reshape(l, m, n)


def _derivative(call: Call, exact_dy: torch.Tensor, baseline_dy: torch.Tensor) -> Iterator[str]:
    exact, baseline = (reference.derivative(call.variant, call.data.inputs, it) for it in (exact_dy, baseline_dy))
    yield from _matrix(call, "out", exact["out"], baseline["out"], call.variant.operation.columns)
    if (name := "postact_out") in call.outputs:
        yield from _matrix(call, name, exact[name], baseline[name])
    if (name := "colvec_reduce_out") in call.outputs:
        yield from _reduction(call, name, "sum", Bounded(exact[name], _slack(exact[name], baseline[name])))


def _function(call: Call, exact_x: torch.Tensor, baseline_x: torch.Tensor) -> Iterator[str]:
    function, case, (l, m, _) = call.variant.function, call.case, exact_x.shape
    assert function
    starts = [0, *accumulate(case.groups if call.variant.ragged_axis == "m" else [case.m] * l)][:l]
    rows = torch.tensor(starts)[:, None, None] + torch.arange(m)[:, None]
    x = Bounded(exact_x, _slack(exact_x, baseline_x).nan_to_num(0))
    outputs = functions.run(Program.of(function), x, {**call.data.inputs, ROW: rows})
    for name, kind, _, per_pair in function.outputs:
        share, (value, error) = 0.5 if per_pair else 1, outputs[name]
        if name == "out" and "out_scale" in call.outputs:
            yield from _quantized(call, name, value, error)
        elif kind == "matrix":
            yield from _matrix(call, name, value, None, share, error)
        else:
            yield from _reduction(call, name, kind, outputs[name], share)


def _reduction(call: Call, name: str, kind: str, elements: Bounded, share: float = 1) -> Iterator[str]:
    want, bound = map(call.rows, functions.reduced(kind, *(call.columns(it, share) for it in elements)))
    if wrong := _compare(call, name, call.options[name].double(), want, bound):
        yield wrong


def _matrix(
    call: Call, name: str, exact: torch.Tensor, baseline: Any, share: float = 1, allowed: torch.Tensor | None = None
) -> Iterator[str]:
    """`allowed` is each fp32 value's own bound, in place of a baseline."""
    buffer, cut = call.outputs[name], partial(call.matrix, share=share)
    dtype, epilogue = buffer.dtype, call.variant.epilogue
    got, want = buffer.read().double(), cut(formats.saturate(exact, dtype))
    want = torch.where(formats.rounded(want, dtype).isinf(), want * math.inf, want) if dtype == "fp16" else want
    step, slack = formats.step(want, dtype), cut(_slack(exact, baseline) if allowed is None else allowed)
    is_stochastic = name == "out" and "stochastic" in epilogue
    if is_stochastic:
        # The neighbours of the least and the greatest fp32 value that may have been rounded.
        low, high = want - slack, want + slack
        low_step, high_step = formats.step(low, dtype), formats.step(high, dtype)
        bound = torch.where(
            got < want, want - (low / low_step).floor() * low_step, (high / high_step).ceil() * high_step - want
        )
    elif BITS[dtype] == 16 and allowed is None:
        bound = cut(_slack(exact, formats.rounded(baseline, dtype))) + step
    else:
        bound = slack + step
    if wrong := _compare(call, name, got, want, bound):
        yield wrong
    elif dtype != "fp32" and "add_to_output" not in epilogue and want.numel() >= BLOCK * BLOCK:
        # The bound's whole step would let the wrong rounding mode pass.
        far = int(((got - want).abs() > step / 2 + slack).sum())
        if is_stochastic:
            # An element goes to its far neighbour with a probability of its distance from the near one.
            distance = (formats.rounded(want, dtype) - want).abs()
            expected = float(torch.where(distance + 2 * slack < step / 2, (distance - slack) / step, 0.0).sum())
            if expected > 200 and far < expected / 2:
                yield f"{name}: not stochastic: {far} elements went to the far neighbour, where {expected:.0f} should"
        elif far > want.numel() / 10:
            yield f"{name}: not rounded to nearest: {far} of {want.numel()} elements are off by over half a step"


def _quantized(call: Call, name: str, exact: torch.Tensor, allowed: torch.Tensor) -> Iterator[str]:
    """A scale is held to its block's largest magnitude, and a value to half a step of e4m3 at the scale it has."""
    cut = partial(call.matrix, share=call.variant.operation.columns)
    want, slack, scales = cut(exact), cut(allowed), call.outputs["out_scale"].read().double()
    largest = block_scales.largest(want) / 448
    if wrong := _compare(call, "out_scale", scales, largest, block_scales.largest(slack) / 448 + largest * 2.0**-23):
        yield wrong
    factors = block_scales.expanded(scales, want.shape[-1])
    step = formats.step((want.abs() + slack) / factors.clamp(min=2.0**-126), "e4m3") * factors
    if wrong := _compare(call, name, call.outputs[name].read() * factors, want, slack + step * (0.5 + 2.0**-16)):
        yield wrong


def _sum_sq(call: Call, exact: torch.Tensor, baseline: torch.Tensor) -> Iterator[str]:
    """The sum may be off by what each `x` within its own fp32 bound would make it."""
    x, slack = call.columns(exact), call.columns(_slack(exact, baseline))
    want = call.rows((x * x).sum(2))
    bound = call.rows(((2 * x.abs() + slack) * slack).sum(2)) + formats.step(want, "fp32")
    if wrong := _compare(call, "sum_sq_out", call.options["sum_sq_out"].double(), want, bound):
        yield wrong


def _amax(call: Call, exact: torch.Tensor, baseline: torch.Tensor) -> Iterator[str]:
    got, out = call.options["amax_out"], call.outputs["out"]
    want = call.rows(call.columns(exact)).abs().max()[None]
    bound = _slack(exact, baseline).max() + formats.step(want, "fp32")
    if wrong := _compare(call, "amax_out", got.double(), want, bound):
        yield wrong
    # Conversion keeps order, so this holds exactly if amax comes from the accumulators that were stored.
    elif (stored := float(out.read().abs().max())) != float(formats.rounded(got.expand(2), out.dtype)[0]):
        yield f"amax_out: {float(got)!r} does not convert to the largest magnitude in out, {stored!r}"


def _compare(call: Call, name: str, got: torch.Tensor, want: torch.Tensor, bound: torch.Tensor) -> str | None:
    error = (got - want).abs()
    bad = ~((error <= bound) | (got == want) | (got.isnan() & want.isnan()) | (bound.isinf() & want.isfinite()))
    if not bad.any():
        return None
    places = bad.nonzero()
    unwritten = int((bad & call.outputs[name].unwritten().reshape(bad.shape)).sum())
    nans = int((bad & got.isnan()).sum()) - unwritten
    worst = float((error / bound)[bad].nan_to_num(0, math.inf).max())
    lines = [
        f"{name}: {len(places)} of {bad.numel()} elements wrong in {box(places)} of shape {tuple(bad.shape)}: "
        f"{unwritten} unwritten, {max(nans, 0)} other NaN, {int((bad & (got == 0)).sum())} zero, "
        f"worst error {worst:.3g} times its bound"
    ]
    if bad.dim() >= 2:
        rows, columns = (_runs(places[:, dim].unique().tolist()) for dim in (-2, -1))
        lines.append(f"  rows {rows}; columns {columns}")
    last = len(places) - 1
    for position in sorted({0, min(1, last), min(2, last), last // 2, last}):
        at = tuple(places[position].tolist())
        lines.append(f"  at {at}: got {float(got[at]):.9g}, want {float(want[at]):.9g} ± {float(bound[at]):.2g}")
    return "\n".join(lines)


def _runs(indices: list[int]) -> str:
    """The first few runs of consecutive indices, which show whether a warp, a fragment or a tile is at fault."""
    present = set(indices)
    starts, ends = ([index for index in indices if index + side not in present] for side in (-1, 1))
    runs = [f"{start}..{end}" if start < end else str(start) for start, end in zip(starts, ends, strict=True)]
    return ", ".join(runs[:6]) + (f" and {len(runs) - 6} more runs" if len(runs) > 6 else "")


def _arguments(call: Call) -> str:
    def show(value: Any) -> str:
        if isinstance(value, tuple):
            return " and ".join(map(show, value))
        if not isinstance(value, torch.Tensor):
            return repr(value)
        if value.dtype == torch.int32 and value.numel() <= 8:
            return str(value.tolist())
        return f"{tuple(value.shape)}:{value.stride()}".replace(" ", "")

    named = {**dict(zip(call.variant.operation.positional, call.args, strict=False)), **call.options}
    return ", ".join(f"{name}={show(value)}" for name, value in named.items())

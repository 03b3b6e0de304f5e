"""Epilogue functions that together use every kind of input, output and step."""

from cubinery_aot.epilogue import Column, ColVector, Matrix, Row, RowVector, Scalar, epilogue, math


@epilogue(bias=RowVector("bf16"), cap=Scalar("fp32"))
def soft_cap(x, bias, cap):
    return cap * math.tanh((x + bias) / cap)


@epilogue(residual=Matrix("fp32"), gate=ColVector("fp16"), alpha=Scalar("int32"), row=Row(), column=Column())
def indexed(x, residual, gate, alpha, row, column):
    """Two of its names are also a built-in term's."""
    bits = (((row - 40) // 7 ^ column % alpha) << 2 >> 1) & ~1 | (abs(5 - row) > math.minimum(column, 9))
    masked = math.where((column <= row) & ~(column == 3) | (row != -column) ^ (x > residual), x * gate, -1.5)
    return masked + bits / 64, math.stored_as(x + residual, "fp32")


@epilogue
def curves(x):
    """With an fp32 output, this holds each function to its stated error."""
    size = abs(x) + 0.25
    smooth = math.exp(x) + math.expm1(x) + math.erf(x) + math.tanh(x) + math.sigmoid(3 * x) + math.softplus(x)
    roots = math.log(size) + math.log2(size) + math.log1p(size) + math.sqrt(size) + math.rsqrt(size) + size**1.5
    steps = math.floor(4 * x) + math.ceil(3 * x) + math.round(5 * x) + math.sign(x) + math.clamp(x, -0.5, 1) + x % 0.75
    return smooth, roots, steps, math.sin(x * 1000) - math.cos(x * 1000) * 2**x + x**3 / size**2


@epilogue(target=Matrix(), weight=RowVector("fp16"))
def reductions(x, target, weight):
    error = (x - target) * weight
    return {"lse": math.row_logsumexp(30 * x), "out": error, "total": math.row_sum(error), "top": math.row_max(x - 9)}


@epilogue(label=ColVector("int32"), column=Column())
def only_reductions(x, label, column):
    return math.row_logsumexp(x), math.row_sum(math.where(column == label, x, 0))


@epilogue(bias=RowVector("bf16"), gain=RowVector("fp32", per_pair=True), column=Column())
def twisted_gate(x, bias, gain, column):
    gate, up = math.split_pairs(x + bias + column % 5 / 8)
    return math.gelu(gate) * (up + gain)


@epilogue(cos=Matrix("bf16", per_pair=True), sin=Matrix("fp32", per_pair=True), other=Matrix("fp16"))
def tables(x, cos, sin, other):
    even, odd = math.split_pairs(x + other)
    return math.join_pairs(even * cos - odd * sin, even * sin + odd * cos), even * odd, math.row_sum(even)


@epilogue(mask=Matrix("bf16", per_pair=True))
def gate_with_sums(x, mask):
    gate, up = math.split_pairs(x)
    return math.silu(gate) * up * mask, x, math.row_max(x)

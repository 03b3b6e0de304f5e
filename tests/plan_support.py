"""Random plans, and the fast path's result in the form that `Plan.evaluate` gives."""

import math

from cubinery._plan.ops import OPS
from cubinery._plan.plan import Plan
from cubinery._plan.records import Step, field_bytes

WIDTHS = (1, 8, 16, 32, 64)


def patched(plan, inputs, varying, nonnull=(), aligned=()):
    fixed = {name: value for name, value in inputs.items() if name not in varying}
    prepared = plan.specialise(varying, nonnull, aligned)(fixed)
    buffers = [memoryview(bytearray(it.params + bytes(-len(it.params) % 8))).cast("Q") for it in prepared.launches]
    prepared.patch(buffers, [inputs[name] for name in varying])
    return [
        it._replace(params=bytes(words)[: len(it.params)]) for it, words in zip(prepared.launches, buffers, strict=True)
    ]


def awkward(rng, bits):
    power = 1 << rng.randrange(bits)
    return rng.choice((0, 1, 2, -1, power, power - 1, -power, 1 << bits - 1, rng.getrandbits(bits), rng.randrange(70)))


def random_nodes(rng, count, ops=tuple(OPS)):
    nodes = [("input", bits, f"{name}{bits}") for bits in WIDTHS for name in "xy"]
    nodes += [("float_input", bits, f"f{bits}") for bits in (32, 64)]
    while len(nodes) < count:
        op, bits = rng.choice(ops), rng.choice(WIDTHS)
        widths = [rng.choice((bits, rng.choice(WIDTHS))) for _ in OPS[op].reads]
        if not OPS[op].accepts(bits, *widths):
            widths = [widths[0]] * len(widths)
        if OPS[op].accepts(bits, *widths):
            operands = []
            for width in widths:
                if rng.random() < 0.3:
                    nodes.append(("const", width, awkward(rng, width) % (1 << width)))
                    operands.append(len(nodes) - 1)
                else:
                    operands.append(rng.choice([i for i, node in enumerate(nodes) if node[1] == width][-6:]))
            if op in ("fadd", "fsub", "fmul", "fdiv"):
                # Which of two NaNs survives is not defined.
                operands[rng.randrange(2)] = nodes.index(("float_input", bits, f"f{bits}"))
            nodes.append((op, bits, *operands))
    return nodes


def random_inputs(rng):
    # Beyond each width too, since integers wrap.
    inputs = {f"{name}{bits}": awkward(rng, bits + rng.choice((0, 0, 9))) for bits in WIDTHS for name in "xy"}
    floats = (0.0, -0.0, 0.1, 2, -3.5, 1e-44, 3.2e38, 1e39, -1e300, math.inf, rng.uniform(-1e10, 1e10))
    return {**inputs, "f32": rng.choice(floats), "f64": rng.choice(floats), "stream": 7}


def storing(nodes, indices):
    """A plan whose one launch has these nodes as its parameters."""
    true, one = len(nodes), len(nodes) + 1
    sizes = tuple(field_bytes(nodes[index]) for index in indices)
    offsets = tuple(sum(sizes[:i]) for i in range(len(sizes)))
    fields = tuple(zip(offsets, indices, strict=True))
    step = Step("k", true, (one,) * 3, (one,) * 3, one, (), offsets, sizes, fields)
    return Plan(nodes=(*nodes, ("const", 1, 1), ("const", 32, 1)), guards=(), steps=(step,), stream="stream")

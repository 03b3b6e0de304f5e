"""Random plans, and the fast path's result in the form that `evaluate` gives."""

import ctypes
import math
import struct
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

from cuda.bindings import driver as bindings

from cubinery._launch import frames
from cubinery._plan.ops import OPS
from cubinery._plan.plan import Plan
from cubinery._plan.records import INPUTS, Step, field_bytes
from cubinery._plan.source import SMALL, Inputs
from cubinery_aot.evaluation import Launch, evaluate

WIDTHS = (1, 8, 16, 32, 64)


def input_names(plan):
    return tuple(dict.fromkeys(node[2] for node in plan.nodes if node[0] in INPUTS))


def launched(plan, inputs):
    """The runtime leaves out an empty grid, which the driver would refuse."""
    return [launch for launch in evaluate(plan, inputs) if 0 not in launch.grid]


def patched(plan, inputs, varying, nonnull=(), aligned=(), sizes=(), before=None):
    """What the driver would read in a frame, which has first held the sizes of `before`."""
    small = [name for name in sizes if all(0 <= it[name] < SMALL for it in (inputs, before or inputs))]
    stages = Inputs(tuple((name,) for name in sizes), tuple(varying), *map(frozenset, (small, nonnull, aligned)))
    layout = frames.Layout(plan, defaultdict(str))
    layout.launches = [(step, *rest) for step, (_, *rest) in zip(plan.steps, layout.launches, strict=True)]
    with mock.patch.object(frames, "driver", SimpleNamespace(api=lambda: bindings)):
        frame = frames.Frame(layout, stages, {name: inputs[name] for name in inputs.keys() - {*varying, *sizes}})
    for given in filter(None, (before, inputs)):
        frame.resize(tuple(given[name] for name in sizes))
        frame.patch([given[name] for name in varying])
    frame.set_stream(inputs.get(plan.stream, 0))
    return [_read(*launch) for launch in frame.launches]


def _read(config, step, table):
    first = ctypes.c_uint64.from_address(config.getPtr() + 40).value
    attributes = tuple(struct.unpack("<I4x64s", ctypes.string_at(first + 72 * i, 72)) for i in range(config.numAttrs))
    params = bytearray(step.params_bytes)
    for i, (at, size) in enumerate(zip(step.param_offsets, step.param_sizes, strict=True)):
        params[at : at + size] = ctypes.string_at(ctypes.c_uint64.from_address(table + 8 * i).value, size)
    grid, block = (tuple(getattr(config, f"{part}Dim{axis}") for axis in "XYZ") for part in ("grid", "block"))
    launched = (config.sharedMemBytes, int(config.hStream), attributes, bytes(params))
    return Launch(step.kernel, grid, block, *launched, step.param_offsets, step.param_sizes)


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

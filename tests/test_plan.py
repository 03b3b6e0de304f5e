import contextlib
import json
import math
import pickle
import random
import struct
from fractions import Fraction
from functools import partial

import pytest

from cubinery._plan.plan import LaunchShape, Plan
from cubinery.errors import ArgumentError, ArtifactError
from cubinery_aot.evaluation import evaluate
from json_support import paths, replaced
from plan_support import awkward, input_names, launched, patched, random_inputs, random_nodes, storing

#: `first(p, 2 * m)` if `p` is not null, then `second(q, alpha)` on `m / n` blocks.
RECORD = {
    "nodes": [
        ["input", 64, "p"],
        ["input", 64, "q"],
        ["input", 32, "m"],
        ["input", 32, "n"],
        ["float_input", 32, "alpha"],
        ["const", 64, 0],
        ["const", 32, 0],
        ["const", 32, 1],
        ["const", 32, 2],
        ["const", 1, 1],
        ["eq", 1, 0, 5],
        ["xor", 1, 10, 9],
        ["eq", 1, 3, 6],
        ["sdiv", 32, 2, 3],
        ["mul", 32, 2, 8],
    ],
    "guards": [["division", 12]],
    "steps": [
        {
            "kernel": "first",
            "condition": 11,
            "grid": [8, 7, 7],
            "block": [8, 7, 7],
            "shared_bytes": 6,
            "attributes": [[4, [[0, 8], [4, 7], [8, 7]]]],
            "param_offsets": [0, 8],
            "param_sizes": [8, 4],
            "fields": [[0, 0], [8, 14]],
        },
        {
            "kernel": "second",
            "condition": 9,
            "grid": [13, 7, 7],
            "block": [3, 7, 7],
            "shared_bytes": 2,
            "attributes": [],
            "param_offsets": [8, 16],
            "param_sizes": [8, 8],
            "fields": [[8, 1], [20, 4]],
        },
    ],
    "stream": "stream",
}
INPUTS = {"p": 0x1000, "q": 0x2000, "m": 7, "n": 2, "alpha": 0.5, "stream": 9}


@pytest.fixture
def plan():
    return Plan.from_json(RECORD)


def test_evaluate(plan):
    first, second = evaluate(plan, INPUTS)
    assert first[:5] == ("first", (2, 1, 1), (2, 1, 1), 0, 9)
    assert first.attributes == ((4, struct.pack("<3I52x", 2, 1, 1)),)
    assert first.params == struct.pack("<QI", 0x1000, 14)
    assert second[:6] == ("second", (3, 1, 1), (2, 1, 1), 7, 9, ())
    assert second[6:] == (struct.pack("<8xQ4xf", 0x2000, 0.5), (8, 16), (8, 8))
    assert evaluate(plan, {**INPUTS, "p": 0}) == [second]


def test_static_description(plan):
    assert plan.deciding_inputs == {"p", "m", "n"}
    assert plan.launches == (
        LaunchShape("first", (2, 1, 1), (2, 1, 1), 0),
        LaunchShape("second", (1, 1, 1), None, None),
    )


def test_round_trips(plan):
    assert json.loads(json.dumps(plan.to_json())) == RECORD
    assert pickle.loads(pickle.dumps(plan)) == plan


@pytest.mark.parametrize("sizes", [(), ("n",)])
def test_a_guard_refuses_on_both_paths(plan, sizes):
    for path in (evaluate, partial(patched, varying=["q"], sizes=sizes)):
        with pytest.raises(ArgumentError, match="divides by zero"):
            path(plan, {**INPUTS, "n": 0})


@pytest.mark.parametrize(
    ("alpha", "stored"),
    [
        *((sign * huge, sign * math.inf) for sign in (1, -1) for huge in (1e39, 10**39, 10**400)),
        (3.4e38, 3.4e38),
        (2, 2.0),
    ],
    ids=lambda value: str(value)[:8],
)
def test_a_float_overflows_to_infinity(plan, alpha, stored):
    inputs = {**INPUTS, "alpha": alpha}
    for launches in (evaluate(plan, inputs), patched(plan, inputs, ["alpha"]), patched(plan, inputs, [])):
        assert launches[1].params[20:] == struct.pack("<f", stored)


@pytest.mark.parametrize(("p", "varying"), [(0, ["q", "alpha"]), (0x1000, ["alpha", "unused", "p", "q"])])
def test_patch_follows_the_launches_that_happen(plan, p, varying):
    inputs = {**INPUTS, "p": p, "unused": 1}
    assert patched(plan, inputs, varying, nonnull={"p", "q"}.intersection(varying)) == evaluate(plan, inputs)


@pytest.mark.parametrize("mask", [2**57 - 16, 2**64 - 1, 2**57 - 32, 2**48 - 16])
@pytest.mark.parametrize(("address", "aligned"), [(2**57 - 16, ["p"]), (2**57 - 8, [])])
def test_an_address_loses_its_mask_only_where_that_changes_nothing(mask, address, aligned):
    plan, inputs = storing([("input", 64, "p"), ("const", 64, mask), ("and", 64, 0, 1)], [2]), {"p": address}
    assert patched(plan, inputs, ["p"], ["p"], aligned) == evaluate(plan, inputs)


@pytest.mark.parametrize(("now", "before"), [({"p": 0}, {"m": 90}), ({"m": 90, "n": 3}, {"p": 0}), ({}, {"m": 0})])
def test_a_frame_takes_other_sizes_and_the_launches_that_follow_from_them(plan, now, before):
    now, before = {**INPUTS, **now}, {**INPUTS, "q": 8, **before}
    assert patched(plan, now, ["q"], sizes=["p", "m", "n"], before=before) == evaluate(plan, now)


@pytest.mark.parametrize("name", ["p", "m", "n"])
def test_a_configuration_cannot_vary(plan, name):
    with pytest.raises(ArtifactError, match=f"'{name}' cannot vary"):
        patched(plan, INPUTS, [name])


def test_names_stay_text():
    name = "'\"]); raise SystemExit #\n{0}"
    plan = Plan.from_json(json.loads(json.dumps(RECORD).replace('"q"', json.dumps(name)).replace("first", "a'b")))
    inputs = {**INPUTS, name: 5}
    assert patched(plan, inputs, [name]) == patched(plan, inputs, []) == evaluate(plan, inputs)
    assert evaluate(plan, inputs)[0].kernel == "a'b"


@pytest.mark.parametrize(
    ("op", "bits", "operands", "expected"),
    [
        ("sdiv", 32, (-7, 2), -3),
        ("srem", 32, (-7, 2), -1),
        ("srem", 32, (7, -2), 1),
        ("udiv", 32, (-1, 2), 2**31 - 1),
        ("udiv", 32, (5, 0), 0),
        ("mul", 32, (2**16, 2**16 + 1), 2**16),
        ("ashr", 32, (-8, 1), -4),
        ("ctlz", 32, (0,), 32),
        ("ceil_log2", 32, (5,), 3),
        # Rounding to a double first would land on a tie, and round down.
        ("sitofp", 32, (2**60 + 2**36 + 1,), 0x5D800001),
    ],
)
def test_operations(op, bits, operands, expected):
    nodes = [("input", 64 if op == "sitofp" else bits, str(i)) for i in range(len(operands))]
    plan = storing([*nodes, (op, bits, *range(len(nodes)))], [len(nodes)])
    (launch,) = evaluate(plan, {str(i): value for i, value in enumerate(operands)})
    assert launch.params == struct.pack("<i", expected)


@pytest.mark.parametrize("seed", range(4))
def test_the_fast_path_agrees_with_evaluate(seed):
    rng = random.Random(seed)
    for _ in range(40):
        nodes = random_nodes(rng, 120)
        plan = storing(nodes, range(len(nodes)))
        names = rng.sample(input_names(plan), 9)
        varying, sizes = names[: rng.randrange(5)], names[4 : 4 + rng.randrange(6)]
        for _ in range(10):
            inputs = random_inputs(rng)
            before = {**inputs, **{name: value for name, value in random_inputs(rng).items() if name in names}}
            assert patched(plan, inputs, varying, sizes=sizes, before=before) == evaluate(plan, inputs)


def _truncated(x, y):
    return math.trunc(Fraction(x, y))


#: Each integer operation by its definition, given the operands as unsigned (x, y) and as signed (s, t).
DEFINITIONS = {
    "add": lambda x, y, s, t, bits: s + t,
    "sub": lambda x, y, s, t, bits: s - t,
    "mul": lambda x, y, s, t, bits: s * t,
    "udiv": lambda x, y, s, t, bits: _truncated(x, y),
    "urem": lambda x, y, s, t, bits: x - y * _truncated(x, y),
    "sdiv": lambda x, y, s, t, bits: _truncated(s, t),
    "srem": lambda x, y, s, t, bits: s - t * _truncated(s, t),
    "shl": lambda x, y, s, t, bits: x * 2 ** (y % bits),
    "lshr": lambda x, y, s, t, bits: x // 2 ** (y % bits),
    "ashr": lambda x, y, s, t, bits: s // 2 ** (y % bits),
    "umin": lambda x, y, s, t, bits: min(x, y),
    "umax": lambda x, y, s, t, bits: max(x, y),
    "smin": lambda x, y, s, t, bits: min(s, t),
    "smax": lambda x, y, s, t, bits: max(s, t),
    "ult": lambda x, y, s, t, bits: x < y,
    "slt": lambda x, y, s, t, bits: s < t,
}


@pytest.mark.parametrize("op", DEFINITIONS)
def test_integer_operations_follow_their_definitions(op):
    rng = random.Random(op)
    for bits in (8, 16, 32, 64):
        width = 1 if op.endswith("lt") else bits
        plan = storing([("input", bits, "x"), ("input", bits, "y"), (op, width, 0, 1)], [2])
        for _ in range(100):
            x, y = (awkward(rng, bits) % 2**bits for _ in range(2))
            y = y or 3
            s, t = (int.from_bytes(value.to_bytes(bits // 8, "big"), "big", signed=True) for value in (x, y))
            for launches in (evaluate(plan, {"x": s, "y": y}), patched(plan, {"x": s, "y": y}, ["x"])):
                assert int.from_bytes(launches[0].params, "little") == DEFINITIONS[op](x, y, s, t, bits) % 2**width


def test_an_integer_overflows_a_double_to_infinity():
    plan, inputs = storing([("float_input", 64, "x")], [0]), {"x": -(10**400)}
    assert patched(plan, inputs, ["x"])[0].params == evaluate(plan, inputs)[0].params == struct.pack("<d", -math.inf)


def test_repeated_squaring_stays_small():
    plan = storing([("input", 64, "x"), *(("mul", 64, i, i) for i in range(300))], [300])
    assert patched(plan, {"x": 3}, ["x"])[0].params == pow(3, 2**300, 2**64).to_bytes(8, "little")


@pytest.mark.parametrize(
    ("path", "value", "fault"),
    [
        (("nodes", 14, 0), "pow", "unknown operation"),
        (("nodes", 13, 2), 14, "earlier node"),
        (("nodes", 13, 2), -1, "earlier node"),
        (("nodes", 13, 2), 2.0, "earlier node"),
        (("nodes", 13, 2), 0, "wrong widths"),
        (("nodes", 13), ["sdiv", 32, 2], "number of operands"),
        (("nodes", 7, 2), "1", "not a constant"),
        (("nodes", 7, 2), True, "not a constant"),
        (("nodes", 7, 2), 2**32, "not a constant"),
        (("nodes", 7, 1), 10**9, "a width"),
        (("guards", 0, 0), "other", "unknown guard"),
        (("steps", 0, "fields", 1, 0), 9, "outside the parameters"),
        (("steps", 0, "fields", 1, 0), 12, "outside the parameters"),
        (("steps", 0, "fields", 1, 0), 4, "overlaps"),
        (("steps", 1, "fields", 0, 0), 0, "outside the parameters"),
        (("steps", 0, "attributes", 0, 1, 2, 0), 62, "outside the parameters"),
        (("steps", 0, "param_sizes", 1), 2**40, "misplaced parameter"),
        (("steps", 0, "grid"), [7, 7], "three 32-bit extents"),
        (("steps", 0, "extra"), 1, "extra"),
        (("steps",), None, "invalid launch plan"),
    ],
)
def test_from_json_refuses(path, value, fault):
    with pytest.raises(ValueError, match=fault):
        Plan.from_json(replaced(RECORD, path, value))


def test_any_damage_is_refused_or_harmless():
    accepted = 0
    for path in paths(RECORD):
        for value in (None, True, -1, 0, 3, 1.5, 2**70, "", "p", [], [[]], {}, {"a": 1}):
            try:
                plan = Plan.from_json(replaced(RECORD, path, value))
            except ValueError:
                continue
            inputs = dict.fromkeys(input_names(plan), 3)
            with contextlib.suppress(ArgumentError):
                assert patched(plan, inputs, []) == launched(plan, inputs)
            assert not plan.steps or len(plan.launches) == len(plan.steps)
            accepted += 1
    assert accepted

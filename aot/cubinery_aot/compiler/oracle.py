"""Compares a launch plan with the compiler's own native host code. Needs gcc, and no GPU."""

from __future__ import annotations

import ctypes
import math
import random
import re
import struct
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from cutlass.compiler import Abi, ArtifactType, CompiledMlirArtifact, CuteCompiler

from cubinery._plan.ops import HELPERS
from cubinery._plan.plan import Plan
from cubinery._plan.records import ATTRIBUTE_BYTES, Field, field_bytes
from cubinery._spec.signature import Signature
from cubinery.errors import ArgumentError
from cubinery_aot.compiler.arguments import Input
from cubinery_aot.compiler.lowering import Compiled
from cubinery_aot.compiler.mlir import module_text
from cubinery_aot.errors import BuildError
from cubinery_aot.evaluation import Launch, evaluate, node_values

_CONFIG = struct.Struct("<6I3QI")
_ATTRIBUTE = struct.Struct(f"<I4x{ATTRIBUTE_BYTES}s")
_Recorder = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))
_FLOATS = (0.0, -0.0, 1.0, -1.0, 0.1, 1e-42, 3e38, -1e39, math.inf, math.nan)
_HALF_OVERFLOW = 65520
_SCALES = (1e-7, 1e-4, 1.0, 100.0, 100.0, 1e5)
_DRAWS_PER_TRIAL, _FEWEST_DRAWS = 20, 2000


def require_agreement(compiled: Compiled, trials: int) -> None:
    """Raise `BuildError` unless the plan and the native code agree on `trials` random argument sets."""
    draws = max(trials * _DRAWS_PER_TRIAL, _FEWEST_DRAWS)
    compared = sum(islice(filter(None, islice(comparisons(compiled), draws)), trials))
    if compared < trials:
        raise BuildError(
            f"the launch plan could be checked on only {compared} of {draws:,} random argument sets, since its guards "
            "refuse the rest. Ask for fewer with --trials."
        )


def comparisons(compiled: Compiled) -> Iterator[bool]:
    """For one random set after another, whether it could be compared. Raises `BuildError` for one that differs.

    A set that the plan refuses is not compared, because the native code may never return.
    """
    host, rng, plan = NativeHost(compiled), random.Random(0), compiled.plan
    takes_stream = any(item.name == plan.stream for item in compiled.inputs)
    while True:
        inputs = draw_inputs(compiled.signature, rng)
        if not takes_stream:
            inputs[plan.stream] = 0
        try:
            planned = evaluate(plan, inputs)
        except ArgumentError:
            yield False
            continue
        difference = next(_differences(plan, planned, host.run(inputs)), None)
        if difference and not _is_undefined(plan, inputs):
            raise BuildError(f"the launch plan differs from the compiler's host code: {difference}, for {inputs}")
        yield not difference


def _is_undefined(plan: Plan, inputs: Mapping[str, Any]) -> bool:
    """Whether an operation meets operands for which LLVM leaves the result's bits open."""
    values = node_values(plan, inputs)

    def number(index: int) -> float:
        return HELPERS[f"float{plan.nodes[index][1]}"](values[index])

    for index, (op, bits, *operands) in enumerate(plan.nodes):
        if op in ("shl", "lshr", "ashr") and values[operands[1]] >= bits:
            return True
        # A plan does not say whether a conversion is signed, so only what suits both kinds is certain.
        if op == "fptoi" and not -1 < number(operands[0]) < 2 ** (bits - 1):
            return True
        if op in ("fadd", "fsub", "fmul", "fdiv", "fcast") and math.isnan(number(index)):
            return True
    return False


def draw_inputs(signature: Signature, rng: random.Random) -> dict[str, Any]:
    """Random inputs that the signature allows."""
    # Most sets are tame, since one wild value often makes the plan refuse the whole set.
    wildness = rng.choice((0, 0.1, 0.5))

    def integer(bits: int, multiple: int = 1) -> int:
        most = ((1 << bits) - 1) // multiple
        if rng.random() >= wildness:
            return min(rng.randint(1, 1 << rng.randint(1, 13)), most) * multiple
        power = 1 << rng.randrange(bits)
        return min(rng.choice((0, 1, most, power - 1, power, power + 1, rng.randint(0, power))), most) * multiple

    symbols = {symbol.name: integer(symbol.bits - 1, symbol.divisibility) for symbol in signature.symbols}
    inputs: dict[str, Any] = {}
    for argument in signature.arguments:
        name, dtype = argument.name, argument.dtype or ""
        absent = argument.nullable and rng.random() < 0.4
        address = 0 if absent else rng.randrange(1, (1 << rng.choice((32, 47, 64))) // argument.align) * argument.align
        if argument.kind == "tensor":
            inputs[f"{name}.ptr"] = address
            for part, dims in (("shape", argument.shape), ("stride", argument.stride)):
                for axis, dim in enumerate(dims):
                    if isinstance(dim, str):
                        inputs[f"{name}.{part}.{axis}"] = 0 if absent and part == "stride" else symbols[dim]
        elif argument.kind == "resident_clusters":
            inputs[name] = rng.randint(1, 300)
        elif argument.kind == "constant":
            continue
        elif argument.kind != "scalar":
            inputs[name] = address
        elif dtype.startswith("fp"):
            inputs[name] = rng.choice(_FLOATS) if rng.random() < wildness else rng.uniform(-1, 1) * rng.choice(_SCALES)
        elif dtype == "bool":
            inputs[name] = rng.getrandbits(1)
        else:
            bits, signed = int(dtype.removeprefix("u").removeprefix("int")), dtype.startswith("int")
            value = integer(bits - signed, argument.divisibility)
            inputs[name] = -value - argument.divisibility if signed and rng.random() < wildness else value
    return inputs


class NativeHost:
    """The compiler's host code for a kernel, linked to a recorder in place of the CUDA runtime."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        # The DSL leaves signed overflow undefined, where a plan wraps. Without these flags, the native code wraps too.
        text = re.sub(r" overflow<[a-z, ]*>", "", module_text(compiled.lowered.get_bitcode()))
        # `fastmath=True` allows the exact result, which a plan gives, and also others.
        text = re.sub(r"#llvm.fastmath<[a-z, ]*>", "#llvm.fastmath<none>", text)
        lowered = CompiledMlirArtifact.from_textual_form(text.encode())
        compiler = CuteCompiler()
        # This adds no wrapper. The default one refuses some of the signatures that a plan serves.
        compiler.set_abi(Abi.Tbd)
        code = compiler.compile_to(lowered, ArtifactType.Object).get_data()
        # LLVM passes a struct as its scalars, one by one, and a 16-bit float in the low half of a 32-bit one.
        kinds = [
            (("float", "f32") if item.bits <= 32 else ("double", "f64")) if item.is_float else ("uint64_t", "integer")
            for item in compiled.inputs
        ]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "host.o").write_bytes(code)
            _gcc(
                "-DPARAMETERS=" + ",".join(c_type for c_type, _ in kinds),
                "-DARGUMENTS=" + ",".join(f"values[{i}].{member}" for i, (_, member) in enumerate(kinds)),
                *("-shared", "-fPIC", "-Wl,-z,defs,-Bsymbolic", "-o", folder / "host.so"),
                *(Path(__file__).with_suffix(".c"), folder / "host.o"),
            )
            self._library = ctypes.CDLL(str(folder / "host.so"))
        handle = ctypes.byref(ctypes.c_void_p())
        if self._library.cuda_init(handle) or self._library.cuda_load(handle):
            raise BuildError("the compiler's host code did not load")
        self._host = self._library[compiled.lowered.metadata[0].symbol_name]

    def run(self, inputs: Mapping[str, Any]) -> list[Launch] | None:
        """The launches, in which undefined bytes hold anything. `None` if the host function fails."""
        launches = []

        def record(config: int, name: bytes, pointers: Any) -> None:
            *sizes, shared, stream, table, count = _CONFIG.unpack(ctypes.string_at(config, _CONFIG.size))
            kernel = self._compiled.cubin.kernels[name.decode()]
            params = b""
            for number, (offset, size) in enumerate(zip(kernel.param_offsets, kernel.param_sizes, strict=True)):
                params = params.ljust(offset, b"\0") + ctypes.string_at(pointers[number], size)
            attributes = tuple(_ATTRIBUTE.iter_unpack(ctypes.string_at(table, count * _ATTRIBUTE.size)))
            grid, block, places = tuple(sizes[:3]), tuple(sizes[3:]), (kernel.param_offsets, kernel.param_sizes)
            launches.append(Launch(name.decode(), grid, block, shared, stream, attributes, params, *places))

        values = b"".join(_encode(item, inputs[item.name]).ljust(8, b"\0") for item in self._compiled.inputs)
        return None if self._library.oracle_run(self._host, values, _Recorder(record)) else launches


def _encode(item: Input, value: Any) -> bytes:
    if not item.is_float:
        return (value % (1 << item.bits)).to_bytes(8, "little")
    if item.bits == 64:
        return bytes(ctypes.c_double(value))
    single = ctypes.c_float(value)
    if item.half == "bf16":
        return round(int.from_bytes(bytes(single), "little") / 2**16).to_bytes(2, "little")
    if item.half == "f16":
        return struct.pack("<e", single.value * math.inf if abs(single.value) >= _HALF_OVERFLOW else single.value)
    return bytes(single)


def _gcc(*arguments: str | Path) -> None:
    try:
        subprocess.run(["gcc", *arguments], check=True, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise BuildError("checking a launch plan needs gcc on PATH. Install it.") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"gcc could not link the compiler's host code:\n{error.stderr}") from error


def _differences(plan: Plan, planned: list[Launch], native: list[Launch] | None) -> Iterator[str]:
    def differing(uses: Iterable[Iterable[Field]], ours: bytes, theirs: bytes) -> list[int]:
        """Of the bytes that are defined in every one of these uses of a kernel or an attribute."""
        defined = [{at + i for at, node in use for i in range(field_bytes(plan.nodes[node]))} for use in uses]
        return sorted(at for at in set.intersection(*defined) if ours[at] != theirs[at])

    if native is None or len(native) != len(planned):
        yield f"it has {len(planned)} launches, and the host code " + ("fails" if native is None else f"{len(native)}")
        return
    for number, (ours, theirs) in enumerate(zip(planned, native, strict=True)):
        for part in ("kernel", "grid", "block", "shared_bytes", "stream"):
            if getattr(ours, part) != getattr(theirs, part):
                yield f"launch {number} has the {part} {getattr(ours, part)}, not {getattr(theirs, part)}"
        steps = [step for step in plan.steps if step.kernel == ours.kernel]
        if [key for key, _ in ours.attributes] != [key for key, _ in theirs.attributes]:
            yield f"launch {number} has other attributes"
        for (key, value), (_, expected) in zip(ours.attributes, theirs.attributes, strict=False):
            if differing((use for step in steps for k, use in step.attributes if k == key), value, expected):
                yield f"launch {number} has another value for attribute {key}"
        if offsets := differing((step.fields for step in steps), ours.params, theirs.params):
            yield f"launch {number} has other parameter bytes at {offsets}"

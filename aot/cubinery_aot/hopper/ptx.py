"""Single instructions. Shared addresses are Int32, global ones Int64, and packed data Int32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import cute_nvgpu, llvm

_CONSTRAINTS = {Float32: "f", Int32: "r", Uint32: "r", Int64: "l", Boolean: "b"}


def asm(text: str, results: Sequence[type], operands: Sequence[Any], *, pure: bool = False, tied: int = 0) -> list:
    """Inline PTX, in which `$i` counts the results and then the operands.

    The first `tied` operands share their registers with the results. Unless `pure`, instructions keep their order.
    """
    values = [Int32(operand) if isinstance(operand, int) else operand for operand in operands]
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results]
    constraints += [str(i) if i < tied else _CONSTRAINTS[type(value)] for i, value in enumerate(values)]
    types = [kind.mlir_type for kind in results]  # type: ignore[attr-defined]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None
    result = llvm.inline_asm(
        packed, [value.ir_value() for value in values], text, ",".join(constraints), has_side_effects=not pure
    )
    if len(types) > 1:
        return [kind(llvm.extractvalue(types[i], result, [i])) for i, kind in enumerate(results)]
    return [kind(result) for kind in results]


def run(text: str, *operands: Any) -> None:
    asm(text, [], operands)


def compute(text: str, result: type, *operands: Any) -> Any:
    return asm(text, [result], operands, pure=True)[0]


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def as_bits(value: Float32) -> Int32:
    return Int32(llvm.bitcast(Int32.mlir_type, value.ir_value()))


def as_float(bits: Int32) -> Float32:
    return Float32(llvm.bitcast(Float32.mlir_type, bits.ir_value()))


def shift_right(bits: Int32, count: Any) -> Int32:
    return Int32(Uint32(bits) >> Uint32(count))


def word(value: int) -> Int32:
    """A 32-bit pattern as a constant."""
    return Int32(value - (value >> 31 << 32))


def multiply(a: Float32, b: Float32) -> Float32:
    """Never fused with a sum, unlike `a * b`."""
    return compute("mul.rn.f32 $0, $1, $2;", Float32, a, b)


def fma(a: Float32, b: Float32, c: Float32) -> Float32:
    return compute("fma.rn.f32 $0, $1, $2, $3;", Float32, a, b, c)


def permute_bytes(low: Int32, high: Any, selector: Any) -> Int32:
    return compute("prmt.b32 $0, $1, $2, $3;", Int32, low, high, selector)


def shuffle(value: Any, lane: Any, mode: str = "idx") -> Any:
    limit = 0 if mode == "up" else 31
    return asm(f"shfl.sync.{mode}.b32 $0, $1, $2, {limit}, 0xffffffff;", [type(value)], [value, lane])[0]


def load_global(address: Int64, bits: int, predicate: Any, default: Any) -> Int32:
    """Zero-extended. Never through the read-only cache: the kernel before this one may have written it."""
    text = f"@$3 ld.global.u{bits} $0, [$2];"
    return asm(text, [Int32], [Int32(default), address, Boolean(predicate)], tied=1)[0]


def load_shared(address: Int32, bits: int = 32, kind: type = Int32) -> Any:
    return asm(f"ld.shared.{'b' if bits == 32 else 'u'}{bits} $0, [$1];", [kind], [address])[0]


def load_shared_vector(address: Int32, count: int, kind: type = Int32) -> list:
    return asm(f"ld.shared.v{count}.b32 {registers(0, count)}, [${count}];", [kind] * count, [address])


def store(space: str, address: Any, *values: Any, bits: int = 32) -> None:
    vector = f".v{len(values)}" if len(values) > 1 else ""
    run(f"st.{space}{vector}.b{bits} [$0], {registers(1, len(values)) if vector else '$1'};", address, *values)


def fence_proxy_async() -> None:
    """Orders this thread's ordinary accesses to shared memory with TMA's and WGMMA's."""
    run("fence.proxy.async.shared::cta;")


def barrier_sync(barrier: Any, threads: int) -> None:
    run(f"bar.sync $0, {threads};", barrier)


def barrier_arrive(barrier: Any, threads: int) -> None:
    run(f"bar.arrive $0, {threads};", barrier)


def mbarrier_init(address: Int32, arrivals: int) -> None:
    run(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", address)


def mbarrier_wait(address: Int32, parity: Any) -> None:
    run(
        "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra AGAIN; }", address, parity
    )


def mbarrier_arrive(address: Int32, predicate: Any = True, space: str = "cta") -> None:
    run(f"@$1 mbarrier.arrive.shared::{space}.b64 _, [$0];", address, Boolean(predicate))


def mbarrier_expect_tx(address: Int32, byte_count: Any, space: str = "cta", predicate: Any = True) -> None:
    run(f"@$2 mbarrier.arrive.expect_tx.shared::{space}.b64 _, [$0], $1;", address, byte_count, Boolean(predicate))


def in_cta(address: Int32, rank: Any) -> Int32:
    """The same shared address in another CTA of the cluster."""
    return compute("mapa.shared::cluster.u32 $0, $1, $2;", Int32, address, rank)


def store_to_cta(address: Int32, words: Sequence[Any], barrier: Int32) -> None:
    """Four words, to any CTA of the cluster. That CTA's `barrier` counts their bytes."""
    text = "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [$0], {$1, $2, $3, $4}, [$5];"
    run(text, address, *words, barrier)


def descriptor_address(atom: cute.CopyAtom) -> Int64:
    pointer = ir.Type.parse("!cute.ptr<!cute_nvgpu.tma_descriptor_tiled, generic, align<64>>")
    return Int64(cute_nvgpu.get_tma_desc_addr(pointer, cute_nvgpu.atom_make_exec_tma(atom._trait.value)).toint())


def tma_load(descriptor: Int64, coords: Sequence[Any], target: Int32, barrier: Int32, mask: Any = None) -> None:
    copy = f"cp.async.bulk.tensor.{len(coords)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = f"[$0], [$1, {registers(4, len(coords))}], [$2]"
    text = f"{copy} {operands};"
    if mask is not None:
        text = f"{{ .reg .b16 mask; cvt.u16.u32 mask, $3; {copy}.multicast::cluster {operands}, mask; }}"
    run(text, target, descriptor, barrier, 0 if mask is None else mask, *coords)


def tma_prefetch(descriptor: Int64, coords: Sequence[Any]) -> None:
    """Into L2, which stays coherent with whatever writes there later."""
    run(
        f"cp.async.bulk.prefetch.tensor.{len(coords)}d.L2.global [$0, {registers(1, len(coords))}];",
        descriptor,
        *coords,
    )


def tma_store(descriptor: Int64, coords: Sequence[Any], source: Int32) -> None:
    copy = f"cp.async.bulk.tensor.{len(coords)}d.global.shared::cta.bulk_group"
    run(f"{copy} [$0, {registers(2, len(coords))}], [$1];", descriptor, source, *coords)


def griddepcontrol_wait() -> None:
    """Waits for the previous kernel. With programmatic dependent launch, no access to global memory may come first."""
    run("griddepcontrol.wait;")


def griddepcontrol_launch_dependents() -> None:
    run("griddepcontrol.launch_dependents;")

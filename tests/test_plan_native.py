"""The plans of our own kernels, against the compiler's host code."""

import random
from itertools import islice
from pathlib import Path

import pytest

from cubinery._spec.variant import Variant
from cubinery._store.artifact import Artifact, sha256
from cubinery_aot.compiler import compile_kernel
from cubinery_aot.compiler.lowering import compile_source
from cubinery_aot.compiler.oracle import comparisons, draw_inputs
from cubinery_aot.providers.registry import PROVIDERS, resolve
from cubinery_aot.toolchain import toolchain
from plan_support import launched, patched

VARIANTS = {
    "plain": {"op": "gemm", "dtype": "bf16", "cluster": (2, 1)},
    "terms": {"op": "gemm", "dtype": "fp16", "layout": "mnm", "epilogue": ("c", "rowvec_bias"), "scheduler": "dynamic"},
    "gated": {
        "op": "gemm_gated",
        "dtype": "bf16",
        "gate_layout": "concat",
        "ragged": "m+gather",
        "epilogue": ("preact",),
    },
    "square sum": {"op": "gemm_sq_reduce", "dtype": "e4m3"},
    "block scaled": {"op": "gemm_amax", "dtype": "e2m1"},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_native_plan(name):
    variant = resolve(Variant.create(**VARIANTS[name], tile=(128, 128)))[0]
    compiled = compile_source(PROVIDERS["native"].source(variant), variant.arch)
    assert all(islice(comparisons(compiled), 500))

    # As the runtime calls it: the scalars and the addresses that are not null vary.
    rng = random.Random(0)
    for _ in range(20):
        inputs = draw_inputs(compiled.signature, rng)
        kinds = {"tensor": "{}.ptr", "pointer": "{}", "scratch": "{}"}
        names = [kinds[item.kind].format(item.name) for item in compiled.signature.arguments if item.kind in kinds]
        addresses = [name for name in names if inputs[name]]
        scalars = [item.name for item in compiled.signature.arguments if item.kind == "scalar"]
        scalars.remove("max_swizzle_size")  # A config's, so fixed for a launcher.
        assert patched(compiled.plan, inputs, addresses + scalars, addresses) == launched(compiled.plan, inputs)


def test_compile_kernel_gives_an_artifact_that_can_be_stored():
    (variant,) = resolve(Variant.create(**VARIANTS["plain"], tile=(128, 128)))
    artifact, cubin = compile_kernel(variant)
    assert Artifact.parse(artifact.dump(), Path("kernel.json")) == artifact
    assert (artifact.variant, artifact.cubin_sha256, artifact.toolchain) == (variant, sha256(cubin), toolchain())
    assert [launch.cluster for launch in artifact.plan.launches] == [(2, 1, 1)]


@pytest.mark.parametrize(
    ("name", "symbols"),
    [
        ("plain", ["gemm_bf16_kkn_128x128_c2x1_k64"]),
        ("square sum", ["gemm_sq_reduce_e4m3_to_bf16_kkn_128x128_k128", "sum_partials_gemm_sq_reduce_e4m3"]),
        ("block scaled", ["widen_a_gemm_amax_e2m1", "widen_b_gemm_amax_e2m1", "gemm_amax_e2m1_to_fp32"]),
    ],
)
def test_a_profile_shows_the_operation_types_and_tile(name, symbols):
    (variant,) = resolve(Variant.create(**VARIANTS[name], tile=(128, 128)))
    for launch, symbol in zip(compile_kernel(variant)[0].plan.launches, symbols, strict=True):
        assert launch.kernel.startswith(f"cubinery_{symbol}") and "128x128" in launch.kernel

"""Every key of a manifest, by where it may stand, with what it means. The reader and the JSON Schema both use these."""

from __future__ import annotations

from dataclasses import fields

from cubinery._spec.variant import LISTED_TERMS, TERM_KEYS, Variant

TOP = {
    "package": "The kernel wheel's name, version and licence, or its name alone.",
    "arch": "The GPU architectures of every entry that names none.",
    "cuda": "The CUDA major version that must compile it. By default, that of the installed DSL.",
    "defaults": "Keys that every entry starts from. Your own kernels and captures take only arch.",
    "kernels": "The entries, by name. A list is an axis, and an entry builds every combination of its axes.",
}
#: Top-level keys that start so are the user's own: a place for anchors.
OWN_PREFIXES = ("x-", ".", "_")
CUDA = ("12", "13")

PACKAGE = {
    "name": "The wheel's name, such as acme-kernels. By default custom-kernels.",
    "version": "The wheel's version, such as 1.2.0. By default 0.0.0.",
    "license": "The wheel's licence, as an SPDX expression such as Apache-2.0 or LicenseRef-Proprietary.",
    "license_files": "Your licence files, relative to the manifest. Those of packages that are compiled in are added.",
}

_MEANINGS = {
    "op": "The operation: a GEMM, or one with a fused activation, gate, gradient or reduction.",
    "dtype": "The element type of A.",
    "b_dtype": "The element type of B, or the format of a 4-bit weight. By default dtype.",
    "out_dtype": "The output's type. By default dtype; bf16 for FP8, e4m3 with out_scale, and fp32 for gemm_amax.",
    "arch": "The GPU architecture. By default sm_90a, which is Hopper.",
    "provider": "Whose kernel is compiled. By default native on Hopper; on Blackwell quack, or cudnn for gemm_amax.",
    "layout": "The contiguous dimension of A, B and the output: kkn forward, knn input gradient, mnn weight gradient.",
    "epilogue": f"What is fused after the product: none, or terms joined by +: {', '.join(LISTED_TERMS)}.",
    "function": 'Your own epilogue, as "module:function", after the terms of a gemm.',
    **{
        key: {
            "dtype": f"The element type of {term}, where the epilogue has it.",
            "major": f"The contiguous dimension of {term}, where the epilogue has it. By default the output's.",
        }[what]
        for key in TERM_KEYS
        for term, what in [key.rsplit("_", 1)]
    },
    "accumulate": "How FP8 products are summed: exact by default, or fast, which a call must ask for too.",
    "activation": "The activation of gemm_act and gemm_dact, or the gate of gemm_gated and gemm_dgated.",
    "gate_layout": "Whether a gated weight's gate and up rows alternate (interleaved) or are its halves (concat).",
    "ragged": "For a grouped GEMM, the dimension in which the groups differ and how they are given. By default none.",
    "b_scale": "For block-scaled FP8, the block of B that shares a scale. By default there are no scales.",
    "sf_dtype": "The type of gemm_amax's block scales. By default e8m0.",
    "sf_vec_size": "How many values share a scale in gemm_amax. By default 16 with e4m3 scales, else 32.",
    "packing_version": "The order of a 4-bit weight's bytes. Leave it out: each release builds its own.",
    "tile": "A CTA's output rows by columns, as 128x256; 128x256x64 adds the depth. auto is a set for all sizes.",
    "cluster": "CTAs along the rows by CTAs along the columns, as 2x1. By default auto.",
    "pingpong": "Whether two warp groups take turns at tiles, so that an epilogue overlaps MMAs. By default auto.",
    "swap_ab": "Whether the kernel computes the transposed product, which suits few rows. By default auto.",
    "split_k": "The number of parts into which K is split. By default auto.",
    "stages": "The number of pipeline stages. By default auto.",
    "scheduler": "How CTAs get tiles. static, dynamic (work stealing) and stream_k are persistent. By default auto.",
}
#: The axes of a GEMM entry.
VARIANT = {field.name: _MEANINGS[field.name] for field in fields(Variant)}

COMBINING = {
    "configs": "Mappings of values that go together. Each is multiplied by the entry's other axes.",
    "exclude": "Mappings. A variant is dropped if it matches every key of one; a list there means any of.",
    "extends": "The name of the entry that this one starts from, which is built too.",
}

#: An entry that is no GEMM is of one of these two kinds, and takes only its own keys and the shared ones.
USER_KINDS = {
    "entry": {
        "entry": 'Your own kernel: the "module:function" that returns a @cute.jit callable and its fake arguments.',
        "options": 'Flags for the DSL\'s compiler, as cute.compile takes them: "--opt-level 2".',
        "writes": "The arguments that the kernel changes. By default it may change any.",
    },
    "capture": {
        "capture": 'A library\'s kernels: the "module:function" that calls the library on the device that it is given.',
        "multiprocessors": "The number of SMs that the library is told. By default the A100's, H100's or B200's.",
    },
}
USER_SHARED = {
    "params": "The function's keyword arguments. A list is an axis.",
    "arch": VARIANT["arch"],
    **COMBINING,
}
USER = {**USER_KINDS["entry"], **USER_KINDS["capture"], **USER_SHARED}

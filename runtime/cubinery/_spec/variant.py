"""The variant record: what one kernel computes, and how it is tiled."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

from cubinery.records import Record

BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "e4m3": 8, "e5m2": 8, "e2m1": 4}
HALF = ("bf16", "fp16")
FP8 = ("e4m3", "e5m2")
WIDE = (*HALF, "fp32")

VECTORS = ("rowvec_bias", "colvec_bias", "rowvec_scale", "colvec_scale")
#: Terms whose argument may be null, so that a variant built with them also serves calls without them.
NULLABLE_TERMS = ("c", *VECTORS, "preact")
TERMS = ("c", *VECTORS, "add_to_output", "stochastic", "preact")

ACTIVATIONS = ("none", "relu", "relu_sq", "silu", "gelu_tanh_approx", "gelu_erf", "quick_gelu", "tanh")
GATES = ("swiglu", "swiglu_oai", "reglu", "geglu", "glu")

#: The values of each key that takes one of a fixed set.
CHOICES: dict[str, tuple[Any, ...]] = {
    "op": ("gemm", "gemm_act", "gemm_gated", "gemm_sq_reduce", "gemm_amax"),
    "arch": ("sm_90a", "sm_100a", "sm_100f", "sm_103a", "sm_110a"),
    "provider": ("native", "quack", "cudnn"),
    "dtype": (*HALF, *FP8, "e2m1"),
    "b_dtype": (*HALF, *FP8, "e2m1"),
    "out_dtype": (*WIDE, *FP8, "e2m1"),
    "layout": tuple(a + b + out for a in "km" for b in "kn" for out in "nm"),
    **{f"{term}_dtype": WIDE for term in NULLABLE_TERMS},
    "c_major": ("n", "m"),
    "preact_major": ("n", "m"),
    "accumulate": ("exact", "fast"),
    "activation": (*ACTIVATIONS, *GATES),
    "gate_layout": ("interleaved", "concat"),
    "ragged": ("none", "m", "k", "m+gather", "k+gather"),
    "sf_dtype": ("e8m0", "e4m3"),
    "sf_vec_size": (32, 16),
    "scheduler": ("static", "dynamic", "grid"),
}

#: The keys that change how fast a kernel is but not what it computes. `None` stands for `auto`.
TILING = ("tile", "cluster", "pingpong", "swap_ab", "split_k", "stages", "scheduler")


class Variant(Record):
    """One combination of manifest keys.

    Make one with `create`, which fills in the defaults and sets keys that do not apply to `None`, so that equal
    kernels compare equal. A call is described by a variant too, with the tiling left open.
    """

    op: str
    dtype: str
    b_dtype: str
    out_dtype: str
    arch: str = "sm_90a"
    provider: str = "native"
    layout: str = "kkn"
    epilogue: tuple[str, ...] = ()
    c_dtype: str | None = None
    c_major: str | None = None
    preact_dtype: str | None = None
    preact_major: str | None = None
    rowvec_bias_dtype: str | None = None
    colvec_bias_dtype: str | None = None
    rowvec_scale_dtype: str | None = None
    colvec_scale_dtype: str | None = None
    accumulate: str = "exact"
    activation: str | None = None
    gate_layout: str | None = None
    ragged: str = "none"
    sf_dtype: str | None = None
    sf_vec_size: int | None = None
    #: Rows and columns of `A · Bᵀ` for one block, then the depth of a stage, which a built variant always states.
    tile: tuple[int, ...] | None = None
    cluster: tuple[int, int] | None = None
    pingpong: bool | None = None
    swap_ab: bool | None = None
    split_k: int | None = None
    stages: int | None = None
    scheduler: str | None = None

    @classmethod
    def create(cls, *, op: str, dtype: str, **keys: Any) -> Variant:
        """Fill in defaults for keys that are absent or `None`. `rules` says whether the result is valid."""
        given = {key: value for key, value in keys.items() if value is not None}
        terms = tuple(sorted(set(given.get("epilogue", ())), key=TERMS.index))
        half = dtype if dtype in HALF else "bf16"
        scaled = op == "gemm_amax"
        always = {
            "b_dtype": dtype,
            "out_dtype": default_out_dtype(op, dtype),
            "provider": "native" if given.get("arch", "sm_90a") == "sm_90a" else "cudnn" if scaled else "quack",
        }
        out_major = given.get("layout", "kkn")[2]
        # Each key's default, or None where the key does not apply.
        conditional: dict[str, Any] = {
            "activation": {"gemm_act": "none", "gemm_gated": "swiglu"}.get(op),
            "gate_layout": "interleaved" if op == "gemm_gated" else None,
            "sf_dtype": "e8m0" if scaled else None,
            "sf_vec_size": (16 if given.get("sf_dtype") == "e4m3" else 32) if scaled else None,
            **{f"{term}_major": out_major if term in terms else None for term in ("c", "preact")},
        }
        for term in NULLABLE_TERMS:
            is_fp32 = term == "colvec_scale" or (term == "rowvec_scale" and dtype in FP8)
            conditional[f"{term}_dtype"] = None if term not in terms else "fp32" if is_fp32 else half
        applied = {key: default and given.get(key, default) for key, default in conditional.items()}
        shapes: dict[str, Any] = {key: tuple(given[key]) for key in ("tile", "cluster") if key in given}
        settled: dict[str, Any] = {**always, **given, **applied, **shapes, "epilogue": terms}
        return cls(op=op, dtype=dtype, **settled)

    def keys(self) -> dict[str, Any]:
        """The keys that are set; `Variant.create(**variant.keys())` gives the variant back."""
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}

    def untiled(self) -> Variant:
        """What the variant computes, with every tiling key left open."""
        open_keys: dict[str, Any] = dict.fromkeys(TILING)
        return replace(self, **open_keys)

    def entry(self) -> dict[str, str]:
        """The shortest manifest entry for this variant, with values spelt as in a manifest."""
        keys = self.keys()
        for key in list(keys)[2:]:
            rest = {other: value for other, value in keys.items() if other != key}
            if Variant.create(**rest) == self:
                keys = rest
        return {key: spell(key, value) for key, value in keys.items()}

    @property
    def ragged_axis(self) -> str | None:
        """`"m"`, `"k"`, or `None` for a dense variant."""
        return None if self.ragged == "none" else self.ragged[0]

    @property
    def gathers(self) -> bool:
        return self.ragged.endswith("+gather")

    @property
    def block_tile(self) -> tuple[int, int]:
        """One block's rows and columns. On Blackwell, a pair of blocks can share a tile along its MMA's rows."""
        assert self.tile and self.cluster
        sides, axis = list(self.tile[:2]), int(bool(self.swap_ab))
        if self.provider == "quack" and self.arch != "sm_90a" and self.cluster[axis] % 2 == 0 and sides[axis] >= 128:
            sides[axis] //= 2
        return sides[0], sides[1]

    @property
    def name(self) -> str:
        """A readable name that is safe in a path. Variants that differ only in minor keys can share it."""
        inputs = self.dtype if self.b_dtype == self.dtype else f"{self.dtype}x{self.b_dtype}"
        parts = [
            self.op,
            self.activation,
            self.gate_layout,
            inputs if self.out_dtype == inputs else f"{inputs}_to_{self.out_dtype}",
            self.sf_dtype and f"{self.sf_dtype}v{self.sf_vec_size}",
            self.accumulate == "fast" and "fast",
            self.layout,
            *self.epilogue,
            self.ragged_axis and "ragged_" + self.ragged.replace("+", "_"),
            self.tile and spell("tile", self.tile[:2]),
            self.cluster and self.cluster != (1, 1) and "c" + spell("cluster", self.cluster),
            self.pingpong and "pingpong",
            self.swap_ab and "swap",
            (self.split_k or 1) > 1 and f"split{self.split_k}",
            self.scheduler != "static" and self.scheduler,
            self.provider != "native" and self.provider,
        ]
        return "-".join(str(part) for part in parts if part)


def default_out_dtype(op: str, dtype: str) -> str:
    return "fp32" if op == "gemm_amax" else dtype if dtype in HALF else "bf16"


def spell(key: str, value: Any) -> str:
    """A key's value as a manifest writes it."""
    if key == "epilogue":
        return "+".join(value) or "none"
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "auto" if value is None and key in TILING else str(value)

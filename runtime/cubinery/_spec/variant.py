"""The variant record: what one kernel computes, and how it is tiled."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from cubinery._spec import architectures, packing
from cubinery._spec.architectures import ARCHITECTURES, Architecture
from cubinery._spec.block_scales import B_SCALES
from cubinery._spec.formats import FORMATS, FP8, WIDE, Format, format_of
from cubinery._spec.operations import ACTIVATIONS, GATES, OPERATIONS, TERMS, Operation, Term
from cubinery._spec.record import Record

if TYPE_CHECKING:
    from cubinery._spec.functions import Function

#: What `epilogue` can list, in the order in which a variant has them.
LISTED_TERMS = tuple(name for name, term in TERMS.items() if not term.implied)
#: Terms whose argument may be null, so that a variant built with them also serves calls without them.
NULLABLE_TERMS = tuple(name for name, term in TERMS.items() if term.nullable)
VECTORS = tuple(name for name in NULLABLE_TERMS if len(TERMS[name].axes) == 1 and TERMS[name].role == "input")
#: The type of each such term's array and, of a matrix, the contiguous axis.
TERM_KEYS: dict[str, tuple[str, ...]] = {
    f"{name}_{key}": choices
    for name in NULLABLE_TERMS
    for key, choices in (("dtype", WIDE), ("major", ("n", "m")))[: len(TERMS[name].axes)]
    if not TERMS[name].dtype
}
#: For each provider, whether it takes operands without scales, and whether it takes block-scaled ones.
TAKES = {"native": (True, True), "quack": (True, False), "cudnn": (False, True)}
_DTYPES = tuple(dict.fromkeys(it.dtype for it in FORMATS))

#: The values of each key that takes one of a fixed set.
CHOICES: dict[str, tuple[Any, ...]] = {
    "op": tuple(OPERATIONS),
    "arch": tuple(ARCHITECTURES),
    "provider": tuple(TAKES),
    "dtype": _DTYPES,
    "b_dtype": (*_DTYPES, *packing.PACKED),
    "packing_version": (packing.VERSION,),
    "out_dtype": (*WIDE, *FP8, "e2m1"),
    "layout": tuple(a + b + out for a in "km" for b in "kn" for out in "nm"),
    **TERM_KEYS,
    "accumulate": ("exact", "fast"),
    "activation": (*ACTIVATIONS, *GATES),
    "gate_layout": ("interleaved", "concat"),
    "ragged": ("none", "m", "k", "m+gather", "k+gather", "m+indices", "masked"),
    "b_scale": B_SCALES,
    "sf_dtype": tuple(dict.fromkeys(it.scale_dtype for it in FORMATS if it.scale_dtype)),
    "sf_vec_size": tuple(dict.fromkeys(it.scale_block[1] for it in FORMATS if it.scale_block)),
    "scheduler": ("static", "dynamic", "grid", "stream_k"),
}

#: The keys that change how fast a kernel is but not what it computes. `None` stands for `auto`.
TILING = ("tile", "cluster", "pingpong", "swap_ab", "split_k", "stages", "scheduler")
_CONDITIONAL = (*TERM_KEYS, "activation", "gate_layout", "sf_dtype", "sf_vec_size", "packing_version")


class Variant(Record):
    """One combination of manifest keys.

    Make one with `create`, which fills in the defaults and sets keys that do not apply to `None`, so that equal
    kernels compare equal. A call is described by a variant too, with the tiling left open.
    """

    op: str
    dtype: str
    b_dtype: str
    out_dtype: str
    arch: str = architectures.DEFAULT
    provider: str = "native"
    layout: str = "kkn"
    epilogue: tuple[str, ...] = ()
    function: Function | None = None
    # A field for each of `TERM_KEYS`.
    vars()["__annotations__"].update(dict.fromkeys(TERM_KEYS, "str | None"))
    vars().update(dict.fromkeys(TERM_KEYS))
    accumulate: str = "exact"
    activation: str | None = None
    gate_layout: str | None = None
    ragged: str = "none"
    b_scale: str | None = None
    sf_dtype: str | None = None
    sf_vec_size: int | None = None
    packing_version: int | None = None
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
        operation, terms = OPERATIONS[op], tuple(name for name in LISTED_TERMS if name in given.get("epilogue", ()))
        if "function" in given and op == "gemm":
            operation = given["function"].operation()
        # The keys that apply only to some variants, with their defaults.
        applying: dict[str, Any] = {key.name: key.values[0] for key in operation.keys}
        for name in filter(NULLABLE_TERMS.__contains__, terms):
            applying[f"{name}_dtype"] = TERMS[name].default_dtype(dtype)
            applying[f"{name}_major"] = given.get("layout", "kkn")[2]
        if operation.scale_layout:
            scales = format_of(dtype, given.get("sf_dtype", CHOICES["sf_dtype"][0]))
            applying.update(sf_dtype=scales.scale_dtype, sf_vec_size=scales.scale_block and scales.scale_block[1])
        if given.get("b_dtype") in packing.PACKED:
            applying["packing_version"] = packing.VERSION
        providers = ARCHITECTURES[given.get("arch", cls.arch)].providers
        provider = next((it for it in providers if TAKES[it]["sf_dtype" in applying]), cls.provider)
        settled = {"b_dtype": dtype, "out_dtype": operation.out_dtype(dtype, terms), "provider": provider, **given}
        settled.update({key: given.get(key, applying[key]) if key in applying else None for key in _CONDITIONAL})
        settled.update({key: tuple(given[key]) for key in ("tile", "cluster") if key in given}, epilogue=terms)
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
    def operation(self) -> Operation:
        return self.function.operation() if self.function else OPERATIONS[self.op]

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    @property
    def terms(self) -> tuple[Term, ...]:
        """The whole epilogue, with what the operation implies, in the order in which it applies."""
        return tuple(term for term in self.operation.terms if term.implied or term.name in self.epilogue)

    def has(self, term: str) -> bool:
        return any(it.name == term for it in self.terms)

    def options(self) -> dict[str, Any]:
        """The keywords, other than arrays, with which a call asks for this variant."""
        unsaid = ("none", "exact", self.out_dtype)
        keys = {name: value for name, value in self.keys().items() if name in self.operation.options}
        switches = {term.switch.name: term.switch.values[1] for term in self.terms if term.switch}
        return {name: value for name, value in {**keys, **switches}.items() if value not in unsaid}

    def dtype_of(self, term: str) -> Any:
        """Of a term's array; `None` if the variant lacks it."""
        if (fixed := self.operation.fixed.get(term)) and self.has(term):
            return self.out_dtype if fixed.dtype == "out" else fixed.dtype
        return getattr(self, f"{term}_dtype", None)

    def major_of(self, term: str) -> Any:
        if (fixed := self.operation.fixed.get(term)) and fixed.axes == "mn" and self.has(term):
            return "n"
        return getattr(self, f"{term}_major", None)

    @property
    def halves_b(self) -> bool:
        """Whether B is a gate's half and an up's."""
        return self.gate_layout == "concat" and self.operation.merges == 2

    @property
    def a_format(self) -> Format:
        return format_of(self.dtype, self.sf_dtype, self.sf_vec_size)

    @property
    def b_format(self) -> Format:
        return format_of(self.b_dtype, self.sf_dtype, self.sf_vec_size)

    @property
    def block_scaled(self) -> bool:
        return self.sf_dtype is not None

    @property
    def packed(self) -> bool:
        """Whether B is a `PackedWeight`."""
        return self.b_dtype in packing.PACKED

    @property
    def ragged_axis(self) -> str | None:
        """`"m"` or `"k"`, along which the groups follow each other. `None` for a dense or a masked variant."""
        return None if self.ragged in ("none", "masked") else self.ragged[0]

    @property
    def masked(self) -> bool:
        return self.ragged == "masked"

    @property
    def indexed(self) -> bool:
        """Whether `m_indices` gives the groups."""
        return self.ragged == "m+indices"

    @property
    def grouped(self) -> bool:
        """Whether only the device knows the batches' sizes."""
        return self.ragged != "none"

    @property
    def ragged_rows(self) -> bool:
        """Whether they differ in m."""
        return self.masked or self.ragged_axis == "m"

    @property
    def gathers(self) -> bool:
        return self.ragged.endswith("+gather")

    @property
    def block_tile(self) -> tuple[int, int]:
        """One block's rows and columns. On Blackwell, a pair of blocks can share a tile along its MMA's rows."""
        assert self.tile and self.cluster
        sides, axis = list(self.tile[:2]), int(bool(self.swap_ab))
        if self.provider == "quack" and self.architecture.generation == "Blackwell" and self.cluster[axis] % 2 == 0:
            sides[axis] //= 2 if sides[axis] >= 128 else 1
        return sides[0], sides[1]

    @property
    def name(self) -> str:
        """A readable name that is safe in a path. Variants that differ only in minor keys can share it."""
        inputs = self.dtype if self.b_dtype == self.dtype else f"{self.dtype}x{self.b_dtype}"
        parts = [
            self.op,
            self.function and self.function.name.partition(":")[2].strip("_")[:60],
            self.activation,
            self.gate_layout,
            inputs if self.out_dtype == inputs else f"{inputs}_to_{self.out_dtype}",
            self.sf_dtype and f"{self.sf_dtype}v{self.sf_vec_size}",
            self.b_scale and f"scale{self.b_scale}",
            self.accumulate == "fast" and "fast",
            self.layout,
            *self.epilogue,
            self.grouped and "ragged_" + self.ragged.replace("+", "_"),
            self.tile and spell("tile", self.tile[:2]),
            self.cluster and self.cluster != (1, 1) and "c" + spell("cluster", self.cluster),
            self.pingpong and "pingpong",
            self.swap_ab and "swap",
            (self.split_k or 1) > 1 and f"split{self.split_k}",
            self.scheduler != "static" and self.scheduler,
            self.provider != "native" and self.provider,
        ]
        return "-".join(str(part) for part in parts if part)


def spell(key: str, value: Any) -> str:
    """A key's value as a manifest writes it."""
    if key == "epilogue":
        return "+".join(value) or "none"
    if key == "function" and value:
        return f'"{value.name}"'
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "auto" if value is None and key in TILING else str(value)

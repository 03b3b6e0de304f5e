"""Each epilogue term and each operation, described once.

The manifest, the rules, the calls' checks, the fake tensors, the torch operators and the test cases are all derived
from these records. What a term computes is in the kernels, and a second time in `verify`'s reference.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from cubinery._spec.formats import FP8, HALF, SCALE_LAYOUTS, WIDE
from cubinery._spec.packing import unpacked
from cubinery.errors import ArgumentError


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    #: For a variant `v` that breaks it.
    message: str


class Scalar(NamedTuple):
    """A number, or a one-element array that is read on the device. A kernel takes it as `NAME` and `NAME_ptr`."""

    name: str
    dtype: str
    #: With `None`, giving it asks for the term; or it must be given, if that is implied.
    default: int | float | None


class Option(NamedTuple):
    """A keyword that takes part in choosing the kernel."""

    name: str
    #: The first is a variant's default.
    values: tuple[Any, ...]
    #: A call's.
    default: Any


def _half(dtype: str) -> str:
    return dtype if dtype in HALF else "bf16"


class Term(NamedTuple):
    name: str
    #: The call's keyword for its array, and the axes of the product that the array spans.
    array: str | None = None
    axes: str = ""
    #: An "output", or an "input" that is not implied, may be left out, also where the kernel has the term. A "result"
    #: is allocated unless it is given, and is returned. Other libraries' signatures have two more: a "running"
    #: result is not zeroed first, and "parts" takes the place of the `partials`. "scales" are those of `out`, which a
    #: kernel with the term always writes.
    role: str = "input"
    #: From A's type, the default of the variant's key `NAME_dtype`.
    default_dtype: Callable[[str], str] = _half
    #: Beside an array it is that array's factor, and 0 leaves the array unread.
    scalar: Scalar | None = None
    #: The call's option whose second value asks for the term.
    switch: Option | None = None
    #: Keys of the variant that are also options of the call.
    keys: tuple[Option, ...] = ()
    #: It is in every kernel of its operations. The others are listed under a variant's `epilogue`.
    implied: bool = False
    #: How many columns it turns into one.
    merges: int = 1
    #: It adds to the contents of `out`.
    reads_out: bool = False
    #: Scratch for each tile's part of the result, which a second launch adds up. A result without it is zeroed first.
    partials: str | None = None
    reduces: str = "sum"
    rules: tuple[Rule, ...] = ()
    #: It does nothing by itself: the operation's function, such as a gate, reads or writes it.
    of_function: bool = False
    #: Its array's one type, in place of a key; "out" is that of `out`. Such a matrix is contiguous in n.
    dtype: str | None = None
    #: For each column of the product: those of its array or, without one, those that it gives `out`.
    columns: float = 1

    @property
    def keyword(self) -> str:
        return self.array or (self.scalar.name if self.scalar else self.name)

    @property
    def strided(self) -> bool:
        """Whether its array is a matrix or a vector along the product's axes, with any strides."""
        return bool(self.array) and not self.reduced and self.role != "scales"

    @property
    def reduced(self) -> bool:
        """Whether its array is a reduction, which is contiguous fp32."""
        return bool(self.partials) or (self.role in ("result", "running") and self.axes != "mn")

    @property
    def nullable(self) -> bool:
        return self.array is not None and self.role in ("input", "output") and not self.implied


#: With `m_indices`, each run of so many rows is of one group.
INDEXED_ROWS = 128
ACTIVATIONS = ("none", "relu", "relu_sq", "silu", "gelu_tanh_approx", "gelu_erf", "quick_gelu", "tanh")
GATES = ("swiglu", "swiglu_oai", "reglu", "geglu", "glu")
GATE_LAYOUT = Option("gate_layout", ("interleaved", "concat"), None)
_ACTIVATION = Option("activation", ACTIVATIONS, None)
_GATE = Option("activation", GATES, "swiglu")
_IS_ACTIVATION = Rule(
    lambda v: v.activation in ACTIVATIONS,
    "{v.activation} is a gate, for gemm_gated; {v.op} takes " + ", ".join(ACTIVATIONS),
)
_IS_GATE = Rule(lambda v: v.activation in GATES, "{v.activation} is not a gate; {v.op} takes " + ", ".join(GATES))
_LIKE_PREACT = Rule(
    lambda v: v.out_dtype in HALF and v.layout[2] == "n",
    "the pre-activation and its gradient are bf16 or fp16, and contiguous in n",
)

_TERMS = (
    Term("alpha", scalar=Scalar("alpha", "fp32", 1.0), implied=True),
    Term("c", "c", "mn", scalar=Scalar("beta", "fp32", 1.0)),
    Term("rowvec_bias", "rowvec_bias", "n"),
    Term("colvec_bias", "colvec_bias", "m"),
    Term("rowvec_scale", "rowvec_scale", "n", default_dtype=lambda dtype: "fp32" if dtype in FP8 else _half(dtype)),
    Term("colvec_scale", "colvec_scale", "m", default_dtype=lambda dtype: "fp32"),
    Term(
        "add_to_output",
        switch=Option("add_to_output", (False, True), False),
        reads_out=True,
        rules=(
            Rule(lambda v: v.out_dtype in WIDE, "add_to_output needs an fp32, fp16 or bf16 output, not {v.out_dtype}"),
            Rule(lambda v: not v.ragged_rows, "add_to_output does not combine with ragged m or masked_m"),
        ),
    ),
    Term(
        "stochastic",
        scalar=Scalar("sr_seed", "uint32", 0),
        switch=Option("rounding", ("nearest", "stochastic"), "nearest"),
        rules=(Rule(lambda v: v.out_dtype == "bf16", "stochastic rounding needs a bf16 output, not {v.out_dtype}"),),
    ),
    Term("preact", "preact_out", "mn", role="output"),
    Term("activation", keys=(_ACTIVATION,), implied=True, rules=(_IS_ACTIVATION,)),
    Term(
        "gate",
        keys=(_GATE, GATE_LAYOUT),
        implied=True,
        merges=2,
        rules=(
            _IS_GATE,
            Rule(
                lambda v: v.out_dtype in HALF or v.has("out_scale"),
                "the gated output is bf16 or fp16, or e4m3 with out_scale, not {v.out_dtype}",
            ),
            Rule(
                lambda v: "m" not in (v.layout[2], v.major_of("preact")),
                "the gated output and its pre-activation must be contiguous in n",
            ),
        ),
    ),
    Term(
        "out_scale",
        "out_scale",
        "m.",
        role="scales",
        rules=(
            Rule(lambda v: v.out_dtype == "e4m3", "with out_scale the output is e4m3, not {v.out_dtype}"),
            Rule(lambda v: v.layout[2] == "n", "with out_scale the output must be contiguous in n"),
            Rule(lambda v: not v.packed, "out_scale does not combine with a packed weight; use quantize_fp8"),
        ),
    ),
    Term("sum_sq", "sum_sq_out", "m", role="result", implied=True, partials="partials"),
    Term("amax", "amax_out", role="result", implied=True),
    Term("limit", scalar=Scalar("limit", "fp32", None), of_function=True),
    Term("saved_preact", "preact", "mn", implied=True, of_function=True, dtype="out"),
    Term("postact", "postact_out", "mn", role="output", of_function=True, dtype="out"),
    Term("colvec_reduce", "colvec_reduce_out", "m", "output", partials="partials", of_function=True, dtype="fp32"),
    Term("dact", keys=(_ACTIVATION,), implied=True, rules=(_IS_ACTIVATION, _LIKE_PREACT)),
    Term("dgate", keys=(_GATE, GATE_LAYOUT), implied=True, columns=2, rules=(_IS_GATE, _LIKE_PREACT)),
)
TERMS = {term.name: term for term in _TERMS}


class Operation:
    """A public call: `out`, and its terms' results, from the product of A and B."""

    def __init__(
        self,
        name: str,
        *terms: str | Term,
        ragged: str = "m",
        scale_layout: str | None = None,
        out_dtype: str | None = None,
        positional: tuple[str, ...] = (),
        function: Any = None,
        transposed: tuple[str, ...] = (),
    ) -> None:
        """`terms` are in the order in which they apply. `ragged` has the axes that can be cut into groups.

        `function` is the record of a user's epilogue function, if the terms were made from one. `transposed` names the
        operands that a call passes as `(..., rows)`: all their leading dimensions are k.
        """
        self.transposed = transposed
        self.name, self.ragged, self.scale_layout, self._out_dtype = name, ragged, scale_layout, out_dtype
        self.terms = tuple(TERMS[term] if isinstance(term, str) else term for term in terms)
        self.merges = max(term.merges for term in self.terms)
        #: Of `out`, for each column of the product. A function that only reduces has none.
        self.columns = next((it.columns for it in self.terms if not it.array and it.columns != 1), 1 / self.merges)
        #: `Library.bind` and messages call it by its `label`.
        self.function, self.label = function, function.name if function else name
        #: Whether the product's columns come in pairs.
        self.paired = self.merges == 2 or bool(function and function.pairs)
        self.scales = SCALE_LAYOUTS[scale_layout].arguments if scale_layout else ()
        self.positional = ("a", "b", *self.scales, *positional)
        self.required = (
            *self.positional,
            *(it.keyword for it in self.terms if it.of_function and it.implied and it.role == "input"),
        )
        self.keys = tuple(key for term in self.terms for key in term.keys)
        #: The terms that have a `dtype`, by name.
        self.fixed = {term.name: term for term in self.terms if term.dtype}
        self.scalars = tuple(term.scalar for term in self.terms if term.scalar)

        with_arrays = [term for term in self.terms if term.array]
        self.results = ("out", *(str(term.array) for term in with_arrays if term.role in ("result", "running")))
        self.results = tuple(it.name for it in function.outputs) if function else self.results
        written = (str(term.array) for term in with_arrays if term.role != "input")
        self.written = (*["out"] * bool(self.columns), "workspace", *written)
        forms = (
            next(((name, it.axes, it.columns, it.dtype or "fp32") for it in with_arrays if it.array == name), None)
            or (name, "mn", self.columns, "out")
            for name in self.results
        )
        #: Each result's name, axes, columns for two of the product's, and type. Dynamo would make a symbol of a float.
        self.forms = tuple((name, axes, int(2 * columns), dtype) for name, axes, columns, dtype in forms)
        groups = (*(f"cu_seqlens_{axis}" for axis in ragged), "a_idx", "batch_idx_permute") if ragged else ()
        #: Numbers that only guide selection.
        self.hints = ("expected_m",) if "m" in ragged else ()
        block_scales = () if scale_layout else ("a_scale", "b_scale")
        #: The arguments that can be a pair of the gate's and the up's, each with the name of the second.
        self.pairs = {"b": "b_up", "b_scale": "b_up_scale"} if self.merges == 2 else {}
        self.arrays = (
            *self.positional,
            *block_scales,
            *self.pairs.values(),
            *(str(term.array) for term in with_arrays if term.role == "input" and term.array not in positional),
            *groups,
            *["masked_m"] * ("m" in ragged),
            *["m_indices"] * (ragged == "mk"),
            *self.written,
        )
        #: The keywords that are neither arrays nor scalars, with their defaults.
        self.options: dict[str, Any] = {
            "config": None,
            "batch_invariant": False,
            "out_dtype": None,
            **({"sf_vec_size": None} if scale_layout else {"accumulate": "exact"}),
            **{term.switch.name: term.switch.default for term in self.terms if term.switch},
            **{key.name: key.default for key in self.keys},
            # No caller writes this one: a `PackedWeight` becomes its bytes and this text.
            "packing": None,
        }
        numbers = (*(it.name for it in self.scalars), *self.hints)
        self.keywords = frozenset((*self.arrays, *numbers, *self.options, "stream")).difference(self.pairs.values())

    def __reduce__(self) -> tuple:
        """Its terms hold lambdas."""
        return (self.function.operation, ()) if self.function else (_named, (self.name,))

    def out_dtype(self, dtype: str, given: Collection[str] = ()) -> str:
        """The default, from A's type and the names of the terms or arrays that are given."""
        return "e4m3" if "out_scale" in given else self._out_dtype or _half(dtype)

    def name_arguments(self, arguments: tuple, keywords: dict[str, Any]) -> dict[str, Any]:
        """What a call passes, by name. Raises `TypeError` where its signature would."""
        arguments, keywords = unpacked(arguments, keywords) or (arguments, keywords)
        named = dict(zip(self.positional, arguments, strict=False))
        if len(arguments) > len(named):
            raise TypeError(f"{self.label}() takes {', '.join(named)} by position, and all else by keyword")
        for name in keywords:
            if name in named or name not in self.keywords:
                what = "multiple values for argument" if name in named else "an unexpected keyword argument"
                raise TypeError(f"{self.label}() got {what} {name!r}")
        named.update(keywords)
        for name in self.required:
            if name not in named:
                raise TypeError(f"{self.label}() is missing the argument {name!r}")
        for name, second in self.pairs.items():
            if isinstance(pair := named.get(name), (tuple, list)):
                if len(pair) != 2 or pair[0] is None or pair[1] is None:
                    raise ArgumentError(
                        f"{name} must be one tensor or the pair (w_gate, w_up){' of scales' * (name != 'b')}"
                    )
                named[name], named[second] = pair
        return named


_AFFINE = ("alpha", "colvec_scale", "rowvec_scale", "c")
_BIASES = ("rowvec_bias", "colvec_bias")
_BACKWARD = (TERMS["colvec_scale"]._replace(of_function=True), "postact", "colvec_reduce")
_WIDE_PREACT = TERMS["saved_preact"]._replace(columns=2)
_OPERATIONS = (
    Operation("gemm", *_AFFINE, "add_to_output", *_BIASES, "stochastic", ragged="mk"),
    Operation("gemm_act", *_AFFINE, *_BIASES, "preact", "activation", "out_scale"),
    Operation("gemm_gated", *_AFFINE, *_BIASES, "preact", "limit", "gate", "out_scale"),
    Operation("gemm_sq_reduce", "alpha", "c", "sum_sq", "rowvec_scale"),
    Operation("gemm_amax", "amax", ragged="", scale_layout="swizzled", out_dtype="fp32"),
    Operation("gemm_dact", "alpha", "saved_preact", *_BACKWARD, "dact", positional=("preact",)),
    Operation("gemm_dgated", "alpha", _WIDE_PREACT, *_BACKWARD, "limit", "dgate", positional=("preact",)),
)
OPERATIONS = {operation.name: operation for operation in _OPERATIONS}


def _named(name: str) -> Operation:
    return OPERATIONS[name]


def having(name: str) -> str:
    """For a message: the operations that take this keyword."""
    return " and ".join(it.name for it in _OPERATIONS if name in it.keywords)

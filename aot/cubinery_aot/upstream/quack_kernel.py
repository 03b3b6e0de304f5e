"""quack's kernel classes with the epilogue of our operations. Loads, main loop and scheduler stay quack's."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Iterable
from typing import Any, cast

from cutlass import Float32, Int32, cute
from quack.epilogue import ops
from quack.epilogue.mixin import ComposableEpiMixin
from quack.gemm_sm90 import GemmSm90
from quack.gemm_sm100 import GemmSm100
from quack.rounding import RoundingMode

from cubinery._spec.variant import VECTORS, Variant
from cubinery_aot.epilogue.builtin import program_of
from cubinery_aot.epilogue.program import PRODUCT
from cubinery_aot.hopper import arithmetic, ptx
from cubinery_aot.hopper.control import select, when
from cubinery_aot.hopper.symbols import named
from cubinery_aot.interface.arguments import STORED
from cubinery_aot.upstream import quack_edges
from cubinery_aot.upstream.quack_terms import Scalar, Vector

#: Passed to the kernel as they are. The two for split K have the names that quack looks for.
_PLAIN = ("k", "has_c", "edges", "split_k_semaphore", "split_k_workspace")
_STORES = ("preact_gate", "preact_up", "out")
_FIELDS = (*_PLAIN, *_STORES, *VECTORS, "alpha", "beta", "sr_seed", "partials", "add_to_output")
EpilogueArguments = cast(Any, namedtuple)("EpilogueArguments", _FIELDS, defaults=[None] * len(_FIELDS))


def outputs(v: Variant) -> tuple[str | None, tuple[str, ...]]:
    """The output that takes the place of quack's D, and those that it stores beside D."""
    if "preact" not in v.epilogue:
        return (None, ("out",)) if v.has("gate") else ("out", ())
    return (None, _STORES) if v.gate_layout == "concat" else ("preact", ("out",))


def create(v: Variant) -> Any:
    """The object whose call launches the kernel."""
    assert v.tile and v.cluster
    terms = [Scalar("alpha"), Scalar("beta"), Scalar("sr_seed", Int32), ops.ColVecReduce("partials", scaled=True)]
    terms += [Vector(name, v) for name in VECTORS if name in v.epilogue]
    terms += [ops.TileStore(name, gated=v.has("gate")) for name in outputs(v)[1]]
    members = {"variant": v, "_epi_ops": tuple(terms), "_extra_param_fields": [(it, object, None) for it in _PLAIN]}
    options: dict[str, Any] = {"gather_A": v.gathers, "split_k": v.split_k}
    if v.gate_layout == "concat":
        options["concat_layout"] = ("B",)
    if v.architecture.generation == "Hopper":
        base, fast = GemmSm90, v.accumulate == "fast"
        options.update(pingpong=v.pingpong, is_persistent=v.scheduler != "grid", fp8_fast_accum=fast)
    else:
        base = GemmSm100
        options.update(use_clc_persistence=v.scheduler == "dynamic")
    order = -1 if v.swap_ab else 1
    tile, cluster = (*v.tile[:2][::order], v.tile[2]), (*v.cluster[::order], 1)
    named(base.kernel, v)
    kernel = type("Gemm", (_Epilogue, base), members)
    return kernel(Float32, STORED[v.b_dtype if v.swap_ab else v.dtype], tile, cluster, **options)


def _function(v: Variant, *sides: list[Float32]) -> list[Float32]:
    """The variant's activation of one list, or its gate of two."""
    program = program_of(v)
    return [arithmetic.evaluate(program, {PRODUCT: it})["out"][0] for it in zip(*sides, strict=True)]


def _assign(fragment: cute.Tensor, values: Iterable[Float32]) -> cute.Tensor:
    for i, value in enumerate(values):
        fragment[i] = value
    return fragment


def _values(fragment: cute.Tensor) -> list[Float32]:
    return [fragment[i].to(Float32) for i in range(cute.size(fragment))]


class _Epilogue(ComposableEpiMixin):
    variant: Variant

    def epi_to_underlying_arguments(self, arguments: Any, **unused: Any) -> Any:
        self.rounding_mode = RoundingMode.RS if "stochastic" in self.variant.epilogue else RoundingMode.RN
        plain = {name: getattr(arguments, name) for name in _PLAIN}
        return self.EpilogueParams(**self._epi_ops_to_params_dict(arguments), **plain)

    def epi_get_smem_tensors(self, params: Any, storage: Any) -> Any:
        # Every thread passes here before it takes its role. In quack only the loading warps wait, though the others
        # read the groups' offsets, and store a tile with no K without hearing from them.
        ptx.griddepcontrol_wait()
        return super().epi_get_smem_tensors(params, storage)

    def epilog_gmem_copy_and_partition(
        self, atom: Any, matrix: Any, tile: Any, subtile: Any, buffers: Any, tile_index: Any
    ) -> Any:
        copy, *views = super().epilog_gmem_copy_and_partition(atom, matrix, tile, subtile, buffers, tile_index)
        copy.staging = quack_edges.Staging(buffers, tile, subtile)
        return copy, *views

    def epilogue(self, params: Any, *arguments: Any, **options: Any) -> Any:
        if options["copy_D"] is not None:
            where = (options["tile_coord_mnkl"], options["varlen_manager"])
            adds = "add_to_output" in self.variant.epilogue
            options["copy_D"] = quack_edges.completed(options["copy_D"], params.edges[-1], *where, adds)
        return super().epilogue(params, *arguments, **options)

    def epi_setup_aux_out(self, params: Any, *arguments: Any) -> tuple:
        *_, tile_index, groups, _ = arguments
        stores = super().epi_setup_aux_out(params, *arguments)
        return tuple(
            (*rest, quack_edges.completed(copy, edge, tile_index, groups), predicate)
            for (*rest, copy, predicate), edge in zip(stores, params.edges, strict=False)
        )

    def epi_visit_subtile(self, params: Any, terms: dict[str, Any], x: cute.Tensor, c: Any = None) -> tuple:
        """Leaves D's values in `x`, and returns those of the other outputs."""
        v = self.variant

        def apply(name: str) -> None:
            if name in terms:
                pairs = zip(_values(x), _values(terms[name]), strict=True)
                _assign(x, [a * b if name.endswith("scale") else a + b for a, b in pairs])

        # With no K, quack leaves the accumulators as they were. The usual call takes neither step.
        with when((terms["alpha"] != 1.0) | (params.k == 0)):
            _assign(x, [select(params.k == 0, Float32(0), value) * terms["alpha"] for value in _values(x)])
        if not v.has("sum_sq"):
            apply("colvec_scale")
            apply("rowvec_scale")
        if c is not None:
            with when(params.has_c != 0):
                _assign(x, [ptx.fma(terms["beta"], b, a) for a, b in zip(_values(x), _values(c), strict=True)])
        apply("rowvec_bias")
        apply("colvec_bias")

        values = _values(x)
        if v.has("sum_sq"):
            dense = _assign(cute.make_rmem_tensor(x.shape, Float32), values)
            ops.colvec_reduce_accumulate(self, terms["partials"], dense, rScale=dense)
            apply("rowvec_scale")
        if v.has("gate"):
            gate, up = values[0::2], values[1::2]
            results = {"preact_gate": gate, "preact_up": up, "out": _function(v, gate, up)}
            shape = cute.recast_layout(2, 1, x.layout).shape
            return tuple(_assign(cute.make_rmem_tensor(shape, Float32), results[name]) for name in outputs(v)[1])
        if v.has("activation"):
            beside = "preact" in v.epilogue
            target = cute.make_rmem_tensor(x.shape, Float32) if beside else x
            _assign(target, _function(v, values))
            return (target,) if beside else ()
        return ()

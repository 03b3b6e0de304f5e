"""A 4-bit weight, in the order that the kernels read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from cubinery import _small, tracing
from cubinery._gemm.packed import expect_current
from cubinery._spec.packing import PACKED, Packed, Packing
from cubinery.errors import ArgumentError
from cubinery.library import DEFAULT, Library, expect_library
from cubinery.torch._four_bit import layouts, packer
from cubinery.torch._four_bit.packer import Codes
from cubinery.torch._operands import group_of_each_row
from cubinery.torch._quantize import _unpack_e2m1

#: For each type of scale: its own dtype, and the narrowest that holds the weights.
_DTYPES = {
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "e8m0": (torch.float8_e8m0fnu, torch.bfloat16),
    "e4m3": (torch.float8_e4m3fn, torch.float32),
}


class PackedWeight(Packed):
    """A 4-bit weight `(..., n, k)`, which stands as `b` beside bf16 or fp16 activations.

    Make one with a `from_` method, once, on any device. Each takes any leading dimensions, such as a layer's experts,
    does not keep its arguments, and has these keywords where they apply:

    - `group_size`: an int4 group is 32, 64, 128 or all of k, and follows from the scales' shape. Pass it only if the
      last group is short and the number of groups divides k all the same.
    - `library`: where to find the kernel that packs on a GPU, `{entry: "cubinery:pack_codes"}`. By default
      the installed kernels. Without that kernel, and on the CPU, torch packs the weight more slowly.

    Its order is private and has a version. A weight or a kernel of another version is refused, so keep the checkpoint,
    and not only the packed bytes.

    Example:
        w = PackedWeight.from_gptq(layer.qweight, layer.qzeros, layer.scales)
        y = cubinery.gemm(x, w)
    """

    def __init__(self, data: Tensor, packing: str, order: Tensor | None = None, order_digest: int = 0) -> None:
        """From the attributes of another, as a module keeps them. What they hold is private."""
        #: With activation order, column i of what is packed is the weight's column `order[..., i]`.
        self.data, self.packing, self.order, self.order_digest = data, packing, order, order_digest

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        group_size: int | None = None,
        library: Library | None = None,
    ) -> PackedWeight:
        """The int4 weight `(codes - zeros) * scales`. It waits for the GPU, to check the values.

        Args:
            codes: uint8 `(..., n, k)`, from 0 to 15.
            scales: bf16 or fp16 `(..., n, k / group)`.
            zeros: uint8 of the scales' shape. By default 8.
            group_size, library: As the class describes them.
        """
        return cls._pack(layouts.of_codes(codes, scales, zeros, group_size), library)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        checkpoint_format: str = "gptq",
        group_size: int | None = None,
        library: Library | None = None,
    ) -> PackedWeight:
        """From a GPTQ layer's tensors.

        Args:
            qweight: int32 `(..., k / 8, n)`.
            qzeros: int32 `(..., k / group, n / 8)`.
            scales: bf16 or fp16 `(..., k / group, n)`.
            g_idx: Each column's group, `(..., k)`. Checking it waits for the GPU. If it is out of order, each call
                first copies the activations into that order.
            checkpoint_format: The config's. "gptq_v2" stores zero points as they are. "gptq" stores each less 1, and
                a 0 borrows from the next one in its word, as GPTQModel writes them.
            group_size, library: As the class describes them.
        """
        return cls._pack(layouts.of_gptq(qweight, qzeros, scales, g_idx, checkpoint_format, group_size), library)

    @classmethod
    def from_awq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        *,
        group_size: int | None = None,
        library: Library | None = None,
    ) -> PackedWeight:
        """From the tensors of a layer in AWQ's "gemm" version.

        Args:
            qweight: int32 `(..., k, n / 8)`.
            qzeros: int32 `(..., k / group, n / 8)`.
            scales: bf16 or fp16 `(..., k / group, n)`.
            group_size, library: As the class describes them.
        """
        return cls._pack(layouts.of_awq(qweight, qzeros, scales, group_size), library)

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        weight_g_idx: Tensor | None = None,
        weight_shape: Tensor | Sequence[int] | None = None,
        weight_global_scale: Tensor | None = None,
        *,
        group_size: int | None = None,
        library: Library | None = None,
    ) -> PackedWeight:
        """From a compressed-tensors layer of int4, MXFP4 or NVFP4. The arguments have the checkpoint's names.

        Args:
            weight_packed: int32 `(..., n, k / 8)` for int4, or uint8 `(..., n, k / 2)` for MXFP4 and NVFP4.
            weight_scale: `(..., n, k / group)`.
            weight_zero_point: int32 `(..., n / 8, k / group)`, if the layer has any.
            weight_g_idx: As `g_idx` in `from_gptq`.
            weight_shape: `(n, k)` before packing.
            weight_global_scale: NVFP4's, which divides.
            group_size, library: As the class describes them.
        """
        extras = weight_zero_point, weight_g_idx, weight_shape, weight_global_scale
        return cls._pack(layouts.of_compressed_tensors(weight_packed, weight_scale, *extras, group_size), library)

    @classmethod
    def from_mxfp4(cls, blocks: Tensor, scales: Tensor, *, library: Library | None = None) -> PackedWeight:
        """From MXFP4, as gpt-oss stores its experts.

        Args:
            blocks: Pairs of e2m1, as uint8 `(..., n, k / 32, 16)` or `(..., n, k / 2)`.
            scales: e8m0 bytes `(..., n, k / 32)`.
            library: As the class describes it.
        """
        return cls._pack(layouts.of_mxfp4(blocks, scales), library)

    @classmethod
    def from_nvfp4(
        cls, values: Tensor, scales: Tensor, global_scale: float | Tensor, *, library: Library | None = None
    ) -> PackedWeight:
        """The NVFP4 weight `values * scales * global_scale`.

        Args:
            values: Pairs of e2m1, as uint8 `(..., n, k / 2)`.
            scales: e4m3 `(..., n, k / 16)`.
            global_scale: A number, or a tensor with one for each matrix. ModelOpt calls it `weight_scale_2`.
            library: As the class describes it.
        """
        return cls._pack(layouts.of_nvfp4(values, scales, global_scale), library)

    @classmethod
    def _pack(cls, source: layouts.Source, library: Library | None) -> PackedWeight:
        expect_library(library)
        packing, count, (values, layout) = source.packing, math.prod(source.lead), source.codes
        data = values.new_empty((count, packing.nbytes), dtype=torch.uint8)

        def in_bytes(tensor: Tensor) -> Tensor:
            return tensor.detach().reshape(count, *tensor.shape[-2:]).unsqueeze(-1).view(torch.uint8)

        stored = values.contiguous().view(-1).view(torch.uint8).view(count, values.nbytes // max(count, 1))
        order = data.new_empty((0, 1), dtype=torch.int32) if source.order is None else source.order.view(count, -1)
        scales, library = in_bytes(source.scales), library or DEFAULT
        zeros = Codes(scales[:0], 0) if source.zeros is None else Codes(in_bytes(source.zeros[0]), source.zeros[1])
        launches = data.is_cuda or tracing.diverts(data) or tracing.runs_on_cpu(data)
        if stored.numel() and launches and _small.has(library, "pack_codes", {}):
            numbers = layout, zeros.layout, *packer.kernel_numbers(packing)
            _small.launch(library, "pack_codes", {}, (stored, order, scales, zeros.values), (data,), numbers)
        else:
            packer.write(data, packing, Codes(stored, layout), order, scales, zeros)
        if source.factor is not None:
            packer.factors(data, packing).copy_(source.factor)
        return cls(data.view(*source.lead, packing.nbytes), str(packing), source.order, _digest(source.order))

    @property
    def shape(self) -> torch.Size:
        """`(..., n, k)`, as the dense weight's."""
        return torch.Size((*self.data.shape[:-1], *Packing.parse(self.packing)[1:3]))

    @property
    def format(self) -> str:
        """Its `b_dtype` in a manifest: int4, mxfp4 or nvfp4."""
        return Packing.parse(self.packing).format

    @property
    def device(self) -> torch.device:
        """Where it is."""
        return self.data.device

    @property
    def dtype(self) -> torch.dtype:
        """What `dequantize` gives by default: the scales' type for int4, bf16 for MXFP4 and fp32 for NVFP4."""
        return _DTYPES[Packing.parse(self.packing).scale_dtype][1]

    @property
    def nbytes(self) -> int:
        """The checkpoint's bytes, with k padded to 32, and the scales to 32 rows and to 128 along k."""
        return self.data.nbytes if self.order is None else self.data.nbytes + self.order.nbytes

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> PackedWeight:
        """The same weight on another `device`. `non_blocking` is as in `torch.Tensor.to`."""
        if not isinstance(device, (torch.device, str, int)):
            raise ArgumentError(f"device is {device!r}; a packed weight can only be moved. Call dequantize(dtype).")
        data, order = (it if it is None else it.to(device, non_blocking=non_blocking) for it in (self.data, self.order))
        assert data is not None
        return PackedWeight(data, self.packing, order, self.order_digest)

    def cuda(self, device: torch.device | str | int | None = None) -> PackedWeight:
        """The same weight on the GPU `device`, by default the current one."""
        return self.to("cuda" if device is None else device)

    def cpu(self) -> PackedWeight:
        """The same weight on the CPU."""
        return self.to("cpu")

    def __getitem__(self, index: int | slice) -> PackedWeight:
        """`weight[index]`: some of the matrices, by an int or a slice of the first dimension, in the same memory."""
        if self.data.dim() == 1 or not isinstance(index, (int, slice)):
            raise ArgumentError(f"{self!r} takes only an int or a slice, and only for a dimension before n and k")
        order = None if self.order is None else self.order[index]
        # Rows of equal orders stay equal, and a digest of their values would wait for the GPU.
        digest = 0 if order is None else hash((self.order_digest, *range(len(self.data))[_as_slice(index)]))
        return PackedWeight(self.data[index], self.packing, order, digest)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense weight `(..., n, k)`. Each value is computed in fp32, and rounded once to `dtype`."""
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ArgumentError(f"dtype is {dtype!r}; it must be a floating-point torch.dtype")
        expect_current(packing := Packing.parse(self.packing))
        data, (n, k) = self.data.reshape(-1, packing.nbytes), packing[1:3]
        dense = data.new_empty((len(data), n, k), dtype=dtype or self.dtype)

        def spread(groups: Tensor) -> Tensor:
            return groups.float().repeat_interleave(packing.group, -1)[..., :k] if packing.group else groups.float()

        for at in range(len(data)):
            one = data[at : at + 1]
            codes = packer.unpack_codes(packer.code_rows(one, packing), k)
            scales, zeros = packer.read_scales(one, packing, _DTYPES[packing.scale_dtype][0])
            if packing.format == "int4":
                values = codes.float().sub_(8 if zeros is None else spread(zeros))
            else:
                values = _unpack_e2m1(packer.joined(codes))
            values *= spread(scales)
            if packing.format == "nvfp4":
                values *= packer.factors(one, packing)
            columns = slice(None) if self.order is None else self.order.reshape(-1, k)[at]
            dense[at, :, columns] = values[0].to(dense.dtype)
        return dense.view(self.shape)

    def __repr__(self) -> str:
        packing = Packing.parse(self.packing)
        notes = [f"group_size={packing.group or -1}", f"scales={packing.scale_dtype}", *["zeros"] * packing.zeros]
        notes += ["activation order"] * (self.order is not None)
        return f"PackedWeight({packing.format}, shape={tuple(self.shape)}, {', '.join(notes)}, device={self.device})"

    def _as_arguments(self, arguments: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        keywords = {**keywords, "packing": self.packing}
        b = arguments[1] if len(arguments) > 1 else keywords["b"]
        data: Any = self.data
        if isinstance(b, (tuple, list)):
            for half in b:
                if not is_pair(self, half):
                    other = repr(half) if isinstance(half, PackedWeight) else f"a {type(half).__name__}"
                    raise ArgumentError(
                        f"b has {self!r} and {other}; a pair must be packed alike, and in the same activation order"
                    )
            data = tuple([half.data for half in b])
        if len(arguments) > 1:
            arguments = (arguments[0], data, *arguments[2:])
        else:
            keywords["b"] = data
        if self.order is not None and arguments:
            arguments = (_reordered(arguments[0], self.order, keywords), *arguments[1:])
        elif self.order is not None and "a" in keywords:
            keywords["a"] = _reordered(keywords["a"], self.order, keywords)
        return arguments, keywords


def placeholder(format: str, *shape: int) -> PackedWeight:
    """On the meta device, for a call that is only checked."""
    (*lead, n, k), scales = shape, {"int4": "bf16", "mxfp4": "e8m0", "nvfp4": "e4m3"}[format]
    packing = Packing(format, n, k, PACKED[format].groups[0], scales, False)
    return PackedWeight(torch.empty((*lead, packing.nbytes), dtype=torch.uint8, device="meta"), str(packing))


def is_pair(gate: Any, up: Any) -> bool:
    """Whether two weights are packed so that one call can take both."""
    if not (isinstance(gate, PackedWeight) and isinstance(up, PackedWeight)):
        return False
    return gate.packing == up.packing and gate.order_digest == up.order_digest and gate.data.shape == up.data.shape


def _as_slice(index: int | slice) -> slice:
    return index if isinstance(index, slice) else slice(index, index + 1 or None)


def _digest(order: Tensor | None) -> int:
    """With it, a call compares two orders and does not wait for the GPU."""
    return 0 if order is None else hash(tuple(order.flatten().tolist())) or 1


def _reordered(a: Any, order: Tensor, keywords: dict[str, Any]) -> Any:
    """A's columns in each matrix's order. Operands that do not fit are left for the call to refuse."""
    if not isinstance(a, Tensor) or keywords.get("stream") is not None:
        raise ArgumentError("a weight with activation order needs a as a torch tensor, on torch's current stream")
    offsets, rows = keywords.get("cu_seqlens_m"), keywords.get("a_idx")
    if a.shape[-1:] != order.shape[-1:] or a.device != order.device or order.dim() > 2:
        return a
    if order.dim() == 1:
        return a.index_select(-1, order)
    if offsets is None:
        fits = a.dim() == 2 or a.shape[:-2] == order.shape[:1]
        return a.expand(len(order), -1, -1).take_along_dim(order[:, None].long(), -1) if fits else a
    if a.dim() != 2 or tuple(offsets.shape) != (len(order) + 1,):
        return a
    # A token that several experts share is needed in the order of each.
    a = a if rows is None else a.index_select(0, rows.clamp(0, len(a) - 1))
    keywords["a_idx"] = None if rows is None else torch.arange(a.shape[0], dtype=torch.int32, device=a.device)
    return a.gather(1, order[group_of_each_row(offsets, a.shape[0])].long())


torch.serialization.add_safe_globals([PackedWeight])
_pytree.register_pytree_node(
    PackedWeight,
    lambda it: ([it.data, it.order], [it.packing, it.order_digest]),
    lambda tensors, rest: PackedWeight((found := list(tensors))[0], rest[0], found[1], rest[1]),
    serialized_type_name="cubinery.torch.PackedWeight",
    flatten_with_keys_fn=lambda it: (
        [(_pytree.GetAttrKey(name), getattr(it, name)) for name in ("data", "order")],
        [it.packing, it.order_digest],
    ),
)

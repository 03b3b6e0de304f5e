"""Kernels whose parameters a plan computes in its own way: a tensor map, a fast division and a square root."""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor
from cutlass.experimental import cuda, primitives

ROWS, COLUMNS = 8, 32


@cute.kernel
def copy_tile(source: cutlass.GridConstant[cuda.TensorMap], out: cute.Tensor):
    (across, down, _), lane = cute.arch.block_idx(), cute.arch.thread_idx()[0]
    tile = cutlass.Array(out.element_type, ROWS * COLUMNS, space=cutlass.AddressSpace.smem, alignment=128)
    full = cutlass.Array(cutlass.Int64, 1, space=cutlass.AddressSpace.smem)
    if lane == 0:
        primitives.mbarrier_init(full, 1)
    primitives.fence_mbarrier_init()
    cute.arch.barrier()
    if lane == 0:
        primitives.mbarrier_arrive_expect_tx(full, ROWS * COLUMNS * out.element_type.width // 8)
        primitives.cp_async_bulk_tensor_shared_cta_global(tile, source.get_ptr(), (across * COLUMNS, down * ROWS), full)
    while not primitives.mbarrier_try_wait_parity(full, 0):
        pass
    for row in cutlass.range_constexpr(ROWS):
        out[down * ROWS + row, across * COLUMNS + lane] = tile[row * COLUMNS + lane]


@cute.jit
def copy_tiles(x: cute.Tensor, out: cute.Tensor, stream):
    source = cuda.create_tensor_map_tiled_from_view(x, (ROWS, COLUMNS), stride_order=(1, 0))
    grid = (out.shape[1] // COLUMNS, out.shape[0] // ROWS, 1)
    copy_tile(source, out).launch(grid=grid, block=(COLUMNS, 1, 1), stream=stream)


@cute.kernel
def store_coordinates(out: cute.Tensor, places: cute.Tensor, scale: Float32):
    row, column = places[cute.arch.block_idx()[0]]
    out[row, column] = Float32(row * 100 + column) * scale


@cute.jit
def all_coordinates(out: cute.Tensor, stream):
    scale = cute.math.rsqrt(Float32(out.shape[1]))
    grid = (Int32(cute.size(out)), 1, 1)
    store_coordinates(out, cute.make_identity_tensor(out.shape), scale).launch(
        grid=grid, block=(1, 1, 1), stream=stream
    )


def matrix(dtype):
    return make_fake_tensor(
        dtype, (cute.sym_int(), cute.sym_int()), (cute.sym_int64(divisibility=8), 1), assumed_align=16
    )


def tiles(dtype):
    return copy_tiles, (matrix(getattr(cutlass, dtype)), matrix(getattr(cutlass, dtype)), make_fake_stream())


def coordinates():
    return all_coordinates, (matrix(Float32), make_fake_stream())

"""The runtime, on real artifacts, against a recording stand-in for the driver."""

import gc
import math
import re
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

import cubinery
from cubinery import ArgumentError, Config, NoKernelError
from cubinery._spec.operations import OPERATIONS
from cubinery_aot import manifest
from stand_in import MULTIPROCESSORS, Array, VersionedArray, bindings

CLUSTER, EARLY_START = 4, 6


def operands(m=4096, n=4096, k=512, **keys):
    return Array(m, k, **keys), Array(n, k, **keys), Array(m, n, **keys)


def test_import_loads_only_the_standard_library():
    script = "import sys; old = set(sys.modules); import cubinery; print(*(set(sys.modules) - old))"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"cubinery"}


@pytest.mark.parametrize("collects", [False, True])
def test_a_first_call_leaves_the_garbage_collector_as_found(collects, lib, request):
    request.addfinalizer(gc.enable)
    (gc.enable if collects else gc.disable)()
    a, b, out = operands()
    lib.gemm(a, b, out=out)
    with pytest.raises(NoKernelError):
        lib.gemm(a, b, out=out, add_to_output=True)
    assert gc.isenabled() == collects


def test_a_launch_has_the_plans_configuration_and_the_callers_addresses(lib, gpu):
    a, b, out = operands()
    assert lib.gemm(a, b, out=out, alpha=0.375, stream=77) is out
    (launch,) = gpu.launches
    assert (launch.grid, launch.block, launch.stream) == ((MULTIPROCESSORS, 1, 1), (384, 1, 1), 77)
    assert launch.attributes[CLUSTER] == 2 and launch.attributes[EARLY_START] == 1
    assert all(launch.holds("<Q", array.address) for array in (a, b, out)) and launch.holds("<f", 0.375)


def test_a_repeated_call_patches_what_a_first_call_would_write(lib, gpu, folder):
    a, b, out = operands()
    lib.gemm(a, b, out=out, alpha=2.0, stream=5)
    a, b, out = operands()
    lib.gemm(a, b, out=out, alpha=3.0)
    cubinery.load(folder).gemm(a, b, out=out, alpha=3.0)
    assert gpu.launches[1] == gpu.launches[2] != gpu.launches[0]
    assert len(gpu.modules) == 1


def test_the_tile_follows_the_shape_unless_a_config_pins_it(lib):
    def chosen(m, **options):
        a, b, out = operands(m=m, k=4096)
        return lib.explain("gemm", a, b, out=out, **options).chosen

    assert "-kkn-128x256" in chosen(4096) and "-16x64" in chosen(8)
    assert "-kkn-128x256" in chosen(8, config=Config(tile=(128, 256)))
    assert "-c-rowvec_bias-" in chosen(4096, rowvec_bias=Array(4096))


def test_explain_gives_a_reason_for_every_other_artifact(lib, gpu):
    a, b, out = operands()
    explanation = lib.explain("gemm", a, b, out=out)
    assert len(explanation.rejected) == len(lib.indexes[0].kernels) - 1
    assert "dtype is fp16, and the call needs bf16" in str(explanation) and "estimated at" in str(explanation)
    assert not gpu.modules


def test_a_python_beta_of_zero_leaves_c_out(lib, gpu):
    (a, b, out), c = operands(), Array(4096, 4096)
    for beta in (0.5, 0.0):
        lib.gemm(a, b, out=out, c=c, beta=beta)
    assert [launch.holds("<Q", c.address) for launch in gpu.launches] == [True, False]


def test_a_miss_gives_an_entry_that_builds_what_the_call_needs(lib, gpu, tmp_path):
    a, b, out = Array(64, 32, strides=(1, 64)), Array(48, 32), Array(64, 48, dtype="fp32")
    with pytest.raises(NoKernelError, match="The nearest are") as raised:
        lib.gemm(a, b, out=out, colvec_bias=Array(64, dtype="fp16"), config=Config(tile=(64, 64)))
    path = tmp_path / "kernels.yaml"
    path.write_text(f"package: {{name: p, version: 1}}\nkernels:\n{str(raised.value).splitlines()[-1]}\n")
    (v,) = manifest.read(path).variants
    assert (v.layout, v.out_dtype, v.colvec_bias_dtype, v.tile[:2]) == ("mkn", "fp32", "fp16", (64, 64))
    assert not gpu.launches


@pytest.mark.parametrize("capability", [(8, 0), (9, 1), (10, 0), (12, 0)])
def test_a_cubin_never_reaches_another_architecture(lib, gpu, capability):
    gpu.capability = capability
    a, b, out = operands()
    lib.preload()
    with pytest.raises(NoKernelError, match=f"it is for sm_90a, and the GPU is sm_{capability[0]}"):
        lib.gemm(a, b, out=out)
    assert not gpu.modules


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": Array(64, 64, offset=2)}, "a is misaligned"),
        ({"b": Array(64, 64, strides=(68, 1))}, "multiples of 16 bytes"),
        ({"b": Array(64, 64, strides=(128, 2))}, "must have stride 1"),
        ({"b": Array(64, 64, strides=(-64, 1))}, "strides from 0"),
        ({"b": Array(64, 32)}, r"a has the shape \(64, 64\) and b \(64, 32\)"),
        ({"b": Array(64, 64, dtype="fp16")}, "only e4m3 and e5m2 can be mixed"),
        ({"b": Array(64, 64, device=1)}, "use one device"),
        ({"b": [1.0]}, "b is of type list"),
        ({"b": None}, "b is of type NoneType"),
        ({"a": Array(64, 64, dtype="fp32")}, "a's dtype is 'fp32'"),
        ({"out": Array(64, 32)}, r"must be \(64, 64\)"),
        ({"out": Array(64, 64, strides=(0, 1))}, "overlap"),
        ({"out": None}, "allocates only for torch"),
        ({"out_dtype": "fp32"}, "out is bf16, but out_dtype is fp32"),
        ({"rowvec_bias": Array(63)}, "rowvec_bias has the shape"),
        ({"rowvec_bias": Array(64, offset=1)}, "rowvec_bias is misaligned"),
        ({"c": 1.0}, "c is of type float"),
        ({"alpha": Array(2, dtype="fp32")}, "one element"),
        ({"alpha": Array(1)}, "alpha is bf16; it must be fp32"),
        ({"sr_seed": 0.5}, "sr_seed is 0.5"),
        ({"rounding": ["up"]}, "rounding is"),
        ({"add_to_output": "no"}, "add_to_output is 'no'"),
        ({"out_dtype": []}, "out_dtype is"),
        ({"accumulate": "fast"}, "for FP8 operands"),
        ({"a_idx": Array(64, dtype="int32")}, "a_idx needs cu_seqlens"),
        ({"config": {"tile": (128, 256)}}, "must be a cubinery.Config"),
        ({"stream": "default"}, "stream is 'default'"),
    ],
)
def test_bad_arguments_are_named_before_any_launch_even_after_a_good_call(lib, gpu, changes, message):
    good = dict(zip(("a", "b", "out"), operands(64, 64, 64), strict=True))
    lib.gemm(**good)
    with pytest.raises(ArgumentError, match=message):
        lib.gemm(**{**good, **changes})
    assert len(gpu.launches) == 1


@pytest.mark.parametrize("keys", [{"tile": 128}, {"cluster": (0, 1)}, {"scheduler": "x"}, {"max_swizzle_size": 0}])
def test_a_bad_config_is_refused(keys):
    with pytest.raises(ArgumentError, match=next(iter(keys))):
        Config(**keys)


def test_max_swizzle_size_reaches_a_repeated_call(lib, gpu):
    # With a short k, the order of the stores decides the bands.
    a, b, out = Array(8192, 4096), Array(8192, 4096), Array(8192, 8192)
    for size in (8, 8, 8, 2):
        lib.gemm(a, b, out=out, config=Config(tile=(128, 256), max_swizzle_size=size))
    assert gpu.launches[0] == gpu.launches[2] != gpu.launches[3]


def test_leading_dimensions_become_rows_or_else_batches(lib, gpu):
    b, config = Array(256, 64), Config(tile=(128, 256))
    lib.gemm(Array(4, 8, 64), b, out=Array(4, 8, 256), config=config)
    lib.gemm(Array(4, 8, 64, strides=(1024, 64, 1)), b, out=Array(4, 8, 256), config=config)
    assert [math.prod(launch.grid) for launch in gpu.launches] == [2, 8]
    with pytest.raises(ArgumentError, match="leading dimensions"):
        lib.gemm(Array(2, 4, 8, 64, strides=(8192, 1024, 64, 1)), b, out=Array(2, 4, 8, 256))


def test_arguments_of_one_batch_serve_all_that_folding_makes(lib, gpu):
    a, b, out = Array(2, 4, 8, 64, strides=(4096, 64 * 8, 64, 1)), Array(256, 64), Array(2, 4, 8, 256)
    row, vector = Array(1, 256), Array(256)
    lib.gemm(a, b, out=out, rowvec_bias=row, batch_idx_permute=Array(1, dtype="int32"))
    lib.gemm(a, b, out=out, rowvec_bias=vector)
    addresses = (array.address.to_bytes(8, "little") for array in (row, vector))
    assert gpu.launches[0].params.replace(*addresses) == gpu.launches[1].params


def test_what_a_kernel_would_misread_is_refused(lib):
    offsets, indices = Array(2, dtype="int32"), Array(8, dtype="int32")
    with pytest.raises(ArgumentError, match="nothing for a_idx to pick"):
        lib.gemm(Array(0, 64), Array(1, 64, 64), out=Array(8, 64), cu_seqlens_m=offsets, a_idx=indices)
    with pytest.raises(ArgumentError, match="Pass the pair"):
        lib.gemm_gated(
            Array(8, 64), Array(24, 64, strides=(1, 24)), gate_layout="concat", out=Array(8, 12, strides=(16, 1))
        )
    fp4, scales = Array(8, 32, dtype="uint8"), Array(1, 1, 1, 32, 4, 4, dtype="uint8")
    with pytest.raises(ArgumentError, match="could be NVFP4's"):
        lib.gemm_amax(fp4, fp4, scales, scales, sf_vec_size=16)
    with pytest.raises(ArgumentError, match="cannot be mixed with FP8"):
        lib.gemm_amax(fp4, Array(8, 64, dtype="e4m3"), scales, scales)


def test_a_bad_folder_or_device_is_named(lib, folder):
    with pytest.raises(ArgumentError, match="a path of its own"):
        cubinery.load([folder])
    with pytest.raises(ArgumentError, match="device is 'cuda:0'"):
        lib.preload(device="cuda:0")


def test_an_empty_output_launches_nothing_and_an_empty_k_does(lib, gpu):
    for sizes in ((0, 64, 64), (64, 0, 64), (64, 64, 0)):
        a, b, out = operands(*sizes)
        lib.gemm(a, b, out=out)
    assert len(gpu.launches) == 1


def test_concatenated_weights_are_passed_in_place(lib, gpu):
    a, whole, gate, up, out = Array(8, 64), Array(96, 64), Array(48, 64), Array(48, 64), Array(8, 48)
    lib.gemm_gated(a, whole, gate_layout="concat", out=out)
    lib.gemm_gated(a, (gate, up), out=out)
    assert gpu.launches[0].holds("<Q", whole.address + 48 * 64 * 2)
    assert gpu.launches[1].holds("<Q", gate.address) and gpu.launches[1].holds("<Q", up.address)


def test_scratch_comes_from_the_workspace_and_is_zeroed_before_each_launch(lib, gpu):
    ragged = {"cu_seqlens_m": Array(4, dtype="int32"), "a_idx": Array(500, dtype="int32"), "out": Array(500, 64)}
    workspace = Array(4, dtype="uint8")
    call = lib.bind("gemm", Array(10, 64), Array(3, 64, 64), **ragged, workspace=workspace, stream=9)
    call(), call()
    assert gpu.memsets == [(workspace.address, 0, 4, 9, launched) for launched in (0, 1)]


def test_the_square_sum_needs_room_for_each_tiles_sums(lib, gpu):
    a, b, out = operands(100, 264, 64)
    options = {"out": out, "sum_sq_out": Array(100, dtype="fp32")}
    with pytest.raises(ArgumentError, match="this call needs 1200"):
        lib.gemm_sq_reduce(a, b, **options, workspace=Array(1199, dtype="uint8"))
    lib.gemm_sq_reduce(a, b, **options, workspace=Array(1200, dtype="uint8"))
    assert len(gpu.launches) == 2 and gpu.launches[1].holds("<Q", options["sum_sq_out"].address)


def test_amax_is_reset_and_the_scales_extents_are_checked(lib, gpu):
    a, b, amax = Array(5, 48, dtype="uint8"), Array(200, 48, dtype="uint8"), Array(1, dtype="fp32")
    sfa, sfb = (Array(1, rows, 2, 32, 4, 4, dtype="e4m3") for rows in (1, 2))
    options = {"out": Array(5, 200, dtype="fp32"), "amax_out": amax, "workspace": Array(1 << 20, dtype="uint8")}
    lib.gemm_amax(a, b, sfa, sfb, **options)
    assert gpu.memsets == [(amax.address, 0, 4, 0, 0)] and gpu.launches[-1].holds("<Q", sfb.address)
    with pytest.raises(ArgumentError, match=re.escape("it must be (1, 2, 2, 32, 4, 4)")):
        lib.gemm_amax(a, b, sfa, sfa, **options)


def test_a_bound_call_launches_what_the_call_does(lib, gpu):
    a, b, out = operands()
    call = lib.bind("gemm", a, b, out=out)
    assert not gpu.launches
    assert call() is out
    lib.gemm(a, b, out=out)
    assert gpu.launches[0] == gpu.launches[1]


def test_the_threads_context_is_left_as_found(lib, gpu):
    a, b, out = operands(device=1)
    gpu.contexts.append(100)
    lib.gemm(a, b, out=out)
    thread = threading.Thread(target=lambda: lib.gemm(a, b, out=out))
    thread.start(), thread.join()
    assert [launch.context for launch in gpu.launches] == [101, 101] and gpu.contexts == [0, 100]


def interfaced(address, read_only=False, **more):
    interface = {"shape": (64, 64), "typestr": "<f2", "data": (address, read_only), **more}
    return SimpleNamespace(__cuda_array_interface__=interface)


def test_the_cuda_array_interface_gives_strides_and_a_stream(lib, gpu):
    a, b, out = (interfaced(address, strides=(256, 2), stream=42) for address in (0x10000, 0x20000, 0x30000))
    lib.gemm(a, b, out=out)
    assert gpu.launches[0].stream == 42 and gpu.launches[0].holds("<q", 256)


def test_a_read_only_array_is_read_but_never_written(lib, gpu):
    a, b = interfaced(0x10000, read_only=True), interfaced(0x20000, read_only=True)
    lib.gemm(a, b, out=interfaced(0x30000))
    with pytest.raises(cubinery.ArgumentError, match="out is read-only"):
        lib.gemm(a, b, out=interfaced(0x30000, read_only=True))
    assert len(gpu.launches) == 1


@pytest.mark.parametrize("kind", ["flagged", "copied", "JAX"])
def test_a_dlpack_array_that_must_not_be_written_is_only_read(kind, lib, gpu, monkeypatch):
    class Immutable(Array if kind == "JAX" else VersionedArray):
        flags = 1 if kind == "flagged" else 2

    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(Array=Immutable if kind == "JAX" else ()))
    lib.gemm(Immutable(64, 64), Immutable(64, 64), out=VersionedArray(64, 64))
    with pytest.raises(ArgumentError, match="out is read-only"):
        lib.gemm(Immutable(64, 64), Immutable(64, 64), out=Immutable(64, 64))
    assert len(gpu.launches) == 1


def test_each_launch_waits_for_the_stream_that_an_interface_declares(lib, gpu):
    a, out = interfaced(0x10000, stream=42), interfaced(0x30000)
    for stream in (48, 64, 42, None):
        lib.gemm(a, interfaced(0x20000, stream=stream), out=out)
    assert set(gpu.waits) == {(42, 48, 0), (42, 64, 1)} and not gpu.events
    bound = lib.bind("gemm", a, interfaced(0x20000, stream=64), out=out)
    gpu.waits.clear(), gpu.launches.clear(), bound(), bound()
    assert gpu.waits == [(42, 64, 0), (42, 64, 1)]
    gpu.capturing.add(42)
    lib.gemm(a, interfaced(0x20000, stream=48), out=out)
    assert gpu.waits[-1] == (42, 64, 1)


@pytest.mark.parametrize("op", ["gemm_act", "gemm_gated"])
def test_a_bad_activation_lists_only_names_that_the_call_takes(op, lib):
    with pytest.raises(ArgumentError, match="activation is 'gelu'") as refusal:
        getattr(lib, op)(*operands()[:2], activation="gelu")
    a, b, out = *operands()[:2], Array(4096, 4096 // OPERATIONS[op].merges)
    for name in str(refusal.value).partition("one of ")[2].split(", "):
        assert lib.explain(op, a, b, out=out, activation=None if name == "None" else name).rejected


def test_a_folder_may_start_at_the_home_folder(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.setenv("CUBINERY_PATH", "~/artifacts")
    assert cubinery.load("~/artifacts").indexes[0].folder == cubinery.load().indexes[0].folder == folder


def test_a_masked_array_is_refused(lib, gpu):
    b, out = interfaced(0x20000), interfaced(0x30000)
    lib.gemm(interfaced(0x10000, mask=None), b, out=out)
    with pytest.raises(cubinery.ArgumentError, match="a has a mask"):
        lib.gemm(interfaced(0x10000, mask=interfaced(0x40000)), b, out=out)
    assert len(gpu.launches) == 1


def test_managed_memory_is_on_the_device_that_the_driver_names(lib, gpu):
    a = Array(64, 64, offset=1 << 48)
    a.__dlpack_device__ = lambda: (13, 0)
    lib.gemm(a, Array(64, 64, device=1), out=Array(64, 64, device=1))
    assert [launch.context for launch in gpu.launches] == [101]


def test_after_preload_no_file_is_read(folder, gpu, tmp_path):
    lib = cubinery.load(shutil.copytree(folder, tmp_path / "copy"))
    lib.preload()
    shutil.rmtree(tmp_path / "copy")
    a, b, out = operands()
    lib.gemm(a, b, out=out)
    assert len(gpu.launches) == 1 and len(gpu.modules) == len(lib.indexes[0].kernels)


@pytest.mark.parametrize("suffix", ["cubin", "json"])
def test_an_altered_file_is_never_loaded(folder, gpu, tmp_path, suffix):
    for path in shutil.copytree(folder, tmp_path / "copy").glob(f"sm_90a/*.{suffix}"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    a, b, out = operands()
    with pytest.raises(cubinery.ArtifactError, match="checksum"):
        cubinery.load(tmp_path / "copy").gemm(a, b, out=out)
    assert not gpu.modules


def test_the_drivers_refusal_is_raised(lib, gpu):
    gpu.launch_status = bindings.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    a, b, out = operands()
    with pytest.raises(cubinery.DriverError, match="cuLaunchKernelEx failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        lib.gemm(a, b, out=out)


def test_cubinery_path_names_the_folders(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("CUBINERY_PATH", str(folder))
    assert [index.package for index in cubinery.load().indexes] == ["runtime-tests"]
    monkeypatch.setenv("CUBINERY_PATH", str(tmp_path))
    with pytest.raises(cubinery.ArtifactError, match=r"cannot read .*index\.json"):
        cubinery.load()

"""The cost model, and the scripts that fit it."""

import json
import math
import random
import shutil
import statistics
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from cubinery._gemm import cost, rates
from cubinery._spec.variant import Variant
from cubinery._store import tuning
from cubinery_aot import manifest
from cubinery_aot.hopper import tilings
from cubinery_aot.hopper.geometry import Geometry
from cubinery_aot.providers.registry import resolve
from stand_in import Array

ROOT = Path(__file__).parents[1]
PLAIN = Variant.create(op="gemm", dtype="bf16")
AUTO = resolve(PLAIN)


class H100:
    name, multiprocessors, memory_bytes = "H100", 132, 3.35e6


def shapes(count):
    draw = random.Random(0)
    return [(1, round(16384 ** draw.random()), *(64 * round(256 ** draw.random()) for _ in "nk")) for _ in range(count)]


def test_every_variant_gets_an_estimate_at_any_size():
    paths = ("tests/wide.yaml", "examples/blackwell.yaml")
    for variant in (it for path in paths for it in manifest.read(ROOT / path).variants):
        model = cost.Model([variant], variant.untiled(), H100)
        for sizes in [(1, 1, 8, 0), (1, 1, 8, 8), (300, 5, 4096, 1), (2**16, 2**31 - 1, 2**31 - 1, 2**31 - 1)]:
            assert 0 < model.microseconds(*sizes)[0] < math.inf and model.best(*sizes) == 0


def test_the_stored_fit_has_a_finite_factor_for_each_rate():
    tiers = {"rough": rates.Rough, "fine": rates.Fine}
    for name, factors in rates.stored().items():
        if name != "gpu":
            assert {len(it.split()) for it in factors.values()} <= {len(tiers[name.partition(",")[0]]._fields)}
            assert all(0 < float(factor) < math.inf for it in factors.values() for factor in it.split())


def test_the_model_knows_which_tilings_share_a_multiprocessor():
    variants = [it for it in manifest.read(ROOT / "kernels.yaml").variants if isinstance(it, Variant)]
    counts = [Geometry(it).resident_ctas for it in variants]
    assert [rates.resident_ctas(it) for it in variants] == counts and set(counts) == {1, 2}


def test_the_shortlist_loses_little():
    model = cost.Model(AUTO, PLAIN, H100)
    losses = [(times := model.microseconds(*it))[model.best(*it)] / min(times) for it in shapes(300)]
    assert sum(losses) / len(losses) < 1.005


def test_few_rows_and_a_long_k_are_split_and_a_large_product_is_not():
    model = cost.Model(AUTO, PLAIN, H100)
    narrow, large = (AUTO[model.best(*it)] for it in [(1, 8, 256, 8192), (1, 8192, 8192, 8192)])
    assert narrow.split_k > 1 and large.split_k == 1 and min(large.tile[:2]) >= 128


def test_variants_with_spare_terms_serve_only_beside_few_others():
    biased = resolve(Variant.create(op="gemm", dtype="bf16", epilogue=["rowvec_bias"]))
    for plain, serves in ((AUTO, False), (AUTO[:3], True)):
        model = cost.Model([*plain, *biased], PLAIN, H100)
        assert any(model.best(*it) >= len(plain) for it in shapes(300)) == serves


def test_a_new_count_of_tokens_seldom_runs_the_model(lib, monkeypatch):
    asked = []
    monkeypatch.setattr("cubinery._gemm.selection.chooser", lambda fits, *_: lambda *it: asked.append(it) or fits[0])
    for tokens in range(4097, 4200):
        lib.gemm(Array(tokens, 64), Array(72, 64), out=Array(tokens, 72))
        lib.gemm(Array(72, tokens, strides=(1, 72)), Array(64, tokens, strides=(1, 64)), out=Array(72, 64))
    assert set(asked) == {(1, 4224, 64), (1, 72, 4224)}


@pytest.fixture
def scripts(monkeypatch, tmp_path):
    """Those of benchmarks/, with a fit that can be overwritten."""
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(rates, "FACTORS", Path(shutil.copy(rates.FACTORS, tmp_path)))
    for name in ("stored", "_factors"):
        monkeypatch.setattr(rates, name, cache(getattr(rates, name).__wrapped__))
    return SimpleNamespace(**{name: __import__(name) for name in ("cover", "fit", "measurements")})


def test_the_pick_is_within_2_percent_of_the_best_on_held_out_models(scripts):
    held_out = [it for it in scripts.measurements.read(ROOT / "benchmarks/sweeps/h100.jsonl.xz") if it.held_out]
    built = set(manifest.read(ROOT / "kernels.yaml").variants)
    losses = scripts.fit.losses([scripts.fit.among(it, built) for it in held_out])
    assert len(losses["all"]) > 1000 and all(statistics.geometric_mean(it) < 1.02 for it in losses.values())


def test_the_sweep_races_every_tiling_that_a_set_must_keep(scripts):
    raced = {}
    for it in manifest.read(ROOT / "benchmarks/sweep.yaml").variants:
        raced.setdefault(it.untiled(), set()).add(scripts.cover._tiling(it))
    for kind, labels in raced.items():
        name = tilings.family(kind)
        assert set(scripts.cover.kept_by(name)) <= labels & set(tilings.auto_sets()[name]), name


@pytest.mark.parametrize("update", [False, True])
def test_the_fit_learns_that_a_tiling_is_slower_than_it_looks(scripts, tmp_path, update):
    model, sizes = cost.Model(AUTO, PLAIN, H100), shapes(120)
    picks = [model.best(*it) for it in sizes]
    slow = max(picks, key=picks.count)
    gpu = {key: getattr(H100, key) for key in scripts.measurements.Gpu._fields}
    with (tmp_path / "sweep.jsonl").open("w") as file:
        for number, it in enumerate(sizes):
            times = {
                tuning.label(AUTO[at]): time * (1 + (at == slow)) for at, time in enumerate(model.microseconds(*it))
            }
            line = {"gpu": gpu, "variant": PLAIN.keys(), "terms": [], "sizes": it, "held_out": number % 3 == 0}
            print(json.dumps({**line, "microseconds": times}), file=file)
    measurements = scripts.measurements.read(tmp_path / "sweep.jsonl")
    held_out = [it for it in measurements if it.held_out]
    before = scripts.fit.losses(held_out)["all"]
    scripts.fit.store([it for it in measurements if not it.held_out], 200, update)
    assert max(before) > 1.5 and max(scripts.fit.losses(held_out)["all"]) < 1.3
    assert json.loads(rates.FACTORS.read_text())["gpu"] == "H100"
    # The sweep has no weight gradient.
    assert ("mnn" in rates.stored()["fine"]) == update

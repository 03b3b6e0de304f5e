import itertools
import random
import time

import pytest
import yaml

from cubinery._spec.variant import CHOICES
from cubinery_aot import manifest
from cubinery_aot.errors import ManifestError
from cubinery_aot.manifest import document

PLAIN = "op: gemm, dtype: bf16, tile: 128x128"

SAMPLE = """\
package: {name: acme-kernels, version: 1.10}  # café
arch: [sm_90a]
cuda: 12
defaults:
  dtype: bf16
kernels:
  linear:
    op: gemm
    epilogue: [none, c+rowvec_bias]
    tile: 128x256
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "kernels.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return manifest.read(path)

    return read


def values(found, *keys, entry=None):
    """The variants' values of these keys, with each tile's depth left off."""
    variants = [variant for variant, entries in found.variants.items() if entry is None or entry in entries]
    rows = [tuple(v.tile[:2] if key == "tile" else getattr(v, key) for key in keys) for v in variants]
    return [row[0] for row in rows] if len(keys) == 1 else rows


def test_an_entry_is_the_product_of_its_axes(read):
    found = read("kernels: {a: {op: gemm, dtype: [bf16, fp16], layout: [kkn, mnn], tile: [128x128, 64x64]}}")
    expected = itertools.product(["bf16", "fp16"], ["kkn", "mnn"], [(128, 128), (64, 64)])
    assert values(found, "dtype", "layout", "tile") == list(expected)
    assert found.dropped == {"a": {}}


def test_the_top_level(read):
    found = read(SAMPLE)
    assert (found.package, found.version, found.cuda) == ("acme-kernels", "1.10", 12)
    bare = read("kernels: {a: {op: gemm, dtype: bf16}}")
    assert (bare.package, bare.version, bare.cuda) == ("custom-kernels", "0.0.0", None)
    assert bare.variants and all(variant.tile and variant.stages for variant in bare.variants)
    assert read(f"package: Acme_Kernels\nkernels: {{a: {{{PLAIN}}}}}").package == "acme-kernels"


def test_the_nearest_value_wins(read):
    found = read("""
arch: sm_100a
defaults: {arch: sm_90a, dtype: fp16, layout: knn, tile: 64x64}
kernels:
  grandchild: {extends: child, out_dtype: fp32}
  child: {extends: parent, layout: mnn}
  parent: {op: gemm, dtype: bf16}
""")
    assert values(found, "dtype", "layout", "out_dtype") == [
        ("bf16", "mnn", "fp32"),
        ("bf16", "mnn", "bf16"),
        ("bf16", "knn", "bf16"),
    ]


def test_configs_pair_values_and_yield_to_an_entry_that_extends_them(read):
    found = read("""
kernels:
  a:
    op: gemm
    dtype: bf16
    cluster: 1x1
    configs: [{tile: 128x256, cluster: 2x1}, {tile: [128x128, 64x64]}]
  b: {extends: a, tile: 128x128}
  c: {extends: a, configs: [], tile: 64x64}
""")
    big, medium, small = (128, 256), (128, 128), (64, 64)
    assert values(found, "tile", "cluster", entry="a") == [(big, (2, 1)), (medium, (1, 1)), (small, (1, 1))]
    assert sorted(values(found, "tile", "cluster", entry="b")) == [(medium, (1, 1)), (medium, (2, 1))]
    assert values(found, "tile", entry="c") == [small]


def test_equal_variants_are_one(read):
    found = read(f"""
kernels:
  a: {{{PLAIN}, epilogue: [c+rowvec_bias, rowvec_bias+c]}}
  b: {{{PLAIN}, epilogue: c+rowvec_bias, c_dtype: bf16, activation: none}}
""")
    assert list(found.variants.values()) == [("a", "b")]


def test_drops_are_counted_and_explained(read):
    found = read("""
kernels:
  a: {op: gemm, dtype: [bf16, fp16], epilogue: [none, stochastic], tile: 128x128}
  b: {op: gemm, dtype: bf16, tile: [128x128, 128x256], pingpong: [false, true]}
""")
    assert found.dropped["a"] == {"stochastic rounding needs a bf16 output, not fp16": 1}
    assert list(found.dropped["b"].values()) == [1]
    assert ((128, 256), True) not in values(found, "tile", "pingpong")


def test_an_inherited_value_may_go_unused(read):
    found = read("""
x-base: &base {dtype: bf16, tile: [128x128, 256x256]}
defaults: {activation: relu}
kernels:
  a: {<<: *base, op: gemm}
""")
    assert values(found, "tile", "activation") == [((128, 128), None)]
    assert sum(found.dropped["a"].values()) == 1


def test_exclude_is_inherited_until_replaced(read):
    found = read("""
kernels:
  a:
    op: gemm
    dtype: [bf16, fp16]
    tile: [128x128, 128x256, 64x64]
    exclude: [{dtype: fp16, tile: [128x256, 64x64]}]
  b: {extends: a, layout: knn}
  c: {extends: a, layout: mnn, exclude: []}
""")
    assert found.dropped == {"a": {"excluded by line 7": 2}, "b": {"excluded by line 7": 2}, "c": {}}
    assert [len(values(found, "tile", entry=name)) for name in "abc"] == [4, 4, 6]


def test_exclude_matches_what_auto_and_the_defaults_became(read):
    text = "kernels: {a: {op: gemm, dtype: [bf16, fp16], exclude: %s}}"
    everything = list(read(text % "[]").variants)
    rows, columns, _ = tile = everything[-1].tile
    rest = [v for v in everything if (v.out_dtype, v.tile[:2]) != ("fp16", tile[:2])]
    assert list(read(text % f"{{out_dtype: fp16, tile: {rows}x{columns}}}").variants) == rest != everything


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        ("dtype", "[BF16, torch.bfloat16, bfloat16, ' bf16 ', ｂｆ１６]", ["bf16"]),
        ("dtype", "[torch.half, Float16]", ["fp16"]),
        ("dtype", "torch.float8_e4m3fn", ["e4m3"]),
        ("out_dtype", "torch.float32", ["fp32"]),
        ("arch", "[sm90, SM_90A, 9.0a, 9.0, 90, sm_90]", ["sm_90a"]),
        ("tile", "[128X256, 128 x 256, 128×256, '128,256', '(128, 256)', [128, 256]]", [(128, 256)]),
        ("tile", "[128, 256]", [(128, 256)]),
        ("tile", "['128', '256', 64]", [(128, 256)]),
        ("cluster", "[2, 1]", [(2, 1)]),
        ("pingpong", "['true', Yes, on, FALSE]", [True, False]),
        ("stages", "['3', 4]", [3, 4]),
        ("epilogue", "[~, None, RowVec-Bias + c]", [(), ("c", "rowvec_bias")]),
        ("ragged", "[null, M + gather]", ["none", "m+gather"]),
    ],
)
def test_spellings(read, key, typed, expected):
    found = read(f"defaults: {{{PLAIN}}}\nkernels: {{a: {{{key}: {typed}}}}}")
    assert values(found, key) == expected


def test_no_activation_is_the_identity(read):
    found = read("kernels: {a: {op: gemm_act, dtype: bf16, tile: 128x128, activation: [none, null, ~, relu]}}")
    assert values(found, "activation") == ["none", "relu"]


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        ("\ufeff" + SAMPLE).encode("utf-16-be"),
        SAMPLE.encode("utf-16-le"),
        SAMPLE.encode("cp1252"),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace("\n", "\t\n\t\n").replace(": ", ":\t"),
        SAMPLE.replace(" ", "\xa0"),
        f"---\n{SAMPLE}---\n",
    ],
    ids=range(10),
)
def test_files_as_editors_save_them(read, saved):
    assert read(saved) == read(SAMPLE)


def test_merge_keys_follow_yaml_precedence(read):
    found = read("""
.first: &first {dtype: fp16, layout: knn}
.second: &second {dtype: bf16, op: gemm, tile: 64x64}
kernels:
  a: {layout: mnn, <<: [*first, *second]}
""")
    assert values(found, "dtype", "layout") == [("fp16", "mnn")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epilog: c", "no key 'epilog'. Did you mean epilogue?"),
        ("op: gemm_act", "'op' is already given on line 4"),
        ("out_dtype: pf32", "Did you mean fp32?"),
        ("out_dtype: bf16, fp32", r"put them in \[brackets\]"),
        ("out_dtype:", "has nothing. Write one, such as bf16"),
        ("out_dtype: {a: b}", "has a mapping. Write one, such as bf16"),
        ("extends: [a, b]", "has a list. Write one, such as the name of another entry"),
        ("dtype: bf16", "already given on line 3. Keep one"),
        ("out_dtype: []", "empty list"),
        ("epilogue: c+row_bias", "Did you mean rowvec_bias?"),
        ("tile: 128", "as in 128x256"),
        ("tile: 0x128", "as in 128x256"),
        ("tile: [64, 128, 192, 256]", "as in 128x256"),
        ("cluster: 2x1x1", "as in 2x1"),
        ("pingpong: maybe", "true or false"),
        ("stages: -1", "whole number"),
        ("arch: sm_75", "It takes sm_80"),
        ("params: {width: 4096}", "for an entry of your own kernel"),
        ("cuda: 12", "belongs at the top"),
        ("extends: lineer", "no entry 'lineer' to extend. Did you mean linear?"),
        ("extends: linear", "circle: linear -> linear"),
        ("configs: [128x128]", "must be a mapping"),
        ("configs: [{tile:128x128}]", "space after the colon"),
        ("exclude: [{tiles: 64x64}]", "Did you mean tile?"),
        ("tile: [128x128, 256x256]", "`tile: 256x256` ends up in no variant of entry 'linear': .+"),
        ("configs: [{tile: 64x64}, {tile: 128x256, pingpong: true}]", "`tile: 128x256` ends up in no variant"),
        ("layout: [kkn, knn]\n    exclude: {layout: knn}", "`layout: knn` ends up in no variant.*excluded by line 6"),
        ("tile: 64x64\n    configs: [{tile: 128x128}]", "every item of configs gives its own tile"),
        ("activation: relu", "applies only to gemm_act and gemm_gated"),
        ("rowvec_bias_dtype: fp32", "applies only to an epilogue with rowvec_bias"),
        ("\ttile: 64x64", "indented with a tab"),
        ("tile: 64x64: a", "not valid YAML"),
        ("tile:64x64\n\n    # next\n    layout: knn", "Write a colon and then a space: `tile: 64x64`"),
        ("tile = 64x64", "`tile: 64x64`"),
        ("tile: \x07", r"U\+0007"),
        ("tile: !include a.yaml", "takes no tags"),
        ("tile: &a [*a]", "alias of itself"),
        ("tile: " + "[" * 5000, "nested at most"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_line_is_named(read, line, message):
    with pytest.raises(ManifestError, match=rf"kernels\.yaml:5: .*{message}"):
        read(f"kernels:\n  linear:\n    dtype: bf16\n    op: gemm\n    {line}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1: the manifest lists no kernels"),
        ("cuda: 12\nkernels:", "2: the manifest lists no kernels"),
        ("- a", "1: a manifest must be a mapping"),
        ("kernal: {}", "1: .*Did you mean kernels?"),
        ("dtype: bf16", "1: dtype belongs in an entry"),
        ("kernels:\n  a:\n    op:gemm\n\n    dtype: bf16", "3: 'op:gemm' is not a key.*`op: gemm`"),
        ("kernels:\n  a:\n    op gemm\n    tile:64x64\n    dtype: bf16", "3: .*`op: gemm`"),
        ("kernels:\n  a:\n    op:gemm\n    dtype:bf16", "3: .*Put a space after each colon"),
        ("cuda:12\nkernels: {}", "1: .*`cuda: 12`"),
        ("kernels: [a]", "1: kernels must be a mapping"),
        ("kernels:\n  a: {op: gemm}", "2: entry 'a' has no dtype"),
        ("kernels:\n  a: {op: gemm, dtype: e2m1}", "2: entry 'a' gives no variant: e2m1 needs block scales"),
        ("arch: sm_100a\nkernels:\n  a: {op: gemm, dtype: bf16, stages: 3}", "3: .*quack chooses its own"),
        ("kernels:\n  a: {extends: b}\n  b: {extends: a}", "3: .*a -> b -> a"),
        (SAMPLE.replace("cuda: 12", "cuda: 12.9"), "3: .*12 or 13"),
        (SAMPLE.replace("acme-kernels", "../acme"), "1: '../acme' is not a package name"),
        (SAMPLE.replace("acme-kernels", "Cubinery"), "1: .*belongs to the runtime"),
        (SAMPLE.replace("1.10", "latest"), "1: 'latest' is not a version"),
        (SAMPLE.replace("version", "verison"), "1: .*Did you mean version?"),
        (SAMPLE.replace("linear", '"a\\nb"'), "7: .*cannot name an entry"),
        (SAMPLE.replace("linear", "linéaire").encode("cp1252"), "7: .*Save the file as UTF-8"),
        (SAMPLE + "---\n" + SAMPLE, "12: a second YAML document"),
        ("#" * 2**20 + "\n", " a manifest may have at most"),
    ],
    ids=lambda text: repr(text[:30]),
)
def test_a_bad_manifest_is_explained(read, text, message):
    with pytest.raises(ManifestError, match=rf"kernels\.yaml:{message}"):
        read(text)


def test_the_limit_counts_each_tiling_of_auto(read):
    stages = f"stages: {list(range(1, 201))}, split_k: {list(range(1, 201))}"
    start = time.process_time()
    with pytest.raises(ManifestError, match=r"1: entry 'a' brings the manifest to [\d,]{7,} .*`tile: auto` counts"):
        read(f"kernels: {{a: {{op: gemm, dtype: [bf16, fp16], tile: auto, {stages}}}}}")
    assert time.process_time() - start < 1


def test_an_exclusion_that_matches_in_no_entry_gets_a_warning(read):
    found = read("""\
defaults: {op: gemm, tile: [64x64, 128x128], exclude: [{dtype: fp16, tile: 64x64}, {layout: [knn, mnn]}]}
kernels:
  a: {dtype: bf16}
  b: {dtype: fp16}
  c: {dtype: bf16, exclude: [{tile: 64x64}, {tile: 64x64, dtype: bf16}, {tile: 128x64}]}
  d: {entry: "mine:f", params: {n: [1, 2]}, exclude: [{n: 2}, {n: 3}]}
""")
    assert [it.partition("kernels.yaml:")[2].partition(" in exclude matches no")[0] for it in found.warnings] == [
        "1: `{layout: [knn, mnn]}`",
        "5: `{tile: 128x64}`",
        "6: `{n: 3}`",
    ]
    assert not read(SAMPLE).warnings


def test_huge_manifests_are_refused_before_expansion(read):
    axes = ", ".join(f"{key}: [{', '.join(map(str, choices))}]" for key, choices in CHOICES.items())
    aliases = "".join(f"x-{i}: &a{i} [{f'*a{i - 1},' * 9 if i else 'a'}]\n" for i in range(15))
    start = time.process_time()
    with pytest.raises(ManifestError, match="combinations, and the limit is 100,000"):
        read(f"kernels: {{a: {{{axes}}}}}")
    with pytest.raises(ManifestError, match="aliases written out"):
        read(aliases)
    assert time.process_time() - start < 2


def test_a_file_full_of_values_is_refused_before_its_end(read):
    start = time.process_time()
    with pytest.raises(ManifestError, match="more than 200,000 values"):
        read("x-many: [" + "a," * 500_000 + "never closed")
    assert time.process_time() - start < 5 or not yaml.__with_libyaml__


def test_pyyaml_without_libyaml_reads_the_same(read, monkeypatch):
    expected = read(SAMPLE)
    monkeypatch.setattr(document, "_Parser", yaml.SafeLoader)
    assert read(SAMPLE) == expected
    with pytest.raises(ManifestError, match=r"kernels\.yaml:3: this is not valid YAML"):
        read(SAMPLE.replace("cuda: 12", "cuda: 12: 13"))


def test_quoted_numbers_at_the_top(read):
    assert read(SAMPLE.replace("12\n", "'12'\n").replace("1.10", '"1.10"')) == read(SAMPLE)


def test_any_mix_of_spellings_means_the_same(read):
    spellings = {
        "op": ["gemm", "GEMM"],
        "dtype": ["bf16", "BF16", "torch.bfloat16"],
        "arch": ["sm_90a", "sm90", "9.0a"],
        "tile": ["128x256", "128X256", "128 x 256"],
        "pingpong": ["false", "No", "off"],
        "stages": ["4", "04"],
        "epilogue": ["c+rowvec_bias", "rowvec-bias + C"],
    }
    expected = read(f"kernels: {{a: {{{', '.join(f'{key}: {typed[0]}' for key, typed in spellings.items())}}}}}")
    rng = random.Random(1)
    for _ in range(200):
        homes = {"x-base: &base": ["  op: gemm"], "defaults:": [], "kernels:\n a:": ["  <<: *base"]}
        for key in rng.sample(list(spellings), len(spellings)):
            typed = rng.choice(["{}", "'{}'", '"{}"', "[{}]", "\n  - {}", "{}  # why"]).format(
                rng.choice(spellings[key])
            )
            rng.choice(list(homes.values())[key == "op" :]).append(f"  {key}: {typed}")
        text = "\n".join(line for head, lines in homes.items() for line in (head, *lines))
        saved = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert read(saved) == expected, text


def many_variants(count):
    """`count` distinct variants, a thousand from each entry, under an `exclude` that grows with them."""
    vectors = ["rowvec_bias", "colvec_bias", "rowvec_scale"]
    epilogues = ["+".join(terms) for size in (1, 2, 3) for terms in itertools.combinations([*vectors, "c"], size)]
    return f"""
defaults:
  op: gemm_act
  dtype: bf16
  activation: [relu, relu_sq, silu, gelu_erf, tanh]
  layout: [kkn, knn, mnn, mkn]
  tile: [64x64, 64x128, 128x64, 128x128, 128x192]
  out_dtype: [bf16, fp16]
  cluster: [1x1, 2x1, 1x2, 2x2, 4x1]
  exclude: [{", ".join(f"{{stages: {100 + i}}}" for i in range(count // 10))}]
kernels: {{{", ".join(f"e{i}: {{epilogue: {epilogues[i]}}}" for i in range(count // 1000))}}}
"""


def test_ten_thousand_variants_cost_ten_times_a_thousand(read):
    def seconds(count):
        start = time.process_time()
        assert len(read(many_variants(count)).variants) == count
        return time.process_time() - start

    # Anything quadratic tends to a ratio of 100. The margin is for a busy machine.
    assert seconds(10_000) < 20 * seconds(1000)


def test_any_edit_gives_variants_or_a_manifest_error(read):
    rng = random.Random(0)
    pieces = [*"[]{}:,-&*?!|>'\"#\n \t0x²", "<<: ", "null", "extends: ", "configs: ", "exclude: ", "!!set ", "---\n"]
    refused = 0
    for _ in range(1000):
        text = SAMPLE
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 0, 1, 4]) :]
        try:
            assert read(text).variants
        except ManifestError as error:
            assert "kernels.yaml:" in str(error)
            refused += 1
    assert 0 < refused < 1000

"""The JSON Schema agrees with `check`."""

import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from build_support import ROOT, project_fixture  # noqa: F401
from cubinery._spec.variant import CHOICES, LISTED_TERMS
from cubinery_aot import manifest
from cubinery_aot.errors import ManifestError
from cubinery_aot.manifest import document, keys, values
from cubinery_aot.manifest.schema import json_schema

SCHEMA = json_schema()
GEMM = "op: gemm, dtype: bf16, tile: 128x128"
KERNELS = f"kernels: {{a: {{{GEMM}}}}}"


def accepts(text):
    return Draft7Validator(SCHEMA).is_valid(yaml.safe_load(text))


def passes_check(text):
    Path("kernels.yaml").write_text(text)
    try:
        return bool(manifest.read("kernels.yaml"))
    except ManifestError:
        return False


def test_the_published_schema_is_current(project):
    printed = project.run("schema").stdout
    Draft7Validator.check_schema(json.loads(printed))
    published = (ROOT / "docs/manifest.schema.json").read_text()
    assert printed == published, "run: cubinery schema > docs/manifest.schema.json"


def test_every_key_is_explained():
    definitions = SCHEMA["definitions"]
    mappings = [SCHEMA, SCHEMA["properties"]["package"]["anyOf"][0], *map(definitions.get, ("gemm", *keys.USER_KINDS))]
    for key, schema in (item for mapping in mappings for item in mapping["properties"].items() if item[0] != "<<"):
        assert (definitions[key] if "$ref" in schema else schema)["description"].endswith("."), key


def test_it_accepts_every_manifest_here():
    paths = [ROOT / "kernels.yaml", *(it for top in ("examples", "tests") for it in (ROOT / top).rglob("*.yaml"))]
    paths.append(ROOT / "benchmarks/quack.yaml")
    assert len(paths) > 10 and [path for path in paths if not accepts(path.read_text())] == []


def test_it_takes_exactly_the_values_that_the_reader_does(tmp_path):
    words = {str(it) for choices in CHOICES.values() for it in choices}
    words |= {*LISTED_TERMS, *values.DTYPE_NAMES, *values.BOOLEANS, "auto", "torch.half", "torch.int8", "c+preact"}
    typed = [*sorted(words), *(f"' {it.upper().replace('_', '-').replace('+', ' + ')} '" for it in sorted(words))]
    typed += ["~", "[]", "{a: b}", "0", "3", "'007'", "-1", "1.5", "c+", "none+c", "[bf16, bf17]", "[fp16, bf16]"]
    typed += ["sm90", "SM 90", "90", "'9.0'", "9.0a", "8.6", "100f", "sm_80a", "sm_90f", "75", "120", "sm_121"]
    typed += ["2X1", "2 * 1", "'(2, 1)'", "[2, 1]", "['2', 1, 64]", "[[2, 1], 1x1]", "[2]", "2x0", "1x2x3x4"]
    (tmp_path / "values.yaml").write_text(text := "".join(f"- {it}\n" for it in typed))
    nodes, loaded = document.load(tmp_path / "values.yaml").items(), yaml.safe_load(text)
    differences = []
    for key in keys.VARIANT.keys() - {"function"}:
        validator = Draft7Validator({"definitions": SCHEMA["definitions"], "$ref": f"#/definitions/{key}"})
        for spelling, node, value in zip(typed, nodes, loaded, strict=True):
            try:
                is_read = bool(values.axis(key, node))
            except ManifestError:
                is_read = False
            differences += [(key, spelling, is_read)] * (validator.is_valid(value) != is_read)
    assert differences == []


@pytest.mark.parametrize(
    "text",
    [
        f"package: Acme_Kernels\ncuda: CU12\narch: 9.0\ndefaults:\n{KERNELS}",
        f"package: {{version: 1.10, license: mit or apache-2.0, license_files: kernels.yaml}}\n{KERNELS}",
        f"x-base: &base {{{GEMM}}}\n.more: 1\n_own: [2]\nkernels: {{a: {{<<: *base, layout: knn}}}}",
        f"defaults: {{{GEMM}, configs: {{stages: 3}}, exclude: ~}}\nkernels: {{1: {{}}, b: {{extends: 1}}}}",
        "kernels: {a: {op: gemm, dtype: ｂｆ１６, tile: 128×128, function: [~, None]}}",
        "kernels: {a: {entry: 'm:f', options: ~, writes: out, params: {n: [1, [2, x]], f: ~}, configs: []}}",
        "kernels: {a: {entry: m.n:f, params: {n: [1, 2]}}, b: {extends: a, exclude: {n: 1}, writes: [x]}}",
        "kernels: {a: {capture: 'm:f', arch: [80, sm_90]}, b: {extends: a, multiprocessors: 84}}",
    ],
)
def test_what_check_accepts(project, text):
    assert passes_check(text) and accepts(text)


@pytest.mark.parametrize(
    "text",
    [
        "package: acme",
        "kernels: {}",
        f"kernels: [{{{GEMM}}}]",
        f"dtype: bf16\n{KERNELS}",
        f"cuda: 12.9\n{KERNELS}",
        f"package: acme kernels\n{KERNELS}",
        f"package: {{licence: MIT}}\n{KERNELS}",
        f"package: {{license: [MIT]}}\n{KERNELS}",
        f"defaults: {{extends: a}}\n{KERNELS}",
        f"kernels: {{a: {{{GEMM}, layuot: knn}}}}",
        f"kernels: {{a: {{{GEMM}, params: {{n: 1}}}}}}",
        f"kernels: {{a: {{{GEMM}, function: soft_cap}}}}",
        f"kernels: {{a: {{{GEMM}, configs: [128x128]}}}}",
        f"kernels: {{a: {{{GEMM}, exclude: [{{tiles: 64x64}}]}}}}",
        f"kernels: {{a: {{{GEMM}}}, b: {{extends: a, layout: kk}}}}",
        "kernels: {a: {entry: mine.py}}",
        "kernels: {a: {entry: 'm:f', dtype: bf16}}",
        "kernels: {a: {entry: 'm:f', multiprocessors: 84}}",
        "kernels: {a: {entry: 'm:f', params: {n: {a: 1}}}}",
        "kernels: {a: {capture: 'm:f', writes: out}}",
    ],
)
def test_typical_mistakes(project, text):
    assert not passes_check(text) and not accepts(text)

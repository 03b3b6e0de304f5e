"""The manual's reference is whole and current."""

import inspect
import pkgutil
import re
import runpy

import pytest
import yaml

from build_support import ROOT
from cubinery_aot.cli import main
from cubinery_aot.epilogue import math

pytest.importorskip("torch")

TOOL = runpy.run_path(str(ROOT / "docs/tools/reference.py"))
TEXT = "".join(page.read_text() for page in TOOL["PAGES"])
MODULES = ("cubinery", "cubinery.torch", "cubinery_aot.epilogue")
MODULES += ("cubinery.compat.quack", "cubinery.compat.cudnn", "cubinery.compat.deep_gemm")


@pytest.mark.parametrize("page", TOOL["PAGES"], ids=lambda page: page.name)
def test_a_page_is_as_make_docs_writes_it(page):
    assert page.read_text() == TOOL["current"](page.read_text()), "run `make docs`, and commit the page"


@pytest.mark.parametrize("words", ["grouped GEMM", "varlen", "LoRA", "vLLM"])
def test_the_search_finds_a_heading_for(words):
    separator = yaml.safe_load((ROOT / "mkdocs.yml").read_text())["plugins"][0]["search"]["separator"]
    headings = re.findall(r"(?m)^##? .*", "".join(page.read_text() for page in ROOT.glob("docs/*/*.md")))
    assert any(set(words.lower().split()) <= set(re.split(separator, it.lower())) for it in headings)


def test_every_command_has_its_part():
    assert sorted(re.findall(r"<!-- command: (\S+) -->", TEXT)) == sorted(main.commands)


def test_every_function_of_an_epilogue_is_listed():
    page = (ROOT / "docs/reference/epilogues.md").read_text()
    assert [name for name in TOOL["members"](math) if not re.search(rf"`{name}[`(]", page)] == []


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_described_with_its_arguments(module):
    for name, public in TOOL["members"](pkgutil.resolve_name(module)).items():
        if inspect.ismodule(public):
            continue
        assert re.search(rf"`{name}[`(]", TEXT), name
        for it in (public, *(TOOL["members"](public).values() if inspect.isclass(public) else ())):
            assert it.__doc__, name
            # A function of one value needs no word on it.
            if len(names := [each.name for each in TOOL["parameters"](it)]) > 1 and "deep_gemm" not in module:
                assert set(names) <= set(re.findall(r"\w+", it.__doc__)), it

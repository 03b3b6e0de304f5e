MANIFEST ?= kernels.yaml
ARTIFACTS ?= artifacts
BUILD_FLAGS ?=
WHEEL_FLAGS ?=
PYTEST_FLAGS ?=
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
# quack brings in the DSL's CUDA 13 flavour, which would change every cubin built beside it.
UPSTREAM := $(VENV)-upstream

.PHONY: build-kernels build-upstream wheel runtime-wheel test test-upstream lint docs
# Two runs of pip in one environment would race.
.NOTPARALLEL:

build-kernels: $(VENV)/.has-build
	$(BIN)/cubinery build "$(MANIFEST)" -o "$(ARTIFACTS)" $(BUILD_FLAGS)

build-upstream: MANIFEST = examples/blackwell.yaml
build-upstream: ARTIFACTS = build/$(basename $(notdir $(MANIFEST)))
build-upstream: $(UPSTREAM)/.has-upstream
	$(UPSTREAM)/bin/cubinery build "$(MANIFEST)" -o "$(ARTIFACTS)" $(BUILD_FLAGS)

wheel: build-kernels runtime-wheel
	$(BIN)/cubinery wheel "$(ARTIFACTS)" -o dist $(WHEEL_FLAGS)

# `pip install dist/*.whl` must see no older wheel. setuptools packs times, permissions and whatever an older run left
# beside the sources, so it gets a fixed time and a clean copy with fixed permissions.
runtime-wheel: | $(BIN)/pip
	rm -rf dist/*.whl build/source
	mkdir -p build/source
	cp -R aot runtime pyproject.toml $(wildcard *.md LICENSE* NOTICE*) build/source
	find build/source \( -name __pycache__ -o -name '*.egg-info' \) -prune -exec rm -rf {} +
	chmod -R u=rwX,go=rX build/source
	umask 022 && SOURCE_DATE_EPOCH=315532800 $(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist build/source

test: $(VENV)/.has-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(PYTEST_FLAGS)

test-upstream: $(UPSTREAM)/.has-upstream
	CUBINERY_TEST_NEEDS_UPSTREAM=1 $(UPSTREAM)/bin/python -m pytest tests/test_upstream.py \
		tests/test_guides.py::test_library $(PYTEST_FLAGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases examples benchmarks docs/tools

docs: $(VENV)/.has-dev
	$(BIN)/python docs/tools/reference.py
	$(BIN)/cubinery schema >docs/manifest.schema.json
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-build: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[build]"
	touch $@

$(VENV)/.has-dev: requirements-dev.txt $(VENV)/.has-build
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@

$(UPSTREAM)/.has-upstream: pyproject.toml $(wildcard examples/*/requirements.txt)
	$(PYTHON) -m venv $(UPSTREAM)
	$(UPSTREAM)/bin/python -m pip install --quiet --editable ".[upstream]" $$(grep '^torch==' requirements-dev.txt) pytest \
		$(addprefix --requirement ,$(wildcard examples/*/requirements.txt))
	touch $@

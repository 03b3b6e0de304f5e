MANIFEST ?= kernels.yaml
ARTIFACTS ?= artifacts
BUILD_FLAGS ?=
PYTEST_FLAGS ?=
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin

.PHONY: build-kernels wheel test lint
# Two runs of pip in one environment would race.
.NOTPARALLEL:

build-kernels: $(VENV)/.has-build
	$(BIN)/cubinery build "$(MANIFEST)" -o "$(ARTIFACTS)" $(BUILD_FLAGS)

# `pip install dist/*.whl` must see no older wheel, and setuptools would pack whatever an older run left in build/lib.
wheel: build-kernels
	rm -rf dist/*.whl build/lib
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	$(BIN)/cubinery wheel "$(ARTIFACTS)" -o dist

test: $(VENV)/.has-dev
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-build: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[build]"
	touch $@

$(VENV)/.has-dev: requirements-dev.txt $(VENV)/.has-build
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@

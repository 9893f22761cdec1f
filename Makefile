PYTHON ?= python3
BIN := .venv/bin
# Two engines fill two cores. On a GPU, more workers compile faster.
JOBS ?= 2

# Every engine start imports vLLM, which takes twice as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint

setup: .venv/installed

demo: setup
	$(BIN)/dsv4-rocm demo

test: setup
	$(BIN)/pytest -n $(JOBS) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

UV := $(or $(shell command -v uv),.uv/bin/uv)

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --python .venv --editable '.[dev]'
	touch $@

PYTHON ?= python3
BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
# Two engines fill two cores. On a GPU, more workers compile faster.
JOBS ?= 2

# Every engine start imports vLLM, which takes twice as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint check-install

setup: .venv/installed

demo: setup
	$(BIN)/dsv4-rocm demo

test: setup
	$(BIN)/pytest -n $(JOBS) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A clean environment outside the checkout gets the wheel, or SOURCE if that is set.
check-install: setup
	UV=$(abspath $(UV)) PYTHON=$(PYTHON) tools/check_install.sh $(SOURCE)

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --python .venv --editable '.[dev]'
	touch $@

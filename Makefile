PYTHON ?= python3
BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
# Two engines fill two cores. On a GPU, more workers compile faster.
JOBS ?= 2
ARCH ?= gfx942

# Every engine start imports vLLM, which takes twice as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo emulate test test-slow test-amd lint check-install check-image-versions

setup: .venv/installed

demo: setup
	$(BIN)/dsv4-rocm demo

emulate: setup
	$(BIN)/python tools/emulate.py $(ARCH) emulator/demo.py

test: setup
	$(BIN)/pytest -n $(JOBS) --ignore tests/amd $(ARGS)

# What takes too long for CI.
test-slow: setup
	$(BIN)/pytest -n $(JOBS) -m slow $(ARGS)

# Kernels and engines as AMD assembly, in the emulator.
test-amd: setup
	$(BIN)/pytest -n $(JOBS) tests/amd $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# A clean environment outside the checkout gets the wheel, or SOURCE if that is set.
check-install: setup
	UV=$(abspath $(UV)) PYTHON=$(PYTHON) tools/check_install.sh $(SOURCE)

# The plugin's tests on the Python and PyTorch of vLLM's ROCm image.
check-image-versions: setup
	UV=$(abspath $(UV)) tools/check_image_versions.sh

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --python .venv --editable '.[dev]'
	touch $@

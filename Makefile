PYTHON ?= python3
BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
# Two engines fill two cores. On a GPU, more workers compile faster.
JOBS ?= 2
ARCH ?= gfx942
IMAGE_TESTS ?= tests/test_*.py
MORE_IMAGE_TESTS := tests/checkpoint tests/toolkit tests/runtime/test_self_check.py \
	tests/deployment/test_deepep.py tests/ops/test_number_formats.py
CONTRACT := tests/amd/test_engine.py::test_make_emulate tests/models/test_cache_bytes.py tests/test_*.py \
	tests/models/test_construction.py tests/models/test_features.py tests/models/weights \
	tests/backends tests/models/aiter tests/models/test_inventory.py \
	tests/toolkit/test_plan_figures.py

# Every engine start imports vLLM, which takes twice as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo emulate test test-amd test-full vllm-contract lint check-install check-image-versions check-mori

setup: .venv/installed

demo: setup
	$(BIN)/dsv4-rocm demo

emulate: setup
	$(BIN)/python tools/emulate.py $(ARCH) emulator/demo.py

test: setup
	$(BIN)/pytest -n $(JOBS) --ignore tests/amd $(ARGS)

# Kernels and engines as AMD assembly, in the emulator.
test-amd: setup
	$(BIN)/pytest -n $(JOBS) tests/amd $(ARGS)

# All that CI has no time for.
test-full: setup
	$(BIN)/pytest -n $(JOBS) -m full $(ARGS)
	$(MAKE) check-install check-mori
	$(MAKE) check-image-versions IMAGE_TESTS="$(MORE_IMAGE_TESTS)"

# What a new release of vLLM is most likely to break.
vllm-contract: setup
	$(BIN)/pytest -n $(JOBS) $(CONTRACT) $(ARGS)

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
	UV=$(abspath $(UV)) tools/check_image_versions.sh $(IMAGE_TESTS)

# MoRI's stand-ins and callers against the Python layer of its real wheel.
check-mori: setup
	UV=$(abspath $(UV)) tools/check_mori.sh $(ARGS)

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --python .venv --editable '.[dev]'
	touch $@

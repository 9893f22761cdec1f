"""Start-up compiles in threads. It must build the binaries that the emulator has checked."""

import dataclasses
import os
import tempfile

import torch

from dsv4_kernels import dims
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.tiles import pick
from tests import emulated
from tests.marks import CI_GPU


@emulated.on(CI_GPU)
def test_threads_build_the_same_binary_as_one_thread(monkeypatch):
    """This kernel has no loop to stage, and LLVM vectorises it otherwise after a linker's reset."""
    from dsv4_kernels.ops.mhc import Residual
    from dsv4_kernels.ops.mhc.post import post_and_project
    from vllm_dsv4_rocm.compat import triton_jit

    gpu, width = AMD_GPUS["gfx1100"], 4096
    with torch.device("meta"):
        y, fn = torch.empty(1, width, dtype=torch.bfloat16), torch.empty(4, dims.HC_MULT * width)
        residual = Residual(y.new_empty(1, 4, width), torch.empty(1, 4), torch.empty(1, 4, 4))

    def binaries(stages):
        with triton_jit.targeting(gpu), triton_jit.compiling_only() as built:
            for num_stages in stages:
                tile = dataclasses.replace(pick(gpu.tiles.mhc, 1), num_stages=num_stages)
                post_and_project(gpu, tile, y, residual, fn)
        return [kernel.asm["amdgcn"] for kernel in built.values()]

    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    with tempfile.TemporaryDirectory() as cache:
        monkeypatch.setenv("TRITON_CACHE_DIR", cache)
        (alone,), together = binaries([2]), binaries(range(3, 27))
    assert sum(binary == alone for binary in together) == 24

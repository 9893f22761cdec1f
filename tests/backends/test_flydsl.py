"""The FlyDSL insert, compiled with no GPU and emulated. `tests/ops` runs it on an AMD GPU."""

import multiprocessing
import os
import re
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from amdsim import Launch
from dsv4_kernels.cases import CASES, check
from dsv4_kernels.gpus import AMD_GPUS
from vllm_dsv4_rocm.backends import flydsl

LINKER = shutil.which("ld.lld")
pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not LINKER, reason="FlyDSL needs ld.lld on PATH"),
    pytest.mark.skipif(
        bool(flydsl.FLYDSL.unavailable("kv_insert", AMD_GPUS["gfx942"])),
        reason="needs the extra `flydsl`",
    ),
    pytest.mark.xdist_group("flydsl"),
]

INSERTS = {case.name: case for case in CASES if case.op == "kv_insert"}
COMPILE = """
import os, sys, torch
from dsv4_kernels import cases, gpus
from dsv4_kernels.ops.kv_insert_flydsl import kv_insert_flydsl
gpu = gpus.AMD_GPUS[os.environ["FLYDSL_GPU_ARCH"]]
(case,) = (case for case in cases.CASES if (case.op, case.name) == ("kv_insert", sys.argv[1]))
kv_insert_flydsl(gpu, *case.make(cases.Rng(torch.device("cpu"), gpu.fnuz_window)).args)
"""


def build(architecture, name, folder):
    """The ISA that this case launches."""
    (folder / "llvm").mkdir()
    (folder / "llvm/bin").symlink_to(Path(LINKER).parent)
    variables = {
        "COMPILE_ONLY": "1",
        "FLYDSL_GPU_ARCH": architecture,
        "FLYDSL_RUNTIME_ENABLE_CACHE": "0",
        "FLYDSL_DUMP_IR": "1",
        "FLYDSL_DUMP_DIR": str(folder),
        "ROCM_PATH": str(folder),
    }
    done = subprocess.run(
        [sys.executable, "-c", COMPILE, name],
        env=os.environ | variables,
        text=True,
        capture_output=True,
    )
    # LLVM can report an error and still return normally.
    assert done.returncode == 0 and "error" not in done.stderr, done.stderr
    (isa,) = folder.glob("insert_kernel*/*.s")
    return isa.read_text()


@pytest.fixture(scope="module", params=flydsl.ARCHITECTURES)
def built(request, tmp_path_factory):
    """The GPU and its ISA, for V4's pages and queries."""
    return AMD_GPUS[request.param], build(request.param, "decode", tmp_path_factory.mktemp("isa"))


def test_the_isa_is_wide_and_native(built):
    gpu, isa = built
    assert re.search(f"amdgcn_target .*{gpu.name}", isa)
    assert isa.count("v_cvt_pk_fp8_f32") == 4
    assert set(re.findall(r"global_load_\w+", isa)) == {"global_load_dwordx4"}
    assert re.search(r"vgpr_spill_count:\s+0", isa)
    assert re.search(r"group_segment_fixed_size:\s+0", isa)


class Addressed(TorchFunctionMode):
    """Collects the storages whose addresses are taken: all that the kernel may touch."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.data_ptr:
            self.storages.append(args[0].untyped_storage())
        return function(*args, **kwargs or {})


def emulate(architecture, isa, name):
    from dsv4_kernels.ops import kv_insert_flydsl as kv_insert

    gpu, addressed = AMD_GPUS[architecture], Addressed()

    def launch(**args):
        """Stands in for FlyDSL's host code, which needs the HIP runtime."""
        *words, heads, eps, tokens, _stream = args.values()
        arguments = (*(struct.pack("q", word) for word in words), struct.pack("i", heads))
        Launch(
            name="insert_kernel",
            module=kv_insert.__name__,
            assembly=isa,
            grid=(tokens, heads + 1, 1),
            waves=1,
            lds_bytes=0,
            arguments=(*arguments, struct.pack("f", eps)),
            storages=tuple(addressed.storages),
        ).execute()

    def op(*args):
        with addressed, mock.patch.object(kv_insert, "_launcher", return_value=launch):
            return kv_insert.kv_insert_flydsl(gpu, *args)

    return check(INSERTS[name], op, torch.device("cpu"), gpu.fnuz_window)


@pytest.fixture(scope="module")
def child():
    """FlyDSL's MLIR and the one that vLLM's CUDA wheel loads abort a process that has both."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("name", INSERTS)
def test_its_isa_matches_the_reference_in_the_emulator(built, name, child, tmp_path):
    gpu, isa = built
    if name == "no norm":
        isa = build(gpu.name, name, tmp_path)
    assert not child.submit(emulate, gpu.name, isa, name).result()


def test_it_fails_with_the_other_format_of_fp8(built, child):
    gpu, isa = built
    (other,) = set(flydsl.ARCHITECTURES) - {gpu.name}
    assert child.submit(emulate, gpu.name, isa.replace(gpu.name, other), "decode").result()

"""The FlyDSL insert, compiled with no GPU. On an AMD GPU, `test_cases.py` runs it for real."""

import functools
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from dsv4_kernels import flydsl_ops
from dsv4_kernels.cases import CASES, check
from dsv4_kernels.device import AMD_TARGETS

LINKER = shutil.which("ld.lld")
pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not LINKER, reason="FlyDSL needs ld.lld on PATH"),
    pytest.mark.skipif(
        bool(flydsl_ops.problem(AMD_TARGETS["gfx942"])), reason="needs the extra `flydsl`"
    ),
    pytest.mark.xdist_group("flydsl"),
]

INSERTS = {case.name: case for case in CASES if case.op == "kv_insert"}
COMPILE = """
import os, torch
from dsv4_kernels import cases, device, flydsl_ops
target = device.AMD_TARGETS[os.environ["FLYDSL_GPU_ARCH"]]
scene = cases.Scene(cases.Draw(torch.device("cpu"), target.fnuz_window), cases.FEW)
flydsl_ops.ops(target)["kv_insert"](*cases.attention.kv_insert(scene, 4).args)
"""


@pytest.fixture(scope="module", params=flydsl_ops.ARCHITECTURES)
def built(request, tmp_path_factory):
    """The target, its ISA and its LLVM IR."""
    folder = tmp_path_factory.mktemp("flydsl")
    (folder / "llvm").mkdir()
    (folder / "llvm/bin").symlink_to(Path(LINKER).parent)
    variables = {
        "COMPILE_ONLY": "1",
        "FLYDSL_GPU_ARCH": request.param,
        "FLYDSL_RUNTIME_ENABLE_CACHE": "0",
        "FLYDSL_DUMP_IR": "1",
        "FLYDSL_DUMP_DIR": str(folder),
        "ROCM_PATH": str(folder),
    }
    done = subprocess.run(
        [sys.executable, "-c", COMPILE], env=os.environ | variables, text=True, capture_output=True
    )
    # LLVM can report an error and still return normally.
    assert done.returncode == 0 and "error" not in done.stderr, done.stderr
    (isa,), (ir,) = (folder.glob(f"insert_kernel*/*.{kind}") for kind in ("s", "ll"))
    return AMD_TARGETS[request.param], isa.read_text(), ir.read_text()


def test_the_isa_is_wide_and_native(built):
    target, isa, _ = built
    assert re.search(f"amdgcn_target .*{target.name}", isa)
    assert isa.count("v_cvt_pk_fp8_f32") == 4
    assert set(re.findall(r"global_load_\w+", isa)) == {"global_load_dwordx4"}
    assert re.search(r"vgpr_spill_count:\s+0", isa)
    assert re.search(r"group_segment_fixed_size:\s+0", isa)


def emulate(architecture, ir, name):
    from dsv4_kernels.flydsl_ops import kv_insert
    from tests.stand_ins.wave import Kernel

    target = AMD_TARGETS[architecture]
    kernel = Kernel(ir, torch.float8_e4m3fnuz if target.fnuz_window else torch.float8_e4m3fn)

    def launch(*args):
        *args, tokens, _ = args
        kernel.launch((tokens, args[-2] + 1), *args)

    kv_insert._launcher = lambda rows, fnuz: launch
    op = functools.partial(kv_insert.kv_insert, target=target)
    return check(INSERTS[name], op, torch.device("cpu"), target.fnuz_window)


@pytest.fixture(scope="module")
def child():
    """FlyDSL's MLIR and the one that vLLM's CUDA wheel loads abort a process that has both."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("name", INSERTS)
def test_its_ir_matches_the_reference_on_emulated_lanes(built, name, child):
    target, _, ir = built
    assert not child.submit(emulate, target.name, ir, name).result()

"""`dsv4-rocm doctor` on a few cases, with one kernel that is wrong and one that ends its process.

The doctor's child imports this module too, and so gets the same faults.
"""

import dataclasses
import os
import signal
import sys

import torch

from dsv4_kernels.cases import QUICK_CASES
from dsv4_kernels.device import detect
from dsv4_kernels.registry import OPS
from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.compat import triton_interpreter
from vllm_dsv4_rocm.toolkit.doctor import op_checks


def too_large(gpu, *args, right=OPS["mhc_post"].triton):
    return right(gpu, *args) * 1.03


def faulting(gpu, *args):
    print("Memory access fault by GPU node-1", flush=True)
    os.kill(os.getpid(), signal.SIGABRT)


def few_jobs(name, deployed):
    device = torch.device(name)
    if device.type == "cpu":
        triton_interpreter.patch()
    few = [case for case in QUICK_CASES if case.op in ("rms_norm", "mhc_post", "route")]
    _compiling, *checks = op_checks.jobs(device, detect(device), few)
    return checks


OPS["mhc_post"] = dataclasses.replace(OPS["mhc_post"], triton=too_large)
OPS["rms_norm"] = dataclasses.replace(OPS["rms_norm"], triton=faulting)
op_checks.on_this_machine = few_jobs

if __name__ == "__main__":
    sys.exit(cli.main(["doctor", *sys.argv[1:]]))

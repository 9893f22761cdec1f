"""`dsv4-rocm doctor` on a few cases, with one kernel that is wrong and one that ends its process.

The doctor's child imports this module too, and so gets the same faults.
"""

import os
import signal
import sys

import torch

from dsv4_kernels.device import detect
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm import cli, self_check
from vllm_dsv4_rocm.doctor import op_checks


def too_large(*args, target, right=OPS["mhc_post"].triton):
    return right(*args, target=target) * 1.03


def faulting(*args, target):
    print("Memory access fault by GPU node-1", flush=True)
    os.kill(os.getpid(), signal.SIGABRT)


def few_jobs(name, **_):
    device = torch.device(name)
    few = [case for case in self_check.CASES if case.op in ("rms_norm", "mhc_post", "route")]
    _compiling, *checks = op_checks.jobs(device, detect(device), few)
    return checks


OPS["mhc_post"] = OPS["mhc_post"]._replace(triton=too_large)
OPS["rms_norm"] = OPS["rms_norm"]._replace(triton=faulting)
op_checks.on_this_machine = few_jobs

if __name__ == "__main__":
    sys.exit(cli.main(["doctor", *sys.argv[1:]]))

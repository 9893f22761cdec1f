"""Print a digest of each binary that the released models launch on a GPU, which need not be there.

Run it before and after a change, and compare the two outputs with `diff`. Equal digests mean equal
instructions, whatever happened to names, comments and line numbers.
"""

import argparse
import hashlib
import re
from typing import Any

from dsv4_kernels import gpus
from vllm_dsv4_rocm import cpu

cpu.compile_only()

from vllm_dsv4_rocm.compat import triton_jit
from vllm_dsv4_rocm.runtime import self_check
from vllm_dsv4_rocm.toolkit.doctor import compile_gate

_INSTRUCTION = re.compile(r"^\s+([a-z@][^;/\n]*)", re.MULTILINE)
"""In AMD's assembly and in PTX. Directives start with a dot, and labels are not indented."""


def digest(kernel: Any) -> str:
    text = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    code = re.split(r"\.(?:amdhsa_kernel|section\s+\.debug)", text)[0].replace(kernel.name, "")
    instructions = "\n".join(line.strip() for line in _INSTRUCTION.findall(code))
    return hashlib.sha256(instructions.encode()).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=[*gpus.AMD_GPUS, gpus.HOPPER.name])
    parser.add_argument("--only", metavar="OP", nargs="+", help="the launches of these ops")
    args = parser.parse_args()
    gpu = gpus.find(args.architecture)
    with triton_jit.targeting(gpu):
        launches = [x for x in compile_gate.launches(gpu) if not args.only or x.op in args.only]
        built = self_check.compile_launches(launches, gpu)
    print(*sorted(f"{kernel.name} {digest(kernel)}" for kernel in built.values()), sep="\n")


if __name__ == "__main__":
    main()

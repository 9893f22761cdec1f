"""Run a script that uses vLLM's in-process `LLM` on an emulated AMD GPU.

vLLM starts under its real ROCm platform, and every Triton launch runs as that GPU's assembly.
The output and the exit status are the script's. docs/emulator.md says what is modelled.
"""

import argparse
import os
import sys
from pathlib import Path

from vllm_dsv4_rocm.cli.support import ARCHITECTURES

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "emulator"))

import rocm_on_cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", metavar="ARCH", choices=ARCHITECTURES, help="%(choices)s")
    parser.add_argument("script", metavar="SCRIPT.py")
    parser.add_argument("arguments", metavar="ARGS", nargs="*", help="passed on untouched")
    # Only the first two words are ours, whatever the others look like.
    args = parser.parse_args(sys.argv[1:3])
    if not Path(args.script).is_file():
        parser.error(f"there is no script {args.script}")
    command = [sys.executable, args.script, *sys.argv[3:]]
    os.execve(sys.executable, command, rocm_on_cpu.environment(args.architecture))


if __name__ == "__main__":
    main()

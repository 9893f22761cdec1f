"""`python -m vllm_dsv4_rocm` is `dsv4-rocm`, for installs whose scripts are not on PATH."""

import sys

from vllm_dsv4_rocm.cli import main

if __name__ == "__main__":
    sys.exit(main())

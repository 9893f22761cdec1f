"""Run vLLM's router, which sends each conversation back to the server that holds it.

For replicas and their data-parallel ranks, give --worker-urls URL [URL ...]. For split serving,
give --prefill URL and --decode URL, once for each server. All flags go to `vllm-router`.
If VLLM_API_KEY is set, clients need that key, and the servers get it.
"""

import argparse

from vllm_dsv4_rocm.toolkit import keys
from vllm_dsv4_rocm.toolkit.split import router


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(vllm_flags=[])


def run(args: argparse.Namespace) -> int:
    router.run(args.vllm_flags, keys.from_environment())
    return 0

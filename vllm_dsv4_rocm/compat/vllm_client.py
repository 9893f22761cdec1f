"""The parts of `vllm bench serve` that send one request, and that make figures of many."""

from vllm.benchmarks.lib.endpoint_request_func import (
    RequestFuncInput,
    RequestFuncOutput,
    async_request_openai_completions,
)
from vllm.benchmarks.serve import calculate_metrics

__all__ = [
    "RequestFuncInput",
    "RequestFuncOutput",
    "async_request_openai_completions",
    "calculate_metrics",
]

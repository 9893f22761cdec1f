"""Estimates of what vLLM and the driver hold beside our model. `tools/check_plan.py` measures them.

The allowances for graphs and the runtime are round figures.
"""

from dsv4_kernels.dims import HC_MULT, cdiv
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.deployment.deepep import HIGH_THROUGHPUT, LOW_LATENCY

_CONTEXT_BYTES = 1 << 30
"""The driver's context, loaded kernels and BLAS workspaces."""
_COLLECTIVE_BYTES = 1 << 30
"""The buffers of RCCL and of vLLM's all-reduce."""
GRAPH_BYTES_A_LAYER = 256 << 10
"""What the driver keeps of one layer's launches, in each captured graph."""
_LEAST_MARGIN_ON_ROCM, _LEAST_MARGIN_ON_CUDA, _MARGIN_SHARE = 2 << 30, 1 << 30, 0.75
"""vLLM's own, which it fixes on import for the platform at hand. A test compares them."""


def return_buffer_rows(spec: ModelSpec, backend: str, tp_size: int, dp_size: int) -> int:
    """For each token of a step, the rows that wait to go back to other ranks.

    A dummy step holds only the rows that arrive. In high throughput it has room for all that
    could, of which about half do, so that covers both ways.
    """
    if dp_size == 1 or backend == HIGH_THROUGHPUT:
        return 0
    ranks = tp_size * dp_size
    return ranks * cdiv(spec.n_routed_experts, ranks) if backend == LOW_LATENCY else dp_size


def draft_rows(spec: ModelSpec) -> int:
    """For each token, the target's output for its draft, and the draft's copy of that."""
    return 2 * (len(spec.dspark_layers) or HC_MULT)


def with_sampler(step_bytes: int, spec: ModelSpec, num_tokens: int, sampled_rows: int) -> int:
    """After the step come its logits in BF16 and float32. Its counts of each token stay."""
    logits = (2 + 4) * min(sampled_rows, num_tokens) * spec.vocab_size
    return 4 * sampled_rows * spec.vocab_size + max(step_bytes, logits)


def runtime_bytes(num_gpus: int) -> int:
    return _CONTEXT_BYTES + _COLLECTIVE_BYTES * (num_gpus > 1)


def margin_bytes(activation_bytes: int, is_rocm: bool) -> int:
    """What vLLM leaves free on the GPU when it sizes an extensible cache, as it does by default."""
    least = _LEAST_MARGIN_ON_ROCM if is_rocm else _LEAST_MARGIN_ON_CUDA
    return max(least, int(_MARGIN_SHARE * activation_bytes))

"""Estimates of what vLLM and the driver hold beside our model. `tools/check_plan.py` measures them.

The allowances for graphs and the runtime are round figures.
"""

import math

from dsv4_kernels.dims import HC_MULT, cdiv
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.deployment.all2all import Setup
from vllm_dsv4_rocm.deployment.deepep import HIGH_THROUGHPUT, LOW_LATENCY

_CONTEXT_BYTES = 1 << 30
"""The driver's context, loaded kernels and BLAS workspaces."""
_COLLECTIVE_BYTES = 1 << 30
"""The buffers of RCCL and of vLLM's all-reduce."""
GRAPH_BYTES_A_LAYER = 256 << 10
"""What the driver keeps of one layer's launches, in each captured graph."""
_LEAST_MARGIN_ON_ROCM, _LEAST_MARGIN_ON_CUDA, _MARGIN_SHARE = 2 << 30, 1 << 30, 0.75
"""vLLM's own, which it fixes on import for the platform at hand. A test compares them."""


def return_buffer_rows(setup: Setup) -> int:
    """For each token of a step, the rows that wait to go back to other ranks.

    A dummy step holds only the rows that arrive. In high throughput it has room for all that
    could, of which about half do, so that covers both ways.
    """
    if setup.dp_size == 1 or setup.backend == HIGH_THROUGHPUT:
        return 0
    if setup.backend == LOW_LATENCY:
        return setup.ranks * cdiv(setup.experts, setup.ranks)
    return setup.dp_size


def overlap_rows(setup: Setup) -> int:
    """For each token of a whole step, the rows that DBO adds.

    vLLM gives the second half a workspace as large as a whole step's, for the rows that go back.
    In low latency each half also has a receive buffer, whose size does not follow the batch.
    """
    if setup.backend == HIGH_THROUGHPUT:
        arriving = 1 - (1 - 1 / setup.ranks) ** setup.spec.num_experts_per_tok
        return math.ceil(setup.dp_size * arriving)
    return return_buffer_rows(setup) * (2 if setup.backend == LOW_LATENCY else 1)


def load_window_bytes(setup: Setup, window_size: int, num_layers: int) -> int:
    """EPLB's int32 counts by physical expert, and by logical expert while it rearranges."""
    return 4 * window_size * num_layers * (setup.experts + setup.spec.n_routed_experts + 1)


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

"""What vLLM's own class needs, to be timed as one rank of several."""

import contextlib

from vllm_dsv4_rocm.compat import replaced


def v41_linears_as_among(ranks: int) -> contextlib.AbstractContextManager[None]:
    """NVIDIA's V4.1 class, if built in the block, chooses its linears as among so many ranks.

    On Hopper a lone rank saves memory with slower ones. Remove when vLLM has an option for this.
    """
    from vllm.models.deepseek_v41.nvidia import quantization

    return replaced(quantization, "get_tensor_model_parallel_world_size", lambda: ranks)

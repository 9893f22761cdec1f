"""vLLM's CPU worker, with PyTorch in the place of each compiled or uninterpretable call."""

from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from vllm.model_executor.layers import utils as layer_utils
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

# The library must outlive its registrations.
_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def _filter_logits(logits: torch.Tensor, k: Any, p: Any, *_: Any, **__: Any) -> torch.Tensor:
    return topk_topp_sampler.apply_top_k_top_p_pytorch(logits, k, p)


class InterpretedWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not hasattr(torch.ops._C, "init_cpu_memory_env"):
            # It would only bind memory to a NUMA node.
            _LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
            _LIBRARY.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
        # On AMX and AVX-512 hosts this check selects a compiled product.
        layer_utils.check_cpu_sgl_kernel = lambda *_: False
        # The Triton form fails in the interpreter.
        topk_topp_sampler.apply_top_k_top_p_triton = _filter_logits
        # The interpreter has no device library. Sampled drafts need this one function of it.
        rejection_sampler_utils.tldevice = SimpleNamespace(log1p=lambda x: tl.log(1 + x))
        super().__init__(*args, **kwargs)

"""Give vLLM's own classes the deployments that only they can serve.

Models are registered before the engine's flags exist, so the choice falls at construction.
"""

from typing import Any, ClassVar

from torch import nn
from vllm.config import VllmConfig
from vllm.models import deepseek_v4

from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.checkpoint.spec import foreign_format
from vllm_dsv4_rocm.expert_parallel import preflight


def reason(config: VllmConfig) -> str | None:
    """What this deployment has that we lack. The target and both drafts get one answer."""
    if foreign := foreign_format(config.model_config.hf_config.to_dict()):
        return f"a checkpoint with {foreign}"
    features = {
        "--monokernel": config.kernel_config.monokernel,
        "--kv-cache-dtype fp8_e4m3": config.cache_config.cache_dtype == "fp8_e4m3",
        "--moe-backend aiter_mega_moe": config.kernel_config.moe_backend == "aiter_mega_moe",
    }
    return next((feature for feature, used in features.items() if used), None)


class Replacement(nn.Module):
    """A model that stands in the registry for `stock`, and yields to it when it must."""

    stock: ClassVar[str]
    # vLLM applies these to the quantisation config before it constructs either class.
    packed_modules_mapping = deepseek_v4.DeepseekV4ForCausalLM.packed_modules_mapping

    def __new__(cls, *, vllm_config: VllmConfig, prefix: str = "") -> Any:
        if why := reason(vllm_config):
            if vllm_config.kernel_config.monokernel:
                preflight.refuse_monokernel(vllm_config.parallel_config.all2all_backend)
            compat.logger().info_once("vllm-dsv4-rocm leaves %s to vLLM's own model class.", why)
            return getattr(deepseek_v4, cls.stock)(vllm_config=vllm_config, prefix=prefix)
        return super().__new__(cls)

"""Give vLLM's own classes the deployments that only they can serve.

Models are registered before the engine's flags exist, so the choice falls at construction.
"""

from contextlib import AbstractContextManager
from typing import Any, ClassVar

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.utils import convert_model_cls
from vllm.model_executor.models.expert_substitution import as_expert_substitution_model

from dsv4_kernels.dims import BLOCK_SIZE
from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.checkpoint.spec import foreign_format
from vllm_dsv4_rocm.compat import vllm_nixl
from vllm_dsv4_rocm.compat.vllm_names import DeepseekV4Attention, deepseek_v4
from vllm_dsv4_rocm.deployment import features, rules


def _options(config: VllmConfig) -> rules.Options:
    cache, parallel, kernels = config.cache_config, config.parallel_config, config.kernel_config
    return rules.Options(
        foreign_format=foreign_format(config.model_config.hf_config.to_dict()),
        monokernel=kernels.monokernel,
        moe_backend=kernels.moe_backend,
        all2all_backend=parallel.all2all_backend if features.dispatches(config) else "",
        block_size=cache.block_size if cache.user_specified_block_size else BLOCK_SIZE,
        kv_cache_dtype=cache.cache_dtype,
        dtype=str(config.model_config.dtype).removeprefix("torch."),
        enable_eplb=parallel.enable_eplb,
        enable_dbo=parallel.use_ubatching,
        decode_context_parallel_size=parallel.decode_context_parallel_size,
        prefill_context_parallel_size=parallel.prefill_context_parallel_size,
    )


def follows_stock_target(config: VllmConfig) -> bool:
    """A draft gets a config of its own, which may no longer show why its target was handed over."""
    layers = config.compilation_config.static_forward_context.values()
    return any(isinstance(layer, DeepseekV4Attention) for layer in layers)


def _reason(config: VllmConfig) -> str | None:
    if follows_stock_target(config):
        return "the draft, like its target,"
    return features.handover_reason(config) or rules.decide(_options(config))


class Replacement(nn.Module):
    """A model that stands in the registry for `stock`, and yields to it when it must."""

    stock: ClassVar[str]
    loader: Any
    # vLLM applies these to the quantisation config before it constructs either class.
    packed_modules_mapping = deepseek_v4.DeepseekV4ForCausalLM.packed_modules_mapping

    def __new__(cls, *, vllm_config: VllmConfig, prefix: str = "") -> Any:
        vllm_nixl.compare_cache_formats(vllm_config)
        if (reason := _reason(vllm_config)) is None:
            return super().__new__(cls)
        compat.logger().info_once("vllm-dsv4-rocm leaves %s to vLLM's own model class.", reason)
        stock, model_config = getattr(deepseek_v4, cls.stock), vllm_config.model_config
        if "stock" not in vars(cls):
            # vLLM has derived `cls` from our class, and would have done the same to its own.
            stock = convert_model_cls(stock, model_config)
            stock = as_expert_substitution_model(stock, model_config)
        return stock(vllm_config=vllm_config, prefix=prefix)

    def starting_update(self) -> AbstractContextManager[None]:
        return self.loader.starting_update()

    def process_weights_after_loading(self) -> None:
        self.loader.finish()

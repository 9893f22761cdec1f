"""Give vLLM's own classes the deployments that only they can serve.

Models are registered before the engine's flags exist, so the choice falls at construction.
"""

from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.model_loader.utils import convert_model_cls
from vllm.model_executor.models.expert_substitution import as_expert_substitution_model

from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.deployment import features, rules
from vllm_dsv4_rocm.runtime import metrics


def follows_stock_target(config: VllmConfig, stock_attention: type) -> bool:
    """A draft gets a config of its own, which may no longer show why its target was handed over."""
    layers = config.compilation_config.static_forward_context.values()
    return any(isinstance(layer, stock_attention) for layer in layers)


def reason(config: VllmConfig, stock_attention: type) -> str | None:
    """What makes vLLM's class serve this engine, if anything."""
    if follows_stock_target(config, stock_attention):
        return "the draft, like its target,"
    return rules.decide(features.options(config), features.handover_reason(config))


def build(stock: type, is_derived: bool, why: str, config: VllmConfig, prefix: str) -> Any:
    """If vLLM has derived a class from ours, it would have done the same to its own."""
    compat.logger().info_once("vllm-dsv4-rocm leaves %s to vLLM's own model class.", why)
    metrics.report_handover(why)
    if is_derived:
        stock = convert_model_cls(stock, config.model_config)
        stock = as_expert_substitution_model(stock, config.model_config)
    return stock(vllm_config=config, prefix=prefix)

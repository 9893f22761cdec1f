"""A vLLM plugin that serves DeepSeek-V4 on AMD GPUs."""

import os
from typing import Any

__all__ = ["register"]


def _verify(config: Any) -> None:
    from vllm_dsv4_rocm.checkpoint import speculation
    from vllm_dsv4_rocm.compat import vllm_server
    from vllm_dsv4_rocm.deployment import graphs, offloading
    from vllm_dsv4_rocm.runtime import metrics

    speculation.check_method(config)
    offloading.check(config)
    graphs.choose_sizes(config)
    # Here and not in `register`, so that another model's server is left as it is.
    vllm_server.before_serving(metrics.publish)


def _is_served(config: Any) -> bool:
    from vllm_dsv4_rocm.deployment import features

    return features.is_served(config)


def register() -> None:
    """Put our models in vLLM's registry. vLLM calls this in each process; it imports no model.

    It runs for every model, so all flags but two switches are left for ours to check.
    """
    from vllm_dsv4_rocm import compat, cpu, settings
    from vllm_dsv4_rocm.compat import vllm_hooks

    enabled = settings.is_on("enable")
    if problem := compat.unsupported_vllm():
        flag = settings.variable("untested_vllm")
        if not enabled:
            return
        if not settings.is_on("untested_vllm"):
            compat.logger().warning(
                "%s vLLM's own class will serve DeepSeek-V4. Set %s=1 to try ours.", problem, flag
            )
            return
        compat.logger().warning("%s It is tried all the same, as %s=1.", problem, flag)
    variables = [*settings.VARIABLES, cpu.SHARED_NUMA_NODE]
    if not enabled:
        # vLLM would call these unknown, and can be told to stop for that.
        vllm_hooks.declare_variables(name for name in variables if name in os.environ)
        return
    from vllm import ModelRegistry

    from vllm_dsv4_rocm.checkpoint import generations
    from vllm_dsv4_rocm.compat import vllm_config, vllm_nixl

    for generation in generations.GENERATIONS.values():
        vllm_config.also_verify(generation.parts["target"].architecture, _verify)
    vllm_config.also_break_graphs(frozenset(generations.model_classes()), _is_served)
    vllm_nixl.move_whole_windows(frozenset(generations.model_classes()))
    vllm_config.allow_overlap_with_engram(_is_served)
    vllm_hooks.declare_variables(variables)
    for warning in settings.misspellings():
        compat.logger().warning_once(warning)
    for architecture, path in generations.model_classes().items():
        ModelRegistry.register_model(architecture, path)

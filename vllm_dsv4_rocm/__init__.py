"""A vLLM plugin that serves DeepSeek-V4 on AMD GPUs."""

__all__ = ["register"]

# vLLM keys its tokenizer, quantisation and graph defaults on these names.
_MODELS = {
    "DeepseekV4ForCausalLM": "vllm_dsv4_rocm.models.target:DeepseekV4ForCausalLM",
    "DeepSeekV4MTPModel": "vllm_dsv4_rocm.models.mtp:MtpDraft",
    "DSparkDraftModel": "vllm_dsv4_rocm.models.dspark:DSparkDraft",
}


def register() -> None:
    """Put our models in vLLM's registry. vLLM calls this in each process; it imports no model."""
    from vllm_dsv4_rocm import compat, cpu, settings
    from vllm_dsv4_rocm.compat import vllm_hooks

    enabled = settings.load().enable
    if enabled:
        compat.require_supported_vllm()
    vllm_hooks.declare_variables([*settings.VARIABLES, cpu.SHARED_NUMA_NODE])
    for warning in settings.misspellings():
        compat.logger().warning_once(warning)
    if enabled:
        from vllm import ModelRegistry

        for architecture, path in _MODELS.items():
            ModelRegistry.register_model(architecture, path)

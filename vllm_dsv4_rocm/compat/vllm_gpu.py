"""The GPU as vLLM's ROCm platform sees it. Remove when the platform has a method for this."""

from vllm.platforms import current_platform


def architecture() -> str | None:
    """Such as gfx942, or None on another platform. It opens no device, so a front end may ask."""
    if not current_platform.is_rocm():
        return None
    from vllm.platforms import rocm

    return rocm._GCN_ARCH.partition(":")[0]

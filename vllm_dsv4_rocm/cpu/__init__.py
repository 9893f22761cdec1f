"""An opt-in platform that runs the real vLLM engine, from its GPU wheel, on a CPU."""

import os

SHARED_NUMA_NODE = "VLLM_CPU_SIM_MULTI_NUMA"
"""Its presence lets data-parallel workers share one node. vLLM reads it but does not list it."""

KEEP_ASYNC_SCHEDULING = "cpu_async_scheduling"
"""A key of --additional-config. A CPU gains nothing from it, but then schedules as a GPU does."""

ENVIRONMENT = {
    "VLLM_DSV4_ROCM_CPU": "1",
    # vLLM keeps Triton only when no GPU is visible on purpose.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    SHARED_NUMA_NODE: "0",
}
"""What a process needs, before it imports Triton or vLLM, to run on the CPU."""

LOCAL_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
"""Keeps a one-machine run from probing the network for its address or reporting usage."""


def platform_class() -> str | None:
    """The entry point of `vllm.platform_plugins`. It runs for every model, so it reads one flag."""
    from vllm_dsv4_rocm import settings

    return "vllm_dsv4_rocm.cpu.platform.InterpretedPlatform" if settings.is_on("cpu") else None


def compile_only() -> None:
    """Before vLLM is imported: it builds layers on the CPU, and Triton compiles them for real."""
    os.environ.update(ENVIRONMENT | LOCAL_ENVIRONMENT, VLLM_LOGGING_STREAM="ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    del os.environ["TRITON_INTERPRET"]

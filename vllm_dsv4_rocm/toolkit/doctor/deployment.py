"""What `dsv4-rocm serve` would run on this machine, as far as one rank can check it."""

import functools
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.worker.workspace import init_workspace_manager

from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.backends.aiter import AITER
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine
from vllm_dsv4_rocm.models.layers.aiter import selection as layer_swaps
from vllm_dsv4_rocm.runtime.state import Runtime
from vllm_dsv4_rocm.toolkit.doctor.supervisor import Job, job


def _batched_tokens(tp_size: int) -> int:
    """What `vllm serve` chooses for this GPU's memory, as `plan` assumes too."""
    current_platform.pre_register_and_update()
    return EngineArgs.get_batch_defaults(tp_size)[0][UsageContext.OPENAI_API_SERVER]


def engine_for(content: dict[str, Any], tp_size: int) -> UnstartedEngine:
    """The model of a config.json with this `content`, tensor parallel over `tp_size`."""
    options = {"tensor_parallel_size": tp_size, "max_num_batched_tokens": _batched_tokens(tp_size)}
    return UnstartedEngine(content, options, torch.cuda.get_device_properties(0).total_memory)


def layer_jobs(engine: UnstartedEngine, runtime: Runtime) -> list[Job]:
    """The parts of AITER that run only in a loaded layer, where `serve` would use them."""
    config = engine.config

    def problem(family: str) -> str | None:
        init_workspace_manager(runtime.device)
        with vllm_hooks.as_first_rank(config.parallel_config), set_current_vllm_config(config):
            return layer_swaps.problem(family, config, engine.spec, runtime)

    used = {
        ("moe", "experts"): engine.spec.expert_format == "fp4",
        ("indexer", "MXFP4 keys"): config.attention_config.indexer_kv_dtype == "mxfp4",
    }
    return [
        job(
            f"{family}: {part} in a small layer",
            "aiter",
            functools.partial(problem, family),
            f"{settings.variable(family)}=triton",
        )
        for (family, part), is_used in used.items()
        if is_used and AITER.unavailable(family, runtime.gpu) is None
    ]

"""What `dsv4-rocm serve` would run on this machine, as far as one rank can check it."""

import functools
from dataclasses import dataclass

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.worker.workspace import init_workspace_manager

from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.backends.aiter import AITER
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.deployment import rules
from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine
from vllm_dsv4_rocm.models.layers.aiter import selection as layer_swaps
from vllm_dsv4_rocm.runtime.state import Runtime
from vllm_dsv4_rocm.toolkit.doctor.supervisor import Job, job
from vllm_dsv4_rocm.toolkit.plan.engine import create
from vllm_dsv4_rocm.toolkit.recipes import session
from vllm_dsv4_rocm.toolkit.recipes.deploy import Deployment


@dataclass(frozen=True, kw_only=True)
class _Deployed(UnstartedEngine):
    deployment: Deployment

    @functools.cached_property
    def config(self) -> VllmConfig:
        """From vLLM's real platform, which chooses such things as the format of index keys."""
        with session.with_vllm():
            config = create(self.deployment)
        config.cache_config.cache_dtype = rules.CACHE_DTYPE
        config.cache_config.block_size = self.spec.block_size
        return config


def engine_for(deployment: Deployment) -> UnstartedEngine:
    """With its drafts, its parallelism and its limits, on the current GPU."""
    memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return _Deployed(deployment.checkpoint, {}, memory, deployment=deployment)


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
            f"{family}: {part} in a trial layer",
            "aiter",
            functools.partial(problem, family),
            f"{settings.variable(family)}=triton",
        )
        for (family, part), is_used in used.items()
        if is_used and AITER.unavailable(family, runtime.gpu) is None
    ]

"""What `dsv4-rocm serve` would run on this machine, as far as one rank can check it."""

import functools
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.worker.workspace import init_workspace_manager

from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import triton_ops
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.backends.aiter import AITER
from vllm_dsv4_rocm.checkpoint.spec import parse
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.models.launches import unstarted
from vllm_dsv4_rocm.models.layers.aiter import selection as layer_swaps
from vllm_dsv4_rocm.runtime.state import Choice, Runtime
from vllm_dsv4_rocm.runtime.streams import Streams
from vllm_dsv4_rocm.toolkit.doctor.supervisor import Job, job


def _batched_tokens(tp_size: int) -> int:
    """What `vllm serve` chooses for this GPU's memory, as `plan` assumes too."""
    current_platform.pre_register_and_update()
    return EngineArgs.get_batch_defaults(tp_size)[0][UsageContext.OPENAI_API_SERVER]


class Deployment:
    def __init__(
        self, content: dict[str, Any], tp_size: int, device: torch.device, gpu: Gpu
    ) -> None:
        """The model of a config.json with this `content`, tensor parallel over `tp_size`."""
        flags, self._spec = settings.load(), parse(content)
        self._config = unstarted.engine_config(
            content, tensor_parallel_size=tp_size, max_num_batched_tokens=_batched_tokens(tp_size)
        )
        memory = torch.cuda.get_device_properties(0).total_memory
        self.launches = unstarted.launches(self._config, flags, gpu, memory)
        choices = dict.fromkeys(flags.backends, Choice("triton", "beside what is being checked"))
        ops = triton_ops(gpu)
        self._runtime = Runtime(flags, device, gpu, choices, ops, Streams(device, False))

    def _layer_problem(self, family: str) -> str | None:
        init_workspace_manager(self._runtime.device)
        config = self._config
        with vllm_hooks.as_first_rank(config.parallel_config), set_current_vllm_config(config):
            return layer_swaps.problem(family, config, self._spec, self._runtime)

    def layer_jobs(self) -> list[Job]:
        """The parts of AITER that run only in a loaded layer, where `serve` would use them."""
        used = {
            ("moe", "experts"): self._spec.expert_format == "fp4",
            ("indexer", "MXFP4 keys"): self._config.attention_config.indexer_kv_dtype == "mxfp4",
        }
        return [
            job(
                f"{family}: {part} in a small layer",
                "aiter",
                functools.partial(self._layer_problem, family),
                f"{settings.variable(family)}=triton",
            )
            for (family, part), is_used in used.items()
            if is_used and AITER.unavailable(family, self._runtime.gpu) is None
        ]

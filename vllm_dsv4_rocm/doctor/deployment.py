"""What `dsv4-rocm serve` would run on this machine, as far as one rank can check it."""

import functools
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.worker.workspace import init_workspace_manager

from dsv4_kernels.device import Target
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm import aiter_ops, compat, settings
from vllm_dsv4_rocm.checkpoint.spec import parse
from vllm_dsv4_rocm.doctor import op_checks
from vllm_dsv4_rocm.doctor.supervisor import Job
from vllm_dsv4_rocm.launches import unstarted
from vllm_dsv4_rocm.models import aiter_layers
from vllm_dsv4_rocm.runtime import Choice, Runtime
from vllm_dsv4_rocm.streams import Streams


class Deployment:
    def __init__(
        self, content: dict[str, Any], ranks: int, device: torch.device, target: Target
    ) -> None:
        """The model of a config.json with this `content`, tensor parallel over `ranks`."""
        flags, self._spec = settings.load(), parse(content)
        self._config = unstarted.engine_config(content, tensor_parallel_size=ranks)
        memory = torch.cuda.get_device_properties(0).total_memory
        self.launches = unstarted.launches(self._config, flags, target, memory)
        choices = dict.fromkeys(flags.backends, Choice("triton", "beside what is being checked"))
        ops = {name: op.on(target) for name, op in OPS.items()}
        self._runtime = Runtime(flags, device, target, choices, ops, Streams(device, False))

    def _layer_problem(self, family: str) -> str | None:
        init_workspace_manager(self._runtime.device)
        config = self._config
        with compat.as_first_rank(config.parallel_config), set_current_vllm_config(config):
            return aiter_layers.problem(family, config, self._spec, self._runtime)

    def layer_jobs(self) -> list[Job]:
        """The parts of AITER that run only in a loaded layer, where `serve` would use them."""
        used = {
            ("moe", "experts"): self._spec.format == "fp4",
            ("indexer", "MXFP4 keys"): self._config.attention_config.indexer_kv_dtype == "mxfp4",
        }
        return [
            op_checks.job(
                f"{family}: {part} in a small layer", "aiter",
                functools.partial(self._layer_problem, family),
                f"{settings.variable(family)}=triton",
            )
            for (family, part), is_used in used.items()
            if is_used and aiter_ops.problem(family, self._runtime.target) is None
        ]  # fmt: skip

"""The launches of a deployment that no engine runs, for `doctor` and the compile gate."""

import json
import tempfile
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from dsv4_kernels import dims
from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint.spec import parse
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.deployment import rules
from vllm_dsv4_rocm.models.launches.record import record

_DEFAULTS = {
    # What `vllm serve` chooses on an Instinct GPU.
    "max_num_batched_tokens": 8192,
    "block_size": dims.BLOCK_SIZE,
    "kv_cache_dtype": rules.CACHE_DTYPE,
    # Keeps vLLM from counting this machine's GPUs.
    "distributed_executor_backend": "mp",
    "skip_tokenizer_init": True,
}


def engine_config(content: dict[str, Any], **options: Any) -> VllmConfig:
    """For a config.json with this `content`, and these options of `vllm serve`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(content))
        return EngineArgs(folder, **_DEFAULTS | options).create_engine_config()


def launches(
    config: VllmConfig, flags: settings.Settings, gpu: Gpu, memory: int
) -> tuple[Launch, ...]:
    """Those of the first rank."""
    spec = parse(config.model_config.hf_config.to_dict())
    with vllm_hooks.as_first_rank(config.parallel_config):
        return record(config, spec, flags, gpu, memory)

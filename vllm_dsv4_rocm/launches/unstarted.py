"""The launches of a deployment that no engine runs, for `doctor` and the compile gate."""

import json
import tempfile
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from dsv4_kernels.device import Target
from dsv4_kernels.recording import Launch
from vllm_dsv4_rocm import compat, limits, settings
from vllm_dsv4_rocm.checkpoint.spec import parse
from vllm_dsv4_rocm.launches.record import record

_DEFAULTS = {
    # What `vllm serve` chooses on an Instinct GPU.
    "max_num_batched_tokens": 8192,
    "block_size": limits.BLOCK_SIZE,
    "kv_cache_dtype": limits.CACHE_DTYPE,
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
    config: VllmConfig, flags: settings.Settings, target: Target, memory: int
) -> tuple[Launch, ...]:
    """Those of the first rank."""
    spec = parse(config.model_config.hf_config.to_dict())
    with compat.as_first_rank(config.parallel_config):
        return record(config, spec, flags, target, memory)

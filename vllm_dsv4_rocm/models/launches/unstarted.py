"""The launches of an engine that is not running, for the tools."""

import functools
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from dsv4_kernels.cases.served import Launch
from vllm_dsv4_rocm.checkpoint.generations import parse
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.deployment import rules
from vllm_dsv4_rocm.models.launches import steps
from vllm_dsv4_rocm.models.launches.record import record
from vllm_dsv4_rocm.runtime import sharing
from vllm_dsv4_rocm.runtime.collectives import Collectives
from vllm_dsv4_rocm.runtime.state import Runtime

_DEFAULTS = {
    # What `vllm serve` chooses on an Instinct GPU.
    "max_num_batched_tokens": 8192,
    "kv_cache_dtype": rules.CACHE_DTYPE,
    # Keeps vLLM from counting this machine's GPUs.
    "distributed_executor_backend": "mp",
    "skip_tokenizer_init": True,
}


@dataclass(frozen=True)
class UnstartedEngine:
    """Its methods describe the first rank."""

    content: dict[str, Any]
    """Of the model's config.json."""
    options: dict[str, Any]
    """Of `vllm serve`."""
    memory: int = 192 << 30
    """The GPU's, in bytes. The default is an MI300X's."""

    def __getstate__(self) -> dict[str, Any]:
        """Another process makes its own `config`."""
        return {"content": self.content, "options": self.options, "memory": self.memory}

    @functools.cached_property
    def config(self) -> VllmConfig:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.content))
            defaults = _DEFAULTS | {"block_size": self.spec.block_size}
            return EngineArgs(folder, **defaults | self.options).create_engine_config()

    @property
    def spec(self) -> ModelSpec:
        return parse(self.content)

    def launches(self, runtime: Runtime) -> tuple[Launch, ...]:
        """One for each binary, as start-up would list them."""
        with vllm_hooks.as_first_rank(self.config.parallel_config):
            collectives = Collectives(sharing.for_engine(self.config, runtime.flags))
            return record(self.config, replace(runtime, collectives=collectives), self.memory)

    def calls(
        self, runtime: Runtime, batches: Sequence[int], context: int
    ) -> list[tuple[Launch, int]]:
        """All those of a step of each size, and how often it makes them."""
        context = min(context, self.config.model_config.max_model_len)
        with vllm_hooks.as_first_rank(self.config.parallel_config):
            return steps.calls(self.config, runtime, self.memory, batches, context)

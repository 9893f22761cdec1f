"""What the rules see of a deployment.

`serve` fills `Options` from its flags, and the model from vLLM's config. It needs no torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_dsv4_rocm.checkpoint import generations
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec


class Aiter(NamedTuple):
    """vLLM's switches for it. The later two count only with the first."""

    is_on: bool
    moe: bool
    sparse_mla: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    """From `monokernel` on, flags of `vllm serve`. None has a default, so none is forgotten."""

    checkpoint: Mapping[str, Any]
    """Its config.json, which is empty if it was not to be had."""
    architecture: str | None
    """The GPU's, if it is AMD's."""
    aiter: Aiter
    monokernel: bool
    moe_backend: str
    all2all_backend: str
    """Empty where vLLM would not use it."""
    block_size: int | None
    kv_cache_dtype: str
    dtype: str
    enable_eplb: bool
    places_experts: bool
    """Whether --eplb-config has an initial_placement."""
    enable_elastic_ep: bool
    ubatch_size: int
    """0 with --enable-dbo, which wins."""
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    enable_expert_parallel: bool
    decode_context_parallel_size: int
    prefill_context_parallel_size: int
    async_scheduling: bool | None
    disable_hybrid_kv_cache_manager: bool | None
    spec_method: str | None
    kv_connectors: tuple[tuple[str, str | None], ...]
    """The name and the role of each."""

    @property
    def generation(self) -> generations.Generation:
        return generations.or_default(self.checkpoint)

    @property
    def foreign_format(self) -> str | None:
        return generations.foreign_format(self.checkpoint)

    @property
    def spec(self) -> ModelSpec | None:
        """None for a checkpoint that we do not read, or could not see."""
        is_read = generations.is_known(self.checkpoint) and not self.foreign_format
        return generations.parse(self.checkpoint) if is_read else None


class Rule(NamedTuple):
    """A row of docs/features.md."""

    feature: str
    note: str
    applies: Callable[[Options], object]


def connectors(transfer: Mapping[str, Any]) -> tuple[tuple[str, str | None], ...]:
    """Those of a --kv-transfer-config, with a MultiConnector's own in its place."""
    if (name := transfer.get("kv_connector")) != "MultiConnector":
        return ((name, transfer.get("kv_role")),) if name else ()
    children = (transfer.get("kv_connector_extra_config") or {}).get("connectors", ())
    return tuple(found for child in children for found in connectors(child))

"""The deployments of which `bench` times one rank, each as a model of that rank's sizes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dsv4_kernels.released import MODELS, V41_FLASH, Shapes
from vllm_dsv4_rocm.checkpoint import shared_samples
from vllm_dsv4_rocm.errors import SetupError

_SHAPES = MODELS | {"v41-flash": V41_FLASH}
_V41_KINDS_DEPTH = 10
_ENGRAM_HEADS, _ENGRAM_ROWS = 8, 250_000
"""The release's heads, with a 64th of their rows. They are still far more than any cache holds."""


def _first_layers(*_: object) -> dict[str, Any]:
    return {}


def _half_c4(layers: int, *_: object) -> dict[str, Any]:
    """As in the whole model, whose first layers have fewer."""
    return {"compress_ratios": [(128, 4)[index % 2] for index in range(layers)]}


def _every_v41_kind(layers: int, shapes: Shapes, ranks: int) -> dict[str, Any]:
    """As in the whole model, half of the layers have ratio 1, and every fourth of those chooses."""
    if layers < _V41_KINDS_DEPTH:
        raise SetupError(f"V4.1's kinds of layer need --layers of at least {_V41_KINDS_DEPTH}.")
    half = layers // 2
    return {
        "compress_ratios": [0, 0] + [2] * (half - 2) + [1] * (layers - half),
        "kv_source_layer_ids": [2, half - 1, half],
        "index_source_layer_ids": [2, half - 1, *range(half, layers, 4)],
        "candidate_source_layer_id": half,
        "engram_layer_ids": [1, half - 1],
        "engram_n_heads": _ENGRAM_HEADS // ranks,
        "engram_vocab_size": _ENGRAM_ROWS,
        "engram_compressed_vocab_size": shared_samples.token_classes(shapes.vocab_size // ranks),
    }


class Layout(NamedTuple):
    model: str
    tensor_parallel: int
    expert_parallel: int
    layers: int
    """How many are timed by default."""
    pattern: Callable[[int, Shapes, int], dict[str, Any]] = _first_layers
    """The config's keys for so many layers, among so many tensor-parallel ranks."""
    is_agentic: bool = False
    replays: bool = False
    """vLLM's --swa-bounded-replay."""

    def config(self, layers: int, draft: str | None) -> dict[str, Any]:
        """A model whose matrices have the sizes of one rank's."""
        from vllm_dsv4_rocm.checkpoint import released

        shapes = _SHAPES[self.model]
        sharded = ("num_attention_heads", "o_groups", "moe_intermediate_size", "vocab_size")
        sizes = {key: getattr(shapes, key) // self.tensor_parallel for key in sharded}
        sizes["n_routed_experts"] = shapes.n_routed_experts // self.expert_parallel
        pattern = self.pattern(layers, shapes, self.tensor_parallel)
        return released.config(self.model, layers, draft, **sizes | pattern)


_V41 = Layout("v41-flash", 4, 1, _V41_KINDS_DEPTH, _every_v41_kind, is_agentic=True)
DEPLOYMENTS = {
    "pro-tp8": Layout("pro", 8, 1, layers=12),
    "agentic": Layout("pro", 8, 1, layers=8, pattern=_half_c4, is_agentic=True),
    "pro-ep8": Layout("pro", 1, 8, layers=8),
    "flash-tp4": Layout("flash", 4, 1, layers=12),
    "flash-tp8": Layout("flash", 8, 1, layers=12),
    "flash-ep8": Layout("flash", 1, 8, layers=8),
    "v41-tp4": _V41._replace(replays=True),
    "v41-tp4-exact": _V41,
}
DEFAULT = "flash-ep8"
"""The one that `bench` times when none is named."""

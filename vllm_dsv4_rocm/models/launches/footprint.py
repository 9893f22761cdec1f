"""The memory of one rank, as its skeleton holds and allocates it."""

import copy
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from dsv4_kernels import dims
from vllm_dsv4_rocm.checkpoint import speculation
from vllm_dsv4_rocm.compat import triton_jit, vllm_hooks
from vllm_dsv4_rocm.deployment.rules import CACHE_DTYPE
from vllm_dsv4_rocm.models.launches.skeleton import Skeleton
from vllm_dsv4_rocm.models.layers.caches import IndexCache
from vllm_dsv4_rocm.runtime.state import Runtime

_MXFP4_ROW_BYTES = dims.INDEX_HEAD_DIM // 2 + dims.INDEX_HEAD_DIM // dims.FP4_BLOCK


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in {id(each): each for each in tensors}.values())


def _rope_tables(*models: nn.Module) -> list[torch.Tensor]:
    """Layers share these, and a draft shares its target's."""
    modules = (module for model in models for module in model.modules())
    return [each.cos_sin_cache for each in modules if isinstance(each, RotaryEmbeddingBase)]


def _own_bytes(model: nn.Module) -> int:
    """Its parameters, and what its quantisation methods derive from them, on the GPU."""
    tensors: list[Any] = []
    for module in model.modules():
        if not vars(module).get("is_on_host"):
            tensors += module.parameters(recurse=False)
        if method := vars(module).get("quant_method"):
            tensors += [*vars(module).values(), *vars(method).values()]
    return _bytes(filter(torch.is_tensor, tensors))


def _storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    tensors = filter(torch.is_tensor, pytree.tree_leaves(tree))
    return {id(storage): storage for storage in (each.untyped_storage() for each in tensors)}


class _PeakBytes(TorchDispatchMode):
    """Counts the storages that PyTorch's operations make, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self._live: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self._live[key] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, key, None)
        self.peak = max(self.peak, sum(self._live.values()))
        return result


class Footprint:
    def __init__(self, config: VllmConfig, runtime: Runtime) -> None:
        """For the first rank of `config`, whatever its pipeline. It needs no GPU."""
        config = copy.copy(config)
        config.cache_config = copy.copy(config.cache_config)
        config.cache_config.cache_dtype = CACHE_DTYPE
        config.cache_config.block_size = speculation.engine_spec(config).block_size
        config.model_config = copy.copy(config.model_config)
        with vllm_hooks.as_first_rank(config.parallel_config):
            self._skeleton = skeleton = Skeleton(config, runtime, runtime.ops)
        self._target, *self._drafts = (each.model for each in skeleton.dummy_runs)
        self._layers = skeleton.target.layers
        self._layer_bytes = {index: _own_bytes(layer) for index, layer in self._layers.items()}
        self.step_bytes = functools.cache(self._step_bytes)

    def layer_bytes(self, indices: range) -> int:
        return sum(self._layer_bytes[self._skeleton.stand_in(index)] for index in indices)

    @property
    def routed_expert_bytes(self) -> int:
        """This rank's experts of one layer."""
        modules = (module for layer in self._layers.values() for module in layer.modules())
        return max(_own_bytes(module) for module in modules if isinstance(module, RoutedExperts))

    def _tables(self, indices: range) -> list[torch.Tensor]:
        return _rope_tables(*(self._layers[i] for i in set(map(self._skeleton.stand_in, indices))))

    @functools.cached_property
    def _embedding_bytes(self) -> int:
        """The language head has as many."""
        modules = self._target.modules()
        return _own_bytes(next(m for m in modules if isinstance(m, VocabParallelEmbedding)))

    @functools.cached_property
    def _bytes_on_every_stage(self) -> int:
        held = sum(self._layer_bytes.values()) + 2 * self._embedding_bytes
        return _own_bytes(self._target) - held

    def weight_bytes(self, stage: range) -> int:
        """The target's, on the pipeline stage that has these layers."""
        ends = (stage.start == 0) + (stage.stop == self._skeleton.spec.num_layers)
        outside = self._bytes_on_every_stage + ends * self._embedding_bytes
        return self.layer_bytes(stage) + _bytes(self._tables(stage)) + outside

    def draft_bytes(self, stage: range) -> int:
        """It lies on the last stage, and borrows the embedding if that is also the first."""
        if not self._drafts or stage.stop < self._skeleton.spec.num_layers:
            return 0
        borrowed = self._tables(stage)
        tables = _bytes([*borrowed, *_rope_tables(*self._drafts)]) - _bytes(borrowed)
        embedding = self._embedding_bytes if stage.start else 0
        return sum(map(_own_bytes, self._drafts)) + tables + embedding

    @torch.inference_mode()
    def _step_bytes(self, num_tokens: int, max_model_len: int) -> int:
        """The peak of the target's forward pass in vLLM's profile run."""
        self._skeleton.config.model_config.max_model_len = max_model_len
        # The first layer is given less than the later ones.
        layers = [min(self._layers), *self._layers]
        with (
            vllm_hooks.as_first_rank(self._skeleton.config.parallel_config),
            triton_jit.dropping(),
            _PeakBytes() as memory,
            self._skeleton.target.step(num_tokens, None, layers) as forward,
        ):
            forward()
        return memory.peak

    def caches(self, mxfp4_keys: bool) -> tuple[list[dict[str, Any]], list[type]]:
        """vLLM's records of each layer's caches, the draft's last, and the caches' backends."""
        skeleton = self._skeleton
        modules = skeleton.config.compilation_config.static_forward_context
        for cache in modules.values():
            if isinstance(cache, IndexCache):
                cache.head_dim = _MXFP4_ROW_BYTES if mxfp4_keys else dims.INDEX_ROW_BYTES
        with set_current_vllm_config(skeleton.config):
            held = get_kv_cache_layer_configs(skeleton.config)

        def renamed(old: int, new: int) -> dict[str, Any]:
            own = (name for name in held if f".layers.{old}." in name)
            return {name.replace(f".layers.{old}.", f".layers.{new}."): held[name] for name in own}

        layers = [
            renamed(skeleton.stand_in(index), index) for index in range(skeleton.spec.num_layers)
        ]
        layers += [
            renamed(index, index) for draft in self._drafts for index in draft.decoder_layers()
        ]
        return layers, list(dict.fromkeys(modules[name].get_attn_backend() for name in held))

"""A deployment's real model classes, on tensors that have shapes and no memory.

They hold one layer of each kind. Whatever needs to know what the model launches or holds asks them.
"""

import dataclasses
import pkgutil

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import compute_layer_kv_cache_shape_bytes

from dsv4_kernels.registry import Ops
from vllm_dsv4_rocm.checkpoint import speculation
from vllm_dsv4_rocm.checkpoint.generations import GENERATIONS
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.models.launches.dummy_run import DummyRun
from vllm_dsv4_rocm.models.layers.base import Model
from vllm_dsv4_rocm.models.layers.linear import Dsv4LinearMethod
from vllm_dsv4_rocm.runtime.collectives import Collectives
from vllm_dsv4_rocm.runtime.state import Runtime
from vllm_dsv4_rocm.runtime.streams import Streams

_META = torch.device("meta")


class Skeleton:
    def __init__(self, config: VllmConfig, runtime: Runtime, ops: Ops) -> None:
        """It follows the choices of `runtime`, and calls `ops`. The engine never sees it."""
        self.spec = speculation.engine_spec(config)
        self.config = vllm_hooks.scratch_config(config)
        # MXFP4 keys are AITER's, and FP8 ones are what it falls back to.
        self.config.attention_config.indexer_kv_dtype = "fp8"
        self.runtime = dataclasses.replace(
            runtime,
            device=_META,
            ops=ops,
            streams=Streams(_META, False),
            collectives=Collectives(dataclasses.replace(runtime.collectives.sharing)),
            index_keys=None,
            is_skeleton=True,
        )
        parts = ["target", *filter(None, [speculation.method(config)])]
        self.dummy_runs = [DummyRun(self.config, self._build(part)) for part in parts]
        self.target = self.dummy_runs[0]
        self._by_kind = {
            layer.layer_spec.kind: index for index, layer in self.target.layers.items()
        }

    def _build(self, part: str) -> Model:
        spec = self.spec
        model_class = pkgutil.resolve_name(GENERATIONS[spec.model_type].parts[part].model_class)
        with (
            set_current_vllm_config(self.config),
            set_default_torch_dtype(torch.bfloat16),
            _META,
            vllm_hooks.private_rope_tables(),
        ):
            only = spec.one_of_each_kind(range(spec.num_layers))
            model = model_class.bare(self.config, spec, self.runtime, only)
        for module in model.modules():
            if isinstance(method := getattr(module, "quant_method", None), Dsv4LinearMethod):
                method.process_weights_after_loading(module)
        return model

    def stand_in(self, index: int) -> int:
        """Of the target's layers that it holds, the one that is like this one."""
        return self._by_kind[self.spec.layers[index].kind]

    def bind_caches(self, storage_bytes: int) -> None:
        """Give every cache pages in a storage of this size, as vLLM's allocator does."""
        storage = torch.empty(storage_bytes, dtype=torch.uint8, device=_META)
        for cache in self.config.compilation_config.static_forward_context.values():
            if isinstance(cache, AttentionLayerBase):
                layout = cache.get_kv_cache_config(self.config).spec
                shape = compute_layer_kv_cache_shape_bytes(layout, num_blocks=2)
                pages = storage[: torch.Size(shape).numel()].view(shape)
                cache.bind_kv_cache(pages.view(layout.dtype))

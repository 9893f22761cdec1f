"""A deployment's real layers, one of each kind, on tensors that have shapes and no memory."""

import torch
from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import compute_layer_kv_cache_shape_bytes

from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.models.launches import dummy_run
from vllm_dsv4_rocm.models.layers.caches import StateCache
from vllm_dsv4_rocm.models.layers.decoder import DecoderLayer
from vllm_dsv4_rocm.models.layers.drafts import DSparkStages, MtpLayer
from vllm_dsv4_rocm.models.layers.linear import Dsv4EinsumMethod
from vllm_dsv4_rocm.models.layers.mhc import HyperConnection
from vllm_dsv4_rocm.runtime.state import Runtime


class Skeleton:
    def __init__(self, config: VllmConfig, spec: ModelSpec, runtime: Runtime) -> None:
        """`runtime` has the meta device. The engine never sees the layers."""
        self.config = vllm_hooks.scratch_config(config)
        # MXFP4 keys are AITER's, and FP8 ones are what it falls back to.
        self.config.attention_config.indexer_kv_dtype = "fp8"
        with (
            set_current_vllm_config(self.config),
            set_default_torch_dtype(torch.bfloat16),
            runtime.device,
            vllm_hooks.private_rope_tables(),
        ):
            self.dummy_runs = [self._target(spec, runtime), *self._draft(spec, runtime)]
        for layer in (layer for each in self.dummy_runs for layer in each.layers):
            if isinstance(method := layer.attn.wo_a.quant_method, Dsv4EinsumMethod):
                method.process_weights_after_loading(layer.attn.wo_a)

    def _target(self, spec: ModelSpec, runtime: Runtime) -> dummy_run.DummyRun:
        kinds = {layer: index for index, layer in enumerate(spec.layers)}
        layers = [
            DecoderLayer(self.config, spec, runtime, index, f"model.layers.{index}")
            for index in kinds.values()
        ]
        head = HyperConnection(nn.Module(), spec, "hc_head", "norm", head=True)
        return dummy_run.of_target(self.config, spec, runtime, layers, head)

    def _draft(self, spec: ModelSpec, runtime: Runtime) -> list[dummy_run.DummyRun]:
        """Nothing if the checkpoint lacks the draft that was asked for, which will then say so."""
        common = (self.config, spec, runtime)
        method = self.config.speculative_config and self.config.speculative_config.method
        if method == "dspark" and spec.dspark_layers:
            return [dummy_run.of_dspark(*common, DSparkStages(*common, "model"))]
        if method == "mtp" and spec.mtp_layers and not spec.dspark_layers:
            layer = MtpLayer(*common, spec.num_layers, f"model.layers.{spec.num_layers}")
            return [dummy_run.of_mtp(*common, layer)]
        return []

    def bind_caches(self, storage_bytes: int) -> None:
        """Give every cache pages in a storage of this size, as vLLM's allocator does."""
        storage = torch.empty(storage_bytes, dtype=torch.uint8, device="meta")
        for cache in self.config.compilation_config.static_forward_context.values():
            if isinstance(cache, AttentionLayerBase):
                layout = cache.get_kv_cache_config(self.config).spec
                shape = compute_layer_kv_cache_shape_bytes(layout, num_blocks=2)
                pages = storage[: torch.Size(shape).numel()].view(shape)
                is_state = isinstance(cache, StateCache)
                cache.bind_kv_cache(pages.view(torch.float32) if is_state else pages)

"""DeepSeek-V4.1's text model: one class for ROCm, CUDA and the CPU."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.sequence import IntermediateTensors
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from dsv4_kernels.dims import HC_MULT, SPAN_SIZE
from dsv4_kernels.ops.engram import History
from dsv4_kernels.ops.mhc import Residual
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.compat import vllm_v41
from vllm_dsv4_rocm.compat.vllm_names import replaying_model_state
from vllm_dsv4_rocm.deployment import replay
from vllm_dsv4_rocm.models.layers.base import Layer
from vllm_dsv4_rocm.models.layers.caches import Paged, step_metadata
from vllm_dsv4_rocm.models.layers.mhc import copies
from vllm_dsv4_rocm.models.layers.parameters import NormWeight
from vllm_dsv4_rocm.models.layers.stack import LayerStack
from vllm_dsv4_rocm.models.layers.tokens import Tokens, of_step
from vllm_dsv4_rocm.models.target import TargetModel
from vllm_dsv4_rocm.models.v41 import replay_inputs
from vllm_dsv4_rocm.models.v41.decoder import DecoderLayer, Flow, first_pre_mix
from vllm_dsv4_rocm.models.v41.served import ServedV41
from vllm_dsv4_rocm.runtime.state import Runtime

_PREFETCH_STREAM = 1
"""It is the indexer's, which no released layer before the first Engram has."""


class _Step(NamedTuple):
    positions: torch.Tensor
    token_ids: torch.Tensor
    tokens: Tokens
    unread: set[int]
    """The layers whose input the draft still needs. A skeleton repeats one layer for many."""
    aux_hidden_states: list[torch.Tensor]
    """It grows as the step passes the layers that the draft reads."""


class DeepseekV41Model(LayerStack):
    make_layer = DecoderLayer

    def __init__(
        self,
        config: VllmConfig,
        spec: ModelSpec,
        runtime: Runtime,
        prefix: str,
        only: Collection[int] | None,
    ) -> None:
        super().__init__(config, spec, runtime, prefix, only)
        self.spec, self._streams, self.norm = spec, runtime.streams, NormWeight(spec.hidden_size)
        self.replay: Any = None
        self._replay_from = first = replay.first_layer(spec)
        chosen = runtime.approximations.get("replay")
        is_wanted = chosen is not None and chosen.backend == replay.WINDOWS_AND_LAYERS
        if is_wanted and only is None and get_pp_group().is_last_rank:
            self._replayed = [each for each in self.own_layers if each.layer_spec.index >= first]
            modules = itertools.chain.from_iterable(layer.modules() for layer in self._replayed)
            self.replay = vllm_v41.DecoderReplayLayers(
                window=spec.sliding_window,
                run_layers=self._run_replayed,
                write_batch_kv=self._write_before_replay,
                metadata_prefixes={each.prefix for each in modules if isinstance(each, Paged)},
                first_swa_prefix=self.layers[first].attn.window.prefix,
                has_early_aux=lambda: any(i < first for i in self.aux_hidden_state_layers),
            )

    def _read_here(self) -> list[int]:
        """The input of a later stage's first layer comes from the stage before."""
        return [i for i in self.aux_hidden_state_layers if i > self.start_layer or i == 0]

    def _step(self, positions: torch.Tensor, token_ids: Any, read: Collection[int]) -> _Step:
        tokens = of_step(self._collectives, len(positions))
        return _Step(positions, token_ids, tokens, set(read), [])

    def _through(
        self, layers: Sequence[Any], flow: Flow, step: _Step, rows: Mapping[Layer, torch.Tensor]
    ) -> Flow:
        for layer in layers:
            if layer.layer_spec.index in step.unread:
                step.unread.remove(layer.layer_spec.index)
                # The layer mixes y in again, fused.
                step.aux_hidden_states.append(step.tokens.gather(flow.states(self.ops).mean(1)))
            flow = layer(step.positions, flow, step.token_ids, step.tokens, rows.get(layer))
        return flow

    def _through_with_engram(
        self, layers: Sequence[Any], flow: Flow, step: _Step, lookback: torch.Tensor | None
    ) -> Flow:
        """Every table is read beside the layers before the first one."""
        if not (readers := [layer for layer in layers if layer.layer_spec.has_engram]):
            return self._through(layers, flow, step, {})
        assert lookback is not None, "V4.1 needs vLLM's V2 model runner"
        spans = lookback.new_zeros(0, SPAN_SIZE)
        if (metadata := step_metadata()) is not None:
            spans = metadata[readers[0].attn.window.prefix].batch.spans
        history, first = History(step.token_ids, spans, lookback), layers.index(readers[0])
        with self._streams.prefetching() as fork:
            with fork.side(_PREFETCH_STREAM):
                rows = {layer: layer.engram.look_up(history) for layer in readers}
            flow = self._through(layers[:first], flow, step, {})
        return self._through(layers[first:], flow, step, rows)

    def _head(self, flow: Flow, tokens: Tokens) -> torch.Tensor:
        return tokens.gather(self.ops.mhc_input(*flow, self.norm.weight, self.spec.rms_norm_eps)[0])

    def _write_before_replay(self, *inputs: torch.Tensor) -> None:
        """The first of the replayed layers writes its caches for every token."""
        tokens = of_step(self._collectives, len(inputs[0]))
        flow, positions, _ = replay_inputs.unpacked(inputs, tokens.own)
        self.layers[self._replay_from].write_caches(positions, flow, tokens)

    def _run_replayed(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        step = self._step(inputs[1], inputs[2], self._read_here())
        flow, _, _ = replay_inputs.unpacked(inputs, step.tokens.own)
        flow = self._through(self._replayed, flow, step, {})
        return self._head(flow, step.tokens), *step.aux_hidden_states

    def run(
        self,
        layers: Sequence[Layer],
        read_by_draft: Collection[int],
        states: torch.Tensor,
        pre_mix: torch.Tensor,
        positions: torch.Tensor,
        token_ids: torch.Tensor | None,
        lookback: torch.Tensor | None,
        is_trimmed: bool = False,
    ) -> Any:
        """`read_by_draft` has the indices of layers. If `is_trimmed`, the replayed ones follow."""
        step = self._step(positions, token_ids, read_by_draft)
        tokens, aux_hidden_states = step.tokens, step.aux_hidden_states
        flow = Flow(None, Residual(tokens.own(states)), tokens.own(pre_mix))
        flow = self._through_with_engram(layers, flow, step, lookback)
        if not get_pp_group().is_last_rank:
            states, pre_mix = map(tokens.gather, (flow.states(self.ops), flow.pre_mix))
            if layers[-1].layer_spec.index + 1 in read_by_draft:
                aux_hidden_states.append(states.mean(1))
            return self.for_next_stage(aux_hidden_states, hidden_states=states, pre_mix=pre_mix)
        if is_trimmed:
            x, *later = self.replay(
                *replay_inputs.packed(flow, positions, token_ids, tokens.gather)
            )
            aux_hidden_states += later
        else:
            x = self._head(flow, tokens)
        return (x, aux_hidden_states) if aux_hidden_states else x

    def forward(
        self,
        states: torch.Tensor,
        pre_mix: torch.Tensor,
        positions: torch.Tensor,
        token_ids: torch.Tensor | None,
        lookback: torch.Tensor | None,
    ) -> Any:
        layers, read = self.own_layers, self._read_here()
        if is_trimmed := self.replay is not None and self.replay.uses_replay_batch():
            layers = layers[: -len(self._replayed)]
        return self.run(layers, read, states, pre_mix, positions, token_ids, lookback, is_trimmed)


class DeepseekV41ForCausalLM(ServedV41, TargetModel):
    stock, stack = "DeepseekV41ForCausalLM", DeepseekV41Model
    get_model_state_cls = staticmethod(replaying_model_state)

    @property
    def token_lookback_depth(self) -> int:
        return self.spec.engram.max_ngram_size - 1 if self.spec.engram else 0

    @property
    def decoder_replay_layers(self) -> Any:
        return self.model.replay

    def dummy_step(
        self,
        layers: Sequence[Layer],
        x: torch.Tensor,
        positions: torch.Tensor,
        token_ids: torch.Tensor,
    ) -> None:
        # vLLM names the layers that a draft reads only later. The last stands for them.
        read, states = [layers[-1].layer_spec.index], copies(x)
        lookback = token_ids.new_zeros(len(x), self.token_lookback_depth, dtype=torch.int32)
        self.model.run(layers, read, states, first_pre_mix(states), positions, token_ids, lookback)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        tensors = super().make_empty_intermediate_tensors(batch_size, dtype, device)
        tensors["pre_mix"] = torch.zeros(batch_size, HC_MULT, dtype=torch.float32, device=device)
        return tensors

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
        lookback_token_ids: torch.Tensor | None = None,
        second_lookback: torch.Tensor | None = None,
    ) -> Any:
        lookback = (lookback_token_ids, second_lookback)[dbo_current_ubatch_id()]
        states = self.first_states(input_ids, intermediate_tensors, inputs_embeds)
        if get_pp_group().is_first_rank or intermediate_tensors is None:
            pre_mix = first_pre_mix(states)
        else:
            pre_mix = intermediate_tensors["pre_mix"]
        return self.model(states, pre_mix, positions, input_ids, lookback)

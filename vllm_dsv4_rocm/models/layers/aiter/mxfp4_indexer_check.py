"""The self-check of the MXFP4 indexer, which runs only as a layer with caches and metadata.

Two sequences are written in chunks, and then decoded at several places. The layer gives only its
indices, so they are judged by the reference's logits: near ties may go either way, and cost little.
"""

import copy
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype

from dsv4_kernels import dims
from dsv4_kernels.cases import RandomBatch, Rng, dense
from dsv4_kernels.dims import INDEX_HEAD_DIM
from dsv4_kernels.ops.compress import CompressorWeights, compress_reference
from dsv4_kernels.ops.index_logits import index_logits_reference
from dsv4_kernels.ops.index_query import index_query_reference
from dsv4_kernels.ops.linear import linear_reference
from dsv4_kernels.released import INDEX_RATIO
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.deployment import rules
from vllm_dsv4_rocm.models.layers.aiter import mxfp4_metadata
from vllm_dsv4_rocm.models.layers.aiter.mxfp4_indexer import Mxfp4Indexer
from vllm_dsv4_rocm.runtime.state import Runtime

TOLERANCE = 0.1
"""The most that the selected rows may lose of the lead that the best have over random ones.

That loss is one minus the correlation of the two sets of logits. MXFP4 moves normal values by 12%
in root mean square, so queries and keys together add 2.9% to a product's variance. ReLU keeps half
of that noise and a third of the signal, which makes 4.3%, and the correlation falls by half as
much: 0.02. A wrong rotation spoils half of the channels, and so loses over 0.5.
"""

_JUDGED_TOKENS = 64
# AITER schedules a decode step only from four requests on.
_DECODES = 8
# With fewer keys than this, the loss of a few tokens is too noisy to judge.
_MIN_KEYS = 128


class _Request(NamedTuple):
    sequence: int
    past: int
    new: int


def _scratch_config(config: VllmConfig, length: int) -> VllmConfig:
    scratch = vllm_hooks.scratch_config(config)
    scratch.attention_config.indexer_kv_dtype = "mxfp4"
    for part, changes in {
        "cache_config": {"block_size": dims.BLOCK_SIZE, "cache_dtype": rules.CACHE_DTYPE},
        "model_config": {"max_model_len": max(config.model_config.max_model_len, length)},
        "scheduler_config": {"max_num_seqs": max(config.scheduler_config.max_num_seqs, _DECODES)},
        # Otherwise the layer would add its kernels to the engine's warm-up.
        "kernel_config": {"enable_jit_warmup": False},
    }.items():
        setattr(scratch, part, changed := copy.copy(getattr(config, part)))
        vars(changed).update(changes)
    return scratch


def _prefills(lengths: list[int], max_tokens: int) -> Iterator[list[_Request]]:
    """Steps of up to `max_tokens` tokens that advance every sequence."""
    chunk = max_tokens // len(lengths)
    for past in range(0, max(lengths), chunk):
        left = [(sequence, length - past) for sequence, length in enumerate(lengths)]
        step = [_Request(sequence, past, min(new, chunk)) for sequence, new in left if new > 0]
        # vLLM takes a short enough request for a decode, and wants those first.
        yield sorted(step, key=lambda request: request.new)


def _decodes(lengths: list[int], max_tokens: int, rows: int) -> Iterator[list[_Request]]:
    """Steps that repeat the last tokens of the sequences, `rows` to a request."""
    requests = [
        _Request(sequence, length - (back + 1) * rows, rows)
        for back in range(_DECODES // len(lengths))
        for sequence, length in enumerate(lengths)
    ]
    for first in range(0, len(requests), max_tokens // rows):
        yield requests[first : first + max_tokens // rows]


class _Trial:
    """One set of weights and inputs, for both the layer and the references."""

    def __init__(
        self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, whole: RandomBatch
    ) -> None:
        self.config, self.spec, self.whole, rng = config, spec, whole, whole.rng
        heads, kind = spec.index_n_heads, spec.dense_format
        self.x, self.qr = (
            rng.normal(whole.num_tokens, width) for width in (spec.hidden_size, spec.q_lora_rank)
        )
        self.wq_b = dense.weight(rng, kind, heads * INDEX_HEAD_DIM, spec.q_lora_rank)
        self.weights_proj = dense.weight(rng, "bf16", heads, spec.hidden_size)
        self.wkv_wgate = dense.weight(rng, "bf16", 4 * INDEX_HEAD_DIM, spec.hidden_size)
        norm = (1 + rng.floats(INDEX_HEAD_DIM) / 4).bfloat16()
        self.pooling = CompressorWeights(
            rng.floats(INDEX_RATIO, 2 * INDEX_HEAD_DIM), norm, spec.rms_norm_eps
        )

        self.state = whole.state(INDEX_RATIO, INDEX_HEAD_DIM, overlap=True)
        self.keys = whole.compressed(INDEX_RATIO, index_keys=True, filled=False)
        projected = linear_reference(self.x, self.wkv_wgate, out_dtype=torch.float32)
        spans = whole.batch.spans
        compress_reference(
            projected, self.pooling, spans, whole.cos_sin_cache, self.state, self.keys
        )
        self.layer = self._loaded_layer(runtime)

    def _loaded_layer(self, runtime: Runtime) -> Mxfp4Indexer:
        with torch.device(runtime.device), set_default_torch_dtype(torch.bfloat16):
            layer = Mxfp4Indexer(
                self.config, self.spec, runtime, INDEX_RATIO, "self_check.layers.0.indexer"
            )
        weights = {
            "wq_b.weight": self.wq_b.values,
            "wq_b.weight_scale_inv": self.wq_b.scales,
            "weights_proj.weight": self.weights_proj.values,
            "compressor.fused_wkv_wgate.weight": self.wkv_wgate.values,
            "compressor.ape": self.pooling.ape,
            "compressor.norm.weight": self.pooling.norm,
        }
        for name, parameter in layer.named_parameters():
            values: Any = weights[name]
            parameter.data.view(values.dtype).copy_(values)
        layer.wq_b.quant_method.process_weights_after_loading(layer.wq_b)

        # The reference's tables, over empty pages that lie apart as they do in vLLM's pool.
        strided, (blocks, rows, _) = self.whole.rng.strided, self.keys.data.shape
        empty_keys = self.keys.data.new_zeros(blocks, rows, layer.k_cache.head_dim)
        layer.k_cache.kv_cache = strided(empty_keys)
        layer.compressor.state_cache.kv_cache = strided(torch.zeros_like(self.state.data))
        return layer

    def run(self, requests: list[_Request]) -> tuple[torch.Tensor, torch.Tensor]:
        """Take one step as attention does. Give its tokens in `whole`, and their indices."""
        layer, sequences = self.layer, [request.sequence for request in requests]
        listed = [
            self.whole.query_start_loc[i] + past + j
            for i, past, new in requests
            for j in range(new)
        ]
        tokens = self.whole.rng.tensor(listed, torch.int64)
        sizes = [(request.past, request.new) for request in requests]
        step = {
            cache.prefix: mxfp4_metadata.build(
                self.config, cache, sizes, pages.block_table[sequences], pages.slot_mapping[tokens]
            )
            for cache, pages in zip(layer.caches(), (self.keys, self.state), strict=True)
        }
        x, positions = self.x[tokens], self.whole.positions[tokens]
        rotary: Any = types.SimpleNamespace(cos_sin_cache=self.whole.cos_sin_cache)
        with override_forward_context(create_forward_context(step, self.config)):
            layer.write_keys(layer.compressor.fused_wkv_wgate(x), positions, rotary, None, step)
            q, _ = layer.wq_b(self.qr[tokens])
            query = layer.query(layer.weights_proj(x), q, positions, rotary)
            return tokens, layer.select_rows(query, None, step)[: len(tokens)].clone()

    def reference_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        whole = self.whole
        q = linear_reference(self.qr[tokens], self.wq_b).unflatten(1, (-1, INDEX_HEAD_DIM))
        weights = linear_reference(self.x[tokens], self.weights_proj)
        query = index_query_reference(q, weights, whole.positions[tokens], whole.cos_sin_cache)
        width = max(whole.seq_lens) // INDEX_RATIO
        return index_logits_reference(query, self.keys, whole.batch.spans[tokens], width)


def _are_whole(indices: torch.Tensor, num_visible: torch.Tensor) -> bool:
    """Whether each token has as many distinct rows as it may see and hold, and then -1."""
    wanted = torch.arange(indices.shape[1], device=indices.device) < num_visible[:, None]
    placed = torch.where(wanted, (indices >= 0) & (indices < num_visible[:, None]), indices == -1)
    ordered = indices.sort(1).values
    repeated = (ordered.diff(dim=1) == 0) & (ordered[:, 1:] >= 0)
    return bool(placed.all() & ~repeated.any())


def _loss(indices: torch.Tensor, logits: torch.Tensor, num_visible: torch.Tensor) -> float:
    visible = torch.arange(logits.shape[1], device=logits.device) < num_visible[:, None]
    chance = (logits.where(visible, 0).sum(1) / num_visible).mean()
    best = logits.where(visible, -torch.inf).topk(indices.shape[1]).values.mean()
    return float((best - logits.gather(1, indices.long()).mean()) / (best - chance))


def _problem(trial: _Trial, steps: Iterable[list[_Request]]) -> str | None:
    tokens, indices = map(torch.cat, zip(*map(trial.run, steps), strict=True))
    num_visible = (trial.whole.positions[tokens] + 1) // INDEX_RATIO
    if not _are_whole(indices, num_visible):
        return "the indices are not distinct visible rows and then -1"
    # Only a token that must leave out a good part of its rows shows how well it chose.
    choosy = (num_visible >= indices.shape[1] * 3 // 2).nonzero()[:, 0]
    judged = choosy[:: max(1, len(choosy) // _JUDGED_TOKENS)]
    loss = _loss(indices[judged], trial.reference_logits(tokens[judged]), num_visible[judged])
    if loss <= TOLERANCE:
        return None
    return f"the indices lose {loss:.0%} of the best ones' lead, and MXFP4 explains {TOLERANCE:.0%}"


@torch.no_grad()
def layer_problem(config: VllmConfig, spec: ModelSpec, runtime: Runtime) -> str | None:
    """How the MXFP4 indexer's indices miss those of the reference, if they do."""
    keys = max(2 * spec.index_topk, _MIN_KEYS)
    # Both end inside a key, and the longer one just inside a page.
    lengths = [INDEX_RATIO * keys + 6, INDEX_RATIO * keys * 7 // 8 + 1]
    max_tokens = config.scheduler_config.max_num_batched_tokens
    phases = {
        "prefill": _prefills(lengths, max_tokens),
        "decode": _decodes(lengths, max_tokens, mxfp4_metadata.decode_rows(config)),
    }
    scratch = _scratch_config(config, max(lengths))
    whole = RandomBatch(Rng(runtime.device), [(0, length) for length in lengths])
    with set_current_vllm_config(scratch):
        trial = _Trial(scratch, spec, runtime, whole)
        for phase, steps in phases.items():
            if found := _problem(trial, steps):
                return f"MXFP4 indexer, {phase}: {found}"
    return None

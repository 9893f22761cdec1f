"""A stand-in for vLLM's MXFP4 indexer class, which needs gfx950 and AITER even to import.

It is vLLM's real base class, compressor, cache and metadata, over FP8 keys. The query and the
op that scores it are fakes, in two parts as the real ones are.
"""

import torch
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4 import attention

from dsv4_kernels.cache_layout import Pages, read_rows
from dsv4_kernels.index_query import index_query_reference


class Scorer(torch.nn.Module):
    def __init__(self, k_cache, block, scale_format, count, width, length, total, picks, **_):
        super().__init__()
        self.caches, self.count, self.picks = [k_cache], count, picks

    def forward(self, hidden_states, q_quant, k, weights):
        (values, positions), (cache,) = q_quant, self.caches
        assert k is None and len(hidden_states) == len(values)
        step = get_forward_context().attn_metadata[cache.prefix]
        (table,) = (step.decode or step.prefill.chunks[0]).block_table
        keys = Pages(cache.kv_cache, table[None], step.slot_mapping)
        self.picks.fill_(-1)
        for token, position in enumerate(positions.tolist()):
            rows = torch.arange((position + 1) // 4)
            scores = values[token].float() @ read_rows(keys, keys.slots_of(rows * 0, rows)).T
            best = (weights[token] @ scores.relu()).topk(min(self.count, len(rows))).indices
            self.picks[token, : len(best)] = best


class DeepseekV4RocmMxfp4Indexer(attention.DeepseekV4Indexer):
    def _get_attn_cls(self):
        return Scorer

    def _q_rope_quant(self, positions, q, rotary_emb, indexer_weights):
        codes, weights = index_query_reference(
            q, indexer_weights, positions, rotary_emb.cos_sin_cache
        )
        return (codes.view(torch.float8_e4m3fn), positions), weights

"""vLLM's metadata for the MXFP4 indexer's two caches, for steps that its runner does not make."""

import itertools
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import CommonAttentionMetadata

from dsv4_kernels import dims
from dsv4_kernels.batch import Run
from dsv4_kernels.cases.random_batch import Requests


def build(
    config: VllmConfig,
    cache: Any,
    requests: Requests,
    block_table: torch.Tensor,
    slot_mapping: torch.Tensor,
) -> Any:
    """One step's metadata from the builder that `cache` names. Decoding requests come first.

    `block_table` has a row for each request, and `slot_mapping` an entry for each new token.
    """
    builder = cache.get_attn_backend().get_builder_cls()
    options = (
        {"block_table_width": block_table.shape[1]} if builder.requires_block_table_width else {}
    )
    counts = [new for _, new in requests]
    query_start_loc, seq_lens = (
        torch.tensor(values, dtype=torch.int32, device="cpu")
        for values in ([0, *itertools.accumulate(counts)], [sum(pair) for pair in requests])
    )
    step = CommonAttentionMetadata(
        query_start_loc=query_start_loc.to(block_table.device),
        query_start_loc_cpu=query_start_loc,
        seq_lens=seq_lens.to(block_table.device),
        seq_lens_cpu_upper_bound=seq_lens,
        num_reqs=len(requests),
        num_actual_tokens=sum(counts),
        max_query_len=max(counts),
        max_seq_len=int(seq_lens.max()),
        block_table_tensor=block_table,
        slot_mapping=slot_mapping,
    )
    spec = cache.get_kv_cache_config(config).spec
    return builder(spec, [cache.prefix], config, block_table.device, **options).build(0, step)


def padding(config: VllmConfig, cache: Any, run: Run) -> Any:
    """For a run of tokens that are written nowhere, and whose keys all lie in block 0."""
    tokens, device = run.stop - run.start, cache.kv_cache.device
    decodes = run.prefills is None and tokens <= config.scheduler_config.max_num_seqs
    counts = [1] * tokens if decodes else [tokens]
    requests = [(max(run.max_seq_len - new, 0), new) for new in counts]
    # The compressor's state has more pages than this, but padding looks none of them up.
    pages = cdiv(max(config.model_config.max_model_len, tokens), dims.BLOCK_SIZE)
    block_table = torch.zeros(len(requests), pages, dtype=torch.int32, device=device)
    slot_mapping = torch.full((tokens,), -1, dtype=torch.int64, device=device)
    return build(config, cache, requests, block_table, slot_mapping)


def decode_rows(config: VllmConfig) -> int:
    """The tokens of a decoding request, drafts included."""
    speculation = config.speculative_config
    return 1 + (speculation.num_speculative_tokens if speculation else 0)

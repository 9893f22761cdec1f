"""Estimates of what a rank holds beside its weights and cache. `tools/check_plan.py` measures them.

The activations add up the tensors that are alive together in the longest step. The allowances for
graphs and the runtime are round figures.
"""

from dataclasses import dataclass

from dsv4_kernels import dims
from dsv4_kernels.ops.experts import MAX_CONVERTED_BYTES, MAX_ROW_BYTES
from dsv4_kernels.scratch import scratch_bytes
from vllm_dsv4_rocm.checkpoint.memory import Sharding
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.deployment.deepep import HIGH_THROUGHPUT, LOW_LATENCY

_CONTEXT_BYTES = 1 << 30
"""The driver's context, loaded kernels and BLAS workspaces."""
_COLLECTIVE_BYTES = 1 << 30
"""The buffers of RCCL and of vLLM's all-reduce."""
_GRAPH_BYTES_A_LAYER = 256 << 10
"""What the driver keeps of one layer's launches, in each captured graph."""
_LEAST_MARGIN_ON_ROCM, _LEAST_MARGIN_ON_CUDA, _MARGIN_SHARE = 2 << 30, 1 << 30, 0.75
"""vLLM's own, which it fixes on import for the platform at hand. A test compares them."""
_ROWS_THAT_CONVERT = 384
"""For each expert, as in the kernels' `gains_from_fp8`."""


@dataclass(frozen=True)
class Work:
    spec: ModelSpec
    sharding: Sharding
    all2all_backend: str
    max_model_len: int
    max_num_seqs: int
    draft_tokens: int
    """How many a request drafts in a step."""
    draft_states: int
    """How many hidden vectors of each token are kept for the draft."""

    def _attention(self, num_tokens: int) -> int:
        spec = self.spec
        query = 2 * dims.HEAD_DIM * spec.num_heads // self.sharding.tp_size
        index_query = spec.index_n_heads * dims.INDEX_HEAD_DIM
        # Both compressors' inputs in float32, and the indexer's query before and after rounding.
        states = 4 * 2 * 2 * (dims.HEAD_DIM + dims.INDEX_HEAD_DIM)
        low_rank = 2 * 2 * (spec.q_lora_rank + dims.HEAD_DIM)
        projecting = num_tokens * (query + states + low_rank + 3 * index_query)
        scratch = scratch_bytes(
            num_tokens, self.max_model_len, spec.sliding_window, spec.index_topk
        )
        o_size = spec.o_groups * spec.o_lora_rank // self.sharding.tp_size
        output = 2 * (num_tokens * (o_size + spec.hidden_size) + o_size * spec.hidden_size)
        return max(projecting, num_tokens * (2 * query + index_query) + max(scratch, output))

    def _converted(self, num_tokens: int) -> int:
        """Where it pays, a long step reads its MXFP4 experts from a copy in FP8."""
        spec, sharding = self.spec, self.sharding
        size = 2 * sharding.num_experts(spec) * sharding.expert_size(spec) * spec.hidden_size
        rows = sharding.dp_size * num_tokens * spec.num_experts_per_tok // spec.n_routed_experts
        converts = spec.expert_format == "fp4" and rows >= _ROWS_THAT_CONVERT
        return size if converts and size <= MAX_CONVERTED_BYTES else 0

    def _experts(self, num_tokens: int) -> int:
        spec, sharding = self.spec, self.sharding
        hidden, top_k, size = spec.hidden_size, spec.num_experts_per_tok, sharding.expert_size(spec)
        shared = 2 * num_tokens * (hidden + sharding.shared_size(spec))
        row = 2 * (hidden + top_k * (size + hidden))
        converted = self._converted(num_tokens)
        if sharding.dp_size == 1:
            return shared + num_tokens * row + converted
        if self.all2all_backend == LOW_LATENCY:
            # Each expert has room for every rank's batch, both coming and going.
            rows = sharding.ranks * num_tokens
            return shared + 2 * rows * (
                2 * sharding.num_experts(spec) * hidden + top_k * (hidden + size)
            )
        received = sharding.dp_size * num_tokens
        if self.all2all_backend == HIGH_THROUGHPUT:
            received = int(received * (1 - (1 - 1 / sharding.ranks) ** top_k))
        return shared + 2 * 2 * received * hidden + min(received * row, MAX_ROW_BYTES) + converted

    def step_bytes(self, num_tokens: int) -> int:
        """The peak of one forward pass."""
        vector = 2 * self.spec.hidden_size * num_tokens
        residual = dims.HC_MULT * vector
        # The residuals that the model, the layer and the block were given, and each one's input.
        held = 3 * (residual + vector) + self.draft_states * vector
        mixing = residual + 2 * vector
        return held + max(mixing, self._attention(num_tokens), self._experts(num_tokens))

    def activation_bytes(self, num_tokens: int) -> int:
        """With the sampler: its logits in BF16 and float32, and its counts of each token."""
        rows = min(self.max_num_seqs * (1 + self.draft_tokens), num_tokens)
        kept = 4 * self.max_num_seqs * (1 + self.draft_tokens) * self.spec.vocab_size
        return kept + max(self.step_bytes(num_tokens), (2 + 4) * rows * self.spec.vocab_size)

    def graph_bytes(self, capture_sizes: list[int], num_layers: int) -> int:
        """All graphs share one pool, which the largest fills."""
        if not capture_sizes:
            return 0
        launches = len(capture_sizes) * num_layers * _GRAPH_BYTES_A_LAYER
        return self.step_bytes(max(capture_sizes)) + launches


def runtime_bytes(num_gpus: int) -> int:
    return _CONTEXT_BYTES + _COLLECTIVE_BYTES * (num_gpus > 1)


def margin_bytes(activation_bytes: int, is_rocm: bool) -> int:
    """What vLLM leaves free on the GPU when it sizes an extensible cache, as it does by default."""
    least = _LEAST_MARGIN_ON_ROCM if is_rocm else _LEAST_MARGIN_ON_CUDA
    return max(least, int(_MARGIN_SHARE * activation_bytes))

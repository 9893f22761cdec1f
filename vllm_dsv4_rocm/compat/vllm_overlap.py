"""vLLM's runner state for replay and Engram, made fit for the halves of dual-batch overlap.

It imports all of V4.1, so import this only if needed. Remove when that class keeps halves apart.
"""

from typing import Any

import torch
from vllm.models.deepseek_v41.nvidia.model_state import DeepseekV41ModelState
from vllm.v1.worker.gpu.buffer_utils import UvaBufferPool


def lookback_at_cut(
    lookback: torch.Tensor, token_ids: torch.Tensor, start: torch.Tensor, cut: int
) -> torch.Tensor:
    """The ids before token `cut` of a step, newest first, from those before its request's `start`.

    Only the GPU knows `start`, and the drafts among `token_ids`.
    """
    token = cut - 1 - torch.arange(len(lookback), device=lookback.device)
    before_step = lookback[(start - 1 - token).clamp(0, len(lookback) - 1)]
    return torch.where(token >= start, token_ids[token.clamp(min=0)], before_step)


class ModelState(DeepseekV41ModelState):
    """A model that looks back also gets `second_lookback`, whose rows are the second half's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._second_half: Any = None
        # A pool has room for one upload of each step in flight.
        self._second_staging = UvaBufferPool(len(self._replay_start), torch.int32)
        self._second_inputs = {}
        if self.lookback_token_ids is not None:
            self._second_inputs["second_lookback"] = self.lookback_token_ids.clone()

    def prepare_attn(self, input_batch: Any, *args: Any, ubatch_idx: int = 0, **kwargs: Any) -> Any:
        self._second_half = input_batch if ubatch_idx else None
        return super().prepare_attn(input_batch, *args, ubatch_idx=ubatch_idx, **kwargs)

    def _upload_replay_start(self, values: Any, num_reqs: int) -> torch.Tensor:
        """The halves can share the buffer, which our builder reads at once.

        It is given whole, since a graph's padding adds requests.
        """
        pool = self._second_staging if self._second_half else self._replay_start_staging
        pool.copy_to_gpu(values, out=self._replay_start[:num_reqs])
        return self._replay_start

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> dict[str, Any]:
        inputs = super().prepare_inputs(input_batch, req_states) | self._second_inputs
        half, self._second_half = self._second_half, None
        if half and self._second_inputs:
            first = input_batch.num_reqs - half.num_reqs
            cut = input_batch.num_tokens_after_padding - half.num_tokens_after_padding
            rows, start = self.lookback_token_ids[first:], input_batch.query_start_loc[first]
            second = inputs["second_lookback"]
            second[: len(rows)] = rows
            second[0] = lookback_at_cut(rows[0], input_batch.input_ids, start, cut)
        return inputs

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        return super().prepare_dummy_inputs(num_reqs, num_tokens) | self._second_inputs

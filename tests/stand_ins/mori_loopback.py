"""MoRI's dispatch and combine for one rank, as vLLM's two classes for it call them.

It takes the calls of both EPv1 and EPv2. `make check-mori` compares it with MoRI's wheel.
"""

import torch


class Loopback:
    """It returns whole buffers, whose rows past the count are left from earlier steps."""

    def __init__(self, capacity, width, picks):
        self.rows = torch.full((capacity, width), torch.nan, dtype=torch.bfloat16)
        self.weights = torch.ones(capacity, picks)
        self.ids = torch.zeros(capacity, picks, dtype=torch.int32)

    def dispatch(self, input, weights, scales, indices, *, return_routing=False):
        assert scales is None and input.dtype == torch.bfloat16 and indices.dtype == torch.int32
        for buffer, new in ((self.rows, input), (self.weights, weights), (self.ids, indices)):
            buffer[: len(new)] = new
        self._sent = len(input)
        received = (self.rows, self.weights, None, self.ids, indices.new_tensor([self._sent]))
        return (*received, object()) if return_routing else received

    def combine_in_view(self):
        return torch.full_like(self.rows, torch.nan)

    def combine(self, input, weights=None, indices=None, *, routing=None):
        assert (indices is None) != (routing is None)
        if routing is not None:
            return input[: self._sent].clone(), None
        assert len(indices) == self._sent, "EPv1 wants the ids that this rank dispatched"
        return input.clone(), None

"""MoRI's dispatch and combine for one rank, as vLLM's two classes for it call them."""

import torch


class Loopback:
    """It returns whole buffers, whose rows past the count are left from earlier steps."""

    def __init__(self, capacity, width, picks):
        self.rows = torch.full((capacity, width), torch.nan, dtype=torch.bfloat16)
        self.weights = torch.ones(capacity, picks)
        self.ids = torch.zeros(capacity, picks, dtype=torch.int32)

    def dispatch(self, rows, weights, scales, ids, return_routing=False):
        assert scales is None and rows.dtype == torch.bfloat16 and ids.dtype == torch.int32
        for buffer, new in ((self.rows, rows), (self.weights, weights), (self.ids, ids)):
            buffer[: len(new)] = new
        received = (self.rows, self.weights, None, self.ids, ids.new_tensor([len(rows)]))
        return (*received, object()) if return_routing else received

    def combine_in_view(self):
        return torch.full_like(self.rows, torch.nan)

    def combine(self, answers, weights=None, ids=None, routing=None):
        assert (ids is None) != (routing is None)
        return answers.clone(), None

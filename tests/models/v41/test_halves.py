"""The history of the second half of an overlapped step. `tests/amd` runs the engines."""

import itertools

import torch


def test_the_second_half_looks_back_through_the_first_and_then_before_the_step():
    from vllm_dsv4_rocm.compat.vllm_overlap import lookback_at_cut

    earlier, step = [-1, 11, 12], list(range(20, 30))
    lookback, token_ids = torch.tensor(earlier[::-1]), torch.tensor(step)
    for start, cut in itertools.combinations_with_replacement(range(len(step)), 2):
        found = lookback_at_cut(lookback, token_ids, torch.tensor(start), cut)
        assert found.tolist() == (earlier + step[start:cut])[::-1][:3]

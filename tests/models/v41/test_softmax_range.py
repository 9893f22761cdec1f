"""V4.1's queries have no norm, so nothing bounds the scores that a fixed shift must hold."""

from unittest import mock

import pytest
import torch

from dsv4_kernels.dims import HEAD_DIM
from dsv4_kernels.ops.sparse_mla import reference, softmax
from tests.harness import in_engine
from tests.models.v41 import oracle
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

HEADROOM = 8
"""The queries could be this many times as long."""


def log2_sums(llm, tokens):
    """Of every head of every token and layer: what the kernels' first pass would add up."""
    sums, whole = [], reference.probabilities_and_values

    def watched(queries, keys, batch):
        for chunk, p, values in whole(queries, keys, batch):
            scores = HEADROOM * queries.q[chunk].float() @ values.mT * HEAD_DIM**-0.5
            sums.append(scores.masked_fill(p == 0, -torch.inf).logsumexp(2).flatten())
            yield chunk, p, values

    with mock.patch.object(reference, "probabilities_and_values", watched):
        score(llm, [tokens], 1)
    return torch.cat(sums) * softmax.LOG2_E.value


@pytest.mark.cpu
@pytest.mark.full
def test_no_head_of_the_golden_model_comes_near_the_second_pass(golden):
    tokens = oracle.Golden(oracle.GOLDEN / "base.npz").tokens[-300:]
    sums = in_engine(log2_sums, golden("base"), tokens, **oracle.options("base", False))
    print(f"{len(sums)} sums, from 2**{sums.min():.0f} to 2**{sums.max():.0f}")
    assert len(sums) == 10 * 4 * len(tokens)
    assert softmax._MIN_SUM.value < 2.0 ** float(sums.min())
    assert 2.0 ** float(sums.max()) < softmax._MAX_SUM.value

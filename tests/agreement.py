"""How closely the engine must follow transformers, which computes in float32 throughout."""

import functools

import torch

from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR, Oracle

oracle = functools.cache(Oracle)


def errors(folder, scored):
    """The absolute error of each log-probability in one `Scored`."""
    return (scored.logprobs - oracle(folder).logprobs(scored.tokens)[-len(scored.logprobs) :]).abs()


def assert_agrees(folder, results, reply):
    """Prompts and replies are judged apart, so that a long prompt cannot hide a bad decode."""
    each = [errors(folder, scored) for scored in results]
    for prompt in (error[:-reply] for error in each if len(error) > reply + 20):
        assert prompt.mean() < MEAN_ERROR
    assert torch.cat([error[-reply:] for error in each]).mean() < MEAN_ERROR

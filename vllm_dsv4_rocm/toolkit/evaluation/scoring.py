"""Teacher-forced log-probabilities from a vLLM engine.

Greedy tokens make a poor comparison: one flipped expert changes all that follow.
"""

from typing import Any, NamedTuple

import torch


class Scored(NamedTuple):
    tokens: list[int]
    """The prompt and then the reply."""
    logprobs: torch.Tensor
    """For each token after the first, or for the reply alone."""


def score(
    llm: Any, prompts: list[list[int]], reply: int, whole: bool = True, **sampling: Any
) -> list[Scored]:
    """Continue each prompt by `reply` tokens. Scoring the `whole` bypasses the prefix cache."""
    from vllm import SamplingParams

    options = {"temperature": 0, "logprobs": 0, "prompt_logprobs": 0 if whole else None} | sampling
    params = SamplingParams(max_tokens=reply, ignore_eos=True, detokenize=False, **options)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = []
    for prompt, output in zip(prompts, llm.generate(requests, params, use_tqdm=False), strict=True):
        (completion,) = output.outputs
        tokens = [*prompt, *completion.token_ids]
        rows = [*(output.prompt_logprobs[1:] if whole else ()), *completion.logprobs]
        chosen = zip(rows, tokens[-len(rows) :], strict=True)
        results.append(Scored(tokens, torch.tensor([row[token].logprob for row, token in chosen])))
    return results

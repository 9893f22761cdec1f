"""vLLM's whole outputs, for scenarios that need more of them than `score` gives."""

import torch

from vllm_dsv4_rocm.toolkit.evaluation.scoring import Scored


def generate(llm, requests, reply, **sampling):
    from vllm import SamplingParams

    params = SamplingParams(
        max_tokens=reply, temperature=0, logprobs=0, ignore_eos=True, detokenize=False, **sampling
    )
    prompts = [{"prompt_token_ids": list(r)} if isinstance(r, list) else r for r in requests]
    return llm.generate(prompts, params, use_tqdm=False)


def scored(output, tokens):
    (reply,) = output.outputs
    tokens = [*tokens, *reply.token_ids]
    rows = [*(output.prompt_logprobs or [])[1:], *reply.logprobs]
    chosen = zip(rows, tokens[-len(rows) :], strict=True)
    return Scored(tokens, torch.tensor([row[token].logprob for row, token in chosen]))

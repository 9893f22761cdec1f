"""A chat of several turns over real NIXL, against one engine that serves the same chat alone."""

import importlib.util
import pickle
from typing import NamedTuple

import pytest
import torch

from tests.harness import TIMEOUT, TWO_LAYERS, Engine, prompt, results, wait_until
from tests.models.test_pairs import counted, nixl, transfer
from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="needs nixl"),
]

LENGTHS = (
    319,  # The last token's window begins with the last token of a page.
    512,  # It ends a block, so the decode side also holds what a hit there needs.
    513,  # One new token.
    550,  # The window lies across the end of the hit.
    550,  # The same again.
    771,  # It ends inside a row of each compressor.
)
CHAT = [prompt(max(LENGTHS))[:length] for length in LENGTHS]
REPLY, FORCED = 6, 11


class Turn(NamedTuple):
    hit: int
    """The tokens that this engine found in its own cache."""
    logprobs: torch.Tensor
    """Of the whole vocabulary, at each token of the reply."""


def ask(llm, tokens, salt, reply=REPLY, **sampling):
    """Every reply is the same token, so that a near tie cannot part two engines."""
    from vllm import SamplingParams

    params = SamplingParams(
        max_tokens=reply, temperature=0, logprobs=-1, allowed_token_ids=[FORCED], **sampling
    )
    before = counted(llm, "prefix_cache_hits")
    request = {"prompt_token_ids": list(tokens), "cache_salt": salt}
    (output,) = llm.generate([request], params, use_tqdm=False)
    rows = [[row[token].logprob for token in sorted(row)] for row in output.outputs[0].logprobs]
    hit = counted(llm, "prefix_cache_hits") - before
    return Turn(hit, torch.tensor(rows)), output.kv_transfer_params


def prefill(llm, mailbox):
    """Its turns as half of the pair, and then as one server."""
    role = {"do_remote_decode": True, "do_remote_prefill": False}
    turns = [ask(llm, tokens, "pair", 1, **transfer(dict(role))) for tokens in CHAT]
    (mailbox / "draft").write_bytes(pickle.dumps([offer for _, offer in turns]))
    (mailbox / "draft").rename(mailbox / "offers")
    alone = [ask(llm, tokens, "alone")[0] for tokens in CHAT]
    wait_until((mailbox / "done").exists, TIMEOUT)
    return [turn for turn, _ in turns], alone


def spoil_null_block(model):
    """A window that did not arrive whole reads it."""
    from vllm_dsv4_rocm.models.layers.caches import WindowCache

    for module in model.modules():
        if isinstance(module, WindowCache):
            module.kv_cache[0] = 0xFF


def decode(llm, mailbox):
    llm.apply_model(spoil_null_block)
    wait_until((mailbox / "offers").exists, TIMEOUT)
    offers = zip(CHAT, pickle.loads((mailbox / "offers").read_bytes()), strict=True)
    turns = [ask(llm, tokens, "pair", **transfer(offer))[0] for tokens, offer in offers]
    (mailbox / "done").touch()
    return turns, counted(llm, "prompt_tokens_by_source", source="local_compute")


def assert_as_one_server(folder, mailbox, **options):
    options |= {"disable_log_stats": False, "max_logprobs": -1}
    engines = []
    for scenario, role in ((prefill, "kv_producer"), (decode, "kv_consumer")):
        connector, env = nixl(role, ())
        engines.append(Engine(scenario, folder, mailbox, env=env, **options | connector))
    (prefilled, alone), (decoded, computed) = results(engines)
    hits = [[turn.hit for turn in turns] for turns in (alone, prefilled, decoded)]
    pairs = zip(alone, decoded, strict=True)
    errors = torch.stack([(one.logprobs - two.logprobs).abs().mean(1) for one, two in pairs])
    assert all(turn.logprobs.std(1).min() > 10 * MEAN_ERROR for turn in alone)
    assert errors.mean(1).max() < MEAN_ERROR, errors
    # Both sides had hits that end inside the prompt, and the decode side did no prefill.
    assert hits[0][-1] == hits[2][-1] == 512 and computed <= len(CHAT)
    return hits[:2]


def test_v4(checkpoint, tmp_path):
    alone, paired = assert_as_one_server(checkpoint(**TWO_LAYERS), tmp_path)
    assert paired == alone == [0, 256, 512, 512, 512, 512]


@pytest.mark.full
@pytest.mark.parametrize("model", ["v4", "v4.1"])
def test_with_a_draft(model, checkpoint, tmp_path):
    folder = checkpoint(draft="dspark", model=model)
    drafts = {"method": "dspark", "num_speculative_tokens": 5}
    alone, paired = assert_as_one_server(
        folder, tmp_path, speculative_config=drafts, swa_bounded_replay=False
    )
    assert paired == alone


@pytest.mark.full
def test_v41_with_bounded_replay(checkpoint, tmp_path):
    """The prefill side leaves out the last token, which costs a block where that one begins it."""
    alone, paired = assert_as_one_server(checkpoint(model="v4.1"), tmp_path)
    assert alone == [0, 256, 512, 512, 512, 512]
    assert paired == [0, 256, 384, 512, 512, 512]

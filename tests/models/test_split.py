"""A request's cache moves between two real engines through vLLM's NixlConnector."""

import importlib.util
import pickle
import time

import pytest
import torch

from tests.agreement import assert_agrees
from tests.harness import TIMEOUT, Engine, prompt, results
from tools.data_parallel import free_port
from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR
from vllm_dsv4_rocm.toolkit.evaluation.scoring import Scored, score

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="needs nixl"),
]

# It ends inside a C4 row and a C128 row, so both compressors' states must arrive too.
PROMPT, REPLY = prompt(379), 10


def wait_for(path):
    deadline = time.monotonic() + TIMEOUT
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def generate(llm, tokens, transfer):
    from vllm import SamplingParams

    params = SamplingParams(
        max_tokens=tokens,
        temperature=0,
        logprobs=0,
        ignore_eos=True,
        extra_args={"kv_transfer_params": transfer},
    )
    return llm.generate({"prompt_token_ids": list(PROMPT)}, params, use_tqdm=False)[0]


def prefill(llm, mailbox):
    (alone,) = score(llm, [PROMPT], REPLY, whole=False)
    output = generate(llm, 1, {"do_remote_decode": True, "do_remote_prefill": False})
    (mailbox / "draft").write_bytes(pickle.dumps(output.kv_transfer_params))
    (mailbox / "draft").rename(mailbox / "offer")
    wait_for(mailbox / "done")
    return alone


def decode(llm, mailbox):
    wait_for(mailbox / "offer")
    (model,), rows = llm.apply_model(lambda model: model), []
    model.model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    (reply,) = generate(llm, REPLY, pickle.loads((mailbox / "offer").read_bytes())).outputs
    (mailbox / "done").touch()
    logprobs = [row[id_].logprob for row, id_ in zip(reply.logprobs, reply.token_ids, strict=True)]
    return Scored([*PROMPT, *reply.token_ids], torch.tensor(logprobs)), rows


def test_the_second_engine_continues_as_the_first_would(checkpoint, tmp_path):
    engines = [
        Engine(
            scenario, checkpoint(), tmp_path, enable_prefix_caching=False,
            kv_transfer_config={
                "kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu",
            },
            env={
                "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
                "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
                "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo",
            },
        )
        for scenario, role in ((prefill, "kv_producer"), (decode, "kv_consumer"))
    ]  # fmt: skip
    alone, (moved, rows) = results(engines)
    assert sum(rows) < len(PROMPT) // 2, "the second engine computed the prompt again"
    assert moved.tokens == alone.tokens
    assert (moved.logprobs - alone.logprobs).abs().max() < MEAN_ERROR
    assert_agrees(checkpoint(), [moved], REPLY)

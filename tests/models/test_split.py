"""`dsv4-rocm split`: the `openai` client, through vLLM's router, to two real engines."""

import importlib.util
import ipaddress
import os
import subprocess
import sys
import urllib.request

import httpx
import openai
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.agreement import assert_agrees
from tests.harness import TIMEOUT, prompt, wait_until
from tests.toolkit.splitting import free_ports, has_ended
from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR
from vllm_dsv4_rocm.toolkit.evaluation.scoring import Scored

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ("nixl", "vllm_router"))),
        reason="needs nixl and vllm-router",
    ),
]

# It ends inside a C4 row and a C128 row, so both compressors' states must arrive too.
PROMPT, REPLY = prompt(379), 10
KEY = "a-key-for-this-test"


def streamed(port, key=KEY):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0)
    chunks = client.completions.create(
        model="tiny",
        prompt=PROMPT,
        max_tokens=REPLY,
        temperature=0,
        logprobs=0,
        stream=True,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )
    choices = [chunk.choices[0] for chunk in chunks]
    tokens = [token for choice in choices for token in choice.token_ids]
    logprobs = [value for choice in choices for value in choice.logprobs.token_logprobs]
    assert len(choices) > 1 and len(tokens) == REPLY
    return Scored([*PROMPT, *tokens], torch.tensor(logprobs))


def chatted(port, salt):
    """Three turns: the cached tokens that the client is told of, and the first token's score."""
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)
    messages, turns = [], []
    # The template alone nearly fills a block.
    for question in ("x" * 20, "y" * 256, "z"):
        messages.append({"role": "user", "content": question})
        reply = client.chat.completions.create(
            model="tiny",
            messages=messages,
            max_tokens=1,
            temperature=0,
            logprobs=True,
            extra_body={"cache_salt": salt},
        )
        messages.append({"role": "assistant", "content": "Yes."})
        cached = reply.usage.prompt_tokens_details.cached_tokens
        turns.append((cached, reply.choices[0].logprobs.content[0].logprob))
    return zip(*turns, strict=True)


def metric(port, name, **labels):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    samples = (sample for family in families for sample in family.samples)
    (value,) = (s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
    return value


def assert_the_cache_moved(prefill, decode):
    def tokens(port, source):
        return metric(port, "vllm:prompt_tokens_by_source_total", source=source)

    assert tokens(prefill, "local_compute") >= len(PROMPT) - 1
    assert tokens(decode, "external_kv_transfer") >= len(PROMPT) - 1
    assert tokens(decode, "local_compute") <= 1
    assert metric(decode, "vllm:nixl_bytes_transferred_sum") > 0


def open_routes(port):
    """Of all that the server lists, those that answer with no key."""
    url = f"http://127.0.0.1:{port}"
    with httpx.Client(base_url=url, trust_env=False, timeout=TIMEOUT) as client:
        listed = client.get("/openapi.json", headers={"Authorization": f"Bearer {KEY}"}).json()
        routes = [(method, path) for path, methods in listed["paths"].items() for method in methods]
        assert {("post", "/invocations"), ("post", "/tokenize")} <= {*routes}
        return {path for method, path in routes if client.request(method, path).status_code != 401}


def test_the_pair_streams_what_one_engine_would(checkpoint, tmp_path):
    port, log = free_ports(), tmp_path / "log"
    command = [sys.executable, "-m", "vllm_dsv4_rocm", "split", checkpoint(), "--port", str(port)]
    command += ["--served-model-name", "tiny", "--max-model-len", "2048", "--max-num-seqs", "8"]
    command += ["--max-num-batched-tokens", "330", "--kv-cache-memory-bytes", str(1 << 28)]
    command += ["--enable-prompt-tokens-details"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "VLLM_API_KEY": KEY}
    with log.open("w") as output:
        split = psutil.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)
    try:
        wait_until(lambda: split.poll() is not None or "Verdict:" in log.read_text(), TIMEOUT)
        assert split.poll() is None, log.read_text()[-12000:]
        with pytest.raises(openai.AuthenticationError):
            streamed(port, "another-key")
        assert open_routes(port + 1) == {"/health", "/metrics", "/ping"}
        moved = streamed(port)
        assert_the_cache_moved(port + 1, port + 2)
        # Asked directly, the prefill server is a single engine.
        alone = streamed(port + 1)
        (hits, scores), (hits_alone, scores_alone) = chatted(port, "a"), chatted(port + 1, "b")
        family = split.children(recursive=True)
        sockets = [each for process in family for each in process.net_connections()]
    finally:
        if split.poll() is None:
            split.terminate()
        status = split.wait(TIMEOUT)
    assert hits == hits_alone and 0 == hits[0] < hits[1] < hits[2]
    assert scores == pytest.approx(scores_alone, abs=MEAN_ERROR)
    assert moved.tokens == alone.tokens
    assert (moved.logprobs - alone.logprobs).abs().max() < MEAN_ERROR
    assert_agrees(checkpoint(), [moved], REPLY)
    addresses = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses
    assert status == 0 and KEY not in log.read_text()
    wait_until(lambda: all(map(has_ended, family)))

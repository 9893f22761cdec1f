"""`dsv4-rocm serve` on the tiny checkpoint, with the clients that users really have."""

import contextlib
import ipaddress
import json
import os
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.agreement import errors, oracle
from tests.harness import TIMEOUT, prompt, stop
from vllm_dsv4_rocm import cli
from vllm_dsv4_rocm.backends.interface import FAMILIES
from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR
from vllm_dsv4_rocm.toolkit.evaluation.scoring import Scored
from vllm_dsv4_rocm.toolkit.servers import free_port

pytestmark = pytest.mark.cpu

MODEL = "tiny"
PARSERS = [
    f"--{flag}=deepseek_v4" for flag in ("tokenizer-mode", "reasoning-parser", "tool-call-parser")
]
TOOL = {"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}


@contextlib.contextmanager
def serving(folder, log, *flags, **variables):
    port = free_port()
    command = [sys.executable, "-m", "vllm_dsv4_rocm", "serve", folder, "--recipe", "cpu", *flags]
    command += ["--port", str(port), "--served-model-name", MODEL, "--max-model-len", "2048"]
    # The recipe has to set these itself.
    bare = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "TRITON_", "GLOO_"))}
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=bare | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"} | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    client.process, deadline = process, time.monotonic() + TIMEOUT
    try:
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            with contextlib.suppress(openai.APIConnectionError):
                client.models.list()
                break
            time.sleep(1)
        yield client
    finally:
        stop(process)


def assert_answers(client, folder, seed=0):
    tokens = prompt(150, seed)
    (choice,) = client.completions.create(
        model=MODEL, prompt=tokens, max_tokens=2, temperature=0, echo=True, logprobs=0
    ).choices
    scored = Scored(tokens, torch.tensor(choice.logprobs.token_logprobs[1 : len(tokens)]))
    assert errors(folder, scored).mean() < MEAN_ERROR


def assert_reports(client, engines, on_triton=()):
    """Exactly these gauges of ours, each once."""
    with urllib.request.urlopen(str(client.base_url.join("/metrics"))) as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    found = [s[:3] for each in families for s in each.samples if s.name.startswith("dsv4_rocm_")]
    own = [("model_info", {"model_class": "plugin", "reason": ""}, 1), ("tiles_tuned", {}, 0)]
    for op in FAMILIES:
        backend, result = ("triton", "passed") if op in on_triton else ("reference", "skipped")
        own.append(("op_backend_info", {"op": op, "backend": backend}, 1))
        own.append(("self_check_info", {"op": op, "result": result}, 1))
    expected = [
        (f"dsv4_rocm_{name}", labels | {"model_name": MODEL, "engine": str(engine)}, value)
        for engine in engines
        for name, labels, value in own
    ]
    assert len(found) == len(expected) and all(sample in found for sample in expected), found


@pytest.fixture(scope="module")
def client(checkpoint, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    flags = [*PARSERS, "--enable-auto-tool-choice", "--trust-remote-code"]
    with serving(checkpoint(), log, *flags, VLLM_DSV4_ROCM_KV_INSERT="triton") as connected:
        yield connected


@pytest.mark.xdist_group("server")
class TestOneRank:
    def test_completions(self, client, checkpoint):
        assert_answers(client, checkpoint())

    @pytest.mark.parametrize("thinking", [False, True])
    def test_streamed_chat_equals_the_whole_reply(self, client, thinking):
        request = {
            "model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4,
            "temperature": 0, "logit_bias": {"70": 100},
            "extra_body": {"chat_template_kwargs": {"thinking": thinking}},
        }  # fmt: skip
        field = "reasoning" if thinking else "content"
        whole = getattr(client.chat.completions.create(**request).choices[0].message, field)
        chunks = client.chat.completions.create(stream=True, **request)
        parts = [getattr(chunk.choices[0].delta, field, None) or "" for chunk in chunks]
        assert len(whole) == 4 and "".join(parts) == whole

    def test_tools_reach_the_prompt(self, client):
        request = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        bare = client.chat.completions.create(**request)
        armed = client.chat.completions.create(tools=[TOOL], **request)
        assert armed.usage.prompt_tokens > bare.usage.prompt_tokens + 100

    def test_bad_requests_and_a_dropped_stream_leave_it_answering(self, client, checkpoint):
        for tokens in (prompt(2500), [5, 384]):
            with pytest.raises(openai.BadRequestError):
                client.completions.create(model=MODEL, prompt=tokens, max_tokens=1)
        with client.completions.create(
            model=MODEL, prompt="a", max_tokens=900, stream=True
        ) as some:
            next(some)
        assert_answers(client, checkpoint(), seed=1)

    def test_metrics_say_what_serves(self, client):
        assert_reports(client, [0], on_triton=["kv_insert"])

    def test_it_listens_only_on_loopback(self, client):
        server = psutil.Process(client.process.pid)
        sockets = [c for p in (server, *server.children(True)) for c in p.net_connections()]
        addresses = {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN}
        assert addresses and all(ipaddress.ip_address(a).is_loopback for a in addresses), addresses

    def test_needle_fails_on_random_weights(self, client, capsys):
        assert cli.main(["needle", str(client.base_url), "--lengths", "700", "--depths", "50"]) == 1
        assert "Found 0 of 1." in capsys.readouterr().out

    @pytest.mark.full
    def test_lm_eval_measures_the_oracles_perplexity(self, client, checkpoint, tmp_path):
        from tokenizers import Tokenizer

        pair = {"context": "The ferryman painted a lantern", "ending": " before the storm came in."}
        (tmp_path / "pairs.jsonl").write_text(json.dumps(pair))
        task = {
            "task": "pairs", "dataset_path": "json", "test_split": "train",
            "dataset_kwargs": {"data_files": str(tmp_path / "pairs.jsonl")},
            "output_type": "loglikelihood", "doc_to_text": "context", "doc_to_target": "ending",
            "metric_list": [{"metric": "perplexity"}],
        }  # fmt: skip
        (tmp_path / "pairs.yaml").write_text(json.dumps(task))
        arguments = f"model={MODEL},base_url={client.base_url}completions,tokenizer={checkpoint()}"
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "lm_eval",
                "--model",
                "local-completions",
                "--model_args",
                arguments,
                "--tasks",
                tmp_path / "pairs.yaml",
                "--output_path",
                tmp_path / "out",
            ],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")},
            text=True,
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr[-4000:]
        (path,) = tmp_path.glob("out/**/results*.json")
        measured = json.loads(path.read_text())["results"]["pairs"]["perplexity,none"]
        encode = Tokenizer.from_file(str(checkpoint() / "tokenizer.json")).encode
        count = len(encode(pair["ending"]).ids)
        expected = oracle(checkpoint()).logprobs(encode("".join(pair.values())).ids)[-count:].sum()
        assert (
            abs(torch.tensor(measured, dtype=torch.float64).log() + expected) < MEAN_ERROR * count
        )


@pytest.mark.full
def test_two_data_parallel_ranks_on_the_default_backend(checkpoint, tmp_path):
    flags = ["--data-parallel-size", "2", "--enable-expert-parallel", "--api-server-count", "2"]
    oracle(checkpoint())
    with serving(checkpoint(), tmp_path / "log", *flags) as client, ThreadPoolExecutor() as pool:
        list(pool.map(lambda seed: assert_answers(client, checkpoint(), seed), range(2)))
        assert_reports(client, [0, 1])

"""`mi355x-agentx` against the commands that InferenceX publishes for its AgentX TP8 run."""

import json

import pytest

from vllm_dsv4_rocm import cli

MODEL, COMMIT = "deepseek-ai/DeepSeek-V4-Pro-0813", "72e1d3230f6c080a530b0a1d46f8eb4602340597"
SEQUENCES = {1: 2, 4: 8, 8: 16, 16: 32, 32: 64, 40: 80, 48: 96, 56: 112, 64: 128}
"""--max-num-seqs at each published concurrency. Nothing else differs between them."""
# The published commands also set VLLM_USE_V2_MODEL_RUNNER, which vLLM no longer has.
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "VLLM_ENGINE_READY_TIMEOUT_S": "10800",
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "INT4",
    "VLLM_ROCM_USE_AITER": "1",
    "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": "0",
    "VLLM_ROCM_USE_AITER_MOE": "1",
}
LOCAL = ("--host", "127.0.0.1")
"""`serve` adds it to every recipe, unless there is a key."""


def published(sequences):
    flags = f"""
        --trust-remote-code --kv-cache-dtype fp8 --block-size 256 --tensor-parallel-size 8
        --distributed-executor-backend mp --max-num-batched-tokens 8192
        --compilation-config {{"mode":3,"cudagraph_mode":"FULL_AND_PIECEWISE"}}
        --revision {COMMIT} --tokenizer-revision {COMMIT}
        --async-scheduling --data-parallel-size 1 --gpu-memory-utilization 0.86
        --moe-backend aiter --monokernel --enable-prefix-caching
        --no-disable-hybrid-kv-cache-manager --max-num-seqs {sequences}
        --tokenizer-mode deepseek_v4 --tool-call-parser deepseek_v4 --enable-auto-tool-choice
        --reasoning-parser deepseek_v4 --speculative-config
        {{"method":"dspark","num_speculative_tokens":6,"draft_sample_method":"probabilistic"}}
    """
    return {"env": VARIABLES, "argv": ["vllm", "serve", MODEL, *flags.split(), *LOCAL]}


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("clients", SEQUENCES)
def test_mi355x_equals_the_published_commands(clients, capsys, monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    options = ["--recipe", "mi355x-agentx", "--arch", "gfx950", "--concurrency", str(clients)]
    assert cli.main(["serve", MODEL, *options, "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) == published(SEQUENCES[clients])
    serves, rounds = err.splitlines()
    assert "its monokernel serve" in serves and "INT4, a draft's too" in rounds

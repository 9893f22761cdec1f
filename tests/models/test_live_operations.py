"""What operators do to an engine whose graphs are captured. Each must give a plain run's scores."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.agreement import assert_agrees
from tests.harness import TWO_LAYERS, Engine, prompt, results
from tests.models.test_pairs import generate, scored
from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("live operations")]

REPLY, BUCKET, DRAFTED = 24, 50, 5
PROMPTS = [prompt(length, length) for length in (600, 250, 120, 3)]
GRAPHS = {
    "enforce_eager": False,
    "max_num_seqs": len(PROMPTS),
    "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"},
}


def replies(llm):
    return score(llm, PROMPTS, REPLY, whole=False)


def offloaded_weights(llm):
    def count(model):
        return sum(getattr(p, "_vllm_is_uva_offloaded", False) for p in model.parameters())

    return replies(llm), llm.apply_model(count)[0] > 0


def offloaded_cache(llm):
    replies(llm)
    # Only the GPU's copy goes, so a hit has come back from the host.
    assert llm.reset_prefix_cache()
    outputs = generate(llm, PROMPTS, REPLY)
    return list(map(scored, outputs, PROMPTS)), outputs[0].num_cached_tokens >= 256


def send_buckets(worker, folder):
    """The calls of vLLM's weight transfer engines."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload

    model = worker.get_model()
    tensors = list(load_file(folder / "model.safetensors", str(worker.device)).items())
    with set_current_vllm_config(worker.vllm_config):
        start_reload(model)
        for start in range(0, len(tensors), BUCKET):
            model.load_weights(tensors[start : start + BUCKET])
        finish_reload(model, worker.model_config, worker.device)


def updated_weights(llm, folder):
    """The graphs were captured over dummy weights."""
    before = replies(llm)
    llm.collective_rpc(send_buckets, args=(folder,))
    assert llm.reset_prefix_cache()
    after = replies(llm)
    return after, before[0].tokens != after[0].tokens


def adaptive_verification(llm):
    def is_on(worker):
        runner = worker.model_runner
        return runner.adaptive_verification is not None and runner.speculator.use_confidence_head

    return replies(llm), llm.collective_rpc(is_on)[0]


def sleep_and_wake(llm, level):
    held = torch.cuda.mem_get_info()[0]
    llm.sleep(level)
    has_freed = torch.cuda.mem_get_info()[0] > held
    llm.wake_up(["weights"])
    if level == 2:
        llm.collective_rpc("reload_weights")
    llm.wake_up()
    return replies(llm), has_freed


def plain_then_asleep(llm, others):
    """Before its first sleep, this engine is the plain run that scores the others' tokens."""
    plain = {name: score(llm, [s.tokens for s in some], 1) for name, some in others.items()}
    assert llm.reset_prefix_cache()
    awake = replies(llm)
    woken = {level: sleep_and_wake(llm, level) for level in (1, 2)}
    return SimpleNamespace(plain=plain, awake=awake, woken=woken)


def operations(folder):
    """Each one's scenario with its arguments, and its options."""
    dspark = {
        "method": "dspark",
        "num_speculative_tokens": DRAFTED,
        "enable_adaptive_verification": True,
    }
    return {
        "weight offload": ((offloaded_weights, folder), {"cpu_offload_gb": 1}),
        "KV offload": ((offloaded_cache, folder), {"kv_offloading_size": 0.25}),
        "weight update": ((updated_weights, folder, folder), {"load_format": "dummy"}),
        "adaptive verification": ((adaptive_verification, folder), {"speculative_config": dspark}),
    }


@pytest.fixture(scope="module")
def runs(checkpoint):
    folder = checkpoint(draft="dspark", **TWO_LAYERS)
    jobs = operations(folder)
    engines = [Engine(*arguments, **GRAPHS | options) for arguments, options in jobs.values()]
    done = dict(zip(jobs, results(engines), strict=True))
    # Alone, since vLLM stops if the GPU has less free memory after a sleep than before it.
    others = {name: some for name, (some, _) in done.items()}
    engines.append(Engine(plain_then_asleep, folder, others, enable_sleep_mode=True, **GRAPHS))
    last = engines[-1].result()
    assert all("CUDA graphs (FULL)" in engine.log for engine in engines)
    return folder, done, last


@pytest.mark.parametrize("name", operations(None))
def test_it_scores_as_a_plain_run(runs, name):
    folder, done, last = runs
    some, took_effect = done[name]
    assert took_effect
    assert_agrees(folder, some, REPLY)
    for reply, plain in zip(some, last.plain[name], strict=True):
        assert (reply.logprobs - plain.logprobs[-REPLY - 1 : -1]).abs().median() < MEAN_ERROR


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_changes_no_bit(runs, level):
    folder, _, last = runs
    woken, has_freed = last.woken[level]
    assert has_freed
    assert_agrees(folder, woken, REPLY)
    for before, after in zip(last.awake, woken, strict=True):
        assert before.tokens == after.tokens and before.logprobs.equal(after.logprobs)

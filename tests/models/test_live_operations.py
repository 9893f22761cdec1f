"""What operators do to an engine whose graphs are captured. Each must give a plain run's scores."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.agreement import assert_agrees
from tests.harness import TWO_LAYERS, Engine, prompt
from tests.models.outputs import generate, scored
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

pytestmark = pytest.mark.xdist_group("live operations")

REPLY, BUCKET = 24, 50
# With the reply, the others cross a block and a C128 row.
PROMPTS = [prompt(length, length) for length in (600, 250, 120, 3)]
GRAPHS = {
    "enforce_eager": False,
    "max_num_seqs": len(PROMPTS),
    "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"},
}
ADAPTIVE = {"method": "dspark", "num_speculative_tokens": 5, "enable_adaptive_verification": True}


def replies(llm):
    return score(llm, PROMPTS, REPLY, whole=False)


def offloaded_weights(llm, _folder):
    def count(model):
        return sum(getattr(p, "_vllm_is_uva_offloaded", False) for p in model.parameters())

    return replies(llm), llm.apply_model(count)[0] > 0


def offloaded_cache(llm, _folder, prompts=PROMPTS, reply=REPLY):
    generate(llm, prompts, reply)
    # Only the GPU's copy goes, so a hit has come back from the host.
    assert llm.reset_prefix_cache()
    outputs = generate(llm, prompts, reply)
    return list(map(scored, outputs, prompts)), outputs[0].num_cached_tokens >= 256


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


def update_weights(llm, folder):
    """Whether that changed a reply."""
    (before,) = score(llm, PROMPTS[-1:], 3)
    llm.collective_rpc(send_buckets, args=(folder,))
    assert llm.reset_prefix_cache(reset_connector=True)
    return before.tokens != score(llm, PROMPTS[-1:], 3)[0].tokens


def updated_weights(llm, folder):
    """The graphs were captured over dummy weights."""
    has_changed = update_weights(llm, folder)
    return replies(llm), has_changed


def verifies_adaptively(worker):
    runner = worker.model_runner
    return runner.adaptive_verification is not None and runner.speculator.use_confidence_head


def adaptive_verification(llm, _folder):
    return replies(llm), llm.collective_rpc(verifies_adaptively)[0]


OPERATIONS = {
    "weight offload": (offloaded_weights, {"cpu_offload_gb": 1}),
    "KV offload": (offloaded_cache, {"kv_offloading_size": 0.25}),
    "weight update": (updated_weights, {"load_format": "dummy"}),
    "adaptive verification": (adaptive_verification, {"speculative_config": ADAPTIVE}),
}
"""Each one's scenario, which gives replies and whether it took effect, and its engine's options."""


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


def under_graphs(scenario, folder, *args, **options):
    engine = Engine(scenario, folder, *args, **GRAPHS | options)
    result = engine.result()
    assert "CUDA graphs (FULL)" in engine.log
    return result


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint(draft="dspark", **TWO_LAYERS)


@pytest.fixture(scope="module")
def runs(folder):
    """Finished futures, so that an engine which fails hides no other's result."""
    with ThreadPoolExecutor(len(OPERATIONS)) as pool:
        return {
            name: pool.submit(under_graphs, scenario, folder, folder, **options)
            for name, (scenario, options) in OPERATIONS.items()
        }


@pytest.fixture(scope="module")
def last(folder, runs):
    """Alone, since vLLM stops if the GPU has less free memory after a sleep than before it."""
    others = {name: run.result()[0] for name, run in runs.items() if not run.exception()}
    return under_graphs(plain_then_asleep, folder, others, enable_sleep_mode=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPERATIONS)
def test_it_takes_effect_and_agrees_with_transformers(name, folder, runs):
    some, took_effect = runs[name].result()
    assert took_effect
    assert_agrees(folder, some, REPLY)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPERATIONS)
def test_it_scores_as_a_plain_run(name, runs, last):
    for reply, plain in zip(runs[name].result()[0], last.plain[name], strict=True):
        assert (reply.logprobs - plain.logprobs[-REPLY - 1 : -1]).abs().median() < MEAN_ERROR


@pytest.mark.gpu
@pytest.mark.parametrize("level", [1, 2])
def test_sleep_changes_no_bit(level, folder, last):
    woken, has_freed = last.woken[level]
    assert has_freed
    assert_agrees(folder, woken, REPLY)
    for before, after in zip(last.awake, woken, strict=True):
        assert before.tokens == after.tokens and before.logprobs.equal(after.logprobs)


def fit_the_emulator():
    """For `before`. KV offload copies with a compiled op, and no timing there means anything."""
    from vllm import _custom_ops
    from vllm.v1.worker.gpu.spec_decode import adaptive_verification

    def copy(sources, targets, sizes, **_):
        for row in torch.stack((targets, sources, sizes), 1).tolist():
            ctypes.memmove(*row)

    _custom_ops.swap_blocks_batch = copy
    adaptive_verification._PROFILE_REPLAYS = 1


def three_at_once(llm, folder, prompts, reply):
    from rocm_on_cpu import hip

    has_changed = update_weights(llm, folder)
    hip.REPLAYS.clear()
    some, has_hit = offloaded_cache(llm, folder, prompts, reply)
    is_adaptive = llm.collective_rpc(verifies_adaptively)[0]
    return some, (has_changed, has_hit, is_adaptive, hip.REPLAYS.total() > 0)


@pytest.mark.cpu
@pytest.mark.full
def test_an_update_kv_offload_and_adaptive_verification_on_an_emulated_gpu(folder):
    """The emulator has no memory to map, for sleep or for weight offload."""
    # For speed. The other references choose shapes by a host tensor's values, so cannot replay.
    flags = dict.fromkeys(("linear", "mhc", "indexer", "kv_insert"), "reference")
    # Two blocks, since a draft gives the last block of a hit back.
    prompts, reply = [prompt(530), prompt(9, 1)], 8
    draft = {"num_speculative_tokens": 3, "draft_load_config": {"load_format": "auto"}}
    some, effects = under_graphs(
        three_at_once,
        folder,
        *(folder, prompts, reply),
        emulate="gfx942",
        env={settings.variable(name): to for name, to in (flags | {"self_check": "0"}).items()},
        before=fit_the_emulator,
        max_model_len=768,
        max_num_batched_tokens=72,
        max_num_seqs=len(prompts),
        kv_cache_memory_bytes=1 << 27,
        kv_offloading_size=0.25,
        load_format="dummy",
        speculative_config=ADAPTIVE | draft,
    )
    assert effects == (True,) * 4
    assert_agrees(folder, some, reply)

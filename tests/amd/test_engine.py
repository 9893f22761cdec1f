"""vLLM's engine under its ROCm platform, with every Triton launch run as AMD assembly.

The self-check, warm-up, graphs and async scheduling are on. Whatever is used for the first time
inside a capture ends the engine.
"""

import subprocess

import pytest

from tests.amd.served import SHORT, assert_sound, grown, start
from tests.emulated import WITH_AITER
from tests.harness import ROOT, TIMEOUT
from tests.models.test_sharing import SHARED

pytestmark = pytest.mark.cpu

AITER_ON_GFX942 = {"indexer", "mhc"}
AITER_ON_GFX950 = AITER_ON_GFX942 | {"sparse_mla", "moe"}


def replayed(outcome):
    """How graphs were replayed while the first worker served."""
    before, after = outcome[1][0]
    return set(grown(before.replays, after.replays))


def test_make_emulate():
    done = subprocess.run(
        ["make", "--silent", "emulate", "ARCH=gfx942"],
        cwd=ROOT,
        text=True,
        capture_output=True,
        timeout=TIMEOUT,
    )
    log = done.stdout + done.stderr
    assert done.returncode == 0, log[-8000:]
    assert "RocmPlatform on an emulated gfx942" in log and "\nPASSED\n" in done.stdout
    assert "Streams at batch 1: serial" in log


def use_fp8_activations_in_short_batches():
    """An emulated step is far below the sizes from which they are the default."""
    from dsv4_kernels.gpus import AMD_GPUS

    lowest = ("min_fp8_outputs", "min_fp8_inputs", "min_fp8_rows", "min_rows_to_convert")
    for gpu in AMD_GPUS.values():
        vars(gpu.tiles.thresholds).update(dict.fromkeys(lowest, 1), max_tokens_in_bf16=32)


@pytest.mark.parametrize("architecture", ["gfx942", pytest.param("gfx950", marks=pytest.mark.full)])
def test_fp8_activations(checkpoint, architecture):
    folder = checkpoint(**SHORT)
    outcome = start(architecture, folder, "0", before=use_fp8_activations_in_short_batches).result()
    assert_sound(folder, outcome)
    before, after = outcome[1][0]
    ran = {name.rpartition(".")[2] for name in grown(before.launches, after.launches)}
    assert {"_fp8_linear_kernel", "_round_kernel"} <= ran


@pytest.mark.full
def test_a_radeon_with_mtp(checkpoint):
    folder = checkpoint("fp8", "mtp", **SHORT)
    draft = {"method": "mtp", "num_speculative_tokens": 1}
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]}
    engine = start("gfx1201", folder, "1", speculative_config=draft, compilation_config=graphs)
    outcome = engine.result()
    assert_sound(folder, outcome)
    assert "overlapped" in replayed(outcome)


@pytest.mark.full
def test_dspark(checkpoint):
    folder = checkpoint(draft="dspark", **SHORT)
    outcome = start(
        "gfx942",
        folder,
        "1",
        speculative_config={"method": "dspark", "num_speculative_tokens": 3},
        compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [8]},
    ).result()
    assert_sound(folder, outcome)
    assert "overlapped" in replayed(outcome)


@pytest.mark.full
def test_tensor_parallel(checkpoint):
    folder = checkpoint(**SHORT)
    engine = start("gfx950", folder, "0", tensor_parallel_size=2)
    assert_sound(folder, outcome := engine.result())
    assert len(outcome[1]) == 2 and replayed(outcome) == {"serial"}
    assert "mHC and its collectives at 72 tokens" in engine.log and "Gathering its" in engine.log


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])
def test_ranks_share_drafted_and_long_steps_under_graphs(checkpoint, architecture):
    """On gfx950, with AITER's experts and MXFP4 keys."""
    has_aiter = architecture == "gfx950"
    sizes = {"index_n_heads": 64, "index_topk": 16} if has_aiter else {}
    folder = checkpoint(draft="dspark", **SHORT | sizes)
    outcome = start(
        architecture,
        folder,
        "0",
        env=SHARED | (WITH_AITER if has_aiter else {}),
        tensor_parallel_size=2,
        max_num_batched_tokens=79,
        speculative_config={"method": "dspark", "num_speculative_tokens": 2},
        compilation_config={
            "cudagraph_mode": "FULL_AND_PIECEWISE",
            "cudagraph_capture_sizes": [6, 79],
        },
    ).result()
    assert_sound(folder, outcome, AITER_ON_GFX950 if has_aiter else ())
    before, after = outcome[1][1]
    assert replayed(outcome) == {"serial"}
    assert ("paged_mxfp4_mqa_logits" in grown(before.aiter_calls, after.aiter_calls)) == has_aiter


@pytest.mark.full
@pytest.mark.parametrize("streams", ["auto", "1"])
def test_aiter_experts_and_mxfp4_keys_on_gfx950(checkpoint, streams):
    """Streams are off with AITER in the test of MoRI."""
    folder = checkpoint(**SHORT | {"index_n_heads": 64, "index_topk": 64})
    outcome = start("gfx950", folder, streams, env=WITH_AITER).result()
    assert_sound(folder, outcome, AITER_ON_GFX950)
    before, after = outcome[1][0]
    assert after.rows["index keys"][0] == "mxfp4"
    assert "checked in a whole layer" in after.rows["moe"][1]
    calls = set(grown(before.aiter_calls, after.aiter_calls))
    assert {"fused_moe", "paged_mxfp4_mqa_logits"} <= calls
    assert ("overlapped" in replayed(outcome)) == (streams == "1")


@pytest.mark.full
def test_aiter_on_gfx942(checkpoint):
    folder = checkpoint(**SHORT)
    env = WITH_AITER | {"VLLM_DSV4_ROCM_LINEAR": "aiter"}
    outcome = start("gfx942", folder, "1", env=env).result()
    assert_sound(folder, outcome, AITER_ON_GFX942 | {"linear"})
    assert "overlapped" in replayed(outcome)

"""What vLLM's NVIDIA class gives with bounded replay, which DeepSeek's reference does not have.

It was recorded on an H100, with vLLM 0.36, by:  python -m tests.models.v41.replay_oracle
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tests.harness import in_engine
from tests.models.v41 import oracle
from tests.models.v41.oracle import Golden, Phase, Request
from vllm_dsv4_rocm import settings

CASE = "base"
"""Its last four layers are replayed. With fewer than three, a prompt's last token loses nothing."""
RECORDED = oracle.GOLDEN / "base-replayed.npz"

_CHUNK, _REPLY = 256, 8
_PROMPTS = (250, 270, 340, 410)
"""One chunk; and two, of which the second is shorter or longer than a window."""


def are_comparable(phase: str) -> np.ndarray:
    """By row. That class has blocks of 64 on Hopper, so it may find a longer prefix than ours."""
    return np.repeat([phase == "cold" or length % 128 < 64 for length in _PROMPTS], _REPLY)


def _values(llm: Any) -> tuple[str, dict[str, tuple[list[int], np.ndarray]]]:
    golden, start = Golden(oracle.GOLDEN / f"{CASE}.npz"), sum(oracle.case(CASE)["lengths"][:-1])
    by_phase = {}
    for name, cached in (("cold", False), ("cache hits", True)):
        rows, values, found = [], [], 0
        # One at a time, so that every engine cuts the same chunks.
        for length in _PROMPTS:
            phase = Phase(f"{name} {length}", [Request(start, length, _REPLY)], cached=cached)
            outputs, _ = oracle.run(llm, golden, phase)
            found += sum(output.num_cached_tokens for output in outputs.values())
            own_rows, own_values = oracle.probed(golden, phase, outputs)
            rows += own_rows
            values += own_values.tolist()
        assert bool(found) == cached
        by_phase[name] = rows, np.array(values)
    return llm.apply_model(oracle.module_of)[0], by_phase


def values(folder: Path, **changes: Any) -> tuple[str, dict[str, tuple[list[int], np.ndarray]]]:
    """The model's module, and by phase, the rows that were scored and their values."""
    replaying = {"swa_bounded_replay": True, "max_num_batched_tokens": _CHUNK}
    return in_engine(_values, folder, **oracle.options(CASE, False) | replaying | changes)


def record() -> None:
    env = {
        settings.variable("enable"): "0",
        "VLLM_USE_DEEP_GEMM": "1",
        "VLLM_DEEP_GEMM_WARMUP": "skip",
    }
    with tempfile.TemporaryDirectory() as folder:
        oracle.write(CASE, Path(folder))
        module, by_phase = values(Path(folder), env=env, kernel_config={"enable_jit_warmup": False})
    assert module.startswith("vllm.models.deepseek_v41.nvidia"), module
    np.savez_compressed(RECORDED, **{name: each for name, (_, each) in by_phase.items()})


if __name__ == "__main__":
    # The engine's process must find `_values` by this module's real name.
    from tests.models.v41 import replay_oracle

    replay_oracle.record()

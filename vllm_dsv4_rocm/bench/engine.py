"""Time the vLLM engine on a slice of Flash: real widths, one EP8 rank's experts, random weights.

Each engine runs in a child process, which this module also implements.
"""

import dataclasses
import json
import math
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from vllm_dsv4_rocm import cpu
from vllm_dsv4_rocm.bench.report import Result
from vllm_dsv4_rocm.bench.timing import Ceilings
from vllm_dsv4_rocm.checkpoint import released, schema, tiny
from vllm_dsv4_rocm.checkpoint.spec import HEAD, INDEX_HEAD, ModelSpec, parse
from vllm_dsv4_rocm.scoring import score

EXPERTS = 32
_STEPS, _CHUNK = 128, 8192
# Between decoding and prefilling the same tokens. Flipped experts give about 0.1.
_DRIFT = 0.2


@dataclasses.dataclass(frozen=True)
class Slice:
    layers: int = 8
    contexts: tuple[int, ...] = (8192,)
    batches: tuple[int, ...] = (1, 8, 64)
    limit: int | None = None
    """vLLM's --max-model-len. The default just holds the longest context."""


def _weights(spec: ModelSpec, experts: float) -> tuple[float, float]:
    """The bytes and the values in the layers' weights, counting `experts` in each."""
    size = count = 0.0
    for name, entry in schema.target(spec).items():
        if name.startswith("layers.") and entry.dtypes != schema.IDS:
            cells = math.prod(entry.shape) * (experts / spec.experts if ".experts." in name else 1)
            size += cells * entry.item_bytes
            count += cells * name.endswith("weight") * (2 if entry.dtypes == schema.FP4 else 1)
    return size, count


def _keys(spec: ModelSpec, context: float) -> tuple[float, float]:
    """The KV rows and index keys that one token reads in all layers."""
    far = {1: 0, 4: min(context / 4, spec.index_topk), 128: context / 128}
    return sum(spec.window + far[r] for r in spec.ratios), spec.ratios.count(4) * context / 4


def decode_floor(spec: ModelSpec, batch: int, context: int, ceilings: Ceilings) -> float:
    touched = spec.experts * (1 - (1 - spec.picks / spec.experts) ** batch)
    rows, keys = _keys(spec, context)
    head = 2 * spec.vocabulary * spec.width
    return ceilings.floor(_weights(spec, touched)[0] + head + batch * (584 * rows + 132 * keys), 0)


def prefill_floor(spec: ModelSpec, context: int, ceilings: Ceilings) -> float:
    """For each token."""
    rows, keys = _keys(spec, context / 2)
    attention = 4 * spec.heads * HEAD * rows + spec.index_heads * INDEX_HEAD * keys
    return ceilings.floor(0, 2 * _weights(spec, spec.picks)[1] + attention)


def _in_child(folder: Path, shape: Slice, ours: bool) -> dict[str, Any]:
    environment = os.environ | cpu.LOCAL_ENVIRONMENT
    environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_DSV4_ROCM_ENABLE": f"{ours:d}"}
    reply = folder.with_suffix(".json")
    job = json.dumps([str(folder), dataclasses.asdict(shape), str(reply)])
    child = subprocess.run(
        [sys.executable, "-m", __name__, job], env=environment, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    if child.returncode:
        errors = [line for line in child.stdout.splitlines() if "Error" in line]
        return {"error": (errors or [f"exit status {child.returncode}"])[-1][:200]}
    return json.loads(reply.read_text())


def benchmark(shape: Slice, scratch: Path, ceilings: Ceilings, with_vllm: bool) -> list[Result]:
    config, folder = (
        released.config("flash", shape.layers, n_routed_experts=EXPERTS),
        scratch / "slice",
    )
    tiny.write(folder, config, device="cuda")
    torch.cuda.empty_cache()
    spec, ours = parse(config), _in_child(folder, shape, True)
    theirs = _in_child(folder, shape, False) if with_vllm else {}
    if ours.get("drift", 0) > _DRIFT:
        ours = {"error": f"WRONG RESULT: decode and prefill differ by {ours['drift']:.2f}"}
    results = []
    for context in shape.contexts:
        floors = {
            f"decode {batch}": decode_floor(spec, batch, context, ceilings)
            for batch in shape.batches
        }
        for step, floor in (floors | {"prefill": prefill_floor(spec, context, ceilings)}).items():
            name = step.replace("decode ", "decode step, batch ").replace(
                "prefill", "prefill, a token"
            )
            key = f"{step} {context}"
            results.append(
                Result(
                    "engine", f"{name}, context {context}", floor, ours.get(key), theirs.get(key)
                )
            )
    notes = [ours["error"] if "error" in ours else f"{ours['launches']:.0f} launches in a step"]
    notes += [f"vLLM's class failed: {theirs['error']}"] if "error" in theirs else []
    results[0].note = "; ".join(notes)
    return results


def _arrivals(llm: Any, prompts: list[list[int]], steps: int) -> list[float]:
    """The time at which each step in which every request decoded came back."""
    from vllm import SamplingParams

    engine, times = llm.llm_engine, []
    params = SamplingParams(max_tokens=steps, ignore_eos=True, temperature=0, detokenize=False)
    for prompt in prompts:
        engine.add_request(str(random.random()), {"prompt_token_ids": prompt}, params)
    while engine.has_unfinished_requests():
        if len(engine.step()) == len(prompts):
            times.append(time.perf_counter())
    return times


def _launches(llm: Any, prompt: list[int]) -> float:
    counts = []
    for steps in (4, 20):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            _arrivals(llm, [prompt], steps)
        counts.append(
            sum(event.count for event in profile.key_averages() if event.device_time_total)
        )
    return (counts[1] - counts[0]) / 16


def _measure(folder: str, shape: Slice) -> dict[str, float]:
    from vllm import LLM

    llm = LLM(
        folder,
        skip_tokenizer_init=True,
        kv_cache_dtype="fp8",
        block_size=256,
        max_model_len=shape.limit or max(shape.contexts) + 4 * _STEPS,
        max_num_seqs=max(shape.batches),
        max_num_batched_tokens=_CHUNK,
        gpu_memory_utilization=0.8,
        compilation_config={
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": list(shape.batches),
        },
    )

    def prompts(count: int, context: int) -> list[list[int]]:
        return [random.choices(range(8, 100_000), k=context + 1) for _ in range(count)]

    random.seed(0)
    (decoded,) = score(llm, prompts(1, 4096), 64, whole=False)
    (prefilled,) = score(llm, [decoded.tokens], 1)
    figures = {"drift": float((decoded.logprobs - prefilled.logprobs[-65:-1]).abs().median())}
    figures["launches"] = _launches(llm, decoded.tokens)
    for context in shape.contexts:
        fresh = prompts(max(1, 4 * _CHUNK // context), context)
        start = time.perf_counter()
        _arrivals(llm, fresh, 1)
        figures[f"prefill {context}"] = (time.perf_counter() - start) * 1e6 / len(fresh) / context
        for batch in shape.batches:
            chosen = (fresh + prompts(batch - len(fresh), context))[:batch]
            _arrivals(llm, chosen, 1)  # From now on they hit the prefix cache and start together.
            times = _arrivals(llm, chosen, _STEPS)[8:]
            figures[f"decode {batch} {context}"] = (times[-1] - times[0]) * 1e6 / (len(times) - 1)
    return figures


if __name__ == "__main__":
    checkpoint, options, destination = json.loads(sys.argv[1])
    Path(destination).write_text(json.dumps(_measure(checkpoint, Slice(**options))))

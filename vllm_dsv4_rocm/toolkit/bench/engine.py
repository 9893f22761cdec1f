"""Time the vLLM engine on a slice of Flash: real widths, one EP8 rank's experts, random weights.

Each engine runs in a child process, which this module also implements.
"""

import dataclasses
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from dsv4_kernels.dims import HEAD_DIM, INDEX_HEAD_DIM, INDEX_ROW_BYTES, KV_ROW_BYTES
from dsv4_kernels.gpus import GPUS_PER_NODE
from dsv4_kernels.released import FLASH
from vllm_dsv4_rocm import cpu
from vllm_dsv4_rocm.checkpoint import released, schema, tiny
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec, parse
from vllm_dsv4_rocm.compat import vllm_bench
from vllm_dsv4_rocm.toolkit.bench.report import Result
from vllm_dsv4_rocm.toolkit.bench.timing import Ceilings
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

EXPERTS = FLASH.n_routed_experts // GPUS_PER_NODE
_STEPS, _CHUNK = 128, 8192
# Between decoding and prefilling the same tokens. Flipped experts give about 0.1.
_DRIFT = 0.2
_STEP = "decode step, batch {batch}, context {context}"
_GRAPH = "its layers alone, batch {batch}, context {context}"
_PREFILL = "prefill, a token, context {context}"


@dataclasses.dataclass(frozen=True)
class Slice:
    layers: int = 8
    contexts: tuple[int, ...] = (8192,)
    batches: tuple[int, ...] = (1, 8, 64)
    limit: int | None = None
    """vLLM's --max-model-len. The default just holds the longest context."""
    drafted: int = 0
    """Tokens that a DSpark draft proposes in each step. Random weights get none accepted."""


def _weights(spec: ModelSpec, experts: float) -> tuple[float, float]:
    """The bytes and the values in the layers' weights, counting `experts` in each."""
    size = count = 0.0
    for name, entry in schema.target(spec).items():
        if name.startswith("layers.") and entry.dtypes != schema.IDS:
            cells = math.prod(entry.shape) * (
                experts / spec.n_routed_experts if ".experts." in name else 1
            )
            size += cells * entry.item_bytes
            count += cells * name.endswith("weight") * (2 if entry.dtypes == schema.FP4 else 1)
    return size, count


def _keys(spec: ModelSpec, context: float) -> tuple[float, float]:
    """The KV rows and index keys that one token reads in all layers."""
    rows = index_keys = 0.0
    for layer in spec.layers:
        compressed = 0 if layer.compress_ratio is None else context / layer.compress_ratio
        if layer.has_indexer:
            index_keys += compressed
            compressed = min(compressed, spec.index_topk)
        rows += spec.sliding_window + compressed
    return rows, index_keys


def layers_roofline(spec: ModelSpec, tokens: int, context: int, ceilings: Ceilings) -> float:
    touched = spec.n_routed_experts * (
        1 - (1 - spec.num_experts_per_tok / spec.n_routed_experts) ** tokens
    )
    rows, keys = _keys(spec, context)
    return ceilings.roofline(
        _weights(spec, touched)[0] + tokens * (KV_ROW_BYTES * rows + INDEX_ROW_BYTES * keys), 0
    )


def prefill_roofline(spec: ModelSpec, context: int, ceilings: Ceilings) -> float:
    """For each token."""
    rows, keys = _keys(spec, context / 2)
    attention = 4 * spec.num_heads * HEAD_DIM * rows + spec.index_n_heads * INDEX_HEAD_DIM * keys
    return ceilings.roofline(0, 2 * _weights(spec, spec.num_experts_per_tok)[1] + attention)


def _in_child(folder: Path, shape: Slice, ours: bool) -> dict[str, Any]:
    environment = os.environ | cpu.LOCAL_ENVIRONMENT
    environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_DSV4_ROCM_ENABLE": f"{ours:d}"}
    reply = folder.with_suffix(".json")
    job = json.dumps([str(folder), dataclasses.asdict(shape), str(reply)])
    child = subprocess.run(
        [sys.executable, "-m", __name__, job],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if child.returncode:
        errors = [line for line in child.stdout.splitlines() if "Error" in line]
        return {"error": (errors or [f"exit status {child.returncode}"])[-1][:200]}
    return json.loads(reply.read_text())


def slice_config(shape: Slice) -> dict[str, Any]:
    draft = "dspark" if shape.drafted else None
    return released.config("flash", shape.layers, draft, n_routed_experts=EXPERTS)


def benchmark(shape: Slice, scratch: Path, ceilings: Ceilings, with_vllm: bool) -> list[Result]:
    config, folder = slice_config(shape), scratch / "slice"
    tiny.write(folder, config, device="cuda")
    torch.cuda.empty_cache()
    ours = _in_child(folder, shape, True)
    return results(shape, ceilings, ours, _in_child(folder, shape, False) if with_vllm else {})


def results(
    shape: Slice, ceilings: Ceilings, ours: dict[str, Any], theirs: dict[str, Any]
) -> list[Result]:
    if ours.get("drift", 0) > _DRIFT:
        ours = {"error": f"WRONG RESULT: decode and prefill differ by {ours['drift']:.2f}"}
    spec, rooflines = parse(slice_config(shape)), {}
    head = ceilings.roofline(2 * spec.vocab_size * spec.hidden_size, 0)
    for context in shape.contexts:
        for batch in shape.batches:
            layers = layers_roofline(spec, batch * (1 + shape.drafted), context, ceilings)
            rooflines[_STEP.format(batch=batch, context=context)] = layers + head
            rooflines[_GRAPH.format(batch=batch, context=context)] = layers
        rooflines[_PREFILL.format(context=context)] = prefill_roofline(spec, context, ceilings)
    rows = [
        Result("engine", name, floor, ours.get(name), theirs.get(name))
        for name, floor in rooflines.items()
    ]
    notes = [ours["error"]] if "error" in ours else []
    notes += [f"vLLM's class failed: {theirs['error']}"] if "error" in theirs else []
    for row in rows:
        if count := ours.get(f"launches in {row.shape}"):
            row.note = f"{count:.0f} launches"
    rows[0].note = "; ".join(filter(None, [rows[0].note, *notes]))
    return rows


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


def _launches(llm: Any, prompts: list[list[int]]) -> float:
    counts = []
    _arrivals(llm, prompts, 1)
    for steps in (4, 20):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            _arrivals(llm, prompts, steps)
        counts.append(
            sum(event.count for event in profile.key_averages() if event.device_time_total)
        )
    return (counts[1] - counts[0]) / 16


def _graph_time(llm: Any, prompts: list[list[int]]) -> float:
    """The GPU's time in the target's graph: no scheduler, output head, sampler or draft."""
    with vllm_bench.timing_full_graphs(llm) as events:
        _arrivals(llm, prompts, _STEPS // 2)
    torch.cuda.synchronize()
    largest = max(tokens for tokens, _, _ in events)
    times = [start.elapsed_time(end) for tokens, start, end in events if tokens == largest]
    return statistics.median(times) * 1e3


def _measure(folder: str, shape: Slice) -> dict[str, float]:
    from vllm import LLM

    speculation = {"method": "dspark", "num_speculative_tokens": shape.drafted}
    llm = LLM(
        folder,
        skip_tokenizer_init=True,
        kv_cache_dtype="fp8",
        block_size=256,
        max_model_len=shape.limit or max(shape.contexts) + 4 * _STEPS,
        max_num_seqs=max(shape.batches),
        max_num_batched_tokens=_CHUNK,
        gpu_memory_utilization=0.8,
        speculative_config=speculation if shape.drafted else None,
        compilation_config={
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [batch * (1 + shape.drafted) for batch in shape.batches],
        },
    )

    def prompts(count: int, context: int) -> list[list[int]]:
        return [random.choices(range(8, 100_000), k=context + 1) for _ in range(count)]

    random.seed(0)
    (decoded,) = score(llm, prompts(1, min(4096, *shape.contexts)), 64, whole=False)
    (prefilled,) = score(llm, [decoded.tokens], 1)
    figures = {"drift": float((decoded.logprobs - prefilled.logprobs[-65:-1]).abs().median())}
    batches = {}
    for context in shape.contexts:
        fresh = prompts(max(1, 4 * _CHUNK // context), context)
        start = time.perf_counter()
        _arrivals(llm, fresh, 1)
        each = (time.perf_counter() - start) * 1e6 / len(fresh) / context
        figures[_PREFILL.format(context=context)] = each
        for batch in shape.batches:
            chosen = (fresh + prompts(batch - len(fresh), context))[:batch]
            _arrivals(llm, chosen, 1)  # From now on they hit the prefix cache and start together.
            times = _arrivals(llm, chosen, _STEPS)[8:]
            step = (times[-1] - times[0]) * 1e6 / (len(times) - 1)
            name = _STEP.format(batch=batch, context=context)
            figures[name], batches[name] = step, chosen
            figures[_GRAPH.format(batch=batch, context=context)] = _graph_time(llm, chosen)
    # Last, since the profiler slows whatever runs after it.
    for name, chosen in list(batches.items())[-len(shape.batches) :]:
        figures[f"launches in {name}"] = _launches(llm, chosen)
    return figures


if __name__ == "__main__":
    checkpoint, options, destination = json.loads(sys.argv[1])
    Path(destination).write_text(json.dumps(_measure(checkpoint, Slice(**options))))

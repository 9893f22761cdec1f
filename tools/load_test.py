"""Put the engine under mixed load, and check that nothing leaks, compiles or changes a result.

    python tools/load_test.py [--requests 2000] [--flash-layers N]

Requests of mixed lengths share prefixes, some are aborted, and the cache is small enough to
force preemption. The weights are random: the tiny model, or a slice of Flash.
"""

import argparse
import dataclasses
import math
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from vllm_dsv4_rocm import cpu
from vllm_dsv4_rocm.cli.support import positive, use_best_device

_ABORT_EVERY, _SOLO_RUNS, _IDLE_STEPS = 5, 24, 200
# Between runs in different batches, whose tiles add in different orders. Flash's slice picks
# 6 experts of 32, so a last bit often flips one; the tiny model picks 6 of 8.
TINY_DIFFERENCE, FLASH_DIFFERENCE = 0.025, 0.2


@dataclasses.dataclass
class Report:
    finished: int = 0
    aborted: int = 0
    preemptions: int = 0
    cached_tokens: int = 0
    not_finite: int = 0
    grown_bytes: int = 0
    compiled: list[str] = dataclasses.field(default_factory=list)
    solo_difference: float = math.nan
    repeats_exactly: bool = False

    def problems(self, tolerance: float) -> list[str]:
        checks = {
            "no request was aborted": self.aborted,
            "no request was preempted": self.preemptions,
            "no prefix was found in the cache": self.cached_tokens,
            "some log-probabilities are not finite": not self.not_finite,
            "GPU memory grew": self.grown_bytes <= 0,
            "kernels compiled after warm-up": not self.compiled,
            "requests differ from their solo runs": self.solo_difference < tolerance,
            "the same batch gave other bits": self.repeats_exactly,
        }
        return [problem for problem, passed in checks.items() if not passed]


def _prompts(count: int, longest: int, source: random.Random) -> list[list[int]]:
    def tokens(length: int) -> list[int]:
        return source.choices(range(8, 380), k=length)

    prefixes = [tokens(256), tokens(longest // 2), []]
    lengths = (int((longest // 2) ** source.random()) for _ in range(count))
    return [prefixes[i % 3] + tokens(length) for i, length in enumerate(lengths)]


def _serve(llm: Any, prompts: list[list[int]], reply: int, report: Report) -> list[Any]:
    """Keep the queue full until every request has finished or been aborted."""
    from vllm import SamplingParams

    engine, source, done = llm.llm_engine, random.Random(len(prompts)), []
    waiting, live, idle = list(enumerate(prompts))[::-1], set(), 0
    while waiting or live:
        while waiting and len(live) < 2 * engine.vllm_config.scheduler_config.max_num_seqs:
            index, prompt = waiting.pop()
            params = SamplingParams(
                max_tokens=source.randint(reply // 4 + 2, reply),
                temperature=index % 2,
                seed=index,
                logprobs=0,
                ignore_eos=True,
                detokenize=False,
            )
            engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
            live.add(str(index))
        outputs = engine.step()
        idle = 0 if outputs else idle + 1
        if idle > _IDLE_STEPS:
            raise RuntimeError(f"The engine hangs with {len(live)} requests.")
        for output in outputs:
            if output.finished:
                done.append(output)
                live.remove(output.request_id)
            elif int(output.request_id) % _ABORT_EVERY == 0:
                engine.abort_request([output.request_id])
                live.remove(output.request_id)
                report.aborted += 1
    return done


def _logprobs(output: Any) -> list[float]:
    (reply,) = output.outputs
    return [row[id_].logprob for row, id_ in zip(reply.logprobs, reply.token_ids, strict=True)]


def _watch(llm: Any, report: Report) -> None:
    import triton

    def compiled(fn: Any, **_: Any) -> None:
        if fn.module.startswith("dsv4_kernels"):
            report.compiled.append(fn.name)

    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    preempt = scheduler._preempt_request

    def counted(*args: Any, **kwargs: Any) -> Any:
        report.preemptions += 1
        return preempt(*args, **kwargs)

    scheduler._preempt_request, triton.knobs.runtime.jit_cache_hook = counted, compiled


def run(llm: Any, requests: int, longest: int, reply: int) -> Report:
    """`llm` must run in this process."""
    import torch

    from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

    report, source = Report(), random.Random(0)
    _watch(llm, report)
    prompts, outputs, held = _prompts(requests, longest, source), [], []
    for half in (prompts[: requests // 2], prompts[requests // 2 :]):
        outputs += _serve(llm, half, reply, report)
        # The last step's tensors are still held, so both halves end on the same one.
        score(llm, [[8]], 2, whole=False)
        held.append(torch.cuda.memory_allocated())
    report.finished, report.grown_bytes = len(outputs), held[1] - held[0]
    report.cached_tokens = sum(output.num_cached_tokens for output in outputs)
    report.not_finite = sum(not math.isfinite(x) for output in outputs for x in _logprobs(output))

    differences = []
    for output in source.sample(outputs, min(_SOLO_RUNS, requests // 4)):
        loaded = torch.tensor(_logprobs(output))
        (solo,) = score(llm, [[*output.prompt_token_ids, *output.outputs[0].token_ids]], 1)
        differences.append((solo.logprobs[-len(loaded) - 1 : -1] - loaded).abs())
    report.solo_difference = float(torch.cat(differences).median())
    repeats = []
    for _ in range(2):
        llm.reset_prefix_cache()
        repeats.append(score(llm, prompts[: min(16, requests // 4)], reply // 4, whole=False))
    pairs = zip(*repeats, strict=True)
    report.repeats_exactly = all(first.logprobs.equal(second.logprobs) for first, second in pairs)
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=positive, default=2000, help="8 or more (2000)")
    parser.add_argument("--flash-layers", type=positive, help="instead of the tiny model")
    parser.add_argument("--blocks", type=positive, default=1500, help="of cache (1500)")
    args = parser.parse_args()
    device = use_best_device()
    os.environ.update(cpu.LOCAL_ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_DSV4_ROCM_MULTI_STREAM", "1")
    from vllm import LLM

    from vllm_dsv4_rocm.checkpoint import released, tiny

    config, tolerance = tiny.config(), TINY_DIFFERENCE
    if args.flash_layers:
        config = released.config("flash", args.flash_layers, n_routed_experts=32)
        tolerance = FLASH_DIFFERENCE
    with tempfile.TemporaryDirectory() as folder:
        tiny.write(Path(folder), config, device=device)
        llm = LLM(
            folder,
            skip_tokenizer_init=True,
            max_model_len=6400,
            max_num_seqs=64,
            max_num_batched_tokens=1024,
            num_gpu_blocks_override=args.blocks,
            kv_cache_memory_bytes=1 << 30,
            gpu_memory_utilization=0.1,
        )
        report = run(llm, max(args.requests, 8), 6000, 96)
    problems = report.problems(tolerance)
    print(report, *(f"FAILED: {problem}" for problem in problems), sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())

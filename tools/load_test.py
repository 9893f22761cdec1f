"""Put the engine under mixed load, and check that nothing leaks, compiles or changes a result.

    python tools/load_test.py [--requests 2000] [--flash-layers N]
    python tools/load_test.py --full

Requests of mixed lengths share prefixes, some are aborted, and the cache is small enough to
force preemption. The weights are random: the tiny model, or a slice of Flash. `--full` sends
10,000 requests to four layers of Flash, under graphs, with DSpark, steps of 2,048 tokens, and
some conversations that share a prefix of 40,000.
"""

import argparse
import contextlib
import dataclasses
import faulthandler
import json
import math
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from vllm_dsv4_rocm import cpu
from vllm_dsv4_rocm.checkpoint import generations
from vllm_dsv4_rocm.cli.support import positive, use_best_device
from vllm_dsv4_rocm.compat import vllm_bench

_ABORT_EVERY, _SOLO_RUNS, _IDLE_STEPS, _STALL_SECONDS = 5, 24, 200, 120
_MAX_MODEL_LEN, _LONG_EVERY = 6400, 197
# Between runs in different batches, whose tiles add in different orders. Flash's slice picks
# 6 experts of 32, so a last bit often flips one; the tiny model picks 6 of 8.
TINY_DIFFERENCE, FLASH_DIFFERENCE = 0.025, 0.2
LONG_STEP = 1024
"""From this many tokens, a step's large GEMMs may take FP8 activations."""


class Load(NamedTuple):
    requests: int = 2000
    flash_layers: int | None = None
    blocks: int = 1500
    drafted: int = 0
    batched_tokens: int = 1024
    sequences: int = 64
    longest: int = 6000
    """The tokens in the longest prompt."""
    reply: int = 96
    long_prefix: int = 0
    """The tokens that a few requests share in front of their prompts."""


USUAL = Load()
FULL = Load(
    requests=10_000,
    flash_layers=4,
    blocks=2300,
    drafted=5,
    batched_tokens=2048,
    sequences=128,
    longest=4000,
    reply=24,
    long_prefix=40_000,
)


@dataclasses.dataclass
class Report:
    finished: int = 0
    aborted: int = 0
    preemptions: int = 0
    cached_tokens: int = 0
    long_hits: int | None = None
    """The requests that found a long prefix in the cache, if any had one."""
    steps: int = 0
    graph_steps: int = 0
    long_steps: int = 0
    drafted_tokens: int = 0
    not_finite: int = 0
    grown_bytes: int = 0
    compiled: list[str] = dataclasses.field(default_factory=list)
    solo_difference: float = math.nan
    repeats_exactly: bool = False
    seconds: float = 0

    def problems(
        self, tolerance: float, graphs: bool = False, drafts: bool = False, long_steps: bool = False
    ) -> list[str]:
        """The switches name what the load must also have included."""
        checks = {
            "no request was aborted": self.aborted,
            "no request was preempted": self.preemptions,
            "no prefix was found in the cache": self.cached_tokens,
            "no long prefix was found in the cache": self.long_hits != 0,
            "no step replayed a whole graph": self.graph_steps or not graphs,
            "no drafted token was verified": self.drafted_tokens or not drafts,
            f"no step had {LONG_STEP} tokens": self.long_steps or not long_steps,
            "some log-probabilities are not finite": not self.not_finite,
            "GPU memory grew": self.grown_bytes <= 0,
            "kernels compiled after warm-up": not self.compiled,
            "requests differ from their solo runs": self.solo_difference < tolerance,
            "the same batch gave other bits": self.repeats_exactly,
        }
        return [problem for problem, passed in checks.items() if not passed]


def _prompts(count: int, longest: int, long_prefix: int, source: random.Random) -> list[list[int]]:
    def tokens(length: int) -> list[int]:
        return source.choices(range(8, 380), k=length)

    prefixes = [tokens(256), tokens(longest // 2), []]
    lengths = (int((longest // 2) ** source.random()) for _ in range(count))
    prompts = [prefixes[i % 3] + tokens(length) for i, length in enumerate(lengths)]
    shared = tokens(long_prefix)
    # Three in a row, so that they meet in one step.
    return [shared * (i % _LONG_EVERY < 3) + prompt for i, prompt in enumerate(prompts)]


def _serve(llm: Any, prompts: list[list[int]], reply: int, report: Report) -> list[Any]:
    """Send requests in bursts, between which the engine only decodes, until none is left."""
    from vllm import SamplingParams

    engine, source, done = llm.llm_engine, random.Random(len(prompts)), []
    waiting, live, idle = list(enumerate(prompts))[::-1], set(), 0
    sequences = engine.vllm_config.scheduler_config.max_num_seqs
    while waiting or live:
        burst = 2 * sequences - len(live) if len(live) <= sequences // 2 else 0
        for _ in range(min(burst, len(waiting))):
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
        # A GPU that hangs never lets the step return.
        faulthandler.dump_traceback_later(_STALL_SECONDS, exit=True)
        outputs = engine.step()
        faulthandler.cancel_dump_traceback_later()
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


def _watch_compilation(report: Report) -> None:
    import triton

    def compiled(fn: Any, **_: Any) -> None:
        if fn.module.startswith("dsv4_kernels"):
            report.compiled.append(fn.name)

    triton.knobs.runtime.jit_cache_hook = compiled


@contextlib.contextmanager
def _counting(llm: Any, report: Report) -> Iterator[None]:
    """Count the kinds of step that the engine takes in the block."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    schedule = scheduler.schedule

    def scheduled(*args: Any, **kwargs: Any) -> Any:
        step = schedule(*args, **kwargs)
        report.steps += step.total_num_scheduled_tokens > 0
        report.long_steps += step.total_num_scheduled_tokens >= LONG_STEP
        report.drafted_tokens += sum(map(len, step.scheduled_spec_decode_tokens.values()))
        report.preemptions += len(step.preempted_req_ids)
        return step

    @contextlib.contextmanager
    def replayed() -> Iterator[None]:
        report.graph_steps += 1
        yield

    counting_steps = mock.patch.object(scheduler, "schedule", scheduled)
    with counting_steps, vllm_bench.around_full_graphs(llm, replayed):
        yield


def run(llm: Any, requests: int, longest: int, reply: int, long_prefix: int = 0) -> Report:
    """`llm` must run in this process."""
    import torch

    from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

    report, source, began = Report(), random.Random(0), time.monotonic()
    _watch_compilation(report)
    prompts, outputs, held = _prompts(requests, longest, long_prefix, source), [], []
    for half in (prompts[: requests // 2], prompts[requests // 2 :]):
        with _counting(llm, report):
            outputs += _serve(llm, half, reply, report)
        print(f"{len(outputs) + report.aborted} of {requests} requests", file=sys.stderr)
        # The last step's tensors are still held, so both halves end on the same one.
        score(llm, [[8]], 2, whole=False)
        held.append(torch.cuda.memory_allocated())
    report.finished, report.grown_bytes = len(outputs), held[1] - held[0]
    report.cached_tokens = sum(output.num_cached_tokens for output in outputs)
    if long_prefix:
        long = [output for output in outputs if len(output.prompt_token_ids) > long_prefix]
        report.long_hits = sum(output.num_cached_tokens > long_prefix // 2 for output in long)
    report.not_finite = sum(not math.isfinite(x) for output in outputs for x in _logprobs(output))

    differences = []
    longest_one = max(outputs, key=lambda output: len(output.prompt_token_ids))
    for output in [longest_one, *source.sample(outputs, min(_SOLO_RUNS, requests // 4))]:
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
    report.seconds = round(time.monotonic() - began, 1)
    return report


def engine_options(load: Load) -> dict[str, Any]:
    options: dict[str, Any] = {
        "skip_tokenizer_init": True,
        "max_model_len": _MAX_MODEL_LEN + load.long_prefix,
        "max_num_seqs": load.sequences,
        "max_num_batched_tokens": load.batched_tokens,
        "num_gpu_blocks_override": load.blocks,
        "kv_cache_memory_bytes": 1 << 30,
        "gpu_memory_utilization": 0.1,
    }
    if load.drafted:
        options["speculative_config"] = {"method": "dspark", "num_speculative_tokens": load.drafted}
    return options


def _start(load: Load, folder: Path) -> Any:
    from vllm import LLM

    from vllm_dsv4_rocm.checkpoint import random_weights, released, tiny

    draft = "dspark" if load.drafted else None
    config = tiny.config(draft=draft)
    if load.flash_layers:
        config = released.config("flash", load.flash_layers, draft, n_routed_experts=32)
    (folder / "config.json").write_text(json.dumps(config))
    with vllm_bench.weights_from(
        lambda at: random_weights.stream(generations.parse(config), 0, at)
    ):
        return LLM(str(folder), **engine_options(load))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="the second of each pair of defaults")
    parser.add_argument("--requests", type=positive, help="8 or more (2000, 10000)")
    parser.add_argument("--flash-layers", type=positive, help="(the tiny model, 4)")
    parser.add_argument("--blocks", type=positive, help=f"of cache ({USUAL.blocks}, {FULL.blocks})")
    parser.add_argument("--drafted", type=positive, help="DSpark tokens a step (none, 5)")
    given = vars(parser.parse_args())
    is_full = given.pop("full")
    chosen = {name: value for name, value in given.items() if value is not None}
    load = (FULL if is_full else USUAL)._replace(**chosen)
    use_best_device()
    os.environ.update(cpu.LOCAL_ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_DSV4_ROCM_MULTI_STREAM", "1")
    with tempfile.TemporaryDirectory() as folder:
        llm = _start(load, Path(folder))
        report = run(llm, max(load.requests, 8), load.longest, load.reply, load.long_prefix)
    tolerance = FLASH_DIFFERENCE if load.flash_layers else TINY_DIFFERENCE
    problems = report.problems(
        tolerance, graphs=is_full, drafts=load.drafted > 0, long_steps=is_full
    )
    print(report, *([f"FAILED: {problem}" for problem in problems] or ["PASSED"]), sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())

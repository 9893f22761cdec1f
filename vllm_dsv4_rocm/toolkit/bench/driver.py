"""Start one vLLM engine in this process, and give it a plan's work."""

import contextlib
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

from vllm_dsv4_rocm.checkpoint import random_weights, tiny
from vllm_dsv4_rocm.checkpoint.generations import parse
from vllm_dsv4_rocm.compat import vllm_bench
from vllm_dsv4_rocm.toolkit.bench.plans import (
    AGREEMENT_REPLY,
    SETTLING_STEPS,
    TIMED_STEPS,
    Plan,
    Requests,
    Turn,
)
from vllm_dsv4_rocm.toolkit.bench.tracing import Kernel, recording
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

_FIRST_ORDINARY_TOKEN = 2
_SPARE_FILL_STEPS = 1000
_USUAL_GRAPH_TOKENS = 512
"""The largest step for which vLLM captures a graph by default."""
_PEER_BLOCK = 64
"""The tokens in a cache block of V4.1's NVIDIA class on Hopper."""


def _engine_options(plan: Plan, is_ours: bool) -> dict[str, Any]:
    graphs: dict[str, Any] = {"cudagraph_mode": "FULL_AND_PIECEWISE"}
    # vLLM's NVIDIA class compiles for minutes for each size.
    compiles = not is_ours and current_platform.is_cuda()
    if compiles or not plan.turns:
        decodes = {n * (1 + plan.drafted) for n, _ in plan.decodes}
        # A turn also computes cached tokens again: a replayed window, or a block for the draft.
        sizes = (range(turn.new, _USUAL_GRAPH_TOKENS + 1, _PEER_BLOCK) for turn in plan.turns)
        turns = set(itertools.chain(*sizes))
        graphs["cudagraph_capture_sizes"] = sorted(decodes | turns)
    options = {
        "skip_tokenizer_init": True,
        # vLLM's V4.1 class would build its vision tower.
        "language_model_only": True,
        "kv_cache_dtype": "fp8",
        "block_size": parse(plan.config).block_size,
        "swa_bounded_replay": plan.replays,
        "max_model_len": plan.max_model_len,
        "max_num_seqs": max(plan.decodes + plan.prefills).number,
        "max_num_batched_tokens": plan.chunk,
        "kv_cache_memory_bytes": plan.cache_bytes,
        # Only vLLM's check for free memory reads it, and other engines share this GPU.
        "gpu_memory_utilization": 0.05,
        "enable_prefix_caching": bool(plan.turns),
        "compilation_config": graphs,
    }
    if plan.drafted:
        options["speculative_config"] = {"method": "dspark", "num_speculative_tokens": plan.drafted}
    if compiles:
        # That warm-up compiles for minutes. Our untimed passes compile only what is needed.
        options["kernel_config"] = {"enable_jit_warmup": False}
        # With our block size in place of its own, its V4.1 would ask for fifty times the cache.
        del options["block_size"]
    return options


class Driver:
    def __init__(self, plan: Plan, is_ours: bool, folder: Path) -> None:
        """The weights are seeded, and made on the GPU. `folder` gets no file of them."""
        self._plan, self._spec = plan, parse(plan.config)
        self._random, self._numbers = random.Random(0), itertools.count()
        (folder / "config.json").write_text(json.dumps(plan.config))
        if self._spec.engram:
            tiny.write_tokenizer(folder, self._spec.vocab_size)
        with vllm_bench.weights_from(lambda at: random_weights.stream(self._spec, 0, at, True)):
            self._llm = LLM(str(folder), **_engine_options(plan, is_ours))
        self._engine = self._llm.llm_engine

    def model_class(self) -> str:
        """The name of the class that the engine really built."""
        (module,) = self._llm.apply_model(lambda model: type(model).__module__)
        if module.startswith("vllm_dsv4_rocm."):
            name = "This plugin"
        else:
            name = f"vLLM's {'ROCm' if '.amd.' in module else 'NVIDIA'} class"
        if not current_platform.is_rocm():
            return name
        from vllm_dsv4_rocm.compat.vllm_rocm import rocm_aiter_ops

        return f"{name} {'with' if rocm_aiter_ops.is_enabled() else 'without'} AITER"

    def _tokens(self, length: int, source: random.Random) -> list[int]:
        return source.choices(range(_FIRST_ORDINARY_TOKEN, self._spec.vocab_size), k=length)

    def _prompts(self, requests: Requests) -> list[Any]:
        lengths = [requests.length] * requests.number
        return [{"prompt_token_ids": self._tokens(length, self._random)} for length in lengths]

    @staticmethod
    def _greedy(tokens: int) -> SamplingParams:
        return SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0, detokenize=False)

    def log_probabilities(self) -> tuple[list[float], float]:
        """Those of a long prompt's second half, and how far decoding strays from prefilling."""
        length = min(self._plan.chunk, self._plan.max_model_len - AGREEMENT_REPLY - 1)
        prompt = self._tokens(length, random.Random(1))
        (decoded,) = score(self._llm, [prompt], AGREEMENT_REPLY, whole=False)
        (prefilled,) = score(self._llm, [decoded.tokens], 1)
        drift = (decoded.logprobs - prefilled.logprobs[length - 1 : -1]).abs()
        return prefilled.logprobs[length // 2 : length - 1].tolist(), float(drift.quantile(0.5))

    def prefill_us(self, requests: Requests) -> float:
        """The time until every request has its first token."""
        prompts, params = self._prompts(requests), self._greedy(1)
        start = time.perf_counter()
        self._llm.generate(prompts, params, use_tqdm=False)
        return (time.perf_counter() - start) * 1e6

    def _first_token(self, prompt: list[int]) -> tuple[float, int]:
        """Its time, without vLLM's hashing of the prompt, and the tokens that were cached."""
        request_id = f"turn-{next(self._numbers)}"
        self._engine.add_request(request_id, {"prompt_token_ids": prompt}, self._greedy(1))
        start, outputs = time.perf_counter(), []
        while self._engine.has_unfinished_requests():
            outputs += self._engine.step()
        return (time.perf_counter() - start) * 1e6, outputs[-1].num_cached_tokens

    def conversation(self, turn: Turn) -> Callable[[], float]:
        """Cache a history. Each call of the result adds a turn to it, and gives its time."""
        history = self._tokens(turn.cached + turn.new, self._random)
        self._first_token(history)

        def next_turn_us() -> float:
            nonlocal history
            history = history + self._tokens(turn.new, self._random)
            time_us, cached = self._first_token(history)
            if cached < turn.cached:
                raise RuntimeError(f"The prefix cache does not hold {turn}.")
            return time_us

        return next_turn_us

    def step(self, count: int) -> None:
        for _ in range(count):
            self._engine.step()

    @contextlib.contextmanager
    def decoding(self, requests: Requests) -> Iterator[None]:
        """In the block, each step decodes all of these requests and nothing else."""
        # An accepted draft uses the reply up sooner, so it is as long as the engine allows.
        params = self._greedy(self._plan.max_model_len - requests.length)
        ids = [f"decode-{next(self._numbers)}" for _ in range(requests.number)]
        for request_id, prompt in zip(ids, self._prompts(requests), strict=True):
            self._engine.add_request(request_id, prompt, params)
        steps = _SPARE_FILL_STEPS + 2 * requests.number * requests.length // self._plan.chunk
        if not any(len(self._engine.step()) == requests.number for _ in range(steps)):
            raise RuntimeError(f"The cache does not hold {requests}.")
        self.step(SETTLING_STEPS)
        yield
        if self._engine.get_num_unfinished_requests() != requests.number:
            raise RuntimeError("Requests ended while they were timed. Raise --max-model-len.")
        self._engine.abort_request(ids)
        while self._engine.has_unfinished_requests():
            self._engine.step()

    def decode_us(self) -> tuple[float, float]:
        """The mean time of a whole step, and the GPU's median time in the layers' graph."""
        pairs = []

        @contextlib.contextmanager
        def timed() -> Iterator[None]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            yield
            end.record()
            pairs.append((start, end))

        with vllm_bench.around_full_graphs(self._llm, timed):
            began = time.perf_counter()
            self.step(TIMED_STEPS)
            step_us = (time.perf_counter() - began) * 1e6 / TIMED_STEPS
        torch.cuda.synchronize()
        if not pairs:
            raise RuntimeError("No step replayed a whole graph.")
        return step_us, statistics.median(start.elapsed_time(end) for start, end in pairs) * 1e3

    def launches_in_graph(self) -> float:
        """How many kernels one replay of the layers' graph holds."""
        counts = []

        @contextlib.contextmanager
        def counted() -> Iterator[None]:
            kernels: list[Kernel] = []
            with recording(kernels):
                yield
            counts.append(len(kernels))

        with vllm_bench.around_full_graphs(self._llm, counted):
            self.step(3)
        return max(counts)

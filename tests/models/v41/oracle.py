"""Golden log-probabilities of three tiny V4.1 checkpoints, and the phases that are held to them.

transformers has no V4.1. The values come from DeepSeek's reference code, in float32 with no
activation or cache rounded, and NVIDIA's separate port agrees with them to 1e-5. Each file also has
the shifts that 43 planted faults cause, all of which fail these limits. With simulated FP8 caches
and activations, the reference's own mean errors reached 0.089, its worst 0.29, and its leans 0.42.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tests.harness import in_engine
from tests.models.v41 import golden_checkpoint

GOLDEN = Path(__file__).with_name("golden")
CASES = ("odd", "base", "long")
"""Experts 288 wide; ten layers of every kind; the real top-512."""
MEAN_LIMIT = 0.12
WORST_LIMIT = 0.6
"""For the mean error at any one position. Unrelated logits would give 1.1."""
LEAN_LIMIT = 0.5
"""A lean is how far the errors follow a known fault's: 0 to 0.42 without it, 0.61 to 1 with it."""
LEAST_SHIFT = 1.2
"""A phase is not judged on a fault that moves its values by less than this, as a vector."""
LEAST_ACCEPTED = 0.88
"""The share of the reference's accepted draft tokens that the engine's draft must match."""

REPLY = 32

_ONLY_IN = {"in decode": "decode", "between chunks": "chunks of 7", "a cache hit": "cache hits"}


class Request(NamedTuple):
    """A stretch of the case's tokens, which lie end to end. Row i predicts token i + 1."""

    start: int
    prompt: int
    forced: int
    """The tokens to decode. With none, the prompt itself is scored."""


class Phase(NamedTuple):
    name: str
    requests: list[Request]
    chunk: int = 0
    cached: bool = False


def phases(lengths: list[int]) -> list[Phase]:
    starts = np.cumsum([0, *lengths]).tolist()
    whole = [Request(start, length, 0) for start, length in zip(starts, lengths, strict=False)]
    _, middle, long = whole
    # It makes the batches mixed, and vLLM does not cut a lone request into chunks.
    companion = Request(middle.start, 1, middle.prompt - 1)
    hits = [
        Request(request.start, stop + 1, 8)
        for request in (middle, long)
        for stop in range(128, request.prompt - 9, 128)[-3:]
    ]
    return [
        Phase("prefill", whole),
        Phase("cache hits", hits, cached=True),
        Phase("chunks of 75", [companion, long], 75),
        Phase("chunks of 7", [companion, long._replace(prompt=143)], 7),
        Phase("decode", [Request(start, length - REPLY, REPLY) for start, length, _ in whole]),
    ]


class Golden:
    """Each row has the log-probabilities of a few tokens, and each known fault's shift in them."""

    def __init__(self, path: Path) -> None:
        with np.load(path) as data:
            self.sha256, self.tokens = str(data["sha256"]), data["tokens"].tolist()
            self.probes, self.values = data["probes"], data["logprobs"].astype(float)
            shifts = data["shifts"] * data["shift_units"][:, None, None]
            self.shifts = dict(zip(data["faults"].tolist(), shifts, strict=True))
            self.accepted = int(data["accepted_drafts"])

    def judge(self, phase: str, rows: list[int], values: np.ndarray) -> tuple[bool, str]:
        error, leans = values - self.values[rows], {"none": (0.0, 0.0)}
        for fault, shifts in self.shifts.items():
            if any(fault.endswith(words) and phase != only for words, only in _ONLY_IN.items()):
                continue
            along, sizes = (error * shifts[rows]).sum(1), np.square(shifts[rows]).sum(1)
            # Rounding may flip the same close choice as a fault does, so three rows prove nothing.
            kept = np.argsort(along - sizes / 2)[:-3]
            if (size := sizes[kept].sum()) >= LEAST_SHIFT**2:
                leans[fault] = along[kept].sum() / size, size
        by_row = np.abs(error).mean(1)
        mean, worst, most = by_row.mean(), by_row.max(), max(lean for lean, _ in leans.values())
        row = rows[by_row.argmax()]
        text = f"mean error {mean:.3f}, worst {worst:.2f} (row {row}), lean {most:.2f}"
        if most >= LEAN_LIMIT:
            # This is the fault that would leave the least error unexplained.
            nearest = max(leans, key=lambda fault: (2 * leans[fault][0] - 1) * leans[fault][1])
            text += f"; nearest known fault: {nearest}"
        return bool(mean < MEAN_LIMIT and worst < WORST_LIMIT and most < LEAN_LIMIT), text


def run(llm: Any, golden: Golden, phase: Phase) -> tuple[dict[str, Any], dict[str, int]]:
    """Each request's last output, and the number of steps in which it gained tokens."""
    from vllm import SamplingParams

    engine, outputs, steps = llm.llm_engine, {}, {}
    engine.vllm_config.scheduler_config.long_prefill_token_threshold = phase.chunk
    names = [f"{phase.name} {i}" for i in range(len(phase.requests))]
    for name, (start, prompt, forced) in zip(names, phase.requests, strict=True):
        tokens = golden.tokens[start : start + prompt + forced]
        params = SamplingParams(
            max_tokens=forced or 1, temperature=0, ignore_eos=True, detokenize=False, logprobs=-1,
            prompt_logprobs=None if forced else -1, trace_decode_token_ids=tokens[prompt:] or None,
            skip_reading_prefix_cache=not phase.cached,
        )  # fmt: skip
        engine.add_request(name, {"prompt_token_ids": tokens[:prompt]}, params)
    while engine.has_unfinished_requests():
        for output in engine.step():
            outputs[output.request_id] = output
            steps[output.request_id] = steps.get(output.request_id, 0) + 1
            if phase.chunk and output.request_id == names[-1] and output.finished:
                engine.abort_request(names[:1])
    return {name: outputs[name] for name in names}, steps


def probed(golden: Golden, phase: Phase, outputs: dict[str, Any]) -> tuple[list[int], np.ndarray]:
    """The rows that the outputs scored, and their values."""
    rows, values = [], []
    for (start, prompt, forced), output in zip(phase.requests, outputs.values(), strict=True):
        (reply,) = output.outputs
        scored = list(reply.logprobs) if forced else list(output.prompt_logprobs)[1:]
        for row, logprobs in enumerate(scored, start + prompt - 1 if forced else start):
            rows.append(row)
            values.append([logprobs[token].logprob for token in golden.probes[row].tolist()])
    return rows, np.array(values)


def score(llm: Any, golden: Golden, phase: Phase, draft: bool) -> tuple[bool, str]:
    outputs, steps = run(llm, golden, phase)
    agrees, text = golden.judge(phase.name, *probed(golden, phase, outputs))
    # In a pipeline, a request decodes only in one step of as many as there are stages.
    stages = llm.llm_engine.vllm_config.parallel_config.pipeline_parallel_size
    if phase.chunk and stages * max(steps.values()) < phase.requests[-1].prompt // phase.chunk:
        return False, text + "; the prompt was not cut into chunks"
    if phase.cached:
        cached = [output.num_cached_tokens for output in outputs.values()]
        return agrees and any(cached), text + f"; cached tokens {cached}"
    if draft and phase.name == "decode":
        accepted = sum(REPLY - count for count in steps.values())
        agrees &= accepted >= LEAST_ACCEPTED * golden.accepted
        text += f"; {accepted} of the reference's {golden.accepted} draft tokens"
    return agrees, text


def case(name: str) -> dict[str, Any]:
    return json.loads((GOLDEN / f"{name}.json").read_text())


def write(name: str, folder: Path) -> None:
    digest = golden_checkpoint.write(case(name), folder)
    assert digest == Golden(GOLDEN / f"{name}.npz").sha256, "the golden values are of other weights"


def options(name: str, draft: bool) -> dict[str, Any]:
    """Of `LLM`."""
    return {
        "max_model_len": 2048,
        "max_num_batched_tokens": sum(case(name)["lengths"]) + 64,
        "max_num_seqs": 4,
        "max_logprobs": -1,
        "language_model_only": True,
        "enable_trace_replay": True,
        "swa_bounded_replay": False,
        "enable_prefix_caching": True,
        "speculative_config": {"method": "dspark", "num_speculative_tokens": 5} if draft else None,
    }


def module_of(model: Any) -> str:
    return type(model).__module__


def _verdicts(llm: Any, name: str, draft: bool) -> tuple[str, dict[str, tuple[bool, str]]]:
    """The model's module, and by phase, whether it agrees and its figures."""
    golden = Golden(GOLDEN / f"{name}.npz")
    (module, *_) = llm.apply_model(module_of)
    lengths = case(name)["lengths"]
    return module, {each.name: score(llm, golden, each, draft) for each in phases(lengths)}


def assert_passes(folder: Path, name: str, draft: bool, **changes: Any) -> None:
    module, verdicts = in_engine(_verdicts, folder, name, draft, **options(name, draft) | changes)
    print(*verdicts.items(), sep="\n")
    assert module == "vllm_dsv4_rocm.models.v41.target" and len(verdicts) == 5
    assert all(agrees for agrees, _ in verdicts.values()), verdicts

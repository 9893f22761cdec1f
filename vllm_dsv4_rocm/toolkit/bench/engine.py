"""Time one rank of each chosen deployment, in our model class and in vLLM's own."""

import dataclasses
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy

from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm.checkpoint.generations import parse
from vllm_dsv4_rocm.deployment import replay
from vllm_dsv4_rocm.toolkit.bench import floors, processes
from vllm_dsv4_rocm.toolkit.bench.jobs import Figures
from vllm_dsv4_rocm.toolkit.bench.plans import Plan
from vllm_dsv4_rocm.toolkit.bench.results import MAX_DIFFERENCE, Engine, Rank, Result
from vllm_dsv4_rocm.toolkit.bench.timing import Ceilings


class Options(NamedTuple):
    logs: Path
    """The folder for each engine's log and timeline."""
    with_peer: bool = True
    timeline: bool = False


def _times(plan: Plan, figures: Figures) -> dict[str, float]:
    """By the name of a row."""
    times = {}
    for requests in plan.decodes:
        where = f"batch {requests.number}, context {requests.length}"
        if plan.compares_steps and requests in figures.step_us:
            times[f"decode step, {where}"] = figures.step_us[requests]
        if requests in figures.layers_us:
            times[f"layers, {where}"] = figures.layers_us[requests]
    for (number, length), time_us in figures.prefill_us.items():
        times[f"prefill, {number} x {length}"] = time_us
    for (cached, new), time_us in figures.turn_us.items():
        times[f"turn, {cached} + {new}"] = time_us
    return times


def ideal_figures(plan: Plan, ceilings: Ceilings) -> Figures:
    """What a perfect engine would measure."""
    spec, ideal = parse(plan.config), Figures()
    for requests in plan.decodes:
        ideal.layers_us[requests] = floors.decode(spec, *requests, ceilings, plan.drafted)
        ideal.step_us[requests] = ideal.layers_us[requests] + floors.head(spec, ceilings)
    if plan.replays:
        # The later layers run on one window of a prompt's tokens, which this leaves out.
        spec = dataclasses.replace(spec, layers=spec.layers[: replay.first_layer(spec)])
    for requests in plan.prefills:
        ideal.prefill_us[requests] = floors.prefill(spec, *requests, ceilings)
    for turn in plan.turns:
        ideal.turn_us[turn] = floors.prefill(spec, 1, turn.new, ceilings, turn.cached)
    return ideal


def _engine(plan: Plan, figures: Figures) -> Engine:
    launches = figures.launches.get(plan.decodes[0])
    return Engine(
        model_class=figures.model_class,
        start_up_s=figures.start_up_s,
        launches_a_layer=launches / plan.layers if launches else None,
        decode_against_prefill=figures.drift,
        error=figures.error,
    )


def summarize(
    plan: Plan, ideal: Figures, ours: Figures, theirs: Figures | None
) -> tuple[Rank, list[Result]]:
    """The rows so far. If our engine disagrees with itself, it gets no times."""
    rank = Rank(
        name=plan.name,
        layers=plan.layers,
        drafted=plan.drafted,
        max_model_len=plan.max_model_len,
        first_batch=plan.decodes[0].number,
        ours=_engine(plan, ours),
    )
    if theirs is not None:
        rank.peer = _engine(plan, theirs)
        if ours.log_probabilities and theirs.log_probabilities:
            differences = numpy.subtract(ours.log_probabilities, theirs.log_probabilities)
            rank.against_peer = float(numpy.median(abs(differences)))  # One NaN makes it NaN.
    if ours.drift is not None and not ours.drift <= MAX_DIFFERENCE:
        rank.ours.error = f"WRONG RESULT: decode and prefill differ by {ours.drift:.2f}"
        ours = Figures()
    theirs = theirs or Figures()
    our_us, their_us = _times(plan, ours), _times(plan, theirs)
    results = [
        Result(plan.name, row, floor, our_us.get(row), their_us.get(row), peer=theirs.model_class)
        for row, floor in _times(plan, ideal).items()
    ]
    notes = [rank.ours.error, ours.note, theirs.error and f"vLLM's class failed: {theirs.error}"]
    results[0].note = "; ".join(filter(None, notes))
    return rank, results


def benchmark(
    plans: Sequence[Plan],
    gpu: Gpu,
    ceilings: Ceilings,
    options: Options,
    announce: Callable[[str], None],
) -> Iterator[list[tuple[Rank, list[Result]]]]:
    """Yield all that is known of every plan, again whenever an engine has measured more."""
    options.logs.mkdir(exist_ok=True)
    sides = (True, False) if options.with_peer else (True,)
    with tempfile.TemporaryDirectory() as scratch:
        # Ours come first, so that a peer that compiles for long delays few of them.
        jobs = {
            (plan.name, is_ours): processes.make_job(
                plan, is_ours, Path(scratch), options.logs, options.timeline
            )
            for is_ours in sides
            for plan in plans
        }
        ideals, seen = [ideal_figures(plan, ceilings) for plan in plans], b""
        for job in jobs.values():
            announce(f"starting {job}")
            for _ in processes.run(job, gpu):
                found = {key: each.figures() for key, each in jobs.items()}
                if (latest := pickle.dumps(found)) != seen:
                    seen = latest
                    yield [
                        summarize(
                            plan, ideal, found[plan.name, True], found.get((plan.name, False))
                        )
                        for plan, ideal in zip(plans, ideals, strict=True)
                    ]

"""A plan as JSON, as tables, and as the one line with which `serve` stops."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from vllm_dsv4_rocm.toolkit import display
from vllm_dsv4_rocm.toolkit.plan import layouts, remedies
from vllm_dsv4_rocm.toolkit.plan.budget import Budget
from vllm_dsv4_rocm.toolkit.plan.layouts import Layout
from vllm_dsv4_rocm.toolkit.recipes.machine import GIB

_LENGTHS = (8192, 32768, 131072)
_ROWS = (
    ("weights_gib", "Weights", "exact"),
    ("draft_gib", "Draft", "exact"),
    ("offloaded_gib", "Less what is offloaded", "your flags"),
    ("activations_gib", "Activations and scratch", "estimate"),
    ("graphs_gib", "Graphs", "estimate"),
    ("runtime_gib", "Driver and collectives", "estimate"),
    ("margin_gib", "Kept free by vLLM", "its rule"),
    ("block_tables_gib", "Block tables", "vLLM's sizes"),
    ("deepep_gib", "DeepEP's heap and buffer", "its variables"),
    ("cache_gib", "Left for the cache", ""),
    ("cache_gib_for_one_request", "Cache for the longest request", "vLLM's demand"),
)


def _gib(size: int) -> float:
    return round(size / GIB, 2)


def _where(budget: Budget) -> str:
    return f"{budget.shape.gpus} x {budget.machine.title}"


def _figures(layout: Layout, length: int | None) -> dict[str, Any]:
    """Sizes are those of the fullest rank."""
    budget, shape = layout.budget, layout.budget.shape
    rank = budget.fullest(shape)
    usual = [each for each in _LENGTHS if each < shape.max_model_len] + [shape.max_model_len]
    return {
        "layout": layout.name,
        "fits": layout.fits,
        "settings": dataclasses.asdict(shape),
        "allowed_gib": _gib(rank.allowed),
        "weights_gib": _gib(rank.weights),
        "draft_gib": _gib(rank.draft),
        "offloaded_gib": _gib(rank.offloaded),
        "activations_gib": _gib(rank.activations),
        "graphs_gib": _gib(rank.graphs),
        "runtime_gib": _gib(rank.runtime),
        "margin_gib": _gib(rank.margin),
        "block_tables_gib": _gib(rank.block_tables),
        "deepep_gib": _gib(rank.deepep),
        "cache_gib": _gib(rank.cache),
        "cache_gib_for_one_request": _gib(rank.request),
        "host_gib": _gib(budget.host_bytes),
        "shortfall_gib": _gib(max(0, rank.shortfall)),
        "longest_context": budget.longest_context(shape),
        "requests": {
            each: budget.requests(shape, each) for each in ([length] if length else usual)
        },
        "command": layout.command(),
    }


def as_dict(found: Sequence[Layout], length: int | None) -> dict[str, Any]:
    """The best layout's figures, what would make it fit, and the figures of all."""
    chosen = layouts.best(list(found))
    figures = [_figures(layout, length) for layout in found]
    machine, changes = chosen.budget.machine, [] if chosen.fits else remedies.find(chosen.budget)
    return {
        "gpu": machine.title,
        "gpus": chosen.budget.shape.gpus,
        "nodes": chosen.deployment.flags.args.nnodes,
        "memory_gib": _gib(machine.memory_bytes or 0),
        **figures[list(found).index(chosen)],
        "remedies": [remedy._asdict() for remedy in changes],
        "layouts": figures,
    }


def shortfall(budget: Budget) -> str:
    """Why it does not fit, and what would."""
    rank, changes = budget.fullest(budget.shape), remedies.find(budget)
    remedy = f"It would fit with {', or '.join(map(str, changes))}." if changes else ""
    return (
        f"On {_where(budget)}, a rank is {rank.shortfall / GIB:.1f} GiB short: it may use "
        f"{rank.allowed / GIB:.1f}, its weights take {(rank.weights + rank.draft) / GIB:.1f}, and "
        f"the longest request's cache {rank.request / GIB:.1f}. {remedy}"
    ).rstrip()


def _comparison(report: dict[str, Any]) -> None:
    rows = [
        (
            each["layout"],
            "yes" if each["fits"] else "no",
            f"{each['weights_gib'] + each['draft_gib']:.1f}",
            f"{each['cache_gib']:.1f}",
            f"{each['shortfall_gib']:.1f}",
            f"{each['longest_context']:,}",
        )
        for each in report["layouts"]
    ]
    headers = ("Layout", "Fits", "Weights GiB", "Cache GiB", "Short GiB", "Longest context")
    display.table(headers, rows, right=range(2, 6))
    display.say("")


def _rank(report: dict[str, Any]) -> None:
    settings = report["settings"]
    display.say(
        f"{report['layout']}: {settings['max_model_len']:,} tokens of context, "
        f"{settings['max_num_batched_tokens']:,} batched, {settings['max_num_seqs']:,} sequences."
    )
    rows = [("vLLM may use", f"{report['allowed_gib']:.1f}", f"of {report['memory_gib']:.0f}")]
    rows += [
        (label, f"{report[key]:.1f}", basis)
        for key, label, basis in _ROWS
        if report[key] or key.startswith("cache")
    ]
    display.table(("The fullest rank", "GiB", ""), rows, right=[1])
    if report["host_gib"]:
        display.say(
            f"The Engram tables also pin {report['host_gib']:.1f} GiB of a node's host memory."
        )
    display.say("")


def _next_step(chosen: Layout, report: dict[str, Any]) -> str:
    if report["fits"]:
        return report["command"]
    if not report["remedies"]:
        return "Plan for a card with more memory."
    nearest = report["remedies"][0]
    if nearest["gpus"] is not None:
        return f"Run this plan again with --gpus {nearest['gpus']} and no parallel flags."
    return chosen.command(*nearest["flags"])


def show(found: Sequence[Layout], length: int | None) -> None:
    report, chosen = as_dict(found, length), layouts.best(list(found))
    if len(found) > 1:
        _comparison(report)
    _rank(report)
    where = f"{_where(chosen.budget)} as {report['layout']}"
    if report["fits"]:
        counts = [(f"{each:,}", f"{count:,}") for each, count in report["requests"].items()]
        display.table(("Tokens in a request", "Requests at once"), counts, right=[0, 1])
        finding = f"It fits on {where}, with a context of up to {report['longest_context']:,}."
    else:
        changes = [(each["change"], " ".join(each["flags"])) for each in report["remedies"]]
        if changes:
            display.table(("It would fit with", "Flags"), changes)
        finding = f"It does not fit on {where}: a rank is {report['shortfall_gib']:.1f} GiB short."
    display.say("")
    if report["nodes"] > 1:
        display.say(
            f"Run the command on each of the {report['nodes']} nodes, with the first one's "
            "address, and add --node-rank 1, 2, ... on the others."
        )
    display.verdict(report["fits"], finding, _next_step(chosen, report))

"""A plan as JSON, as tables, and as the one line with which `serve` stops."""

import dataclasses
from typing import Any

from vllm_dsv4_rocm.toolkit import display
from vllm_dsv4_rocm.toolkit.plan import remedies
from vllm_dsv4_rocm.toolkit.plan.budget import Budget, RankMemory
from vllm_dsv4_rocm.toolkit.plan.layouts import Comparison, Layout
from vllm_dsv4_rocm.toolkit.plan.load import Load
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
    ("mori_gib", "MoRI's buffers", "its variables"),
    ("dbo_gib", "DBO's second buffers", "estimate"),
    ("eplb_gib", "EPLB's transfer buffer and counts", "vLLM's sizes"),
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
    held = {each: layout.capacity(each) for each in ([length] if length else usual)}
    is_mori = budget.config.parallel_config.all2all_backend.startswith("mori")
    return {
        "layout": layout.name,
        "served_by": "vllm-dsv4-rocm" if layout.serves.is_ours else "vllm",
        "notices": list(layout.serves.notices),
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
        "deepep_gib": _gib(0 if is_mori else rank.heap),
        "mori_gib": _gib(rank.heap if is_mori else 0),
        "dbo_gib": _gib(rank.overlap),
        "eplb_gib": _gib(rank.balancing),
        "cache_gib": _gib(rank.cache),
        "cache_gib_for_one_request": _gib(rank.request),
        "host_gib": _gib(budget.host_bytes),
        "host_cache_gib": _gib(budget.host_cache_bytes),
        "shortfall_gib": _gib(max(0, rank.shortfall)),
        "longest_context": budget.longest_context(shape),
        "requests": {each: found.on_gpus for each, found in held.items()},
        "requests_on_host": {each: found.on_host for each, found in held.items()},
        "requests_running": {each: found.running for each, found in held.items()},
        "command": layout.command(),
    }


def as_dict(found: Comparison) -> dict[str, Any]:
    """The best layout's figures, what would make it enough, and the figures of all."""
    chosen, length = found.best, found.load.length
    ranked = found.layouts
    if length is not None:
        ranked = sorted(ranked, key=lambda layout: -layout.capacity(length).held)
    figures = [_figures(layout, length) for layout in ranked]
    machine = chosen.budget.machine
    changes = [] if found.is_enough else remedies.find(chosen.budget, found.load)
    return {
        "gpu": machine.title,
        "gpus": chosen.budget.shape.gpus,
        "nodes": chosen.deployment.flags.args.nnodes,
        "memory_gib": _gib(machine.memory_bytes or 0),
        **figures[ranked.index(chosen)],
        "holds_load": None if None in found.load else found.is_enough,
        "remedies": [remedy._asdict() for remedy in changes],
        "layouts": figures,
        "refused": found.refused,
    }


def _cause(rank: RankMemory) -> str:
    """Why a rank is short: its fixed cache, or else the three things that take the most."""
    short = f"a rank is {rank.shortfall / GIB:.1f} GiB short"
    if rank.fixed_cache is not None and rank.fixed_cache <= rank.left:
        return (
            f"{short}: the flags fix its cache at {rank.fixed_cache / GIB:.1f}, and the longest "
            f"request needs {rank.request / GIB:.1f}"
        )
    parts = {
        "weights": rank.weights + rank.draft - rank.offloaded,
        "the longest request's cache" if rank.fixed_cache is None else "the fixed cache": (
            rank.request if rank.fixed_cache is None else rank.fixed_cache
        ),
        "activations and graphs": rank.activations + rank.graphs + rank.margin + rank.overlap,
        "the transport's heap": rank.heap,
        "block tables": rank.block_tables,
    }
    largest = sorted(parts, key=parts.__getitem__, reverse=True)[:3]
    uses = ", ".join(f"{parts[name] / GIB:.1f} for {name}" for name in largest)
    return f"{short}: it may use {rank.allowed / GIB:.1f}, and needs {uses}"


def shortfall(budget: Budget) -> str:
    """Why it does not fit, and what would."""
    changes = remedies.find(budget, Load())
    remedy = f" It would fit with {', or '.join(map(str, changes))}." if changes else ""
    return f"On {_where(budget)}, {_cause(budget.fullest(budget.shape))}.{remedy}"


def _comparison(report: dict[str, Any], length: int | None) -> None:
    headers = ["Layout", "Fits", "Weights GiB", "Cache GiB", "Short GiB", "Longest context"]
    counts = {"requests": "Conversations"} if length else {}
    if length and report["host_cache_gib"]:
        counts["requests_on_host"] = "In host memory"
    rows = [
        (
            each["layout"],
            "yes" if each["fits"] else "no",
            f"{each['weights_gib'] + each['draft_gib']:.1f}",
            f"{each['cache_gib']:.1f}",
            f"{each['shortfall_gib']:.1f}",
            f"{each['longest_context']:,}",
            *(f"{each[key][length]:,}" for key in counts),
        )
        for each in report["layouts"]
    ]
    headers += counts.values()
    display.table(headers, rows, right=range(2, len(headers)))
    for reason in dict.fromkeys(report["refused"].values()):
        names = [name for name, own in report["refused"].items() if own == reason]
        display.say(f"{'; '.join(names)} would not start. {reason}")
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
    if report["host_cache_gib"]:
        display.say(f"The offloaded cache pins {report['host_cache_gib']:.1f} GiB on each node.")
    display.say("")


def _counts(report: dict[str, Any]) -> None:
    columns = {"requests": "The GPUs hold", "requests_running": "--max-num-seqs runs"}
    if report["host_cache_gib"]:
        columns["requests_on_host"] = "The host holds"
    rows = [
        (f"{length:,}", *(f"{report[key][length]:,}" for key in columns))
        for length in report["requests"]
    ]
    display.table(("Tokens in a conversation", *columns.values()), rows, right=range(4))


def _finding(found: Comparison, report: dict[str, Any]) -> str:
    chosen, (wanted, length) = found.best, found.load
    budget, where = chosen.budget, f"{_where(chosen.budget)} as {chosen.name}"
    if not chosen.fits:
        return f"It does not fit on {where}, where {_cause(budget.fullest(budget.shape))}."
    fits = f"It fits on {where}"
    if wanted is None or length is None:
        return f"{fits}, with a context of up to {report['longest_context']:,}."
    if length > (longest := budget.shape.max_model_len):
        limit = "the model's context" if longest == budget.context_limit else "--max-model-len"
        return f"{fits}, but {limit} ends at {longest:,} tokens, short of {length:,}."
    held = chosen.capacity(length)
    conversations = f"conversations of {length:,} tokens"
    if held.held < wanted:
        return f"{fits}, but its cache holds only {held.held:,} of {wanted:,} {conversations}."
    finding = f"{fits}, and holds {held.held:,} {conversations}, for {wanted:,} clients."
    if held.running < wanted:
        limit = "--max-num-seqs lets" if held.running < held.on_gpus else "The GPUs' caches let"
        finding += f" {limit} only {held.running:,} run at once."
    return finding


def _advice(chosen: Layout, report: dict[str, Any]) -> list[str]:
    """Who serves, and what the command needs besides."""
    lines = list(chosen.serves.notices)
    if chosen.serves.is_ours:
        lines.insert(0, "This plugin's model serves.")
    else:
        lines.append("The figures are those of this plugin's model, so that class may need more.")
    if report["deepep_gib"] and not chosen.budget.machine.is_present:
        lines.append("It needs ROCm DeepEP, which vLLM's image lacks: see docs/expert-parallel.md.")
    if chosen.budget.shape.data_parallel_size > 1:
        lines.append(
            "Each data-parallel rank has a cache of its own. `dsv4-rocm router` sends a "
            "conversation back to its rank."
        )
    if report["nodes"] > 1:
        lines.append(
            f"Run the command on each of the {report['nodes']} nodes, with the first one's "
            "address, and add --node-rank 1, 2, ... on the others."
        )
    return lines


def _next_step(found: Comparison, report: dict[str, Any]) -> str:
    if found.is_enough:
        return report["command"]
    if not report["remedies"]:
        return f"Plan for {'a smaller load' if report['fits'] else 'a card with more memory'}."
    nearest = report["remedies"][0]
    if nearest["gpus"] is not None:
        return f"Run this plan again with --gpus {nearest['gpus']} and no parallel flags."
    return found.best.command(*nearest["flags"])


def show(found: Comparison) -> None:
    report = as_dict(found)
    if len(found.layouts) > 1 or found.refused:
        _comparison(report, found.load.length)
    _rank(report)
    if report["fits"]:
        _counts(report)
        display.say("")
    if changes := [(each["change"], " ".join(each["flags"])) for each in report["remedies"]]:
        heading = "It would hold them with" if report["fits"] else "It would fit with"
        display.table((heading, "Flags"), changes)
        display.say("")
    for line in _advice(found.best, report):
        display.say(line)
    display.verdict(found.is_enough, _finding(found, report), _next_step(found, report))

"""What a run comes to, in a few sentences."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from vllm_dsv4_rocm.toolkit.bench import compare
from vllm_dsv4_rocm.toolkit.bench.results import MAX_DIFFERENCE, Result, Run


def _judged(run: Run, earlier: Run) -> list[compare.Change]:
    return [change for change in compare.changes(run, earlier) if change.is_same_work]


def problems(run: Run, earlier: Run | None) -> list[str]:
    """What makes the command fail. Being slower than the peer does not."""
    found = []
    for rank in run.ranks:
        if rank.ours.error:
            found.append(f"{rank.name} failed: {rank.ours.error}")
        elif any(result.has_failed for result in run.results if result.group == rank.name):
            found.append(f"{rank.name} is unfinished")
        if rank.against_peer is not None and not rank.against_peer <= MAX_DIFFERENCE:
            found.append(f"{rank.name} differs from its peer by {rank.against_peer:.2f}")
    names = {rank.name for rank in run.ranks}
    found += [f"{r} failed" for r in run.results if r.has_failed and r.group not in names]
    if not (found or run.has_times):
        found.append("nothing was timed")
    if earlier is not None:
        changes = compare.changes(run, earlier)
        found += [f"{change.now} regressed" for change in changes if change.is_regression]
        if not _judged(run, earlier):
            found.append("no row is like one of the earlier run, so nothing was compared")
    return found


def _race(subject: str, peer: str, results: Sequence[Result]) -> str:
    gains = [(r, r.speed_up) for r in results if r.speed_up and not r.stands_in_for]
    if not gains:
        return f"{subject}: no real peer was timed."
    losses = [f"{result} ({gain:.2f}x)" for result, gain in gains if gain < 1]
    wins = f"{subject}: faster than {peer} in {len(gains) - len(losses)} of {len(gains)} rows."
    return f"{wins} Slower in {'; '.join(losses)}." if losses else wins


def summary(run: Run, earlier: Run | None) -> list[str]:
    """A line for the ops, for each deployment, and for the comparison."""
    found, names = [], {rank.name for rank in run.ranks}
    if ops := [result for result in run.results if result.group not in names]:
        found.append(_race("Ops", "vLLM's kernels", ops))
    for rank in run.ranks:
        rows = [result for result in run.results if result.group == rank.name]
        found.append(_race(rank.name, rows[0].peer, rows))
    if earlier is not None:
        judged = _judged(run, earlier)
        regressed = sum(change.is_regression for change in judged)
        found.append(f"Against the earlier run: {regressed} of {len(judged)} like rows regressed.")
    return found


def _gains(run: Run) -> list[float]:
    return [r.speed_up for r in run.results if r.speed_up and not r.stands_in_for]


def finding(run: Run, earlier: Run | None) -> str:
    if failed := problems(run, earlier):
        return f"FAILED. {'; '.join(failed)}."
    gains = _gains(run)
    outcome = f"faster than the real peer in {sum(g >= 1 for g in gains)} of {len(gains)} rows"
    return f"every check passed, and {outcome if gains else 'no peer was timed'}."


def next_step(run: Run, earlier: Run | None, folder: Path) -> str:
    if problems(run, None):
        return f"Read the notes and logs in {folder}, and run `dsv4-rocm doctor`."
    if earlier is not None and not _judged(run, earlier):
        return "Give --compare a run of the same work and options, from the same kind of GPU."
    if problems(run, earlier):
        return "Repeat the run on an idle GPU, and compare the two folders' versions."
    if any(gain < 1 for gain in _gains(run)):
        again = f"--compare {shlex.quote(str(folder))}"
        return f"Run `dsv4-rocm tune`, and then this again with {again}."
    return "Compare whole servers with `dsv4-rocm compare MODEL`."


def lines(run: Run, earlier: Run | None) -> list[str]:
    """The last line is the verdict."""
    return [*summary(run, earlier), f"Verdict: {finding(run, earlier)}"]

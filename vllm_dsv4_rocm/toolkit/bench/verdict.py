"""What a run comes to, in a few sentences."""

from collections.abc import Sequence

from vllm_dsv4_rocm.toolkit.bench import compare
from vllm_dsv4_rocm.toolkit.bench.results import MAX_DIFFERENCE, Result, Run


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
    if earlier is not None:
        changes = compare.changes(run, earlier)
        found += [f"{change.now} regressed" for change in changes if change.is_regression]
    return found


def _race(subject: str, peer: str, results: Sequence[Result]) -> str:
    gains = [(r, r.speed_up) for r in results if r.speed_up and not r.stands_in_for]
    if not gains:
        return f"{subject}: no real peer was timed."
    losses = [f"{result} ({gain:.2f}x)" for result, gain in gains if gain < 1]
    wins = f"{subject}: faster than {peer} in {len(gains) - len(losses)} of {len(gains)} rows."
    return f"{wins} Slower in {'; '.join(losses)}." if losses else wins


def lines(run: Run, earlier: Run | None) -> list[str]:
    """The last line is the verdict."""
    found, names = [], {rank.name for rank in run.ranks}
    if ops := [result for result in run.results if result.group not in names]:
        found.append(_race("Ops", "vLLM's kernels", ops))
    for rank in run.ranks:
        rows = [result for result in run.results if result.group == rank.name]
        found.append(_race(rank.name, rows[0].peer, rows))
    if earlier is not None:
        judged = [change for change in compare.changes(run, earlier) if change.is_same_work]
        regressed = sum(change.is_regression for change in judged)
        found.append(f"Against the earlier run: {regressed} of {len(judged)} like rows regressed.")
    if failed := problems(run, earlier):
        return [*found, f"Verdict: FAILED. {'; '.join(failed)}."]
    gains = [r.speed_up for r in run.results if r.speed_up and not r.stands_in_for]
    race = f"faster than the real peer in {sum(g >= 1 for g in gains)} of {len(gains)} rows"
    return [*found, f"Verdict: every check passed, and {race if gains else 'no peer was timed'}."]

"""A comparison as Markdown, and the folder that holds it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from vllm_dsv4_rocm.toolkit import folders, tables
from vllm_dsv4_rocm.toolkit.compare import results, verdict
from vllm_dsv4_rocm.toolkit.compare.results import Run, Server

TEXT, CHART = "report.md", "chart.png"
LOGS = ("ours.log", "stock.log")


def output(folder: Path) -> AbstractContextManager[folders.Output]:
    return folders.output(folder, (TEXT, CHART, *LOGS), results.check_folder)


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1}f}"


def _title(run: Run) -> str:
    depth = f"{'the first' if run.is_slice else 'all'} {run.layers} layers"
    weights = "real" if run.has_real_weights else "random"
    return f"{run.model}, {depth}, {weights} weights, on {run.machine['device']}"


def _load(run: Run) -> str:
    load = run.load
    draft = f"{run.drafted} drafts, with the acceptance length set to {run.acceptance_length}"
    return (
        f"Each user has {load.context:,} cached tokens. Timed turns: {load.turns}, each adding "
        f"{load.turn_tokens:,}, with replies of {load.reply_tokens:,}. "
        f"{draft if run.drafted else 'No draft'}."
    )


def _speeds(run: Run) -> str:
    lines = [["", "Concurrency", run.ours.title, run.stock.title, "Our gain", ""]]
    for row in verdict.rows(run):
        gain = "" if row.gain is None else f"{row.gain:.2f}x"
        outcome = "**behind**" if row.outcome == "behind" else row.outcome
        cells = [figure(row.ours), figure(row.stock), gain, "" if run.is_on_cpu else outcome]
        lines.append([row.measure, str(row.concurrency), *cells])
    return tables.markdown(lines, (0, 5))


def _checks(run: Run) -> str:
    lines = [["", "Concurrency", "Prefix hits", "Acceptance length", "p90 first token, ms"]]
    for server in run.servers:
        for point in server.points:
            hits = f"{point.hit_rate:.1%}{', **missed**' * verdict.has_missed(point)}"
            accepted = f"{point.acceptance_length:.2f}" if point.acceptance_length else ""
            cells = [hits, accepted, figure(point.p90_ttft_ms)]
            lines.append([server.title, str(point.concurrency), *cells])
    return tables.markdown(lines, (0,))


def summary(run: Run) -> str:
    """What the terminal shows too."""
    parts = [f"# {_title(run)}", _load(run)]
    if run.ours.points:
        parts += [_speeds(run), _checks(run)]
    if found := run.difference:
        parts.append(
            f"The servers' log-probabilities differ by a median of {found.prompt:.3f} in a prompt, "
            f"and {found.reply:.3f} in our reply. Up to "
            f"{verdict.allowed_difference(run.layers):.2f} passes, and those of unrelated tokens "
            f"differ by {found.unrelated:.2f}."
        )
    return "\n\n".join(parts) + "\n"


def _chart(run: Run) -> bytes:
    from vllm_dsv4_rocm.toolkit import charts

    curves = [
        charts.Curve(
            server.title,
            [(point.user_rate, point.gpu_rate) for point in server.points],
            colour=index,
            labels=[str(point.concurrency) for point in server.points],
            is_peer=server is run.stock,
        )
        for index, server in enumerate(run.servers)
    ]
    note = "Up and to the right is better. A point's label is its concurrency."
    return charts.png(charts.lines(_title(run), note, "Tokens/s a user", "Tokens/s a GPU", curves))


def _about(server: Server) -> Iterator[str]:
    started = f" It started in {server.start_up_s:.0f} s." if server.start_up_s else ""
    yield f"## {server.title}\n\nSettings: {server.source}.{started}"
    yield f"```sh\n{server.command}\n```"
    if server.gauges:
        yield "\n".join(["```", *server.gauges, "```"])


def write(run: Run, folder: Path) -> None:
    parts = [summary(run).rstrip(), f"**Verdict: {verdict.finding(run)}**"]
    folders.write(folder / folders.RESULTS, run.to_json())
    if run.ours.points:
        folders.write(folder / CHART, _chart(run))
        parts.append(f"![Tokens/s a GPU against tokens/s a user]({CHART})")
    parts += [part for server in run.servers for part in _about(server)]
    versions = (f"- {name}: {value}" for name, value in run.machine.items())
    parts += ["## Machine", "\n".join(versions)]
    folders.write(folder / TEXT, "\n\n".join(parts) + "\n")

"""Start each server in turn, measure it, and bring the folder up to date after every figure."""

import asyncio
import contextlib
import re
import sys
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy

from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime import metrics
from vllm_dsv4_rocm.toolkit import display, keys
from vllm_dsv4_rocm.toolkit.compare import client, report
from vllm_dsv4_rocm.toolkit.compare.conversations import Conversations
from vllm_dsv4_rocm.toolkit.compare.privacy import Scrubber
from vllm_dsv4_rocm.toolkit.compare.results import Difference, Run, Server
from vllm_dsv4_rocm.toolkit.compare.sides import Pair, Side
from vllm_dsv4_rocm.toolkit.recipes import access
from vllm_dsv4_rocm.toolkit.servers import Service, Supervisor, free_port

VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main")
_POLL_S = 0.2
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .*")
_ECHO = re.compile("See root cause|See stack trace|EngineDeadError")
"""The errors with which vLLM's outer processes follow a worker's."""
_OUR_GAUGES = (metrics.MODEL, metrics.OP_BACKEND, metrics.SELF_CHECK, metrics.TILES_TUNED)


class Options(NamedTuple):
    key: str
    """Of both servers."""
    timeout_s: float
    """For a start, or for the next part of a reply."""
    scrub: Scrubber


class _Log:
    """A server's output. Nothing reaches the disk before it is scrubbed."""

    def __init__(self, path: Path, scrub: Scrubber) -> None:
        self._path, self._scrub, self.last_error = path, scrub, ""

    def __call__(self, line: str) -> None:
        line = self._scrub(line)
        if (found := _ERROR.search(line)) and not _ECHO.search(line) and "WARNING" not in line:
            self.last_error = found[0][:400]
        with self._path.open("a", encoding="utf-8") as file:
            print(line, file=file)


def _check_class(side: Side, samples: list[Any]) -> None:
    said = [sample.labels for sample in samples if sample.name == metrics.MODEL]
    if not side.is_plugin:
        if said:
            raise SetupError("/metrics shows that the plugin is on in this server.")
    elif not said:
        raise SetupError("/metrics does not name the plugin. Is it installed, and in VLLM_PLUGINS?")
    elif reasons := {labels["reason"] for labels in said if labels["model_class"] != "plugin"}:
        raise SetupError(f"vLLM's own class serves, for {', '.join(sorted(reasons))}.")


def _gauges(samples: list[Any]) -> list[str]:
    lines = []
    for sample in samples:
        if sample.name in _OUR_GAUGES:
            own = {
                k: v for k, v in sample.labels.items() if v and k not in ("model_name", "engine")
            }
            labels = "".join(f" {name}={value}" for name, value in own.items())
            lines.append(sample.name + (labels or f" {sample.value:g}"))
    return list(dict.fromkeys(lines))


def difference(ours: client.Scores, theirs: client.Scores, prompt_tokens: int) -> Difference:
    """The prompt's first half is too short for the indexer to matter."""
    first, second = (numpy.array(each.logprobs[: len(ours.logprobs)]) for each in (ours, theirs))
    prompt, reply = slice(prompt_tokens // 2, prompt_tokens - 1), slice(prompt_tokens - 1, None)
    gaps = (first - second)[prompt], (first - second)[reply], numpy.diff(first[prompt])
    return Difference(*(float(numpy.median(abs(gap))) for gap in gaps))


class Session:
    def __init__(self, run: Run, traffic: Conversations, folder: Path, options: Options) -> None:
        self._run, self._traffic, self._folder, self._options = run, traffic, folder, options
        self._supervisor = Supervisor(options.key)
        self._our_scores: client.Scores | None = None

    def _save(self) -> None:
        report.write(self._run, self._folder)

    async def _score(self, server: client.Client) -> None:
        prompt, reply_tokens = self._traffic.to_score()
        if self._our_scores is None:
            self._our_scores = await server.score(prompt, reply_tokens)
        else:
            theirs = await server.score(self._our_scores.tokens, 1)
            self._run.difference = difference(self._our_scores, theirs, len(prompt))

    async def _measure(self, server: client.Client, side: Side, figures: Server) -> None:
        load, samples = self._traffic.load, await server.samples()
        figures.gauges = _gauges(samples)
        _check_class(side, samples)
        ranks = len({s.labels["engine"] for s in samples if s.name == "vllm:num_requests_running"})
        with display.progress(f"{side.title}: log-probabilities."):
            await self._score(server)
        for users in load.concurrency:
            self._save()
            requests = users * (1 + 2 * load.turns)
            with display.progress(f"{side.title}: concurrency {users}.", requests) as advance:
                point = await server.measure(self._traffic, users, side.gpus, ranks, advance)
            figures.points.append(point)
            display.note(
                f"  At {users}: first token in {report.figure(point.ttft_ms)} ms, "
                f"{report.figure(point.user_rate)} tokens/s a user, "
                f"{report.figure(point.gpu_rate)} a GPU."
            )
        self._save()
        with display.progress(f"{side.title}: a cold prompt."):
            unseen = self._traffic.history(user=load.concurrency[-1])
            figures.cold_ms = 1000 * (await server.complete(unseen, 1)).ttft

    async def _watching(self, work: Coroutine[Any, Any, None]) -> None:
        """A signal, or the server's end, cuts the work short."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                self._supervisor.check()
                await asyncio.wait([task], timeout=_POLL_S)
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def _drive(self, url: str, side: Side, figures: Server) -> None:
        # A connection that is kept would race with the server's closing of it.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(sock_read=self._options.timeout_s)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            server = client.Client(session, url, self._options.key)
            await self._watching(self._measure(server, side, figures))

    def _serve(self, side: Side, figures: Server, log_name: str) -> None:
        port, log = free_port(), _Log(self._folder / log_name, self._options.scrub)
        argv = [*VLLM, *side.command.argv[1:], "--served-model-name", client.MODEL_NAME]
        argv += ["--host", access.LOOPBACK, "--port", str(port), "--middleware", access.GUARD]
        # The Rust front end has neither the guard nor our gauges.
        env = side.command.env | {keys.VARIABLE: self._options.key, "VLLM_USE_RUST_FRONTEND": "0"}
        service = Service(Path(log_name).stem, access.LOOPBACK, port, argv, env, log)
        began = time.monotonic()
        try:
            with display.progress(f"{side.title}: starting. See {self._folder / log_name}."):
                self._supervisor.start([service], self._options.timeout_s)
            figures.start_up_s = time.monotonic() - began
            asyncio.run(self._drive(service.url, side, figures))
        except SetupError as error:
            logged = f" Its log has: {log.last_error}" if log.last_error else ""
            figures.error = self._options.scrub(str(error)) + logged
        finally:
            self._supervisor.stop()
            self._save()

    def run(self, pair: Pair) -> None:
        """A signal ends it early, with no error."""
        self._save()
        with self._supervisor.running():
            self._serve(pair.ours, self._run.ours, report.LOGS[0])
            self._supervisor.check()
            if not self._run.ours.error:
                self._serve(pair.stock, self._run.stock, report.LOGS[1])

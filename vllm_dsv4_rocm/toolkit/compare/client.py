"""Give one server the conversations, through vLLM's benchmark client.

`vllm bench serve` itself has no conversations: it would send a turn before the last one's reply.
"""

import asyncio
import contextlib
import io
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from dsv4_kernels.dims import BLOCK_SIZE
from vllm_dsv4_rocm.compat import vllm_client
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.compare.conversations import Conversations
from vllm_dsv4_rocm.toolkit.compare.results import Point

MODEL_NAME = "compare"
_SAMPLING = {"temperature": 1.0, "top_p": 1.0}
_UNCACHED_TAIL = 2 * BLOCK_SIZE
"""A hit ends at a whole block, and a draft or a replay computes one more again."""


class Scores(NamedTuple):
    tokens: list[int]
    """The prompt's, and then the reply's."""
    logprobs: list[float]
    """Of all but the first."""


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str) -> None:
        self._session, self._url = session, url
        self._headers = {"Authorization": f"Bearer {key}"}

    async def _text(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        request = self._session.request(method, self._url + path, json=body, headers=self._headers)
        try:
            async with request as response:
                if not response.ok:
                    raise SetupError(f"{path} answered: {(await response.text())[:300]}")
                return await (response.json() if body else response.text())
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(f"{path} did not answer ({type(error).__name__}).") from None

    async def samples(self) -> list[Any]:
        families = text_string_to_metric_families(await self._text("GET", "/metrics"))
        return [sample for family in families for sample in family.samples]

    async def _totals(self) -> Counter[str]:
        """Over all data-parallel ranks."""
        totals: Counter[str] = Counter()
        for sample in await self.samples():
            totals[sample.name] += sample.value
        return totals

    async def score(self, prompt: list[int], reply_tokens: int) -> Scores:
        body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": reply_tokens, **_SAMPLING}
        body |= {"prompt_logprobs": 0, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        (choice,) = (await self._text("POST", "/v1/completions", body))["choices"]
        read = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
        logprobs = [candidates[str(token)]["logprob"] for token, candidates in read]
        return Scores(prompt + choice["token_ids"], logprobs + choice["logprobs"]["token_logprobs"])

    async def complete(
        self, prompt: list[int], reply_tokens: int, rank: int = 0
    ) -> vllm_client.RequestFuncOutput:
        """`rank` is the data-parallel one, which a router would choose."""
        request = vllm_client.RequestFuncInput(
            prompt=prompt,
            api_url=f"{self._url}/v1/completions",
            prompt_len=len(prompt),
            output_len=reply_tokens,
            model=MODEL_NAME,
            ignore_eos=True,
            extra_body=_SAMPLING,
            extra_headers=self._headers | {"X-data-parallel-rank": str(rank)},
        )
        output = await vllm_client.async_request_openai_completions(request, self._session)
        if not output.success:
            cause = output.error.strip().rpartition("\n")[2][:300]
            raise SetupError(f"A request failed: {cause or output.status_code}")
        if output.output_tokens != reply_tokens:
            raise SetupError(f"A reply had {output.output_tokens} tokens, not {reply_tokens}.")
        return output

    async def _converse(
        self, users: Sequence[list[list[int]]], reply: int, ranks: int, advance: Callable[[], None]
    ) -> list[vllm_client.RequestFuncOutput]:
        """All at once. Each user sends a turn when the last one's reply has ended."""
        outputs = []

        async def talk(user: int) -> None:
            for prompt in users[user]:
                outputs.append(await self.complete(prompt, reply, user % ranks))
                advance()

        await asyncio.gather(*map(talk, range(len(users))))
        return outputs

    async def measure(
        self,
        traffic: Conversations,
        concurrency: int,
        gpus: int,
        ranks: int,
        advance: Callable[[], None],
    ) -> Point:
        """Fill the cache, rehearse for whatever compiles, and then time new turns."""
        load, users = traffic.load, range(concurrency)
        await self._converse([[traffic.history(user)] for user in users], 1, ranks, advance)
        rehearsed, timed = (
            [traffic.prompts(user, f"{purpose} {concurrency}") for user in users]
            for purpose in ("rehearsed", "timed")
        )
        await self._converse(rehearsed, load.reply_tokens, ranks, advance)
        before, began = await self._totals(), time.perf_counter()
        outputs = await self._converse(timed, load.reply_tokens, ranks, advance)
        seconds = time.perf_counter() - began
        counts = await self._totals() - before
        with contextlib.redirect_stdout(io.StringIO()):  # It advertises a plotting library.
            figures, _ = vllm_client.calculate_metrics([], outputs, seconds, None, [90], {})
        lengths = [len(prompt) for prompts in timed for prompt in prompts]
        held = sum(max(0, length - load.turn_tokens - _UNCACHED_TAIL) for length in lengths)
        drafts = int(counts["vllm:spec_decode_num_drafts_total"])
        accepted = counts["vllm:spec_decode_num_accepted_tokens_total"]
        if not figures.median_tpot_ms:
            raise SetupError("Replies came in one piece, so they have no rate. Lengthen them.")
        return Point(
            concurrency=concurrency,
            ttft_ms=float(figures.median_ttft_ms),
            p90_ttft_ms=float(figures.percentiles_ttft_ms[0][1]),
            user_rate=1000 / float(figures.median_tpot_ms),
            gpu_rate=figures.output_throughput / gpus,
            hit_rate=counts["vllm:prefix_cache_hits_total"] / sum(lengths),
            least_hit_rate=held / sum(lengths),
            drafts=drafts,
            acceptance_length=1 + accepted / drafts if drafts else None,
        )

"""A running server, as `needle` asks it. Each failure is one line, without the key."""

import contextlib
import ipaddress
import json
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import keys, scrape

_RIVALS = 5
"""How many of the likeliest tokens are asked for at each place of a reply."""

_Question = TypeVar("_Question")
_Answer = TypeVar("_Answer")


class Model(NamedTuple):
    name: str
    limit: int | None = None
    """Its longest context."""
    source: str = ""
    """The folder or hub id behind the name."""


class Token(NamedTuple):
    text: str
    logprob: float
    likeliest: dict[str, float]


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int | None
    """vLLM tells them only with --enable-prompt-tokens-details."""
    tokens: list[Token]
    """Empty if the server gives no log-probabilities."""


def _count(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"


def _root(url: str, key: str | None) -> str:
    """The URL without /v1, once it is checked and kept from proxies where it must be."""
    if not url.startswith(("http://", "https://")):
        raise SetupError("That is not a URL. Write it as http://127.0.0.1:8000.")
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise SetupError(f"The URL cannot be read ({error}).") from None
    if "@" in parts.netloc or parts.query:
        raise SetupError(f"Give the URL without a login or query, and a key as {keys.VARIABLE}.")
    # A proxy reads all that plain HTTP carries, and cannot reach this machine's own ports.
    if (key and parts.scheme == "http") or _is_loopback(parts.hostname or ""):
        keys.keep_from_proxies(["*"])
    return url.rstrip("/").removesuffix("/v1")


def _reply(completion: Any) -> Reply:
    usage = completion.usage
    if (prompt_tokens := _count(usage and usage.prompt_tokens)) is None:
        raise ValueError("its reply does not count the prompt's tokens")
    if not completion.choices or not isinstance(completion.choices[0].text, str):
        raise ValueError("its reply has no text")
    choice, details, tokens = completion.choices[0], usage.prompt_tokens_details, []
    if scores := choice.logprobs:
        rows = zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
        tokens = [Token(text, float(logprob), dict(top)) for text, logprob, top in rows]
    cached = details and details.cached_tokens
    return Reply(choice.text, prompt_tokens, None if cached is None else int(cached), tokens)


def at_once(ask: Callable[[_Question], _Answer], questions: Sequence[_Question]) -> list[_Answer]:
    # Unlike an executor's, these threads do not hold up Ctrl-C.
    with ThreadPool(len(questions)) as pool:
        return pool.map(ask, questions, chunksize=1)


class Metrics:
    """Those of one server, or of all the servers behind a router, which has none of theirs."""

    def __init__(self, urls: Sequence[str]) -> None:
        self.urls = list(dict.fromkeys(_root(url, None).removesuffix("/metrics") for url in urls))

    def unreadable(self) -> list[str]:
        return [url for url in self.urls if not scrape.samples(url)]

    def read(self) -> list[list[Any]]:
        """Each server's samples."""
        found = [scrape.samples(url) or [] for url in self.urls]
        if not all(found):
            url = self.urls[found.index([])]
            raise SetupError(f"{url}/metrics no longer answers. Read that server's log.")
        return found


def total(samples: Sequence[Any], counter: str) -> int:
    """Over a server's data-parallel ranks."""
    return int(sum(each.value for each in samples if each.name == f"vllm:{counter}_total"))


class Server:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.url, self._key = _root(url, key) + "/v1", key
        import openai

        self._client = self._ask(
            lambda: openai.OpenAI(
                base_url=self.url,
                api_key=key or "none",
                timeout=timeout,
                max_retries=0,
                http_client=openai.DefaultHttpxClient(follow_redirects=False),
            )
        )

    def _ask(self, call: Callable[[], _Answer]) -> _Answer:
        import openai

        try:
            return call()
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            message = "refused the key. Set VLLM_API_KEY to the server's."
        except openai.APITimeoutError:
            message = "did not answer in time. Raise --timeout, or read the server's log."
        except openai.APIStatusError as error:
            body = self._quoted(error.body or "no reason")
            message = f"answered with status {error.status_code} ({body}). Read the server's log."
        except Exception as error:  # The client lets its parser's and transport's errors through.
            cause = f"{type(error).__name__}: {self._quoted(error)}"
            message = f"did not answer as vLLM does ({cause}). Check the URL."
        raise SetupError(f"{self.url} {message}")

    def _quoted(self, said: object) -> str:
        """One short line, without the key, which an error may repeat from the request."""
        text = str(said)
        if key := self._key:
            # An error may hold it as the text of a JSON or a Python string.
            for spelling in (repr(key)[1:-1], repr(f'"{key}')[2:-1], json.dumps(key)[1:-1], key):
                text = text.replace(spelling, "REDACTED")
        return "".join(filter(str.isprintable, " ".join(text.split())[:200]))

    def models(self) -> list[Model]:
        import openai

        def call() -> list[Model]:
            try:
                listed = self._client.models.list().data
            except openai.APIStatusError as error:
                if error.status_code in (404, 405, 501):
                    return []
                raise
            return [
                Model(m.id, _count(getattr(m, "max_model_len", None)), str(getattr(m, "root", "")))
                for m in listed
            ]

        return self._ask(call)

    def complete(self, model: Model, prompt: str, most: int, salt: str) -> Reply:
        """Greedily. Only requests with the same `salt` share the prefix cache."""
        options: dict[str, Any] = {"max_tokens": most, "temperature": 0, "logprobs": _RIVALS}
        options["extra_body"] = {"cache_salt": salt}
        create = self._client.completions.create
        return self._ask(lambda: _reply(create(model=model.name, prompt=prompt, **options)))

    def think(self, model: Model, task: str, most: int) -> None:
        """A chat of one turn, with thinking on, at temperature 1."""
        self._ask(
            lambda: self._client.chat.completions.create(
                model=model.name,
                messages=[{"role": "user", "content": task}],
                max_tokens=most,
                temperature=1,
                extra_body={"chat_template_kwargs": {"thinking": True, "reasoning_effort": "high"}},
            )
        )

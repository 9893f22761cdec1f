"""Hide a passcode in a long text, and ask a server to repeat it.

Past 4,096 tokens the indexer discards rows, so only a working one finds the passcode.
"""

import contextlib
import ipaddress
import json
import random
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import keys

THRESHOLD = 4096
"""Up to here Pro's indexer keeps every row. Flash's keeps them up to half of that."""
MAX_LENGTH = 1 << 24
REPLY = 16

_WHO = ("ferryman", "baker", "surveyor", "night nurse", "beekeeper", "archivist", "tailor")
_DID = ("painted", "counted", "repaired", "borrowed", "measured", "forgot", "polished", "sold")
_WHAT = ("a lantern", "the ladders", "an old map", "some barrels", "the east gate", "a violin")
_WHEN = ("at dawn", "before the storm", "on market day", "after supper", "in late spring")
_QUESTION = "\n\nQuestion: What is the passcode of the vault?\nAnswer: The passcode is"
_FEWEST_TOKENS = 4
"""For a sentence, which has seven words or more."""
_WHOLE = 0.8
"""The least share of the expected tokens that a server counts in a prompt that it has not cut."""

_Answer = TypeVar("_Answer")


class Trial(NamedTuple):
    found: bool
    tokens: int
    """As the server counted them."""
    reply: str
    is_whole: bool
    """False if the server read much less than was sent."""


def _filler(sentences: int, source: random.Random) -> list[str]:
    parts = (_WHO, _DID, _WHAT, _WHEN)
    return [f"The {' '.join(map(source.choice, parts))}." for _ in range(sentences)]


def repeats(reply: str, code: str) -> bool:
    """Models also write 1234567 as 1,234,567 or 123 4567."""
    digits = r"[\s,.'_-]?".join(code)
    return re.search(rf"(?<!\d){digits}(?!\d)", reply) is not None


def _count(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"


class Server:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        if not url.startswith(("http://", "https://")):
            raise SetupError("That is not a URL. Write it as http://127.0.0.1:8000.")
        import openai

        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise SetupError(f"The URL cannot be read ({error}).") from None
        if "@" in parts.netloc or parts.query:
            raise SetupError(
                f"Give the URL without a login or query, and a key as {keys.VARIABLE}."
            )
        # A proxy reads all that plain HTTP carries, and cannot reach this machine's own ports.
        if (key and parts.scheme == "http") or _is_loopback(parts.hostname or ""):
            keys.keep_from_proxies(["*"])
        self.url, self._key = url.rstrip("/").removesuffix("/v1") + "/v1", key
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

    def models(self) -> dict[str, int | None] | None:
        """Each model's context limit, where the server tells it. None if it lists no models."""
        import openai

        def call() -> dict[str, int | None] | None:
            try:
                listed = self._client.models.list().data
            except openai.APIStatusError as error:
                if error.status_code in (404, 405, 501):
                    return None
                raise
            return {model.id: _count(getattr(model, "max_model_len", None)) for model in listed}

        return self._ask(call) or None

    def _complete(self, model: str, prompt: str, most: int) -> tuple[int, str]:
        def call() -> tuple[int, str]:
            reply = self._client.completions.create(
                model=model, prompt=prompt, max_tokens=most, temperature=0
            )
            if (tokens := _count(reply.usage and reply.usage.prompt_tokens)) is None:
                raise ValueError("its reply does not count the prompt's tokens")
            if not reply.choices or not isinstance(reply.choices[0].text, str):
                raise ValueError("its reply has no text")
            return tokens, reply.choices[0].text

        return self._ask(call)

    def trial(self, model: str, length: int, depth: int) -> Trial:
        """A prompt of just under `length` tokens, with the passcode at `depth` percent."""
        sample = _filler(min(length // 64 + 1, 400), random.Random(0))
        counted, _ = self._complete(model, " ".join(sample), 1)
        # A count that is too low must not blow the prompt up. It shows in `is_whole`.
        each = max(counted / len(sample), _FEWEST_TOKENS)
        source = random.Random(f"{length} {depth}")
        code = str(source.randrange(10**6, 10**7))
        # The margin covers the question, the reply and the sample's error.
        text = _filler(max(int(0.96 * length / each) - 8, 0), source)
        expected = each * len(text)
        text.insert(len(text) * depth // 100, f"The passcode of the vault is {code}.")
        tokens, reply = self._complete(model, " ".join(text) + _QUESTION, REPLY)
        return Trial(repeats(reply, code), tokens, reply, tokens >= _WHOLE * expected)

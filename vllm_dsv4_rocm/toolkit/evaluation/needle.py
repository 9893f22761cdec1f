"""Hide a passcode in a long text, and ask a server to repeat it.

Past 4,096 tokens the indexer discards rows, so only a working one finds the passcode.
"""

import random
from typing import Any, NamedTuple

from vllm_dsv4_rocm.errors import SetupError, one_line

THRESHOLD = 4096
"""Up to here Pro's indexer keeps every row. Flash's keeps them up to half of that."""
REPLY = 16

_WHO = ("ferryman", "baker", "surveyor", "night nurse", "beekeeper", "archivist", "tailor")
_DID = ("painted", "counted", "repaired", "borrowed", "measured", "forgot", "polished", "sold")
_WHAT = ("a lantern", "the ladders", "an old map", "some barrels", "the east gate", "a violin")
_WHEN = ("at dawn", "before the storm", "on market day", "after supper", "in late spring")


class Trial(NamedTuple):
    found: bool
    tokens: int
    reply: str


def _filler(sentences: int, source: random.Random) -> list[str]:
    parts = (_WHO, _DID, _WHAT, _WHEN)
    return [f"The {' '.join(map(source.choice, parts))}." for _ in range(sentences)]


class Server:
    def __init__(self, url: str, key: str, timeout: float) -> None:
        import openai

        self.url = url.rstrip("/").removesuffix("/v1") + "/v1"
        if not url.startswith(("http://", "https://")):
            raise SetupError(f"{url!r} is not a URL. Write it as http://127.0.0.1:8000.")
        self._client = self._ask(
            openai.OpenAI, base_url=self.url, api_key=key, timeout=timeout, max_retries=0
        )

    def _ask(self, call: Any, **arguments: Any) -> Any:
        try:
            return call(**arguments)
        except Exception as error:  # The client lets its parser's and transport's errors through.
            raise SetupError(
                f"{self.url} did not answer as vLLM does ({one_line(error)}). "
                "Check the URL, and VLLM_API_KEY if the server wants one."
            ) from None

    def models(self) -> dict[str, int | None]:
        """Each served model's context limit, where the server tells it."""
        return self._ask(
            lambda: {m.id: getattr(m, "max_model_len", None) for m in self._client.models.list()}
        )

    def _complete(self, model: str, prompt: str, most: int) -> tuple[int, str]:
        def call() -> tuple[int, str]:
            reply = self._client.completions.create(
                model=model, prompt=prompt, max_tokens=most, temperature=0
            )
            return reply.usage.prompt_tokens, reply.choices[0].text

        return self._ask(call)

    def trial(self, model: str, length: int, depth: int) -> Trial:
        """A prompt of just under `length` tokens, with the passcode at `depth` percent."""
        sample = _filler(min(length // 64 + 1, 400), random.Random(0))
        each = self._complete(model, " ".join(sample), 1)[0] / len(sample)
        source = random.Random(f"{length} {depth}")
        code = str(source.randrange(10**6, 10**7))
        # The margin covers the question, the reply and the sample's error.
        text = _filler(max(int(0.96 * length / each) - 8, 0), source)
        text.insert(len(text) * depth // 100, f"The passcode of the vault is {code}.")
        question = "\n\nQuestion: What is the passcode of the vault?\nAnswer: The passcode is"
        tokens, reply = self._complete(model, " ".join(text) + question, REPLY)
        return Trial(code in reply, tokens, reply)

"""A user's `vllm serve` flags, as vLLM's own parser reads them, laid over a recipe's."""

import argparse
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vllm_dsv4_rocm.compat import vllm_parser
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes import config_file, config_meaning, secrets, session

# Settings that are both a flag and a key of a JSON flag.
_TWINS = {
    "monokernel": ("kernel_config", "monokernel"),
    "moe_backend": ("kernel_config", "moe_backend"),
    "spec_method": ("speculative_config", "method"),
    "spec_model": ("speculative_config", "model"),
    "spec_tokens": ("speculative_config", "num_speculative_tokens"),
}
_UNKNOWN = "unrecognized arguments:"


def _with_config_apart(words: Sequence[str]) -> list[str]:
    """vLLM accepts --config=FILE and then ignores the file, with its host and its key."""
    result = []
    for word in words:
        result += word.split("=", 1) if word.startswith("--config=") else [word]
    return result


def check_files(words: Sequence[str]) -> None:
    """This needs no vLLM, so it can refuse at once."""
    words = _with_config_apart(words)
    for flag, path in itertools.pairwise(words):
        if flag == "--config":
            config_file.check(path)


def _refusal(error: Exception, words: Sequence[str]) -> SetupError:
    reason = session.cause(error)
    if reason.startswith(_UNKNOWN):
        # What follows a misspelt --api-key is still a key.
        unknown = [word.partition("=")[0] for word in reason.split() if word.startswith("-")]
        reason = f"it has no {' or '.join(unknown)}" if unknown else "it takes only one MODEL"
    elif isinstance(error, IndexError):
        reason = "the last flag lacks its value"
    return SetupError(f"vLLM cannot read these flags: {secrets.scrubbed(reason, words)}.")


def _read(words: Sequence[str]) -> tuple[argparse.Namespace, dict[str, list[str]]]:
    with session.with_vllm():
        try:
            return vllm_parser.parse(words), vllm_parser.given(words)
        except (ValueError, TypeError, IndexError, AssertionError, RecursionError) as error:
            raise _refusal(error, words) from None


def _with_negations(words: list[str]) -> list[str]:
    """Also a --no-FLAG for each `false` of the --config file that no other word overrides."""
    if "--config" not in words[:-1]:
        return words
    at = words.index("--config")
    with session.with_vllm():
        negations = config_meaning.check(words[at + 1])
    others = _read(words[:at] + words[at + 2 :])[1] if negations else {}
    return [*words, *(flag for name, flag in negations.items() if name not in others)]


def _without_model(words: list[str], model: str) -> Iterator[list[str]]:
    """Each way to take it out. The same word may also be a flag's value."""
    for index, word in enumerate(words):
        if word in (model, f"--model={model}"):
            is_flag = word == model and words[:index][-1:] == ["--model"]
            yield words[: index - is_flag] + words[index + 1 :]


class Flags:
    def __init__(self, words: Sequence[str]) -> None:
        """What follows `vllm serve`. MODEL may stand anywhere that vLLM allows, or be absent."""
        check_files(words)
        self.words = _with_negations(_with_config_apart(words))
        """All but MODEL."""
        self.args, self.given = _read(self.words)
        self.model: str | None = self.args.model_tag or self.given.get("model", [None])[0]
        if self.args.config:
            raise SetupError("vLLM would ignore an abbreviated --config. Spell it out.")
        if self.args.model_tag is not None:
            ways = _without_model(self.words, self.args.model_tag)
            self.words = next(words for words in ways if self._reads_alike(words))

    def _reads_alike(self, words: list[str]) -> bool:
        if [self.model, *words] == self.words:
            return True
        try:
            given = _read([str(self.model), *words])[1]
        except SetupError:
            return False
        return given | {"model": []} == self.given | {"model": []}

    def has(self, name: str) -> bool:
        """Whether the setting of this name in `args` was given, in any spelling or by a file."""
        if name in _TWINS:
            whole, key = _TWINS[name]
            return name in self.given or key in self.keys(whole)
        return name in self.given

    def keys(self, name: str) -> dict[str, Any]:
        """What was given for a JSON flag, before vLLM added its defaults."""
        try:
            content = json.loads(self.given.get(name, ["{}"])[0])
        except ValueError:
            return {}  # A few of vLLM's JSON flags also take a plain word.
        is_object = isinstance(content, dict)
        return {key.replace("-", "_"): item for key, item in content.items()} if is_object else {}

    def value(self, name: str) -> Any:
        """That of a setting which a key of a JSON flag can also give."""
        whole, key = _TWINS[name]
        plain = getattr(self.args, name)
        return plain if name in self.given and plain else self.keys(whole).get(key, plain)

    def _dotted_spelling(self, name: str) -> str | None:
        """As in `-sc` for `-sc.method=mtp`, if the JSON flag was given key by key."""
        for word in self.words:
            flag, dot, _ = word.partition("=")[0].partition(".")
            is_flag = dot and flag.startswith("-") and flag.lstrip("-")[:1].isalpha()
            if is_flag and name in _read([flag, "{}"])[1]:
                return flag
        return None

    def _json_default(self, flag: str, name: str, default: str) -> list[str]:
        content = json.loads(default)
        taken = {
            key for twin, (whole, key) in _TWINS.items() if whole == name and self.has(twin)
        } | set(self.keys(name))
        kept = {key: item for key, item in content.items() if key not in taken}
        if not self.has(name):
            return [f"--{flag}", json.dumps(kept, separators=(",", ":"))]
        # A whole value replaces the recipe's. vLLM joins only keys whose flag is spelled alike.
        spelling = self._dotted_spelling(name)
        pairs = [(f"{spelling}.{key}", str(item)) for key, item in kept.items() if spelling]
        return [word for pair in pairs for word in pair]

    def over(self, defaults: Mapping[str, str | bool], model: str) -> "Flags":
        """Those `defaults` that these flags leave alone, and then these flags."""
        words = []
        for flag, default in defaults.items():
            name = flag.removeprefix("no-").replace("-", "_")
            if isinstance(default, str) and default.startswith("{"):
                words += self._json_default(flag, name, default)
            elif not self.has(name):
                words += [f"--{flag}"] if default is True else [f"--{flag}", str(default)]
        return Flags([model, *words, *self.words])

"""Read `vllm serve` flags without importing vLLM, and lay a user's over a recipe's."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_dsv4_rocm.errors import SetupError, one_line

_ALIASES = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dpl": "data-parallel-size-local",
    "dpr": "data-parallel-start-rank",
    "dpa": "data-parallel-address",
    "dpp": "data-parallel-rpc-port",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "ep": "enable-expert-parallel",
    "asc": "api-server-count",
    "cc": "compilation-config",
    "sc": "speculative-config",
}
_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(?:\.([^=]+))?(?:=(.*))?", re.DOTALL)
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?(?=k)|[0-9]+)([kK]?)")


def _setting(name: str, value: str | bool) -> tuple[str, str | bool]:
    name = name.replace("_", "-")
    if name.startswith("no-"):
        return name[3:], not value
    return _ALIASES.get(name, name), value


def _from_file(path: str) -> dict[str, str | bool]:
    import yaml

    try:
        content = dict(yaml.safe_load(Path(path).read_bytes()) or {})
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
        raise SetupError(f"Cannot read --config {path} ({one_line(error)}).") from None
    return dict(_setting(str(k), v if isinstance(v, bool) else str(v)) for k, v in content.items())


def _with_config_apart(words: Sequence[str]) -> list[str]:
    """vLLM accepts --config=FILE and then ignores the file, with its host and its key."""
    result = []
    for word in words:
        result += word.split("=", 1) if word.startswith("--config=") else [word]
    return result


class Flags:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = words = _with_config_apart(words)
        self._values: dict[str, str | bool] = {}
        self._keys: dict[str, set[str]] = {}
        """For JSON flags, the keys that were given one by one, as in --flag.key=value."""
        self._spellings: dict[str, str] = {}
        for word, following in zip(words, [*words[1:], None], strict=False):
            if not (flag := _FLAG.fullmatch(word)):
                continue
            given: str | bool = True
            if flag[3] is not None:
                given = flag[3]
            elif following is not None and not _FLAG.fullmatch(following):
                given = following
            name, value = _setting(flag[1], given)
            if flag[2]:
                self._keys.setdefault(name, set()).add(flag[2].partition(".")[0])
                self._spellings[name] = word.partition(".")[0]
            else:
                self._values[name] = value
        if path := self.text("config"):
            self._values = _from_file(path) | self._values

    def on(self, name: str) -> bool:
        return self._values.get(name) is True

    def text(self, name: str, default: str = "") -> str:
        value = self._values.get(name)
        return value if isinstance(value, str) else default

    def number(self, name: str, default: int, least: int = 1) -> int:
        """As in vLLM, 1k is 1,000 and 1K is 1,024."""
        if name not in self._values:
            return default
        if size := _SIZE.fullmatch(self.text(name)):
            value = int(float(size[1]) * {"": 1, "k": 1000, "K": 1024}[size[2]])
            if value >= least:
                return value
        raise SetupError(f"--{name} needs a whole number from {least} up, not {self.text(name)!r}.")

    def over(self, defaults: Mapping[str, str | bool]) -> "Flags":
        """Those `defaults` that these flags leave alone, and then these flags."""
        words = []
        for spelled, value in defaults.items():
            name, _ = _setting(spelled, value)
            if name in self._values:
                continue
            if name in self._keys:
                # vLLM drops a whole JSON value once any key is given alone, and joins only
                # keys whose flag is spelled alike.
                for key, item in json.loads(str(value)).items():
                    if key not in self._keys[name]:
                        words += [f"{self._spellings[name]}.{key}", str(item)]
            else:
                words += [f"--{spelled}"] if value is True else [f"--{spelled}", str(value)]
        return Flags(words + self.words)

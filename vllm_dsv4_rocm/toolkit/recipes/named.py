"""The paths and addresses that a server's flags and variables name, wherever they stand."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vllm_dsv4_rocm.toolkit.recipes import secrets
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags

# A setting's own name is all that says what the server will do with its value.
_NO_PATH = re.compile(r"^(root_path|served_model_name|.*_for_endpoints)$")
_FOLDER = re.compile(r"(dir|directory|folder|root|home|cache)$")
_ONLY_READ = re.compile(r"(model|tokenizer|config|template|plugin|media|lora|ssl|cert|bundle)")
_WRITTEN = re.compile(r"(^|_)(uds|log|debug|dump|output|trace)(_|$)")
_PATH = re.compile(r"(path|file)s?$")
_LOCAL_SCHEME = re.compile(r"^(file|ipc|unix)://")
_OWN_NETWORK = re.compile(r"^tcp://|^\w+://([^/@]*@)?(localhost|127\.|\[::1\])")


class Value(NamedTuple):
    setting: str
    """As the user would know it, such as --profiler-config.torch_profiler_dir."""
    name: str
    """Its last part, in lower case."""
    text: str


class NamedPath(NamedTuple):
    setting: str
    path: str
    """The file or folder that the server needs. For a new file, that is its folder."""
    is_written: bool


def _leaves(setting: str, name: str, content: Any) -> Iterator[Value]:
    if isinstance(content, str):
        yield Value(setting, name.lower().replace("-", "_"), content)
    elif isinstance(content, list):
        for item in content:
            yield from _leaves(setting, name, item)
    elif isinstance(content, dict):
        for key, item in content.items():
            if not secrets.is_secret_name(key):
                yield from _leaves(f"{setting}.{key}", key, item)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else text
    except ValueError:
        return text  # Such as a chat template.


def values(flags: Flags, variables: Mapping[str, str]) -> Iterator[Value]:
    """Every text that was given, at any depth of JSON, but for MODEL and the secrets."""
    for name, words in flags.given.items():
        flag = "--" + name.replace("_", "-")
        if name not in ("model", "model_tag") and not secrets.is_secret(flag):
            yield from _leaves(flag, name, list(map(_decoded, words)))
    for name, text in variables.items():
        if not secrets.is_secret_name(name):
            yield from _leaves(name, name, _decoded(text))


def needs_hosts_network(value: Value) -> bool:
    """It is a socket that others will call, or a service on the host's loopback."""
    return bool(_OWN_NETWORK.match(value.text))


def _exists(text: str) -> bool:
    """`Path.exists` would raise on a long text."""
    return os.path.exists(text)  # noqa: PTH110


def _candidates(value: Value) -> list[str]:
    """A plain word is a path only under a name that says so. A list may hold several."""
    text = _LOCAL_SCHEME.sub("", value.text)
    if _NO_PATH.match(value.name) or "://" in text or "\n" in text or not text:
        return []
    if not _exists(text) and len(parts := re.split("[:,=]", text)) > 1:
        return [part for part in parts if "/" in part and _exists(part)] or [text] * ("/" in text)
    says_so = any(kind.search(value.name) for kind in (_FOLDER, _ONLY_READ, _WRITTEN, _PATH))
    return [text] if "/" in text or says_so else []


def paths(value: Value) -> Iterator[NamedPath]:
    is_folder = bool(_FOLDER.search(value.name))
    is_read = bool(_ONLY_READ.search(value.name)) and "cache" not in value.name
    is_written = bool(_WRITTEN.search(value.name)) and not is_read
    for text in _candidates(value):
        if _exists(text) and value.name != "uds":
            may_write = is_written or (Path(text).is_dir() and not is_read)
            yield NamedPath(value.setting, text, may_write and os.access(text, os.W_OK))
        elif is_read:
            continue
        elif is_folder and ("/" in text or value.name.endswith("dir")):
            yield NamedPath(value.setting, text, True)
        elif text.startswith(("/", "./", "../")) or value.name == "uds":
            yield NamedPath(value.setting, str(Path(text).parent), True)

"""The commands of the two servers. They share a model, a layout and a draft."""

import dataclasses
import itertools
import json
import re
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm_dsv4_rocm import cpu, settings
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.compare import stock
from vllm_dsv4_rocm.toolkit.compare.conversations import Load
from vllm_dsv4_rocm.toolkit.compare.model import Model
from vllm_dsv4_rocm.toolkit.recipes import deploy
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags
from vllm_dsv4_rocm.toolkit.recipes.machine import Machine
from vllm_dsv4_rocm.toolkit.recipes.recipe import Recipe, load_recipes

ACCEPTANCE_RATE = 0.78
"""Of each drafted token. InferenceX's 3.77 for six drafts and 3.51 for five are within 1% of it."""
_SHARED = (
    "tensor_parallel_size",
    "max_num_seqs",
    "tokenizer_mode",
    "tool_call_parser",
    "enable_auto_tool_choice",
    "reasoning_parser",
)
_RESERVED = (
    *("host", "port", "uds", "api_key", "ssl_keyfile", "ssl_certfile", "grpc", "headless"),
    *("nnodes", "served_model_name", "disable_log_stats"),
)
"""Both servers are private, on this node, and read through /metrics."""
_VARIABLE = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)


class Side(NamedTuple):
    title: str
    source: str
    """Of its settings."""
    command: deploy.Command
    """With no address."""
    is_plugin: bool
    gpus: int


class Pair(NamedTuple):
    ours: Side
    stock: Side
    drafted: int
    acceptance_length: float | None
    deployment: deploy.Deployment
    """Ours."""


def _recipe(machine: Machine) -> tuple[str, Recipe]:
    recipes = load_recipes()
    if machine.architecture:
        return "the `agentic` recipe", recipes["agentic"]
    draft = {"speculative-config": recipes["agentic"].flags["speculative-config"]}
    on_cpu = {name: value for name, value in recipes["cpu"].flags.items() if name != "host"}
    return "the `cpu` recipe", dataclasses.replace(recipes["cpu"], flags=on_cpu | draft)


def _synthetic_draft(flags: Flags, drafted: int | None, length: float | None) -> dict[str, Any]:
    """A --speculative-config, or nothing. Random tokens and random weights have no real rate."""
    if not drafted:
        if length or flags.value("spec_method"):
            raise SetupError(
                "An acceptance length needs a draft with num_speculative_tokens. Give that in "
                "--speculative-config, or drop --acceptance-length."
            )
        return {}
    if length is None:
        length = round(sum(ACCEPTANCE_RATE**place for place in range(drafted + 1)), 2)
    if not 1 <= length <= drafted + 1:
        raise SetupError(f"{drafted} drafts need an --acceptance-length from 1 to {drafted + 1}.")
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": length}
    count = {} if drafted == flags.value("spec_tokens") else {"num_speculative_tokens": drafted}
    return flags.keys("speculative_config") | count | synthetic


def _with_draft(flags: Flags, draft: dict[str, Any]) -> list[str]:
    """vLLM joins a value that is given key by key. Of whole ones it takes the last."""
    text = json.dumps(draft, separators=(",", ":"))
    joined = flags.over({"speculative-config": text}, str(flags.model))
    is_enough = joined.keys("speculative_config") == draft
    return joined.words if is_enough else [*flags.words, "--speculative-config", text]


def _check(flags: Flags, model: Model, load: Load) -> None:
    loading = ("load_format", "worker_extension_cls", "hf_config_path") if model.flags else ()
    if name := next(filter(flags.has, (*_RESERVED, *loading)), None):
        raise SetupError(f"`compare` must choose --{name.replace('_', '-')} itself. Drop it.")
    limit = flags.args.max_model_len
    limit = limit if limit and limit > 0 else model.max_length
    if load.longest > limit:
        raise SetupError(
            f"A conversation reaches {load.longest} tokens, and the servers take {limit}. "
            "Lower --context."
        )


def _stock_only(text: str) -> tuple[dict[str, str], list[str]]:
    """Variables and then flags, as in a shell."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise SetupError(f"Cannot read --stock-flags: {error}.") from None
    pairs = list(itertools.takewhile(_VARIABLE.fullmatch, words))
    return dict(pair.split("=", 1) for pair in pairs), words[len(pairs) :]


def _side(title: str, source: str, flags: Flags, env: dict[str, str], is_plugin: bool) -> Side:
    args = flags.args
    env = env | {settings.variable("enable"): f"{is_plugin:d}"}
    command = deploy.Command(env, ["vllm", "serve", str(flags.model), *flags.words])
    gpus = args.tensor_parallel_size * args.pipeline_parallel_size * args.data_parallel_size
    return Side(title, source, command, is_plugin, gpus)


def pair(
    model: Model,
    user: Flags,
    stock_flags: str,
    environment: Mapping[str, str],
    machine: Machine,
    load: Load,
    acceptance_length: float | None,
) -> Pair:
    """The user's flags and variables win on both sides. A `machine` with no GPU gets ours twice."""
    source, recipe = _recipe(machine)
    own_env, own_words = _stock_only(stock_flags)
    for words in (user.words, own_words):
        _check(Flags([model.name, *words]), model, load)

    def deployed(*words: str) -> deploy.Deployment:
        flags = Flags([model.name, *words])
        return deploy.prepare(recipe, model.name, flags, environment, machine, load.concurrency[-1])

    common = [*user.words, *model.flags]
    usual, counts = deployed(*common).flags, stock.DRAFTS.get(model.spec.model_type, {})
    drafted = counts.get(usual.value("spec_method"), usual.value("spec_tokens"))
    drafted = user.value("spec_tokens") or drafted
    if draft := _synthetic_draft(usual, drafted, acceptance_length):
        common = _with_draft(Flags([model.name, *common]), draft)
    ours = deployed(*common)
    given = Flags([model.name, *common, *own_words])
    if any(flags.keys("speculative_config") != draft for flags in (ours.flags, given)):
        raise SetupError("Both servers need one draft. Take it out of --stock-flags.")
    local = {name: environment.get(name, value) for name, value in cpu.LOCAL_ENVIRONMENT.items()}
    first = _side("This plugin", source, ours.flags, ours.env | local, is_plugin=True)
    if machine.architecture is None:
        again = deployed(*common, *own_words)
        source = f"{source}, since stock vLLM cannot serve this model on a CPU"
        second = _side("This plugin again", source, again.flags, again.env | own_env, True)
    else:
        args = ours.flags.args
        shared: dict[str, str | bool] = {
            name.replace("_", "-"): True if value is True else str(value)
            for name in _SHARED
            if (value := getattr(args, name))
        }
        published = stock.published(model.spec, machine, given.over(shared, model.name).args)
        waits = {name: value for name, value in ours.env.items() if name.endswith("_TIMEOUT_S")}
        env = {name: environment.get(name, value) for name, value in published.env.items()}
        flags = given.over(shared | published.flags, model.name)
        second = _side("Stock vLLM", published.about, flags, waits | env | local | own_env, False)
    return Pair(first, second, drafted or 0, draft.get("synthetic_acceptance_length"), ours)

"""Check a running server's long prompts, prefix cache, batches and draft.

GSM8K's prompts are too short to show a broken indexer or cache, and no score shows a broken draft.
The API key is read from VLLM_API_KEY.
"""

import argparse
import itertools
from typing import NamedTuple

from vllm_dsv4_rocm.cli.support import positive
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import display, keys
from vllm_dsv4_rocm.toolkit.evaluation import drafts, needle
from vllm_dsv4_rocm.toolkit.evaluation.client import Metrics, Model, Server

_LENGTHS = (8192, 32768, 131072)
_Trials = dict[tuple[int, int], needle.Trial]
"""By length and depth."""

_DOCTOR = "Run `dsv4-rocm doctor MODEL` on the server's machine"


class _Check(NamedTuple):
    name: str
    result: str
    finding: str
    next_step: str = ""
    """After a failure."""


def _percent(text: str) -> int:
    if not text.isdecimal() or int(text) > 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 to 100")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="such as http://127.0.0.1:8000")
    parser.add_argument("--model", help="(the server's first)")
    parser.add_argument(
        "--lengths", type=positive, nargs="+", help="in tokens (8192 32768 131072, cut to fit)"
    )
    parser.add_argument(
        "--depths", type=_percent, nargs="+", default=[10, 50, 90], help="in percent (10 50 90)"
    )
    parser.add_argument("--timeout", type=positive, default=600, help="seconds a request (600)")
    parser.add_argument(
        "--metrics", nargs="+", metavar="URL", help="behind a router, all of its servers (URL)"
    )
    parser.add_argument(
        "--skip", nargs="+", default=[], choices=("cache", "concurrency", "draft"), help="checks"
    )


def _lengths(given: list[int] | None, limit: int | None) -> list[int]:
    if given and limit and max(given) > limit:
        raise SetupError(f"The server allows {limit} tokens, not {max(given)}. Lower --lengths.")
    if given and max(given) > needle.MAX_LENGTH:
        raise SetupError(f"The longest prompt is {needle.MAX_LENGTH} tokens. Lower --lengths.")
    lengths = sorted(set(given or (min(length, limit or length) for length in _LENGTHS)))
    if max(lengths) <= needle.THRESHOLD:
        display.warn(f"prompts of up to {needle.THRESHOLD} tokens may not test the indexer.")
    return lengths


def _model(server: Server, named: str | None) -> Model:
    models = {model.name: model for model in server.models()}
    if not models:
        if not named:
            raise SetupError(f"{server.url}/models lists nothing. Check the URL, or add --model.")
        return Model(named)
    if named and named not in models:
        raise SetupError(f"The server has no model {named!r}. It has {list(models)}.")
    return models[named or next(iter(models))]


def _metrics(args: argparse.Namespace) -> Metrics:
    metrics = Metrics(args.metrics or [args.url])
    if not (unreadable := metrics.unreadable()):
        return metrics
    if args.metrics:
        raise SetupError(f"{unreadable[0]}/metrics has none of vLLM's. Check --metrics.")
    display.warn("that URL has no metrics of vLLM. Name the servers behind it with --metrics.")
    return Metrics([])


def _print_grid(trials: _Trials, lengths: list[int], depths: list[int]) -> None:
    """A row whose prompts were cut is named by what the server really read."""
    rows = []
    for length in lengths:
        row = [trials.get((length, depth)) for depth in depths]
        cut = [trial.tokens for trial in row if trial and not trial.is_whole]
        cells = ["-" if trial is None else "ok" if trial.found else "MISSED" for trial in row]
        rows.append([min(cut, default=length), *cells])
    display.table(["tokens", *(f"{depth}%" for depth in depths)], rows, range(len(depths) + 1))
    display.say(f"Found {sum(trial.found for trial in trials.values())} of {len(trials)}.")


def _retrieval(trials: _Trials) -> _Check:
    for (length, _), trial in trials.items():
        if not trial.is_whole:
            return _Check(
                "retrieval",
                "failed",
                f"The server counted {trial.tokens} tokens in a prompt of about {length}.",
                "Find what cuts prompts short, in the server or in a proxy before it.",
            )
    if missed := [trial.tokens for trial in trials.values() if not trial.found]:
        return _Check(
            "retrieval",
            "failed",
            f"The shortest prompt with a miss had {min(missed)} tokens.",
            f"{_DOCTOR}, then serve with VLLM_DSV4_ROCM_INDEXER=reference and try again.",
        )
    return _Check("retrieval", "passed", f"All {len(trials)} passcodes were found.")


def _agreement(name: str, kind: str, retrials: list[needle.Retrial], next_step: str) -> _Check:
    wrong = [each for each in retrials if not each.agrees]
    for each in wrong:
        cold, again = (f"{reply.text[:200]!a}" for reply in (each.cold.reply, each.reply))
        display.note(f"{each.cold.tokens} tokens: {cold} when cold and alone, {again} {kind}")
    finding = f"{len(retrials) - len(wrong)} of {len(retrials)} {kind} answers match the cold ones"
    if differences := [gap for each in retrials if (gap := each.difference) is not None]:
        finding += f". Log-probabilities differ by up to {max(differences):.3f}."
    else:
        finding += ", by their passcodes alone."
    return _Check(name, "failed" if wrong else "passed", finding, next_step)


def _cache(retrials: list[needle.Retrial]) -> _Check:
    remedy = f"Serve with --no-enable-prefix-caching for now. {_DOCTOR}, and report both."
    check = _agreement("cache", "cached", retrials, remedy)
    if check.result == "failed":
        return check
    if missed := [each for each in retrials if each.missed_the_cache]:
        return _Check(
            "cache",
            "failed",
            f"A repeated prompt of {missed[0].cold.tokens} tokens had "
            f"{missed[0].reply.cached_tokens} cached.",
            "Turn prefix caching on, and put replicas or data-parallel ranks behind "
            "`dsv4-rocm router`. If it is off on purpose, add --skip cache.",
        )
    if not (cached := sum(each.reply.cached_tokens or 0 for each in retrials)):
        return check._replace(result="unknown", finding=f"No hit was seen. {check.finding}")
    share = cached / sum(each.cold.tokens for each in retrials)
    return check._replace(finding=f"{check.finding} {share:.0%} of the tokens were hits.")


def _concurrency(server: Server, model: Model, trials: _Trials) -> _Check:
    with display.progress("Asking for all of them at once."):
        retrials = needle.ask_at_once(server, model, list(trials.values()))
    remedy = f"{_DOCTOR}, then serve with VLLM_DSV4_ROCM_MULTI_STREAM=0, or else --enforce-eager."
    return _agreement("concurrency", "concurrent", retrials, remedy)


def _draft(server: Server, model: Model, metrics: Metrics) -> _Check:
    if not metrics.urls:
        return _Check("draft", "unknown", "It takes the servers' metrics.")
    with display.progress("Measuring the draft, if there is one."):
        found = drafts.measure(server, model, metrics)
    if found is None:
        return _Check("draft", "none", "The server has no draft.")
    return _Check(
        "draft",
        "passed" if found.is_enough else "failed",
        f"The acceptance length is {found.length:.2f}, with {found.drafted} drafted a step. "
        f"Published: {found.published:.2f} ({found.published_for}).",
        f"{_DOCTOR}, and check that the draft is this model's. For n-grams, add --skip draft.",
    )


def _verdict(checks: list[_Check], trials: _Trials) -> tuple[bool, str, str]:
    for check in checks:
        if check.result == "failed":
            return False, f"FAILED. {check.finding}", check.next_step
    longest = max(trial.tokens for trial in trials.values())
    finding = f"every passcode was found, in prompts of up to {longest} tokens."
    if unknown := [check.name for check in checks if check.result == "unknown"]:
        finding += f" Not checked: the {' and the '.join(unknown)}."
    if longest <= needle.THRESHOLD:
        return True, finding, f"Test the indexer too, with --lengths over {needle.THRESHOLD}."
    if unknown:
        return True, finding, "Run it again with --metrics and each server's own URL."
    return True, finding, "Score GSM8K with lm_eval, as in docs/acceptance.md."


def run(args: argparse.Namespace) -> int:
    server = Server(args.url, keys.from_environment(), args.timeout)
    model = _model(server, args.model)
    lengths, depths = _lengths(args.lengths, model.limit), sorted(set(args.depths))
    metrics, cells = _metrics(args), list(itertools.product(lengths, depths))
    trials: _Trials = {}
    cached, checks = [], []
    try:
        with display.progress("Asking for the passcodes.", len(cells)) as advance:
            for done, (length, depth) in enumerate(cells, 1):
                trials[length, depth] = trial = needle.ask_cold(server, model, length, depth)
                said = f"{trial.reply.text[:200]!a}"
                outcome = "found" if trial.found else f"missed, with the reply {said}"
                where = f"{trial.tokens} tokens, depth {depth}%"
                display.note(f"[{done}/{len(cells)}] {where}: {outcome}")
                if "cache" not in args.skip:
                    cached.append(needle.ask_cached(server, model, metrics, trial))
                advance()
        checks.append(_retrieval(trials))
        if cached:
            checks.append(_cache(cached))
        if "concurrency" not in args.skip:
            checks.append(_concurrency(server, model, trials))
        if "draft" not in args.skip:
            checks.append(_draft(server, model, metrics))
    finally:
        # Each step can take minutes, so an error or Ctrl-C keeps those that are done.
        if trials:
            _print_grid(trials, lengths, depths)
        if checks:
            display.table(("Check", "Result", "Finding"), [check[:3] for check in checks])
    is_good, finding, next_step = _verdict(checks, trials)
    display.verdict(is_good, finding, next_step)
    return int(not is_good)

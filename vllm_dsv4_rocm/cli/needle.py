"""Check that a running server retrieves facts from long prompts.

GSM8K's prompts are too short to show a broken indexer. The API key is read from VLLM_API_KEY.
"""

import argparse
import itertools

from vllm_dsv4_rocm.cli.support import positive
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import display, keys
from vllm_dsv4_rocm.toolkit.evaluation import needle

_LENGTHS = (8192, 32768, 131072)
_Trials = dict[tuple[int, int], needle.Trial]
"""By length and depth."""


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


def _lengths(given: list[int] | None, limit: int | None) -> list[int]:
    if given and limit and max(given) > limit:
        raise SetupError(f"The server allows {limit} tokens, not {max(given)}. Lower --lengths.")
    if given and max(given) > needle.MAX_LENGTH:
        raise SetupError(f"The longest prompt is {needle.MAX_LENGTH} tokens. Lower --lengths.")
    lengths = sorted(set(given or (min(length, limit or length) for length in _LENGTHS)))
    if max(lengths) <= needle.THRESHOLD:
        display.warn(f"prompts of up to {needle.THRESHOLD} tokens may not test the indexer.")
    return lengths


def _model(server: needle.Server, named: str | None) -> tuple[str, int | None]:
    """The model to ask, and its context limit if that is known."""
    models = server.models()
    if models is None:
        if not named:
            raise SetupError(f"{server.url}/models lists nothing. Check the URL, or add --model.")
        return named, None
    model = named or next(iter(models))
    if model not in models:
        raise SetupError(f"The server has no model {model!r}. It has {list(models)}.")
    return model, models[model]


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


def _verdict(trials: _Trials) -> tuple[bool, str, str]:
    for (length, _), trial in trials.items():
        if not trial.is_whole:
            return (
                False,
                f"FAILED. The server counted {trial.tokens} tokens in a prompt of about {length}.",
                "Find what cuts prompts short, in the server or in a proxy before it.",
            )
    if missed := [trial.tokens for trial in trials.values() if not trial.found]:
        return (
            False,
            f"FAILED. The shortest prompt with a miss had {min(missed)} tokens.",
            "Run `dsv4-rocm doctor MODEL` on the server's machine, "
            "then serve with VLLM_DSV4_ROCM_INDEXER=reference and try again.",
        )
    longest = max(trial.tokens for trial in trials.values())
    finding = f"every passcode was found, in prompts of up to {longest} tokens."
    if longest <= needle.THRESHOLD:
        return True, finding, f"Test the indexer too, with --lengths over {needle.THRESHOLD}."
    return True, finding, "Score GSM8K with lm_eval, as in docs/acceptance.md."


def run(args: argparse.Namespace) -> int:
    server = needle.Server(args.url, keys.from_environment(), args.timeout)
    model, limit = _model(server, args.model)
    lengths, depths = _lengths(args.lengths, limit), sorted(set(args.depths))
    cells = list(itertools.product(lengths, depths))
    trials: _Trials = {}
    try:
        with display.progress("Asking for the passcodes.", len(cells)) as advance:
            for done, (length, depth) in enumerate(cells, 1):
                trials[length, depth] = trial = server.trial(model, length, depth)
                outcome = (
                    "found" if trial.found else f"missed, with the reply {trial.reply[:200]!a}"
                )
                where = f"{trial.tokens} tokens, depth {depth}%"
                display.note(f"[{done}/{len(cells)}] {where}: {outcome}")
                advance()
    finally:
        # Each cell can take minutes, so an error or Ctrl-C keeps those that are done.
        if trials:
            _print_grid(trials, lengths, depths)
    is_good, finding, next_step = _verdict(trials)
    display.verdict(is_good, finding, next_step)
    return int(not is_good)

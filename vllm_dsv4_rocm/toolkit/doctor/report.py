"""`doctor`'s findings in words. Its JSON is the `report` that these functions take."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from vllm_dsv4_rocm.toolkit import display

PLEASE_REPORT = "Please send this output in a hardware report."
GPU, DEPLOYMENT = "a GPU", "the deployment"
"""The checks after whose failure no other runs."""
_SHOWN = 20


def pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in values.items())


def line(check: Mapping[str, str]) -> str:
    backend = f" [{check['backend']}]" if check["backend"] else ""
    return f"  {check['status']}: {check['check']}{backend}: {check['detail']}".removesuffix(": ")


def _print_checkpoint(found: dict[str, Any]) -> None:
    problems = found["problems"]
    display.say(f"Checkpoint: {len(problems) or 'no'} problem{'s' * (len(problems) != 1)}")
    for problem in problems[:_SHOWN]:
        display.say(f"  {problem}", "red")
    if len(problems) > _SHOWN:
        display.say(f"  ... and {len(problems) - _SHOWN} more, which --json lists.")
    for note in found["notes"]:
        display.say(f"  Note: {note}")
    if "format" in found:
        display.say(f"  {found['layers']} layers, {found['format']} experts")
    if "weights_gib_a_rank" in found:
        weights = found["weights_gib_a_rank"]
        display.table(
            ("GiB a rank", *weights), [("Weights", *weights.values())], range(1, len(weights) + 1)
        )
        display.say(
            f"GiB of cache for a million tokens: {found['cache_gib_a_million_tokens']}, "
            f"at {found['max_num_batched_tokens']} batched tokens"
        )


def _failures(report: dict[str, Any]) -> list[dict[str, str]]:
    return [check for check in report.get("checks", ()) if check["status"] == "failed"]


def verdict(report: dict[str, Any], next_step: str) -> tuple[bool, str, str]:
    """Whether all is well, the finding, and what to do: `next_step`, if all is well."""
    failed = [check["check"] for check in _failures(report)]
    if GPU in failed:
        on_cpu = "Mend that, or add --recipe cpu to check the CPU."
        return False, "FAILED. PyTorch sees no GPU, so no kernel was checked.", on_cpu
    if DEPLOYMENT in failed:
        alone = "Mend that, and run this again. `dsv4-rocm doctor` alone checks the machine."
        return False, "FAILED. The deployment did not pass, so no kernel was checked.", alone
    if report.get("checkpoint", {}).get("problems"):
        return False, "FAILED. The checkpoint is not fit to serve.", "Mend it, and run this again."
    if failed:
        finding = f"FAILED. {len(failed)} of {len(report['checks'])} checks failed."
        return False, finding, f"Do what each failure says. {PLEASE_REPORT}"
    if "checks" not in report:
        return True, "no problem was found in the checkpoint.", next_step
    whose = "vLLM's own" if report["deployment"]["handover"] else "this plugin's"
    return True, f"every check that ran has passed, and {whose} model class serves.", next_step


def show(report: dict[str, Any]) -> None:
    if "checks" in report:
        display.say(f"Checks: {pairs(Counter(check['status'] for check in report['checks']))}")
        for check in _failures(report):
            display.say(line(check), "red")
    if "checkpoint" in report:
        _print_checkpoint(report["checkpoint"])

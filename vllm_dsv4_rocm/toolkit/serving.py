"""Which model class serves a deployment: ours, or vLLM's own."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.deployment import monokernel, rules
from vllm_dsv4_rocm.deployment.options import Options
from vllm_dsv4_rocm.toolkit.recipes import checks, session
from vllm_dsv4_rocm.toolkit.recipes.deploy import Deployment

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_QUICK_REDUCE = "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION"


class Verdict(NamedTuple):
    handover: str | None
    """What makes vLLM's own class serve, or None where ours does."""
    notices: tuple[str, ...]
    """Sentences for the operator. There are none where our model serves just what was asked."""

    @property
    def is_ours(self) -> bool:
        return self.handover is None


def who_serves(
    deployment: Deployment, architecture: str | None, config: "VllmConfig | None" = None
) -> Verdict:
    """Raises `SetupError` where that class could not start on this architecture.

    Without vLLM's `config` for the deployment, what only that shows goes unseen.
    """
    options = checks.options(
        deployment.flags, deployment.checkpoint, architecture, deployment.environment
    )
    notices = []
    if not settings.load().enable:
        reason: str | None = f"{settings.variable('enable')}=0"
    else:
        reason = _decide(options, config, deployment)
    if reason and monokernel.is_used(options):
        notices.append("vLLM's own model class and its monokernel serve, and not this plugin's.")
    elif reason:
        notices.append(f"vLLM's own model class serves, and not this plugin's, for {reason}.")
    elif options.monokernel:
        notices.append("--monokernel has no effect on this model's layers, so ours serve.")
    if (bits := deployment.environment.get(_QUICK_REDUCE, "")).startswith("INT"):
        notices.append(
            f"Large all-reduces round to {bits}, a draft's too. {_QUICK_REDUCE}=NONE is exact."
        )
    return Verdict(reason, tuple(notices))


def _decide(options: Options, config: "VllmConfig | None", deployment: Deployment) -> str | None:
    if config is None:
        return rules.decide(options)
    with session.with_vllm(deployment.env):
        from vllm_dsv4_rocm.deployment import features

        # That config was made with no GPU, or with another.
        settled = replace(features.options(config), architecture=options.architecture)
        return rules.decide(settled, features.handover_reason(config))

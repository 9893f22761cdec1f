"""The config that vLLM would build for a command, after its own validation."""

import contextlib
import json
import pkgutil
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import validate_parsed_serve_args
from vllm.exceptions import VLLMValidationError
from vllm.usage.usage_lib import UsageContext

from dsv4_kernels import gpus
from vllm_dsv4_rocm.checkpoint import generations
from vllm_dsv4_rocm.compat import vllm_planning
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes import secrets, session
from vllm_dsv4_rocm.toolkit.recipes.deploy import Deployment
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags
from vllm_dsv4_rocm.toolkit.recipes.machine import Machine

_REFUSALS = (ValueError, TypeError, AssertionError, NotImplementedError, VLLMValidationError)


class Rejected(SetupError):
    """vLLM's validation failed."""


class Unchecked(SetupError):
    """vLLM's validation needs what is not here, such as a library or the real GPU."""


@contextlib.contextmanager
def _folder(part: str, content: dict[str, Any] | None) -> Iterator[str]:
    """A config alone, so that vLLM fetches nothing and runs none of the checkpoint's code."""
    with tempfile.TemporaryDirectory(prefix=f"dsv4-{part}-") as folder:
        Path(folder, "config.json").write_text(json.dumps(content))
        yield folder


def create(deployment: Deployment) -> VllmConfig:
    # Read again, since some defaults follow the platform, such as the KV connector's buffer.
    args = Flags([str(deployment.flags.model), *deployment.flags.words]).args
    validate_parsed_serve_args(args)
    with (
        _folder("target", deployment.content) as target,
        _folder("draft", deployment.draft_content) as draft,
    ):
        args.model, args.skip_tokenizer_init, args.trust_remote_code = target, True, False
        args.tokenizer = args.hf_config_path = args.revision = args.tokenizer_revision = None
        # These need the tokenizer, or other files of the real server.
        args.reasoning_parser, args.reasoning_config = "", None
        args.structured_outputs_config.reasoning_parser = ""
        args.generation_config, args.logging_config = "vllm", None
        if deployment.draft_content is not None and args.spec_model:
            args.spec_model = draft
        elif deployment.draft_content is not None:
            args.speculative_config["model"] = draft
        engine_args = AsyncEngineArgs.from_cli_args(args)
        return engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER, args.headless)


def configured(deployment: Deployment, machine: Machine) -> VllmConfig:
    """Made while vLLM has the deployment's variables and believes in the machine's GPU."""
    assert machine.memory_bytes is not None and deployment.content is not None
    paths = generations.model_classes()
    models = {architecture: pkgutil.resolve_name(path) for architecture, path in paths.items()}
    is_amd = gpus.find(machine.architecture or "").is_amd
    with (
        session.with_vllm(deployment.env),
        vllm_planning.as_gpu(machine.title, machine.memory_bytes, models),
        vllm_planning.with_rocms_rules() if is_amd else contextlib.nullcontext(),
    ):
        try:
            config = create(deployment)
        except Exception as error:
            reason = secrets.scrubbed(session.cause(error), deployment.flags.words)
            reason = re.sub(r"[^\s']*dsv4-(target|draft)-\w+", r"the \1", reason)  # A `_folder`.
            if isinstance(error, _REFUSALS):
                raise Rejected(f"vLLM would refuse this command: {reason}.") from error
            raise Unchecked(f"vLLM cannot check this command here: {reason}.") from error
        if is_amd:
            vllm_planning.finish_as_rocm(config)
        return config

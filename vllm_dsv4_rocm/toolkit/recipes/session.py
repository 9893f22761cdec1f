"""Ask vLLM questions in this process, with or without a GPU."""

import contextlib
import functools
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from unittest import mock

from vllm_dsv4_rocm import cpu, settings
from vllm_dsv4_rocm.toolkit import display


@functools.cache
def _platform_variables() -> dict[str, str]:
    """vLLM cannot even build its parser without a platform, and settles on one as it loads."""
    import torch

    has_gpu = torch.cuda.is_available() and not settings.load().cpu
    return {} if has_gpu or "vllm" in sys.modules else cpu.ENVIRONMENT


@contextlib.contextmanager
def with_vllm(variables: Mapping[str, str] | None = None) -> Iterator[None]:
    """Import and call vLLM in the block, under these variables.

    vLLM sets variables as it goes, and none of them may reach the server. What it would log here,
    it logs again when the server starts.
    """
    if settings.load().enable or importlib.util.find_spec("vllm") is None:
        settings.require_supported_vllm()
    changes = {**(variables or {}), **cpu.LOCAL_ENVIRONMENT, **_platform_variables()}
    level = logging.root.manager.disable
    logging.disable()
    try:
        with mock.patch.dict(os.environ, changes), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def waiting(what: str) -> contextlib.AbstractContextManager[object]:
    """A spinner on a terminal. A pipe gets nothing, so that a refusal stays one line."""
    return display.progress(what) if sys.stderr.isatty() else contextlib.nullcontext()


def cause(error: BaseException) -> str:
    """One of vLLM's errors in a line. Pydantic's own text would quote every setting."""
    import pydantic

    text = str(error)
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
        text = ": ".join([*map(str, first["loc"]), message])
    return " ".join(text.split())[:400].rstrip(".") or type(error).__name__

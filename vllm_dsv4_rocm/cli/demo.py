"""Generate from a tiny random checkpoint in the real vLLM engine, and check the result."""

import argparse
import os
import tempfile
from pathlib import Path

from vllm_dsv4_rocm import cpu, settings
from vllm_dsv4_rocm.cli.support import add_model_option, use_best_device
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import display

# Long enough to fill the window, compress rows at both ratios, and make the indexer choose.
_PROMPT = "A plugin that serves DeepSeek-V4 on AMD GPUs should prove that it is right. " * 7
_REPLY = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_option(parser)
    parser.add_argument("--verbose", action="store_true", help="show vLLM's log")


def _prepare(verbose: bool) -> str:
    settings.require_supported_vllm()
    if not settings.load().enable:
        raise SetupError("The demo shows the plugin. Unset VLLM_DSV4_ROCM_ENABLE.")
    device = use_best_device()
    # In this process, so that we can ask the model what it is.
    os.environ.update(cpu.LOCAL_ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0", HF_HUB_OFFLINE="1")
    if not verbose:
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    return device


def run(args: argparse.Namespace) -> int:
    device = _prepare(args.verbose)
    title = f"DeepSeek-{args.model.upper()}"
    display.say(f"Starting vLLM on {device} with a tiny {title}. This takes about a minute.")
    from vllm import LLM

    from vllm_dsv4_rocm.checkpoint import tiny
    from vllm_dsv4_rocm.toolkit.evaluation import oracle
    from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

    with display.progress("Generating.", announce=False), tempfile.TemporaryDirectory() as folder:
        tiny.write(Path(folder), tiny.config(model=args.model))
        llm = LLM(
            folder,
            max_model_len=1024,
            max_num_seqs=4,
            max_num_batched_tokens=512,
            kv_cache_memory_bytes=1 << 28,
            gpu_memory_utilization=0.05,
            use_tqdm_on_load=False,
        )
        tokenizer = llm.get_tokenizer()
        (scored,) = score(llm, [tokenizer.encode(_PROMPT)], _REPLY)
        if args.model == "v4":
            judge, expected = "transformers", oracle.Oracle(Path(folder)).logprobs(scored.tokens)
        else:
            # transformers has no V4.1. The tests compare it with DeepSeek's own code.
            judge, (whole,) = "one prefill of all tokens", score(llm, [scored.tokens], 1)
            scored = scored._replace(logprobs=scored.logprobs[-_REPLY:])
            expected = whole.logprobs[-_REPLY - 1 : -1]
    ((model, runtime),) = llm.apply_model(lambda model: (type(model), model.runtime))
    error = float((scored.logprobs - expected).abs().mean())
    display.say(f"Model class: {model.__module__}.{model.__name__}")
    display.table(("op", "backend", "reason"), runtime.rows())
    display.say("The weights are random, so the text is nonsense:")
    display.say(f"  {tokenizer.decode(scored.tokens[-_REPLY:])!a}")
    display.say(
        f"Mean log-probability error against {judge}, over {len(expected)} tokens: "
        f"{error:.4f} (limit {oracle.MEAN_ERROR}; the scores' spread is {expected.std():.2f})"
    )
    if not error < oracle.MEAN_ERROR:
        raise SetupError(f"The engine disagrees with {judge}. Run `dsv4-rocm doctor`.")
    return 0

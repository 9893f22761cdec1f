"""Generate from the tiny FP4 checkpoint on an emulated AMD GPU, and check it against transformers.

`make emulate ARCH=gfx942` runs this through tools/emulate.py.
"""

import sys
import tempfile
from pathlib import Path

import rocm_on_cpu
from rocm_on_cpu import machine
from vllm_dsv4_rocm.checkpoint import tiny
from vllm_dsv4_rocm.toolkit.evaluation import oracle
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

# Long enough to fill the window, compress rows at both ratios, and make the indexer choose.
_PROMPT = "A plugin that serves DeepSeek-V4 on AMD GPUs should prove that it is right. " * 4
_REPLY = 6


def main() -> int:
    from vllm import LLM
    from vllm.platforms import current_platform

    with tempfile.TemporaryDirectory() as folder:
        tiny.write(Path(folder), tiny.config("fp4"))
        sizes = {"max_model_len": 512, "max_num_seqs": 1, "max_cudagraph_capture_size": 2}
        llm = LLM(folder, kv_cache_memory_bytes=1 << 26, **sizes)
        (scored,) = score(llm, [llm.get_tokenizer().encode(_PROMPT)], _REPLY)
        expected = oracle.Oracle(Path(folder)).logprobs(scored.tokens)
    error = float((scored.logprobs - expected).abs().mean())
    platform = type(current_platform).__mro__[1].__name__
    print(
        f"{platform} on an emulated {rocm_on_cpu.architecture()}, which is not AMD hardware.",
        f"{machine.LAUNCHES.total()} launches of {len(machine.LAUNCHES)} kernels ran as assembly.",
        f"Mean log-probability error against transformers, over {len(expected)} tokens: "
        f"{error:.4f} (limit {oracle.MEAN_ERROR})",
        "PASSED" if error < oracle.MEAN_ERROR else "FAILED",
        sep="\n",
    )
    return int(not error < oracle.MEAN_ERROR)


if __name__ == "__main__":
    sys.exit(main())

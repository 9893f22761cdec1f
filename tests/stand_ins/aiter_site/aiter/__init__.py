"""A stand-in for AITER in PyTorch. It is not AITER, and says nothing of AITER's kernels on a GPU.

Put its parent folder on PYTHONPATH under `tools/emulate.py`, and vLLM takes its AITER branches.
It refuses what AITER refuses, keeps AITER's byte layouts, and leaves NaN where AITER writes
nothing. It shares no arithmetic with the plugin, and keeps no data outside its arguments.

From AITER's source, in several revisions that need not be the one in vLLM's image:
- mHC's signatures, and the widths at which it aborts;
- the weight and scale shuffles;
- the arguments and the shapes of MXFP8 quantisation;
- both FP8 logits launchers, with their padded rows;
- the MXFP4 key writer, query quantiser and paged logits: checks, rounding and page layout;
- the argument checks of OPUS attention;
- `fused_moe`'s scale sizes, and that it picks a kernel for each power of two of rows;
- the semaphore for each stream behind split-K GEMMs;
- which sizes select another build of its Triton kernels, in outline.

Only from vLLM's calls and comments:
- the arithmetic of mHC, OPUS and `fused_moe`, with its expert mask and its MXFP8 activations,
  which it rounds itself or takes with their scales;
- top-k, group quantisation and both block-scale GEMMs;
- the enumerations.

Made up: which shapes have a tuned Triton GEMM, that every `tgemm` GEMM is split, and the
words of a decode schedule.
"""

from aiter import dtypes
from aiter._enums import ActivationType, QuantType
from aiter.ops.gemm_op_a8w8 import gemm_a8w8_blockscale
from aiter.ops.quant import get_hip_quant

__all__ = ["ActivationType", "QuantType", "dtypes", "gemm_a8w8_blockscale", "get_hip_quant"]

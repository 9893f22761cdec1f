"""A stand-in for AITER in PyTorch. It is not AITER, and says nothing of AITER's kernels on a GPU.

Put its parent folder on PYTHONPATH under `tools/emulate.py`, and vLLM takes its AITER branches.
It refuses what AITER refuses, keeps AITER's byte layouts, and leaves NaN where AITER writes
nothing. It shares no arithmetic with the plugin, and keeps no data outside its arguments.

vLLM's image has AITER 0.1.30.post2, whose tree could not be read. So the stand-in follows these
files under `aiter/` in ROCm/aiter. A commit may be a branch's, and older or newer than that tag.

0000b47b  fused_moe.py                                   arguments, and what selects a kernel
0000b47b  ops/shuffle.py                                 both orders, and the scales' padding
0009de22  ops/mhc.py                                     arguments and results
01668150  ops/flydsl/fp8_mqa_logits_kernels.py           checks, padding, the build by size
002fc7ee  mqa_logits.py                                  its choice without a tuned row
01d9c94b  ops/triton/attention/fp8_mqa_logits.py         checks and padding
00b3d6b9  ops/triton/attention/pa_mqa_logits_mxfp4.py    checks and pages; builds, in outline
00b3d6b9  ops/triton/fusions/k_norm_rope_mxfp4_cache.py  checks, rounding and pages
4b44df60  ops/triton/rope/q_rope_mxfp4_quant.py          checks, rounding, the build by size
01096975  ops/pa_sparse_prefill_opus.py                  arguments and checks
04025841  ops/triton/gemm/basic/gemm_a8w8_blockscale.py  arguments

From its source, at revisions that were not recorded: the widths at which mHC aborts, the arguments
of MXFP8 quantisation, and the semaphore for each stream behind split-K GEMMs.

Only from vLLM's calls and comments:
- the arithmetic of mHC, OPUS and `fused_moe`, with its expert mask and its MXFP8 activations,
  which it rounds itself or takes with their scales;
- top-k, group quantisation and the block-scale GEMM of Composable Kernel;
- the enumerations.

Made up: which shapes have a tuned Triton GEMM, that every `tgemm` GEMM is split, and the
words of a decode schedule.
"""

from aiter import dtypes
from aiter._enums import ActivationType, QuantType
from aiter.ops.gemm_op_a8w8 import gemm_a8w8_blockscale
from aiter.ops.quant import get_hip_quant

__all__ = ["ActivationType", "QuantType", "dtypes", "gemm_a8w8_blockscale", "get_hip_quant"]

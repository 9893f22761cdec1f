"""Layer swaps: whole vLLM layers on AITER's kernels, which rearrange weights or caches.

AITER also comes in as op replacements and as a linear method. See `backends.aiter`.
"""
